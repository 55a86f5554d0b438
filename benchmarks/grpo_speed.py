"""The time of a whole GRPO step in float32 on the CPU, here and then in TRL: sampling, rewards and the update.

python benchmarks/grpo_speed.py TRL_PYTHON [key=value ...]    # that interpreter has trl==1.20.*
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RATE, WARM_UP, PROMPT_TOKENS = 1e-6, 2, 32
RECORDS = [
    {"prompt": f"Question: A shop sells {n} pens in a day. How many does it sell in {n + 7} days?\nAnswer:"}
    for n in range(10, 74)
]


def in_trl(args: argparse.Namespace, folder: Path) -> None:
    import datasets
    import transformers
    import trl

    ends = [time.monotonic()]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.monotonic())

    config = trl.GRPOConfig(
        str(folder / "trl"),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=args.prompts * args.samples,
        num_generations=args.samples,
        max_completion_length=args.max_tokens,
        max_steps=args.steps,
        learning_rate=RATE,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    records = datasets.Dataset(datasets.table.InMemoryTable.from_pylist(RECORDS), fingerprint="fixed")

    def has_a_seven(completions: list[str], **_: object) -> list[float]:
        return [float("7" in each) for each in completions]

    trainer = trl.GRPOTrainer(args.model, has_a_seven, config, records, callbacks=[Clock()])
    trainer.train()
    rows = [
        {"step_seconds": end - start, "completion_length": logged["completions/mean_length"]}
        for start, end, logged in zip(ends, ends[1:], trainer.state.log_history, strict=False)
    ]
    (folder / "trl.json").write_text(json.dumps(rows))


def in_meshrun(args: argparse.Namespace, folder: Path) -> list[dict]:
    from meshrun.journal import RunFolder

    (folder / "prompts.jsonl").write_text("".join(json.dumps(each) + "\n" for each in RECORDS))
    keys = [
        *(f"model.init_from={args.model}", "step.precision=f32", "log.every=1", "task.name=grpo"),
        *(f"task.samples={args.samples}", f"task.max_tokens={args.max_tokens}"),
        "task.rewards={name: regex, pattern: '7'}",
        *(f"data.train={folder}/prompts.jsonl", f"data.cache={folder}/cache", "data.eval=null"),
        *(
            f"data.seq_len={PROMPT_TOKENS + args.max_tokens}",
            f"data.batch_size={args.prompts * args.samples}",
        ),
        f"optimizer={{lr: {RATE}, warmup_steps: 0, weight_decay: 0}}",
        *(f"run.steps={args.steps}", f"run.dir={folder}/run", *args.overrides),
    ]
    subprocess.run([Path(sys.executable).with_name("meshrun"), "train", *keys], check=True)
    return RunFolder(folder / "run").metrics()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trl_python")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    for name, default in {"prompts": 2, "samples": 8, "max-tokens": 96, "steps": 6}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--in-trl", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.in_trl:
        return in_trl(args, args.in_trl)
    with tempfile.TemporaryDirectory() as scratch:
        ours, quiet = in_meshrun(args, Path(scratch)), os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        subprocess.run([args.trl_python, __file__, *sys.argv[1:], "--in-trl", scratch], check=True, env=quiet)
        theirs = json.loads(Path(scratch, "trl.json").read_text())
    seconds = []
    for name, rows in {"meshrun": ours[WARM_UP:], "TRL": theirs[WARM_UP:]}.items():
        seconds.append(statistics.median(row["step_seconds"] for row in rows))
        length = statistics.mean(row["completion_length"] for row in rows)
        print(f"{name}: {seconds[-1]:.2f} s a step, with completions of {length:.0f} tokens on average.")
    print(f"That is {seconds[1] / seconds[0]:.2f} times TRL's speed.")


if __name__ == "__main__":
    main()
