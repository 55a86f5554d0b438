"""A source's files, and their division into pieces that can be tokenised independently."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

PIECE_BYTES = 4 << 20
# Pieces grow with the corpus, to keep its index small, but only up to what a kill may lose.
_USUAL_PIECES, _LARGEST_PIECE = 4096, 256 << 20

_COMPRESSION = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_FORMAT_OF = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines", ".jl"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather"], "arrow"),
    **dict.fromkeys([".array_record", ".arrayrecord"], "arrayrecord"),
    **{".json": "json", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".npy": "npy"},
}


class File(NamedTuple):
    path: str
    size: int
    modified: str
    known_format: str | None = None
    """As the source states it, or as the first bytes have shown."""

    @property
    def compression(self) -> str | None:
        return _COMPRESSION.get(os.path.splitext(self.path)[1].lower())

    @property
    def suffix(self) -> str:
        """Without that of the compression, or a shard's number as in `.jsonl-00001-of-00008`."""
        name = os.path.splitext(self.path)[0] if self.compression else self.path
        return os.path.splitext(re.sub(r"-\d+-of-\d+$", "", name))[1].lower()

    @property
    def format(self) -> str:
        """`text` for whatever holds no records or tokens."""
        return self.known_format or _FORMAT_OF.get(self.suffix, "text")


class Span(NamedTuple):
    """A range of a file's bytes. Readers move both ends forward to where a record or a word ends."""

    file: File
    start: int
    stop: int

    def share_of(self, count: int) -> range:
        """The same share of the file's rows, or other parts, as it has of the bytes."""
        return range(self.start * count // self.file.size, self.stop * count // self.file.size)


type Piece = list[Span]


def plan_pieces(files: Sequence[File]) -> list[Piece]:
    """Splits large files and groups small ones. Every machine arrives at the same pieces."""
    total = sum(file.size for file in files)
    size = min(PIECE_BYTES * (1 + total // (PIECE_BYTES * _USUAL_PIECES)), _LARGEST_PIECE)
    pieces: list[Piece] = []
    filled = size
    for file in files:
        step = max(size, file.size) if file.compression else size  # A compressed file has one way in.
        for start in range(0, file.size, step):
            if filled >= size:
                pieces.append([])
                filled = 0
            stop = min(start + step, file.size)
            pieces[-1].append(Span(file, start, stop))
            filled += stop - start
    return pieces
