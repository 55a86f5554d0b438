"""Finds a source's files, and divides them into pieces that can be tokenised independently."""

import glob
import os
import re
import sysconfig
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..common.errors import InputError
from ..common.paths import Path, as_path, is_remote
from ..common.run_files import without_run_files
from ..configs.data import STANDARD_LIBRARY
from .remote import match_remote

PIECE_BYTES = 4 << 20
MAX_PIECES = 4096  # Beyond this, pieces grow instead: the index that every start reads stays small.

_COMPRESSION = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_BESIDE_SHARDS = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_infos?\.json|_[a-z_]+", re.I)


class File(NamedTuple):
    path: str
    size: int
    modified: str

    @property
    def compression(self) -> str | None:
        return _COMPRESSION.get(os.path.splitext(self.path)[1].lower())

    @property
    def format(self) -> Literal["text", "jsonl", "parquet"]:
        name = self.path.lower()
        if name.endswith(".parquet"):
            return "parquet"
        name = os.path.splitext(name)[0] if self.compression else name
        return "jsonl" if name.endswith((".jsonl", ".json", ".ndjson")) else "text"


class Span(NamedTuple):
    """A range of a file's bytes. Readers move both ends forward to where a record or a word ends."""

    file: File
    start: int
    stop: int


type Piece = list[Span]


def find_files(path: str, key: str, cache: Path) -> list[File]:
    """The files that a source's path stands for, sorted. `key` is the config key to blame."""
    if path == STANDARD_LIBRARY:
        modules = _match_local(os.path.join(glob.escape(sysconfig.get_path("stdlib")), "*.py"))
        return sorted(file for file in modules if not re.search(r"/(_sysconfig|sitecustom)[^/]*$", file.path))
    path = str(as_path(path))
    try:
        files = sorted(set(map(File._make, match_remote(path)) if is_remote(path) else _match_local(path)))
    except OSError as error:
        raise InputError(f"{key}: cannot list {path}: {error}. Check the path and its permissions.") from None
    cached = re.compile(re.escape(str(cache)) + r"/v\d+-[0-9a-f]{32}/")  # It may lie in the source's folder.
    wanted = set(without_run_files([file.path for file in files if not cached.match(file.path)]))
    files = [file for file in files if file.path in wanted or file.path == path]
    if not files:
        raise InputError(f"{key}: no file matches {path}. Name an existing file, a folder or a glob.")
    if any(file.format != "text" for file in files):
        shards = [file for file in files if not _BESIDE_SHARDS.fullmatch(os.path.basename(file.path))]
        return shards or files
    return files


def _match_local(pattern: str) -> list[File]:
    files = []
    for match in [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True):
        inside = os.path.join(glob.escape(match), "**")
        for path in glob.glob(inside, recursive=True) if os.path.isdir(match) else [match]:
            stat = os.stat(path)  # Raises for a broken link, which would otherwise drop a shard unnoticed.
            if os.path.isfile(path):
                files.append(File(path, stat.st_size, str(stat.st_mtime_ns)))
    return files


def plan_pieces(files: Sequence[File]) -> list[Piece]:
    """Splits large files and groups small ones. Every machine arrives at the same pieces."""
    size = PIECE_BYTES * (1 + sum(file.size for file in files) // (PIECE_BYTES * MAX_PIECES))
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
