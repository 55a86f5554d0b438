"""Which safetensors files a model has, and whether they are whole."""

import json
from typing import NamedTuple

from ...common.errors import InputError
from ...common.paths import Path
from ...common.storage import size_of
from .files import fetch, read_json
from .init_from import KEY
from .quantization import Quantization, quantization_of

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_LONGEST_HEADER = 100 << 20  # The format's own limit.


class Stored(NamedTuple):
    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


def stored_tensors(name: str) -> dict[str, Stored]:
    """Downloads the weights if need be, and reads only their headers."""
    index = read_json(fetch(name, ["config.json"], [INDEX], key=KEY) / INDEX, KEY)
    files = sorted(set(index.get("weight_map", {}).values())) or [SINGLE]
    if odd := [file for file in files if "/" in str(file) or not str(file).endswith(".safetensors")]:
        raise InputError(f"{name}: {INDEX} names {odd[0]!r}, which is not a safetensors file beside it.")
    folder = fetch(name, files, key=KEY)
    return {tensor: stored for file in files for tensor, stored in read_header(folder / file).items()}


def stored_quantization(name: str) -> Quantization | None:
    return quantization_of(read_json(fetch(name, ["config.json"], key=KEY) / "config.json", KEY), name)


def read_header(file: Path) -> dict[str, Stored]:
    if not file.exists():
        pickled = (file.parent / "pytorch_model.bin").exists()
        way_out = (
            "Pickled weights are never read: save them as safetensors" if pickled else "Download it again"
        )
        raise InputError(f"{file} is missing. {way_out}.")
    try:
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            entries = json.loads(stream.read(length if length < _LONGEST_HEADER else 0))
        entries.pop("__metadata__", None)
        tensors = {
            name: Stored(file, e["dtype"], tuple(e["shape"]), *(8 + length + n for n in e["data_offsets"]))
            for name, e in entries.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(
            f"{file} is not a whole safetensors file. Download it again; in a git clone, run `git lfs pull`."
        ) from None
    if (size := size_of(file)) < (needed := max((each.stop for each in tensors.values()), default=0)):
        raise InputError(f"{file} is incomplete: it has {size:,} of {needed:,} bytes. Download it again.")
    return tensors
