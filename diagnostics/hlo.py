"""Parses the text of a compiled program, with the notes of `runtime/annotations.py`."""

import json
import math
import operator
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.+?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(([a-z]+)(\d*)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"\b(?:calls|condition|body|to_apply|\w+_computations?)=(\{.*?\}|[^\s,]+)")
_CALLERS = ("while", "conditional", "call", "fusion", "async-start")
_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "LT": operator.lt, "LE": operator.le}
_MOST_TRIPS = 100_000


class Shape(NamedTuple):
    text: str
    dtype: str
    bits: int
    sides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.sides)


class Instruction(NamedTuple):
    name: str
    results: list[Shape]
    opcode: str
    operands: list["Instruction"]
    attributes: str
    called: list[list["Instruction"]]
    literal: str
    """What stands between its brackets."""

    @property
    def origin(self) -> str:
        """The named scopes and the JAX primitive that it came from."""
        return self.find(r'op_name="([^"]*)"') or ""

    def find(self, pattern: str) -> str | None:
        return match[1] if (match := re.search(pattern, self.attributes)) else None

    def stated_flops(self) -> float | None:
        stated = re.findall(r"flops(\w*)=(\d+)", self.origin)
        names = self.name + re.sub(r"flops\w*=\d+", "", self.origin)
        return next((float(flops) for kernel, flops in reversed(stated) if kernel in names), None)

    def trips(self) -> float:
        if self.opcode != "while":
            return 1
        stated = re.search(r"trips=([\d.]+)\)*/while$", self.origin)
        if known := stated[1] if stated else self.find(r"known_trip_count\W+n\W+(\d+)"):
            return float(known)
        try:
            return _count_trips(self)
        except (LookupError, ValueError):  # It depends on the data.
            return 1


type Computation = list[Instruction]


def parse(text: str) -> Computation:
    """The entry. XLA prints a computation before its callers, and once scheduled, in the order that it runs."""
    computations: dict[str, Computation] = {}
    entry, current, known = [], [], {}
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            current, known = computations.setdefault(header[2], []), {}
            entry = current if header[1] else entry
        elif match := _INSTRUCTION.match(line):
            name, result, opcode, operands, attributes = match.groups()
            called = " ".join(_CALLED.findall(attributes)) if opcode in _CALLERS else ""
            known[name] = Instruction(
                name,
                [
                    Shape(a[0], a[1], int(a[3] or 8), tuple(json.loads(f"[{a[4]}]")))
                    for a in _ARRAY.finditer(result)
                ],
                opcode,
                [known[each] for each in re.findall(r"[\w.-]+", operands) if each in known],
                attributes,
                [computations[each] for each in re.findall(r"[\w.-]+", called)],
                operands,
            )
            current.append(known[name])
    return entry


def walk(computation: Computation, times: float = 1) -> Iterator[tuple[Instruction, float]]:
    """Every instruction within it, and how often that runs. Each branch of a conditional counts."""
    for instruction in computation:
        yield instruction, times
        trips = instruction.trips()
        for inner in instruction.called:
            yield from walk(inner, times * trips)


def _count_trips(loop: Instruction) -> int:
    """XLA forgets the count of a loop that it has pipelined, so this runs its counter."""
    index, (condition, body) = int(loop.find(r"tuple_index\W+(\d+)") or 0), loop.called
    counter = _value(loop.operands[0].operands[index], [])
    for trips in range(_MOST_TRIPS):
        if not _value(condition[-1], [{index: counter}]):
            return trips
        counter = _value(body[-1].operands[index], [{index: counter}])
    raise ValueError(loop.name)


def _value(instruction: Instruction, parameters: list[Any]) -> Any:
    """Of a whole number that constants and the parameters decide."""
    if instruction.results[0].sides and instruction.opcode != "parameter":
        raise ValueError(instruction.name)
    values = [_value(each, parameters) for each in instruction.operands]
    match instruction.opcode:
        case "constant":
            return int(instruction.literal)
        case "parameter":
            return parameters[int(instruction.literal)]
        case "get-tuple-element":
            return values[0][int(instruction.find(r"index=(\d+)") or 0)]
        case "copy" | "bitcast":
            return values[0]
        case "fusion":
            return _value(instruction.called[0][-1], values)
        case opcode:
            return _ARITHMETIC[instruction.find(r"direction=(\w+)") or opcode](*values)
