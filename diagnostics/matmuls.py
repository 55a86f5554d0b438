"""Reads the matmuls off a compiled program, with their FLOPs and types."""

import json
import math
import re
from collections import Counter
from typing import NamedTuple

from .hlo import Computation, Instruction, walk

_KERNELS = re.compile(r"triton|mosaic|tpu_custom_call|cudnn")


class Matmul(NamedTuple):
    operands: tuple[str, ...]
    """Such as `bf16[4096,1024]`."""
    origin: str

    @property
    def in_float32(self) -> bool:
        return any(operand.startswith("f32") for operand in self.operands)


def find_matmuls(entry: Computation) -> Counter[Matmul]:
    """The FLOPs of each on one device in a step."""
    found: Counter[Matmul] = Counter()
    for instruction, times in walk(entry):
        if flops := round(times * flops_of(instruction)):
            # A kernel's operands include its bookkeeping, and don't tell what it multiplies.
            operands = [] if _is_kernel(instruction) else instruction.operands[:2]
            found[Matmul(tuple(each.results[0].text for each in operands), instruction.origin)] += flops
    return found


def flops_of(instruction: Instruction) -> float:
    if _is_kernel(instruction):
        return instruction.stated_flops() or 0
    if instruction.opcode == "convolution":  # Which is how a TPU's compiler spells a matmul.
        return 2 * instruction.results[0].size * _convolved(instruction)
    if instruction.opcode == "dot" or instruction.find(r'custom_call_target="(__cublas)'):
        listed = instruction.find(r"lhs_contracting_dim\w+\W*?[{\[](.*?)[}\]]") or ""
        sides = instruction.operands[0].results[0].sides
        return 2 * instruction.results[0].size * math.prod(sides[int(n)] for n in re.findall(r"\d+", listed))
    return 0


def _is_kernel(instruction: Instruction) -> bool:
    target = instruction.find(r'custom_call_target="([^"]*)"') if instruction.opcode == "custom-call" else ""
    return instruction.opcode == "ragged-dot" or bool(_KERNELS.search(target or ""))


def _convolved(instruction: Instruction) -> float:
    """Multiplications for each element of the result. A batched matmul is a window that meets mostly padding."""
    labels = (instruction.find(r"dim_labels=(\w+)-") or "").split("_")
    image, kernel = (
        dict(zip(letters, operand.results[0].sides, strict=True))
        for letters, operand in zip(labels, instruction.operands, strict=True)
    )
    dilations = json.loads(f"[{(instruction.find(r'lhs_dilate=([\dx]+)') or '').replace('x', ',')}]")
    spatial = sorted(letter for letter in kernel if letter.isdigit())
    met = (
        min(image[letter], math.ceil(kernel[letter] / dilation))
        for letter, dilation in zip(spatial, dilations or [1] * len(spatial), strict=True)
    )
    return kernel["i"] * math.prod(met)
