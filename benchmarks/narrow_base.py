"""LoRA on a narrow base: what it saves, and what it costs.

.venv/cuda/bin/python benchmarks/narrow_base.py memory    # Llama 3 8B, one row of 2,048, compiled for an H100
python benchmarks/narrow_base.py loss --text FILE         # SFT of SmolLM2-135M, and its held-out loss
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from meshrun.configs import load_config

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M", 100


def memory(base: str) -> dict:
    from meshrun.diagnostics.aot import compile_report
    from meshrun.planner.cluster import compilable

    keys = [f"model.lora={{rank: 16, base: {base}}}", "data.seq_len=2048", "data.batch_size=1"]
    report = compile_report(load_config("llama3-8b", keys), compilable("h100:1"))
    return {key: report[key] for key in ("peak_gib", "load_peak_gib", "state_gib", "flops_ratio")}


def loss(base: str, text: Path) -> dict:
    """Each paragraph of the text is the completion of the one before."""
    from meshrun.trainer import train

    paragraphs = text.read_text().split("\n\n")
    pairs = [
        pair for pair in zip(paragraphs[::2], paragraphs[1::2], strict=False) if len("".join(pair)) < 350
    ]
    random.Random(0).shuffle(pairs)
    with tempfile.TemporaryDirectory() as folder:
        for name, part in {"train": pairs[200:], "eval": pairs[:200]}.items():
            records = ({"prompt": f"{first}\n\n", "completion": second} for first, second in part)
            Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        keys = [
            *(f"model.init_from={MODEL}", f"model.lora={{rank: 16, base: {base}}}", "task.name=sft"),
            *(f"data.{name}={folder}/{name}.jsonl" for name in ("train", "eval")),
            *(f"data.cache={folder}/cache", "data.seq_len=128", "data.batch_size=2", "eval.batches=24"),
            "optimizer={lr: 5e-4, schedule: linear, warmup_steps: 2}",
            *(f"run.steps={STEPS}", f"run.dir={folder}/run", "log.every=1", "step.scan=true"),
        ]
        metrics = train(load_config("quickstart", keys)).metrics
    return {"first_loss": metrics[0]["loss"], "held_out_loss": metrics[-1]["eval_loss"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["memory", "loss"])
    parser.add_argument("bases", nargs="*", default=["f32", "bf16", "int8", "nf4"])
    parser.add_argument("--text", type=Path, metavar="FILE")
    args = parser.parse_args()
    for base in args.bases:
        print(
            base, json.dumps(memory(base) if args.measure == "memory" else loss(base, args.text)), flush=True
        )


if __name__ == "__main__":
    main()
