"""Which text a run reads, and how it is cut into batches."""

import contextlib
import itertools
import os
from typing import Any, Self

from pydantic import field_validator, model_validator

from ..common.errors import InputError
from ..common.paths import as_path
from ..common.plugins import check_choice, is_plugin_name
from .section import Count, NonNegative, Section, Size, Text

SYNTHETIC = "synthetic"
STANDARD_LIBRARY = "python-stdlib"
TOKEN_FORMATS = ("uint16", "uint32", "npy", "megatron")
FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "arrayrecord", *TOKEN_FORMATS)

type Ranges = tuple[tuple[int, int], ...]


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
    batch_size: Size = 8
    """Rows in a step, over all devices."""
    cache: Text | None = None
    """The folder for tokenised text, local, `gs://` or `s3://`. Defaults to `meshrun/tokens` in the user's cache."""
    skip_batches: tuple[tuple[Size, Size], ...] = ()
    """Ranges `[first, last]` of batches to leave out, counted from 1 as if none were. Rollbacks add to it."""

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
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len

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
