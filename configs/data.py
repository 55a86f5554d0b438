"""Which text a run reads, and how it is cut into batches."""

import contextlib
import itertools
import math
import os
from typing import Any, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from ..common.errors import InputError
from ..common.paths import as_path
from ..common.plugins import check_choice, is_plugin_name
from .run import MOST_STEPS
from .section import Count, NonNegative, Section, Size, Text

SYNTHETIC = "synthetic"
STANDARD_LIBRARY = "python-stdlib"
TOKEN_FORMATS = ("uint16", "uint32", "npy", "megatron")
FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "arrayrecord", *TOKEN_FORMATS)

type Ranges = tuple[tuple[int, int], ...]


class Stretch(NamedTuple):
    """Steps in a row whose batches have one shape: from `start` steps done until `stop` are."""

    start: Count
    stop: Size
    batch_size: Size
    seq_len: Size

    @property
    def rows(self) -> int:
        return (self.stop - self.start) * self.batch_size

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len


class Source(Section):
    """An item of `data.train` or `data.eval`. A bare path stands for `{path: ...}`."""

    path: Text
    """A file, a folder or a glob, local, `gs://`, `s3://` or `hf://datasets/`; a finished cache; `module:name` for a
    Grain source; `synthetic` for random tokens; or `python-stdlib`."""
    name: Text | None = None
    """Its label in metrics and in `data show`. Defaults to the path."""
    weight: dict[Count, NonNegative] = {0: 1.0}  # noqa: RUF012
    """Its share of the training rows, relative to the other sources. `{0: 1, 5000: 3}` changes the share
    once 5,000 steps are done."""
    field: Text = "text"
    """The key or column that holds the text; `doc.text` is a nested one. For images it defaults to `image`."""
    label_field: Text = "label"
    """The one that holds the class."""
    columns: dict[Text, Text] = {}  # noqa: RUF012
    """Where the fields that the task reads are in these records, as in `{prompt: question, completion: answer}`."""
    format: Text | None = None
    """One of the [formats](data.md#formats), or `module:name` for a reader of your own. By default each file's name and
    first bytes tell."""

    @field_validator("format")
    @classmethod
    def _known_format(cls, name: str | None) -> str | None:
        return name and check_choice(name, FORMATS)

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @field_validator("weight", mode="before")
    @classmethod
    def _constant_weight(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {0: value}

    @property
    def label(self) -> str:
        return self.name or self.path

    def weight_after(self, steps_done: int) -> float:
        begun = [start for start in self.weight if start <= steps_done]
        return self.weight[max(begun)] if begun else 0.0

    @property
    def is_plugin(self) -> bool:
        return is_plugin_name(self.path) and not os.path.exists(self.path)

    def anchored(self) -> Self:
        if self.path in (SYNTHETIC, STANDARD_LIBRARY) or self.is_plugin:
            return self
        return self.model_copy(update={"path": str(as_path(self.path))})


class DataConfig(Section):
    """The corpus and the shape of a batch."""

    train: str | tuple[Source, ...] | None = None
    """A source's path, or a list of weighted sources."""
    eval: float | str | tuple[Source, ...] | None = None
    """A source's path; a list of sources or a `{name: path}` mapping, each evaluated on its own; or a
    fraction to hold out from the end of each training source."""
    tokenizer: Text = "bytes"
    """`bytes`, `chars`, a `tokenizer.json` or its folder, or a Hugging Face name."""
    eos_token: Text | None = None
    """The token that ends a document, for a tokenizer that doesn't say."""
    chat_template: Text | None = None
    """A Jinja file, in place of the tokenizer's own chat template."""
    seq_len: Size = 256
    """Tokens in a row."""
    batch_size: Size | dict[Count, Size] = 8
    """Rows in a step, over all devices. `{0: 8, 1000: 16}` [changes the size](training.md#a-batch-that-grows) once
    1,000 steps are done."""
    cache: Text | None = None
    """The folder for tokenised text, local, `gs://` or `s3://`. Defaults to `meshrun/tokens` in the user's cache."""
    skip_batches: tuple[tuple[Size, Size], ...] = ()
    """Ranges `[first, last]` of batches to leave out, counted from 1 as if none were. Rollbacks add to it."""
    before_branch: tuple[Stretch, ...] = Field(default=(), exclude_if=lambda stretches: not stretches)
    """meshrun fills it in, for a [branch](training.md#branching) that changes `batch_size` or `seq_len`: the parent's
    steps, as `[start, stop, batch_size, seq_len]`."""

    @field_validator("batch_size")
    @classmethod
    def _from_the_start(cls, sizes: int | dict[int, int]) -> int | dict[int, int]:
        if isinstance(sizes, int):
            return sizes
        if 0 not in sizes:
            raise ValueError("a schedule needs a size from step 0. Write it whole, as in {0: 8, 1000: 16}")
        return dict(sorted(sizes.items())) if len({*sizes.values()}) > 1 else sizes[0]

    @field_validator("skip_batches")
    @classmethod
    def _ordered_ranges(cls, ranges: Ranges) -> Ranges:
        if any(first > last for first, last in ranges):
            raise ValueError("a range is [first, last], with the smaller number first")
        return _merged(ranges)

    @field_validator("train", mode="before")
    @classmethod
    def _one_source(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) else value

    @field_validator("eval", mode="before")
    @classmethod
    def _fraction_or_sets(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return [value] if "path" in value else [{"name": k, "path": v} for k, v in value.items()]
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                value = float(value)
        if isinstance(value, int | float) and not 0 < value < 1:
            raise ValueError(f"a held-out fraction lies between 0 and 1, not at {value}; null holds out none")
        return value

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        for key, value in (("train", self.train), ("eval", self.eval)):
            if value in ("", ()):
                raise ValueError(f"data.{key} is empty. Name a file, a folder or a glob")
            labels = [source.label for source in _sources(value)]
            if len(set(labels)) < len(labels):
                raise ValueError(f"data.{key} lists a source twice. Give each its own `name`")
        for start, weights in self.phases():
            if weights and not any(weights):
                raise ValueError(f"every weight in data.train is 0 after step {start}. Raise one of them")
        return self

    def require_train(self) -> None:
        if not self.train_sources:
            raise InputError(
                "data.train is not set. Name a file, a folder or a glob: data.train=corpus/*.jsonl"
            )

    @property
    def train_sources(self) -> tuple[Source, ...]:
        return _sources(self.train)

    @property
    def eval_sources(self) -> tuple[Source, ...]:
        return _sources(self.eval)

    @property
    def held_out(self) -> float:
        return self.eval if isinstance(self.eval, float) else 0.0

    @property
    def batch_schedule(self) -> dict[int, int]:
        """`batch_size`, by the steps done when each size starts."""
        return self.batch_size if isinstance(self.batch_size, dict) else {0: self.batch_size}

    @property
    def largest_batch(self) -> int:
        return max(self.batch_schedule.values())

    @property
    def common_batch(self) -> int:
        """What divides this divides every size."""
        return math.gcd(*self.batch_schedule.values())

    @property
    def tokens_per_step(self) -> int:
        """Of the largest batch."""
        return self.largest_batch * self.seq_len

    def stretches(self, start: int = 0, stop: int = MOST_STEPS) -> list[Stretch]:
        """The shapes of the batches from `start` steps done until `stop` are, a branch's parent's included."""
        sizes, branch = self.batch_schedule, self.branch_step
        ends = [*sizes, stop][1:]
        own = (
            Stretch(max(at, branch), end, sizes[at], self.seq_len)
            for at, end in zip(sizes, ends, strict=True)
        )
        found: list[Stretch] = []
        for each in (*self.before_branch, *own):
            first, last = max(each.start, start), min(each.stop, stop)
            if first < last:
                first = found.pop().start if found and found[-1][2:] == each[2:] else first
                found.append(each._replace(start=first, stop=last))
        return found

    @property
    def branch_step(self) -> int:
        """The last one of `before_branch`."""
        return self.before_branch[-1].stop if self.before_branch else 0

    def sizes_until(self, step: int) -> list[int]:
        """Those of the run's own batches, the largest first."""
        return sorted({each.batch_size for each in self.stretches(self.branch_step, step)}, reverse=True)

    def batch_size_at(self, step: int) -> int:
        """Counted from 1."""
        return self.stretches(step - 1, step)[0].batch_size

    def rows_until(self, step: int) -> int:
        """Those that steps 1 to `step` train on."""
        return sum(each.rows for each in self.stretches(0, step))

    def tokens_until(self, step: int) -> int:
        return sum(each.rows * each.seq_len for each in self.stretches(0, step))

    def steps_for(self, tokens: int) -> int:
        """The fewest that train on so many."""
        stretches = self.stretches()
        for each in stretches[:-1]:
            if tokens <= each.rows * each.seq_len:
                return each.start - (-tokens // each.tokens_per_step)
            tokens -= each.rows * each.seq_len
        return stretches[-1].start - (-tokens // stretches[-1].tokens_per_step)

    def jumps(self) -> list[int]:
        """The steps done at which the loss has a reason to rise: other sources, another length, or more noise."""
        shapes = itertools.pairwise(self.stretches())
        harder = (b.start for a, b in shapes if b.batch_size < a.batch_size or b.seq_len != a.seq_len)
        return sorted({*harder, *(start for start, _ in self.phases())})

    def phases(self) -> list[tuple[int, tuple[float, ...]]]:
        """Each stretch of constant weights: the steps done when it starts, and a weight for each source."""
        sources = self.train_sources
        starts = sorted({0}.union(*(source.weight for source in sources)))
        phases = [(start, tuple(source.weight_after(start) for source in sources)) for start in starts]
        return [next(same) for _, same in itertools.groupby(phases, key=lambda phase: phase[1])]

    def batch_at(self, step: int) -> int:
        """The batch that a step trains on, both counted from 1."""
        for first, last in self.skip_batches:
            if first <= step:
                step += last - first + 1
        return step

    def first_row(self, step: int) -> int:
        """Of that step's batch. One that is left out has the size of the step that would have met it."""
        row, skipped = self.rows_until(step - 1), 0
        for first, last in self.skipped_until(step):
            row += (last - first + 1) * self.batch_size_at(first - skipped)
            skipped += last - first + 1
        return row

    def batches_of(self, first: int, last: int) -> tuple[int, int]:
        """The range for `skip_batches` that leaves out the rows of these steps."""
        rows = self.first_row(last) + self.batch_size_at(last) - self.first_row(first)
        return self.batch_at(first), self.batch_at(first) - (-rows // self.batch_size_at(first)) - 1

    def in_groups_of(self, rows: int) -> Self:
        """With every batch size counting such groups."""
        sizes = {start: size // rows for start, size in self.batch_schedule.items()}
        before = tuple(each._replace(batch_size=each.batch_size // rows) for each in self.before_branch)
        return self.model_copy(
            update={"batch_size": sizes if len(sizes) > 1 else sizes[0], "before_branch": before}
        )

    def skipped_until(self, step: int) -> Ranges:
        return tuple(each for each in self.skip_batches if each[0] < self.batch_at(step))

    def skipping(self, ranges: Ranges) -> Self:
        return self.model_copy(update={"skip_batches": _merged(self.skip_batches + ranges)})

    def anchored(self) -> Self:
        """With absolute paths, so that a stored config means the same from any working directory."""

        def anchor(value: Any) -> Any:
            if isinstance(value, str):
                return Source(path=value).anchored().path
            return tuple(source.anchored() for source in value) if isinstance(value, tuple) else value

        paths = {
            key: str(as_path(path)) for key in ("cache", "chat_template") if (path := getattr(self, key))
        }
        return self.model_copy(update={"train": anchor(self.train), "eval": anchor(self.eval), **paths})


def _sources(value: float | str | tuple[Source, ...] | None) -> tuple[Source, ...]:
    if isinstance(value, str):
        return (Source(path=value),)
    return value if isinstance(value, tuple) else ()


def _merged(ranges: Ranges) -> Ranges:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            first, last = merged[-1][0], max(merged.pop()[1], last)
        merged.append((first, last))
    return tuple(merged)
