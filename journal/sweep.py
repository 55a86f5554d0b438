"""`sweep.json`: a sweep's runs and what has come of each, which marks the folder as a sweep's."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError

from ..common.errors import InputError
from ..common.paths import Path, as_path
from ..common.run_files import OF_A_SWEEP, SWEEP
from ..common.storage import fresh, write_json
from ..common.tables import Table
from ..configs.section import Section
from ..configs.sweeps.grid import as_text
from .folder import RunFolder
from .lines import Row

FORMAT = 1
DECIDE_THE_LOSS = ("data.tokenizer", "data.eval", "data.seq_len", "task.name", "eval.batches")
_LADDER_KEYS = ("model.layers", "scaling.budget", "run.tokens", "run.steps", "run.epochs")

type State = Literal["waiting", "running", "finished", "diverged", "out of memory"]


class Result(Section):
    model_config = ConfigDict(extra="ignore")

    name: str = Field(pattern=r"^\w[\w.-]*$")
    overrides: dict[str, Any]
    state: State = "waiting"
    loss: float | None = None
    reward: float | None = None
    rollbacks: int = 0
    cause: str | None = None

    @property
    def settled(self) -> bool:
        return self.state not in ("waiting", "running")


class Sweep(Section):
    model_config = ConfigDict(extra="ignore")

    format: int = FORMAT
    ladder: bool = False
    runs: list[Result] = Field(min_length=1)
    """In the grid's order."""

    @property
    def keys(self) -> list[str]:
        return [*self.runs[0].overrides]

    @property
    def measure(self) -> Literal["loss", "reward"]:
        """A policy gradient's loss stays near 0, however good the policy."""
        return "reward" if any(run.reward is not None for run in self.runs) else "loss"

    def ranked(self) -> list[Result]:
        measure = self.measure
        sign = -1 if measure == "reward" else 1
        scored = (run for run in self.runs if getattr(run, measure) is not None)
        best_first = sorted(scored, key=lambda run: sign * getattr(run, measure))
        return best_first + [run for run in self.runs if getattr(run, measure) is None]

    def with_result(self, result: Result) -> Self:
        return self.model_copy(
            update={"runs": [result if run.name == result.name else run for run in self.runs]}
        )

    def save(self, folder: RunFolder) -> None:
        folder.require_ours()
        write_json(folder.path / SWEEP, self.model_dump())

    def as_json(self, folder: Path) -> list[Row]:
        unused = {"name"} if self.measure == "reward" else {"name", "reward"}
        return [{"dir": str(folder / run.name)} | run.model_dump(exclude=unused) for run in self.ranked()]

    def table(self) -> Table:
        def cells(rank: int, run: Result) -> list[str]:
            score, values = getattr(run, self.measure), (run.overrides.get(key) for key in self.keys)
            place, shown = ("", run.state) if score is None else (str(rank), f"{score:.4f}")
            return [
                place,
                *map(as_text, values),
                shown,
                *([str(run.rollbacks)] if rolled_back else []),
                run.name,
            ]

        rolled_back = any(run.rollbacks for run in self.runs)
        header = ["rank", *self.keys, self.measure, *(["rollbacks"] if rolled_back else []), "run"]
        return Table(header, [cells(rank, run) for rank, run in enumerate(self.ranked(), 1)])

    def warnings(self) -> Iterator[str]:
        best = self.ranked()[0]
        if best.state != "finished":
            yield "No run has finished, so there is no best. Try lower rates, or less memory."
            return
        for key in self.keys:
            values, value = [run.overrides[key] for run in self.runs], best.overrides[key]
            if key in DECIDE_THE_LOSS and self.measure == "loss":
                yield f"Losses with different values of {key} measure different things."
            elif key != "run.seed" and not (self.ladder and key in _LADDER_KEYS) and are_numbers(values):
                lowest, highest = value == min(values), value == max(values)
                if lowest != highest and value != 0:  # Nothing lies below 0.
                    yield (
                        f"The best {key}, {as_text(value)}, is on the edge of the grid. Add "
                        f"{'lower' if lowest else 'higher'} values: the same command trains only those."
                    )
        if best.rollbacks:
            yield "The best run was rolled back after a loss spike and left out batches, so it is barely stable."


def are_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


def final(rows: Sequence[Row], metric: str) -> float | None:
    """The last evaluation's, or else the mean over the last tenth of the steps. None if that is not finite."""
    if evaluated := [row[f"eval_{metric}"] for row in rows if f"eval_{metric}" in row]:
        return evaluated[-1]
    first, last = (rows[0]["step"], rows[-1]["step"]) if rows else (0, 0)
    values = [row.get(metric) for row in rows if row["step"] >= last - (last - first) / 10]
    return fmean(finite) if (finite := [value for value in values if value is not None]) else None


def read_sweep(folder: Path) -> Sweep | None:
    if not (path := fresh(folder / SWEEP)).exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != FORMAT and "runs" in record:
            raise InputError(f"{path} has format {record['format']!r:.20}, not {FORMAT}. Upgrade meshrun.")
        return Sweep.model_validate(record)
    except InputError:
        raise
    except (ValidationError, ValueError, TypeError, KeyError, IsADirectoryError, RecursionError):
        return None


def runs_in(folder: str) -> list[str]:
    """Those of a sweep that have begun, best first. Any other folder stands for itself."""
    runs = []
    with contextlib.suppress(Exception):  # Reading it as a run will tell what is wrong.
        sweep = read_sweep(path := as_path(folder))
        runs = [path / run.name for run in sweep.ranked()] if sweep else []
    return [str(run) for run in runs if RunFolder(run).holds_run()] or [folder]


def check_may_sweep(folder: RunFolder) -> None:
    if folder.holds_run():
        raise InputError(f"run.dir: {folder.path} holds a single run. Give the sweep a folder of its own.")
    folder.check_not_foreign()
    if not read_sweep(folder.path) and (
        clash := next((n for n in OF_A_SWEEP if (folder.path / n).exists()), None)
    ):
        raise InputError(
            f"run.dir: {folder.path} holds {clash}, which is no sweep's, and would be overwritten. "
            "Set run.dir to a new folder."
        )


def check_is_no_sweep(folder: RunFolder) -> None:
    if not folder.holds_run() and read_sweep(folder.path):
        raise InputError(
            f"run.dir: {folder.path} holds a sweep. Resume it with its --over or --ladder, or set another run.dir."
        )
