"""Peak memory of `meshrun export`, from Hugging Face files and from runs, on a random mixture of experts.

python benchmarks/export_memory.py [files full lora-nf4 ...] [--layers 8] [--shard-mib 2048]

A layer has 0.1B weights. Each case runs in its own process, whose peak resident size includes mapped files.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXPORT = """
import sys
from meshrun.cli.main import run
from meshrun.inference.exporting import export
export.SHARD_BYTES = int(sys.argv[1]) << 20
assert run(["export", *sys.argv[2:]]) == 0
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
SHAPE = "family: mixtral, d_model: 1024, heads: 8, mlp_dim: 4096, experts: 8, vocab_size: 32000"


def write_files(folder: Path, layers: int) -> None:
    import jax.numpy as jnp
    import numpy as np

    from meshrun.configs import load_config
    from meshrun.configs.hub.config_json import config_for_hub
    from meshrun.inference.exporting.safetensors_files import Entry, write_shards
    from meshrun.models.definition import ModelDef
    from meshrun.models.hub.tensors import hub_tensors
    from meshrun.models.trees import flat

    model = load_config("quickstart", [f"model={{{SHAPE}, layers: {layers}}}"]).model
    definition, noise = (
        ModelDef(model),
        np.random.default_rng(0).normal(0, 0.02, 1 << 24).astype(jnp.bfloat16),
    )
    tensors = hub_tensors(definition, flat(definition.shapes))
    folder.mkdir()
    entries = [Entry(t.name, t.shape, noise.dtype, lambda t=t: np.resize(noise, t.shape)) for t in tensors]
    write_shards(folder, entries, 5 << 30)
    (folder / "config.json").write_text(json.dumps(config_for_hub(model, 256)))


def write_run(folder: Path, source: Path, case: str) -> None:
    """A checkpoint as the trainer writes it, without an optimiser's state or a step."""
    from tests.inference.adapted_runs import saved_run

    lora = [f"model.lora={{rank: 16, targets: [attention, experts], base: {case.removeprefix('lora-')}}}"]
    saved_run(folder, source, *(lora if case != "full" else ()), moved=0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["files", "full", "lora-nf4"])
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--shard-mib", type=int, default=2048)
    args = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).parent.parent))
    with tempfile.TemporaryDirectory() as root:
        write_files(source := Path(root, "source"), args.layers)
        for case in args.cases:
            with tempfile.TemporaryDirectory(dir=root) as own:
                model, out = source if case == "files" else Path(own, "run"), Path(own, "out")
                if case != "files":
                    write_run(model, source, case)
                began = time.monotonic()
                kib = subprocess.check_output(
                    [sys.executable, "-P", "-c", EXPORT, str(args.shard_mib), model, out]
                )
                sizes = [file.stat().st_size / 1e9 for file in out.glob("*.safetensors")]
                print(
                    f"{case}: wrote {sum(sizes):.2f} GB in {time.monotonic() - began:.0f} s, largest shard "
                    f"{max(sizes):.2f} GB, peak memory {int(kib) * 1024 / 1e9:.2f} GB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
