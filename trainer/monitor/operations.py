"""Reads off a compiled step's text what each operation does, and for which part of the model."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

type Kind = Literal["compute", "memory", "communication"]

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.+?) ([a-z][\w-]*)\(")
_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.-]+) \(.*\{$")
_MATMUL = re.compile(r"(ragged-|scaled-)?dot|convolution")
_MATMUL_KERNEL = re.compile(
    r'custom_call_target="[^"]*(cublas|cudnn|gemm|matmul|triton|mosaic|tpu_custom_call)'
)
_COLLECTIVE = re.compile(r"(ragged-)?all-|reduce-scatter|collective-|send|recv")
_CONTAINERS = ("while", "conditional", "call")  # Their time is that of the operations within them.
_SCOPES = re.compile(r"\b(embedding|norm|attention/mix|attention|mlp|experts|loss|optimizer)\b")
_ARRAY = re.compile(r"\w+\[([\d,]*)\]")
# With fewer multiplications for each element that it moves, a matmul waits for memory on any chip.
_LEAST_REUSE = 16


class Operation(NamedTuple):
    kind: Kind
    scope: str
    """The outermost of our named scopes."""
    label: str
    """The same for an operation's copies in all layers."""


def read_operations(text: str) -> dict[str, Operation]:
    """By name. XLA prints a computation before those that call it, and an operand before its users."""
    operations, sizes, holds, computation = {}, {}, defaultdict(set), ""
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            computation = header[1]
        elif (instruction := _INSTRUCTION.match(line)) and instruction[3] not in _CONTAINERS:
            name, result, opcode = instruction.groups()
            operands = re.findall(r"%([\w.-]+)", line[instruction.end() :].partition(")")[0])
            array = _ARRAY.search(result)
            sizes[name] = array and math.prod(int(side) for side in array[1].split(",") if side)
            mine = holds[name] = set(_features(opcode, line, [*map(sizes.get, [name, *operands])]))
            if called := re.search(r"calls=%?([\w.-]+)", line):
                mine |= holds[called[1]]
            elif opcode in ("async-done", "async-update"):  # It waits for whatever its operand began.
                mine.update(*(holds[operand] for operand in operands))
            holds[computation] |= mine
            operations[name] = _described(mine, name, array[0] if array else "", line)
    return operations


def _features(opcode: str, line: str, sizes: list[Any]) -> Iterator[str]:
    """`sizes` counts the elements of the result and of the operands, where they are known."""
    if _MATMUL.fullmatch(opcode) or _MATMUL_KERNEL.search(line):
        yield "matmul"
        # For matrices, that root is the number of multiplications.
        if not (len(sizes) == 3 and all(sizes) and math.sqrt(math.prod(sizes)) < _LEAST_REUSE * sum(sizes)):
            yield "compute"
    if _COLLECTIVE.match(opcode):
        yield "communication"


def _described(features: set[str], name: str, shape: str, line: str) -> Operation:
    kind = (
        "compute" if "compute" in features else "communication" if "communication" in features else "memory"
    )
    origin = match[1] if (match := re.search(r'op_name="([^"]*)"', line)) else ""
    scope = match[1] if (match := _SCOPES.search(origin.rpartition("/")[0])) else "other"
    what = "matmul" if "matmul" in features else name.partition(".")[0]
    return Operation(
        kind, scope, f"{what} {shape}, backward" if "transpose(" in origin else f"{what} {shape}"
    )
