"""A file's tensors as arrays. Of one in FP8 or MXFP4, only the elements that are asked for are decoded."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ...common.errors import InputError
from ...common.paths import is_remote
from ...configs.hub.quantization import Quantization
from ...configs.hub.weight_files import Stored

FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_BYTES = np.arange(256, dtype=np.uint8)
_FP8 = {
    name: _BYTES.view(kind).astype(np.float32)
    for name, kind in {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2}.items()
}
_EXPONENTS = ("U8", "F8_E8M0")
_POWERS_OF_TWO = _BYTES.view(jnp.float8_e8m0fnu).astype(np.float32)
# A byte holds two values, the first in its low half.
_FP4_PAIRS = np.stack([_BYTES & 15, _BYTES >> 4], -1).view(jnp.float4_e2m1fn).astype(np.float32)
_MX_BLOCK = 32


class Fp8(NamedTuple):
    codes: Stored
    scales: Stored
    block: tuple[int, ...]
    """Along every dimension. The last block of each may be short."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def decode(self, box: Sequence[range]) -> np.ndarray:
        scales = _scales(self.scales).reshape(_grid(self.shape, self.block))
        for axis, (elements, side) in enumerate(zip(box, self.block, strict=True)):
            scales = scales.take(np.asarray(elements, int) // side, axis)
        values = _FP8[self.codes.dtype][mapped(self.codes)[tuple(map(_slice, box))]]
        return np.multiply(values, scales, out=values)


class Mxfp4(NamedTuple):
    """Stored as (experts, outputs, blocks of inputs), though the tensor is (experts, inputs, outputs)."""

    blocks: Stored
    scales: Stored

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, blocks = self.scales.shape
        return experts, blocks * _MX_BLOCK, outputs

    def decode(self, box: Sequence[range]) -> np.ndarray:
        experts, inputs, outputs = box
        first, last = inputs.start // _MX_BLOCK, math.ceil(inputs.stop / _MX_BLOCK)
        within = np.s_[inputs.start - first * _MX_BLOCK : inputs.stop - first * _MX_BLOCK : inputs.step]
        index = _slice(experts), _slice(outputs), slice(first, last)
        blocks, scales = mapped(self.blocks)[index], mapped(self.scales)[index]
        decoded = np.empty((len(experts), len(outputs), len(inputs)), jnp.bfloat16)  # It holds them exactly.
        for expert, codes, exponents in zip(decoded, blocks, scales, strict=True):
            values = _FP4_PAIRS.take(codes, 0) * _POWERS_OF_TWO[exponents][..., None, None]
            expert[...] = values.reshape(len(outputs), (last - first) * _MX_BLOCK)[:, within]
        return decoded.mT


type Quantized = Fp8 | Mxfp4


def with_scales(
    stored: dict[str, Stored], quantization: Quantization | None
) -> dict[str, Stored | Quantized]:
    """Each quantised tensor and its scales become one entry, under the name of the unquantised tensor."""
    tensors: dict[str, Stored | Quantized] = dict(stored)
    for name, codes in stored.items() if quantization else ():
        assert quantization
        if quantization.format == "fp8" and codes.dtype in _FP8:
            # Both are multiplied by, whatever the first one's name says.
            if scales := next((name + end for end in ("_scale_inv", "_scale") if name + end in stored), None):
                tensors[name] = _fp8(scales, codes, stored[scales], quantization.block)
                del tensors[scales]
        elif quantization.format == "mxfp4" and name.endswith("_blocks"):
            whole = name.removesuffix("_blocks")
            if (scales := f"{whole}_scales") in stored and whole not in stored:
                tensors[whole] = _mxfp4(scales, codes, stored[scales])
                del tensors[name], tensors[scales]
    return tensors


def mapped(stored: Stored) -> np.ndarray:
    """As bytes, unless it has one of the `FLOATS`."""
    dtype = FLOATS.get(stored.dtype, np.uint8)
    if not is_remote(stored.file):
        return np.memmap(stored.file, dtype, "r", stored.start, stored.shape)
    with stored.file.open("rb") as file:
        file.seek(stored.start)
        return np.frombuffer(file.read(stored.stop - stored.start), dtype).reshape(stored.shape)


def _fp8(name: str, codes: Stored, scales: Stored, stated: tuple[int, ...]) -> Fp8:
    shape, stack = codes.shape, (1,) * (len(codes.shape) - 2)
    # A scale for each block, each row, each matrix of a stack, or the whole.
    blocks = [(*stack, *stated), (*stack, 1, *shape[-1:]), (*stack, *shape[-2:]), shape]
    for block in blocks:
        fits = len(block) == len(shape) and _squeezed(_grid(shape, block)) == _squeezed(scales.shape)
        if fits and scales.dtype in (*FLOATS, *_EXPONENTS):
            return Fp8(codes, scales, block)
    raise _misfit(name, codes, scales)


def _mxfp4(name: str, blocks: Stored, scales: Stored) -> Mxfp4:
    fits = len(scales.shape) == 3 and blocks.shape == (*scales.shape, _MX_BLOCK // 2)
    if not (fits and blocks.dtype == "U8" and scales.dtype in _EXPONENTS):
        raise _misfit(name, blocks, scales)
    return Mxfp4(blocks, scales)


def _misfit(name: str, codes: Stored, scales: Stored) -> InputError:
    return InputError(
        f"{scales.file}: {name} is {scales.dtype} of shape {scales.shape}, which does not fit weights in "
        f"{codes.dtype} of shape {codes.shape}. Check quantization_config in config.json."
    )


def _scales(stored: Stored) -> np.ndarray:
    values = mapped(stored)
    return _POWERS_OF_TWO[values] if stored.dtype in _EXPONENTS else np.asarray(values, np.float32)


def _grid(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.ceil(n / side) for n, side in zip(shape, block, strict=True))


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [n for n in shape if n != 1]


def _slice(elements: range) -> slice:
    return slice(elements.start, elements.stop, elements.step)
