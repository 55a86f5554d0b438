"""What `debug` has found, in words and as JSON."""

import dataclasses
import linecache
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from .interpreter import Frame, Origin

type Phase = Literal["forward", "backward", "update", "weights"]

_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "update": "the update"}
_VALUES = {"nan": "a NaN", "inf": "an infinity", "-inf": "a negative infinity"}


@dataclass(frozen=True)
class Finding:
    step: int
    phase: Phase | None = None
    """None if the step is finite."""
    loss: float | None = None
    grad_norm: float | None = None
    weight: str | None = None
    """The first array that is not finite: before the step, or after its update."""
    layer: int | None = None
    origin: Origin | None = None
    made_at: int | None = None
    """The earlier step whose update left the `weight` so. The origin is then that step's."""
    notes: tuple[str, ...] = ()

    def noting(self, *notes: str) -> "Finding":
        return dataclasses.replace(self, notes=self.notes + notes)

    def to_json(self) -> dict[str, Any]:
        frames = self._frames()
        figures = {"loss": self.loss, "grad_norm": self.grad_norm}
        return {
            "step": self.step,
            "finite": self.phase is None,
            "phase": self.phase,
            "layer": self.layer,
            "weight": self.weight,
            "made_at": self.made_at,
            "operation": self.origin and self.origin.operation,
            "value": self.origin and self.origin.value,
            **(_place(frames[0][1]) if frames else dict.fromkeys(["file", "line", "function", "source"])),
            "related": [{"relation": relation} | _place(frame) for relation, frame in frames[1:]],
            **{name: x if x is not None and math.isfinite(x) else None for name, x in figures.items()},
            "notes": [*self.notes],
        }

    def __str__(self) -> str:
        return "\n".join([*self._lines(), *self.notes])

    def _lines(self) -> Iterator[str]:
        layer = "" if self.layer is None else f" in layer {self.layer}"
        figures = f"loss {self.loss:.6g}, gradient norm {self.grad_norm:.6g}" if self.loss is not None else ""
        if self.phase is None:
            yield f"Step {self.step} is finite: {figures}."
        elif self.phase == "weights":
            source = (
                f"The update of step {self.made_at} made it so." if self.made_at else "The run began with it."
            )
            yield f"Before step {self.step}, {self.weight}{layer} is already not finite. {source}"
        elif self.phase == "update":
            yield f"Step {self.step} leaves {self.weight}{layer} not finite, from {figures}."
        else:
            yield f"Step {self.step} is not finite: {figures}."
        if not self.origin:
            return
        where = _PHASES.get(self.phase or "", "that update") + (layer if not self.weight else "")
        what = "the derivative of this line" if self.phase == "backward" else "this line"
        yield f"In {where}, {what} makes {_VALUES[self.origin.value]} ({self.origin.operation}):"
        for relation, frame in self._frames():
            yield f"  {relation} {frame.file}:{frame.line}, in {frame.function}"
            yield f"    {_place(frame)['source']}"

    def _frames(self) -> list[tuple[str, Frame]]:
        """The operation's line, the user's line that led to it, and that of a mask which it took in."""
        if not (self.origin and self.origin.frames):
            return []
        first, mask = self.origin.frames[0], self.origin.mask
        callers = [("called from", frame) for frame in self.origin.frames if frame.own and not first.own]
        masks = [("with the -inf from", frame) for frame in mask.frames[:1] if frame != first] if mask else []
        return [("at", first), *callers[:1], *masks]


def _place(frame: Frame) -> dict[str, Any]:
    source = linecache.getline(frame.file, frame.line).strip()
    return {"file": frame.file, "line": frame.line, "function": frame.function, "source": source}
