"""Works through a source's pieces in parallel, to tokenise them or to collect their characters."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ..configs.paths import Path
from .cache import FORMAT, CacheWriter, Store
from .files import File, Piece, plan_pieces
from .readers import Passage, read_batches
from .tokenizer import Tokenizer, code_points
from .tokens import digest_of

# Threads, because the tokenizer, the decompressor and TensorStore release the GIL, and threads start at once
# beside JAX or in a notebook. More of them would only queue for the GIL; `prepare --shard` goes further.
WORKERS = min(os.cpu_count() or 1, 8)


class Text(NamedTuple):
    """A source's files as they are now, and the cache that serves them."""

    label: str
    files: Sequence[File]
    field: str
    cache: Path

    def store(self, reading: str) -> Store:
        """A change of file, field or tokenizer leads to another folder, so no folder is ever stale."""
        return Store(self.cache / f"v{FORMAT}-{digest_of(self.files, self.field, reading)}")


def tokenise(text: Text, tokenizer: Tokenizer, store: Store, shard: tuple[int, int] = (0, 1)) -> list[bool]:
    """Stores the missing pieces of this share, and tells for each piece of any share whether it is stored."""
    pieces = plan_pieces(text.files)
    writer = CacheWriter(store, len(pieces), tokenizer.vocab_size)
    records = writer.records()
    missing = {i: pieces[i] for i in range(shard[0], len(pieces), shard[1]) if records[i] is None}

    def write(piece: int, batches: Iterator[list[Passage]]) -> None:
        writer.write(piece, map(tokenizer.encode_documents, batches))

    _in_parallel(write, missing, text.field, f"Tokenising {text.label}")
    writer.finish()
    return [record is not None for record in writer.records()]


def characters(text: Text) -> str:
    """The distinct characters of the source."""
    store = text.store("characters")
    (found,) = store.get("characters.json")
    if found is None:
        seen = np.zeros(sys.maxunicode + 1, bool)

        def scan(_: int, batches: Iterator[list[Passage]]) -> None:
            for batch in batches:
                seen[code_points("".join(passage.text for passage in batch))] = True

        _in_parallel(scan, dict(enumerate(plan_pieces(text.files))), text.field, f"Scanning {text.label}")
        found = "".join(map(chr, np.flatnonzero(seen)))
        store.put("characters.json", found)
    return found


def _in_parallel(
    work: Callable[[int, Iterator[list[Passage]]], None], pieces: dict[int, Piece], field: str, title: str
) -> None:
    """Raises the error of the earliest piece that has one, so the same files always get the same message."""
    total = sum(span.stop - span.start for piece in pieces.values() for span in piece)
    bar = tqdm(desc=title, total=total, unit="B", unit_scale=True, delay=0.5, leave=False, disable=None)
    abandoned = threading.Event()

    def advance(size: int) -> None:
        if abandoned.is_set():  # One piece can take hours, and neither Ctrl-C nor an error should wait.
            raise CancelledError
        with bar.get_lock():
            bar.update(size)

    with bar, ThreadPoolExecutor(WORKERS) as pool:
        try:
            list(pool.map(lambda i: work(i, read_batches(pieces[i], field, advance)), pieces))
        finally:
            abandoned.set()
