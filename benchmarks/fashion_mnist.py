"""Test accuracy and wall time of the `vit-fashion` preset, from Parquet files to its exit.

    python benchmarks/fashion_mnist.py [FOLDER] [key=value ...]

FOLDER holds Zalando's Fashion-MNIST in IDX files, as Debian's dataset-fashion-mnist installs it.
"""

import argparse
import gzip
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image


def convert(folder: Path, part: str, target: Path) -> None:
    def read(kind: str, header: int) -> np.ndarray:
        return np.frombuffer(
            gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes())[header:], np.uint8
        )

    def png(pixels: np.ndarray) -> bytes:
        Image.fromarray(pixels).save(file := io.BytesIO(), "png", compress_level=1)
        return file.getvalue()

    images = [*map(png, read("images-idx3", 16).reshape(-1, 28, 28))]
    table = pyarrow.table({"image": images, "label": read("labels-idx1", 8)})
    pyarrow.parquet.write_table(table, target, row_group_size=5000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        keys = [f"run.dir={scratch}/run", f"data.cache={scratch}/cache", *args.overrides]
        for key, part in {"train": "train", "eval": "t10k"}.items():
            convert(args.folder, part, target := Path(scratch, f"{part}.parquet"))
            keys.append(f"data.{key}={target}")
        began = time.monotonic()
        subprocess.run([Path(sys.executable).with_name("meshrun"), "train", "vit-fashion", *keys], check=True)
        last = json.loads(Path(scratch, "run/metrics.jsonl").read_text().splitlines()[-1])
    print(f"Test accuracy {last['eval_accuracy']:.2%} after {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
