"""What the TPU compiler says of the large presets, and how its time grows with depth. It needs no TPU.

python benchmarks/tpu_compiler.py [depth] [PRESET ...]
"""

import json
import subprocess
import sys
from pathlib import Path

PRESETS = {
    "llama3-8b": "v6e:256",
    "llama3-70b": "v6e:256",
    "llama3-8b-128k": "v6e:256",
    "mixtral-8x7b": "v5p:64",
    "gpt3-175b": "v5p:512",
    "llama3-405b": "v5p:512",
    "palm-540b": "v4:6144",
}


def measure(preset: str, on: str, *overrides: str) -> dict:
    command = [Path(sys.executable).with_name("meshrun"), "compile", preset, *overrides, "--on", on, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode or "nvoluntary full rematerialization" in done.stderr:
        sys.exit(done.stderr)
    report = json.loads(done.stdout)
    mesh = ", ".join(f"{axis} {size}" for axis, size in report["mesh"].items() if size > 1)
    memory = f"{report['peak_gib']} of {report['capacity_gib']:.1f}"
    cells = [
        " ".join([preset, *overrides]),
        on,
        mesh,
        memory,
        report["fits"],
        f"{report['compile_seconds']:.0f}",
    ]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return report


def main() -> None:
    print("| preset | on | mesh | GiB a chip | fits | seconds |\n|---|---|---|---|---|---|")
    for name in sys.argv[1:] or [*PRESETS, "depth"]:
        if name != "depth":
            measure(name, PRESETS[name])
            continue
        shallow, deep = (
            measure("llama3-8b", "v5p:64", "data.batch_size=64", f"model.layers={n}") for n in (8, 126)
        )
        print(
            f"126 layers take {deep['compile_seconds'] / shallow['compile_seconds']:.2f} times as long as 8."
        )


if __name__ == "__main__":
    main()
