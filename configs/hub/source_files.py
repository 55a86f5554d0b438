"""The tensors of a Hugging Face model, or of a PEFT adapter and its base, and a digest of them."""

import hashlib
import json
from collections.abc import Iterable

from ...common.errors import InputError
from .files import fetch
from .init_from import KEY
from .peft import WEIGHTS, PeftAdapter, find_adapter
from .weight_files import Stored, read_header, stored_tensors

_SAMPLED_TENSORS, _SAMPLED_BYTES = 32, 1024


def source_tensors(name: str) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """The model's, and any adapter's. Downloads them if need be, and reads only their headers."""
    adapter = find_adapter(name)
    return (stored_tensors(adapter.base), adapter_tensors(adapter)) if adapter else (stored_tensors(name), {})


def adapter_tensors(adapter: PeftAdapter) -> dict[str, Stored]:
    folder = fetch(adapter.name, [WEIGHTS], key=KEY)
    if not (folder / WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise InputError(
            f"{folder / WEIGHTS} is missing. Pickled weights are never read: save it as safetensors."
        )
    return read_header(folder / WEIGHTS)


def files_digest(name: str) -> str:
    adapter = find_adapter(name)
    tensors = [tensor for _, tensor in sorted(stored_tensors(adapter.base if adapter else name).items())]
    # Training changes a matrix all over, so a little of a few dozen tells two models apart.
    matrices = [tensor for tensor in tensors if len(tensor.shape) > 1]
    # An odd stride meets every kind of matrix in a block.
    content = _beginnings(matrices[:: len(matrices) // _SAMPLED_TENSORS | 1])
    if adapter:
        own = dict(sorted(adapter_tensors(adapter).items()))
        scaling = [adapter.settings.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
        content += _beginnings(own.values()) + json.dumps([*own, *scaling]).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def _beginnings(tensors: Iterable[Stored]) -> bytes:
    found = []
    for tensor in tensors:
        with tensor.file.open("rb") as stream:
            stream.seek(tensor.start)
            found.append(stream.read(min(tensor.stop - tensor.start, _SAMPLED_BYTES)))
    return b"".join(found)
