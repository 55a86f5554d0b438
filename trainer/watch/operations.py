"""Reads off a compiled step's text what each operation does, and for which part of the model."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

type Kind = Literal["compute", "memory", "communication"]

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.+?) ([a-z][\w-]*)\(")
_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.-]+) \(.*\{$")
_PRODUCT = re.compile(r"(ragged-|scaled-)?dot|convolution")
_PRODUCT_KERNEL = re.compile(r'custom_call_target="[^"]*(cublas|cudnn|gemm|matmul|triton|tpu_custom_call)')
_COLLECTIVE = re.compile(r"(ragged-)?all-|reduce-scatter|collective-|send|recv")
_CONTAINERS = ("while", "conditional", "call")  # Their time is that of the operations within them.
_SCOPES = re.compile(r"\b(embedding|norm|attention/mix|attention|mlp|experts|loss|optimizer)\b")


class Operation(NamedTuple):
    kind: Kind
    scope: str
    """The outermost of our named scopes."""
    label: str
    """The same for an operation's copies in all layers."""


def read_operations(text: str) -> dict[str, Operation]:
    """By name. XLA prints a computation before those that call it."""
    operations, inside, kinds = {}, {}, set()
    for line in text.splitlines():
        if computation := _COMPUTATION.match(line):
            kinds = inside[computation[1]] = set()
        elif (instruction := _INSTRUCTION.match(line)) and instruction[3] not in _CONTAINERS:
            name, result, opcode = instruction.groups()
            mine = set(_kinds(opcode, line))
            if called := re.search(r"calls=%?([\w.-]+)", line):
                mine |= inside.get(called[1], set())
            elif opcode in ("async-done", "async-update"):  # It waits for whatever its operand began.
                began = operations.get(line[instruction.end() :].partition(")")[0].rpartition("%")[2])
                mine |= {began.kind} if began else set()
            kinds |= mine
            kind = "compute" if "compute" in mine else "communication" if mine - {"memory"} else "memory"
            operations[name] = _described(kind, name, result, line)
    return operations


def _kinds(opcode: str, line: str) -> Iterator[Kind]:
    if _PRODUCT.fullmatch(opcode) or _PRODUCT_KERNEL.search(line):
        yield "compute"
    if _COLLECTIVE.match(opcode):
        yield "communication"


def _described(kind: Kind, name: str, result: str, line: str) -> Operation:
    origin = match[1] if (match := re.search(r'op_name="([^"]*)"', line)) else ""
    scope = match[1] if (match := _SCOPES.search(origin.rpartition("/")[0])) else "other"
    what = "product" if kind == "compute" else name.partition(".")[0]
    shape = match[0] if (match := re.search(r"\w+\[[\d,]*\]", result)) else ""
    return Operation(kind, scope, f"{what} {shape}" + ", backward" * ("transpose(" in origin))
