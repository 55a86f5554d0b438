from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...common.errors import InputError
from ...configs import RunConfig
from ...configs.data import Source
from ..files import File
from ..readers import Record
from ..tokenizer import Tokenizer
from ..tokens import Ids

_FEW_RECORDS = 3
_FEW_SHARE = 0.05
_MOST_REASONS = 5


class Unusable(ValueError):
    """A sound record that can teach nothing. A few are dropped and counted by this message; many are an error."""

    def __init__(self, reason: str, way_out: str = "") -> None:
        super().__init__(f"{reason} ({way_out})" if way_out else reason)


def counted(counts: Counter[str], kind: str) -> dict[str, int]:
    """The counts under `KIND: NAME` by name, the largest first."""
    found = [
        (-n, key.removeprefix(f"{kind}: ")) for key, n in counts.items() if n and key.startswith(f"{kind}: ")
    ]
    return {name: -n for n, name in sorted(found)}


class Examples(ABC):
    """How a task's records are stored: as rows of `width` whole numbers. A row of zeros is padding."""

    dtype: type[np.unsignedinteger] = np.uint32
    packs = False
    """Whether `rows` puts several examples in one."""

    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        self.config, self.tokenizer = config, tokenizer

    @property
    @abstractmethod
    def width(self) -> int: ...

    @abstractmethod
    def encode(self, record: Record, source: Source, counts: Counter[str]) -> Iterable[Ids]:
        """A record's examples, none longer than `width`. A ValueError says what is wrong with it."""

    def settings(self) -> object:
        """Whatever else decides the rows, as JSON. If it changes, the cache is rebuilt."""
        return self.config.task.options

    def rows(self, examples: Sequence[Ids]) -> Iterator[Ids]:
        return (np.pad(example, (0, self.width - len(example))) for example in examples)

    def largest_token(self, example: Ids) -> int:
        return 0

    @classmethod
    def select(cls, files: list[File]) -> list[File]:
        return files

    def whole(self, file: File, record: Record, source: Source) -> Record:
        if file.format == "text":
            raise ValueError(
                f"task.name={self.config.task.name} reads records. Use JSON, CSV, Parquet or Arrow files, "
                "or set the source's `format`."
            )
        return record

    def report(self, counts: Counter[str]) -> str:
        """What became of a source's records. An InputError refuses the source as a whole."""
        length = f"data.seq_len={self.config.data.seq_len}"
        parts = [f"{counts['examples']:,} examples from {counts['records']:,} records"]
        if counts["truncated"]:
            parts.append(f"{counts['truncated']:,} truncated to {length}")
        if counts["dropped"]:
            parts.append(f"{counts['dropped']:,} dropped with no target within {length}")
        unusable, records = counted(counts, "unusable"), counts["records"]
        total, reasons = sum(unusable.values()), [*unusable.items()][:_MOST_REASONS]
        if others := total - sum(number for _, number in reasons):
            reasons.append(("other reasons", others))
        if total and (total == records or total > max(_FEW_RECORDS, _FEW_SHARE * records)):
            raise InputError(
                f"{total:,} of {records:,} records cannot be trained on, too many to pass over: "
                f"{', '.join(f'{number:,} for {reason}' for reason, number in reasons)}. Mend them, or remove them."
            )
        return ", ".join([*parts, *(f"{number:,} dropped for {reason}" for reason, number in reasons)])
