"""SmolLM2-135M's scores on local tasks of every request kind, against those of the harness's `hf` back end.

    python benchmarks/harness.py TORCH_PYTHON [--model NAME] [--chat]

TORCH_PYTHON needs torch, transformers, accelerate and lm-eval. Both sides compute in float32 on the CPU, and are
timed from start to exit. Besides accuracy, the tasks report sums that any difference in a request would change.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

CAPITALS = {
    **{"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi", "Canada": "Ottawa"},
    **{"Turkey": "Ankara", "Brazil": "Brasília", "India": "New Delhi", "Norway": "Oslo", "Cuba": "Havana"},
    **{"Australia": "Canberra", "Switzerland": "Bern", "Egypt": "Cairo", "Iceland": "Reykjavík"},
}
CHECKSUM = """
import zlib

def results(doc, texts):
    return {"exact_match": float(texts[0].strip() == doc["capital"]), "checksum": zlib.crc32(texts[0].encode())}
"""
PEER = """
import json, sys
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
model, folder, tasks, chat = sys.argv[1:]
found = simple_evaluate(
    "hf", {"pretrained": model, "dtype": "float32"}, tasks.split(","), batch_size=8, device="cpu",
    task_manager=TaskManager(include_path=folder, include_defaults=False), bootstrap_iters=0,
    apply_chat_template=chat == "True",
)
print(json.dumps(found["results"], default=str))
"""


def write_tasks(folder: Path) -> str:
    rng, cities = random.Random(0), [*CAPITALS.values()]
    records = [
        {"country": country, "capital": city, "text": f"{city} is the capital of {country}. " * (1 + n)}
        | {"choices": (some := sorted({city, *rng.sample(cities, 3)})), "label": some.index(city)}
        for n, (country, city) in enumerate(CAPITALS.items())
    ]
    (folder / "data.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    (folder / "checksum.py").write_text(CHECKSUM)
    ask = {"doc_to_text": "Q: What is the capital of {{country}}?\nA:", "doc_to_target": "capital"}
    sums = [
        {"metric": x, "aggregation": "mean", "higher_is_better": True} for x in ("exact_match", "checksum")
    ]
    tasks = {
        "choice": ask
        | {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
        "cloze": ask | {"output_type": "loglikelihood", "doc_to_text": "The capital of {{country}} is "},
        "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
        "generation": ask | {"output_type": "generate_until", "num_fewshot": 2, "metric_list": sums},
    }
    tasks["generation"]["generation_kwargs"] = {"until": ["\n", "."], "max_gen_toks": 16, "do_sample": False}
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "data.jsonl")}}}
    for name, task in tasks.items():
        own = "process_results: !function checksum.results\n" if name == "generation" else ""
        (folder / f"{name}.yaml").write_text(
            yaml.safe_dump({"task": name, "test_split": "test"} | data | task) + own
        )
    return ",".join(tasks)


def timed(*command: object) -> tuple[dict, float]:
    began, environment = time.perf_counter(), os.environ | {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1]), time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("torch_python")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--chat", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tasks = write_tasks(Path(folder))
        flags = ["--tasks", tasks, "--include-path", folder, "--json", *(["--chat"] if args.chat else [])]
        ours, our_seconds = timed(sys.executable, "-P", "-m", "meshrun.cli", "eval", args.model, *flags)
        theirs, their_seconds = timed(
            args.torch_python, "-P", "-c", PEER, args.model, folder, tasks, args.chat
        )
    agree = True
    for task, scores in theirs.items():
        for key, expected in scores.items():
            if key.endswith(",none") and "_stderr" not in key:
                found = ours["tasks"][task][metric := key.removesuffix(",none")]
                agree &= math.isclose(found, expected, rel_tol=1e-12 if metric == "checksum" else 1e-4)
                print(f"{task:12}{metric:18}{found:18.6f}{expected:18.6f}")
    print(f"meshrun took {our_seconds:.0f} s, and the `hf` back end {their_seconds:.0f} s.")
    sys.exit(None if agree else "The scores differ.")


if __name__ == "__main__":
    main()
