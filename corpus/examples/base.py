from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...configs import RunConfig
from ...configs.data import Source
from ..files import File
from ..readers import Record
from ..tokenizer import Tokenizer
from ..tokens import Ids


class Unusable(ValueError):
    """A sound record that can teach nothing. A few are dropped and counted by this message; many are an error."""


class Examples(ABC):
    """How a task's records are stored: as rows of `width` whole numbers. A row of zeros is padding."""

    dtype: type[np.unsignedinteger] = np.uint32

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
                f"task.name={self.config.task.name} reads records. Use .jsonl or .parquet files."
            )
        return record

    def report(self, counts: Counter[str]) -> str:
        length = f"data.seq_len={self.config.data.seq_len}"
        parts = [f"{counts['examples']:,} examples from {counts['records']:,} records"]
        if counts["truncated"]:
            parts.append(f"{counts['truncated']:,} truncated to {length}")
        if counts["dropped"]:
            parts.append(f"{counts['dropped']:,} dropped with no target within {length}")
        return ", ".join(parts)
