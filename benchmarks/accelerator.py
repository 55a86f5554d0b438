"""The acceptance test for one GPU or TPU. It needs no network, and meshrun need not be installed.

    python benchmarks/accelerator.py [PART ...] [--tiny] [--wheels DIR] [--json FILE] [--torch PYTHON]

Each part runs in a process of its own for up to eight minutes, and its failure stops no other. The exit status is 1
if any failed. `--tiny` shrinks everything and emulates the kernels, to rehearse on a CPU. docs/performance.md says
what each part does, and how to bring packages that the machine lacks.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
PARTS = [
    "kernels",
    "resume",
    "dense",
    "torch",
    "experts",
    "offload",
    "profile",
    "families",
    "generate",
    "grpo",
]
PART_SECONDS = 470
_LOG_SHOWN = 3000


def environment(scratch: Path, wheels: Path | None) -> dict[str, str]:
    """In which this checkout imports as `meshrun`, and the wheels come before what is installed."""
    site = scratch / "site"
    if wheels:
        install = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-index",
            "--no-deps",
            "--target",
            site,
        ]
        subprocess.run([*install, *wheels.glob("*.whl")], check=True)
    site.mkdir(exist_ok=True)
    (site / "meshrun").symlink_to(HERE.parent)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "XDG_CACHE_HOME": str(scratch / "cache"), "HF_HUB_OFFLINE": "1"}


def run_part(name: str, args: argparse.Namespace, scratch: Path, env: dict[str, str]) -> dict[str, Any]:
    """A part prints a line of JSON for each finding as it goes, so a crash loses none."""
    script = (
        [args.torch, HERE / "torch_llama.py"]
        if name == "torch"
        else [sys.executable, HERE / "on_chip.py", name]
    )
    began, findings = time.monotonic(), []
    print(f"== {name}", flush=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder, tempfile.TemporaryFile("w+") as log:
        command = ["timeout", "--signal=KILL", str(PART_SECONDS), *script, *(["--tiny"] if args.tiny else [])]
        own_env = os.environ if name == "torch" else env
        with subprocess.Popen(
            command, cwd=folder, env=own_env, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process:
            for line in process.stdout or ():
                print(line, end="", flush=True)
                if line.startswith("{"):
                    findings.append(json.loads(line))
        passed = process.returncode == 0 and all(each.get("ok", True) for each in findings)
        if not passed:
            log.seek(0)
            print("".join(line for line in log if not line.startswith("step "))[-_LOG_SHOWN:], flush=True)
    seconds = round(time.monotonic() - began)
    return {"passed": passed, "status": process.returncode, "seconds": seconds, "findings": findings}


def fastest(result: dict[str, Any]) -> float:
    return max(
        (x.get("tokens_per_s", 0) for x in result["findings"] if x.get("precision") == "bf16"), default=0
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="wheels to use for this run")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to keep the findings")
    parser.add_argument(
        "--torch", type=os.path.abspath, default=sys.executable, metavar="PYTHON", help="one with PyTorch"
    )
    args, results = parser.parse_args(), {}
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. Choose from {', '.join(PARTS)}")
    with tempfile.TemporaryDirectory() as scratch:
        env = environment(Path(scratch), args.wheels)
        for name in args.parts or PARTS:
            results[name] = run_part(name, args, Path(scratch), env)
            if args.json:
                args.json.write_text(json.dumps(results, indent=1))
    for name, result in results.items():
        print(f"{name}: {'passed' if result['passed'] else 'FAILED'} in {result['seconds']} s")
    if {"dense", "torch"} <= results.keys() and (theirs := fastest(results["torch"])):
        print(
            f"In bfloat16, meshrun has {fastest(results['dense']) / theirs:.2f} times torch.compile's speed."
        )
    sys.exit(not all(result["passed"] for result in results.values()))


if __name__ == "__main__":
    main()
