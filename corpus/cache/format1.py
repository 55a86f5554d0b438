"""Reads caches of format 1, and finds the one that the first release made of a source."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorstore as ts

from ...common.errors import InputError
from ...common.paths import Path, as_path, is_remote
from ...configs.data import STANDARD_LIBRARY, Source
from ..examples.base import Examples
from ..examples.labelled import IMAGE_SUFFIXES, Images
from ..files import File
from ..formats.content import opened
from ..listing import local_file, standard_library
from ..remote import match_remote
from ..tokenizer import Tokenizer
from ..tokens import Ids, Tokens, digest_of
from .packs import INDEX
from .store import Store

_RECORDS = re.compile(r".*\.(parquet|(jsonl|json|ndjson)(\.(gz|zst|zstd))?)", re.IGNORECASE)
_BESIDE_SHARDS = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_infos?\.json|_[a-z_]+", re.IGNORECASE
)
_MOST_TEXTS_CHECKED = 256


class Format1Tokens(Tokens):
    """The rows of a Zarr array, end to end."""

    largest = 0

    def __init__(self, store: Store, index: dict[str, Any]) -> None:
        self.store, self.digest, self.counts = store, index["digest"], Counter[str](index.get("counts"))
        self._starts = np.cumsum([0, *index["tokens"]])
        spec = {"driver": "zarr3", "kvstore": store.spec, "path": "tokens", "recheck_cached_data": False}
        # A lost chunk must not read as zeros. The pool keeps shards' indices, which halves the requests.
        spec |= {"fill_missing_data_reads": False, "context": {"cache_pool": {"total_bytes_limit": 32 << 20}}}
        with store.blamed("read"):
            self._array: Any = ts.open(spec, open=True).result() if len(self) else None

    def check_sample(self) -> None:
        """Its index doesn't have the largest id."""
        starts = np.linspace(0, len(self), 32, endpoint=False, dtype=np.int64).tolist()
        self.largest = max(
            int(wait().max(initial=0)) for wait in [self.request(at, at + 4096) for at in starts]
        )

    def __len__(self) -> int:
        return int(self._starts[-1])

    def request(self, start: int, stop: int) -> Callable[[], Ids]:
        start, stop, _ = slice(start, stop).indices(len(self))
        starts, reads = self._starts, []
        while start < stop:
            row = int(starts.searchsorted(start, "right")) - 1
            end = min(stop, int(starts[row + 1]))
            reads.append(self._array[row, start - starts[row] : end - starts[row]].read())
            start = end

        def wait() -> Ids:
            try:
                return np.concatenate(
                    [np.empty(0, np.int32), *(read.result() for read in reads)], dtype=np.int32
                )
            except ValueError as error:
                raise self.store.lost(error, lambda: "Restore it from a copy, or delete it.") from None

        return wait


def find_format1(
    source: Source, cache: Path, tokenizer: Tokenizer, examples: Examples | None
) -> tuple[Format1Tokens, list[File]] | None:
    """With the files that it was made of, if those are unchanged. Its name follows the rules of its day."""
    if source.format or source.columns or source.is_plugin or source.path.startswith(("s3:", "hf:")):
        return None
    reading = tokenizer.fingerprint
    if examples:
        template = getattr(examples, "default_template", None)
        settings = (template, tokenizer.settings.get("bos_token")) if template else examples.settings()
        reading = digest_of(reading, [type(examples).__name__, examples.width, settings, source.label_field])
    try:
        files = _files(source.path, cache)
    except OSError:
        return None
    if isinstance(examples, Images):
        files = [file for file in files if file.path.lower().endswith((".parquet", *IMAGE_SUFFIXES))]
    elif examples:
        files = examples.select(files)
    store = Store(cache / f"v1-{digest_of([file[:3] for file in files], source.field, reading)}")
    (index,) = store.get(INDEX)
    return index and (Format1Tokens(store, index), files)


def is_read_alike(then: list[File], now: list[File], source: Source) -> bool:
    """Whether a stream of text made of them today would be the same."""
    texts = [file for file in now if not _RECORDS.fullmatch(file.path)]
    if then != now or len(texts) > _MOST_TEXTS_CHECKED or (texts and source.field != "text"):
        return False
    try:
        for file in texts:
            with opened(file) as content:
                content.require_text()
                if content.file.format != "text":
                    return False
    except InputError:
        return False
    return True


def _files(path: str, cache: Path) -> list[File]:
    if path == STANDARD_LIBRARY:
        return standard_library()
    if is_remote(path := str(as_path(path))):
        unnamed = ((File(*each), {*each[0].split("/")} - {*path.split("/")}) for each in match_remote(path))
        found = {file for file, parts in unnamed if not any(part.startswith(".") for part in parts)}
    else:
        matches = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
        below = ([match, *glob.glob(f"{glob.escape(match)}/**", recursive=True)] for match in matches)
        found = {local_file(each) for paths in below for each in paths if os.path.isfile(each)}
    cached = re.compile(re.escape(str(cache)) + r"/v\d+-[0-9a-f]{32}/")
    files = sorted(file for file in found if not cached.match(file.path))
    if any(_RECORDS.fullmatch(file.path) for file in files):
        return [file for file in files if not _BESIDE_SHARDS.fullmatch(os.path.basename(file.path))] or files
    return files
