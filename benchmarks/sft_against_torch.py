"""Twenty steps of SFT on SmolLM2-135M in float32, here and then in PyTorch on the same batches.

python benchmarks/sft_against_torch.py .venv/torch/bin/python    # `make test-hub` builds that interpreter
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL, STEPS, RATE = "HuggingFaceTB/SmolLM2-135M", 20, 5e-5


def in_torch(folder: Path) -> None:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == rank], "weight_decay": decay}
        for rank, decay in ((1, 0.0), (2, 0.1))
    ]
    optimizer, rows = torch.optim.AdamW(groups, lr=RATE, betas=(0.9, 0.95), fused=True), []
    for lists in json.loads((folder / "batches.json").read_text()):
        batch, began = {name: torch.tensor(values) for name, values in lists.items()}, time.monotonic()
        # Transformers finds the packed examples by their positions.
        logits = model(batch["tokens"], position_ids=batch["positions"], use_cache=False).logits
        targets = batch["targets"].where(batch["weights"] > 0, -100)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        rows.append({"loss": loss.item(), "step_seconds": time.monotonic() - began})
    print(json.dumps(rows))


def in_meshrun(folder: Path, overrides: list[str]) -> list[dict]:
    from meshrun.configs import load_config
    from meshrun.journal import RunFolder
    from meshrun.trainer.data.loader import TrainBatches
    from meshrun.trainer.plan import data_of
    from meshrun.trainer.tasks import make_task

    rng = random.Random(0)
    with open(folder / "sums.jsonl", "w") as file:
        for a, b in ((rng.randrange(50), rng.randrange(50)) for _ in range(400)):
            turns = {"user": f"What is {a} plus {b}?", "assistant": f"The sum of {a} and {b} is {a + b}."}
            print(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns.items()]}), file=file)
    keys = [
        *(f"model.init_from={MODEL}", "task.name=sft", "step.precision=f32", "log.every=1"),
        f"data={{train: {folder}/sums.jsonl, seq_len: 128, batch_size: 4, cache: {folder}/cache}}",
        f"optimizer={{lr: {RATE}, schedule: constant, warmup_steps: 0}}",
        *(f"run.steps={STEPS}", f"run.dir={folder}/run", *overrides),
    ]
    subprocess.run([Path(sys.executable).with_name("meshrun"), "train", *keys], check=True)
    config, corpus = data_of(load_config("quickstart", keys))
    batches = (TrainBatches(make_task(config), corpus).read(step, range(4)) for step in range(STEPS))
    (folder / "batches.json").write_text(json.dumps([{k: v.tolist() for k, v in b.items()} for b in batches]))
    return RunFolder(folder / "run").metrics()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("torch_python")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the run and both curves")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        ours = in_meshrun(folder, args.overrides)
        theirs = json.loads(subprocess.check_output([args.torch_python, __file__, "--in-torch", folder]))
        curves = [[row["loss"] for row in rows] for rows in (ours, theirs)]
        (folder / "losses.json").write_text(json.dumps(curves))
    gap = max(abs(a - b) for a, b in zip(*curves, strict=True))
    mine, torch = (statistics.median(row["step_seconds"] for row in rows[2:]) for rows in (ours, theirs))
    print(f"The loss falls from {curves[0][0]:.4f} to {curves[0][-1]:.4f}, at most {gap:.1e} from PyTorch's.")
    print(f"A step takes {mine:.2f} s, and {torch:.2f} s in PyTorch: {torch / mine:.2f} times its speed.")


if __name__ == "__main__":
    in_torch(Path(sys.argv[2])) if sys.argv[1:2] == ["--in-torch"] else main()
