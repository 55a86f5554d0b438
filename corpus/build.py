"""Works through a source's pieces in parallel, to tokenise them or to collect their characters or labels."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ..common.paths import Path
from ..configs.data import Source
from .cache import FORMAT, CacheWriter, Store
from .examples.base import Examples, Unusable
from .examples.labelled import class_folder, label_in
from .files import File, Piece, plan_pieces
from .readers import Record, bad_record, read_batches, read_records
from .tokenizer import Tokenizer, code_points
from .tokens import Ids, digest_of

# Threads, because the tokenizer, the decompressor and TensorStore release the GIL, and threads start at once
# beside JAX or in a notebook. More of them would only queue for the GIL; `prepare --shard` goes further.
WORKERS = min(os.cpu_count() or 1, 8)


_BATCH_BYTES = 4 << 20

type Advance = Callable[[int], object]


class SourceFiles(NamedTuple):
    """A source's files as they are now, and the cache that serves them."""

    source: Source
    files: Sequence[File]
    cache: Path

    def store(self, reading: str) -> Store:
        """A change of file, field or tokenizer leads to another folder, so no folder is ever stale."""
        return Store(self.cache / f"v{FORMAT}-{digest_of(self.files, self.source.field, reading)}")

    def store_for(self, tokenizer: Tokenizer, examples: Examples | None) -> Store:
        about = examples and [
            type(examples).__name__,
            examples.width,
            examples.settings(),
            self.source.label_field,
        ]
        return self.store(digest_of(tokenizer.fingerprint, about) if examples else tokenizer.fingerprint)


def tokenise(
    text: SourceFiles, tokenizer: Tokenizer, examples: Examples | None, shard: tuple[int, int] = (0, 1)
) -> list[bool]:
    """Stores the missing pieces of this share, and tells for each piece of any share whether it is stored."""
    pieces, narrowest = plan_pieces(text.files), np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.uint32
    writer = CacheWriter(
        text.store_for(tokenizer, examples), len(pieces), examples.dtype if examples else narrowest
    )
    records = writer.records()
    missing = {i: pieces[i] for i in range(shard[0], len(pieces), shard[1]) if records[i] is None}

    def write(number: int, piece: Piece, advance: Advance) -> None:
        counts = Counter[str]()
        if examples:
            writer.write(number, _rows(examples, text.source, read_records(piece, advance), counts), counts)
        else:
            passages = read_batches(piece, text.source.field, advance)
            writer.write(number, map(tokenizer.encode_documents, passages), counts)

    _in_parallel(write, missing, f"Tokenising {text.source.label}")
    writer.finish()
    return [record is not None for record in writer.records()]


def _rows(
    examples: Examples, source: Source, records: Iterator[tuple[File, int, Record]], counts: Counter[str]
) -> Iterator[Ids]:
    batch, size = [], 0
    for file, place, record in records:
        try:
            encoded = list(examples.encode(examples.whole(file, record, source), source, counts))
        except Unusable as reason:
            counts[f"unusable: {reason}"] += 1
            encoded = []
        except ValueError as error:
            raise bad_record(file, place, str(error)) from None
        counts.update(records=1, examples=len(encoded))
        batch += encoded
        if (size := size + sum(map(len, encoded))) * 4 >= _BATCH_BYTES:
            yield from examples.rows(batch)
            batch, size = [], 0
    yield from examples.rows(batch)


def labels(text: SourceFiles) -> list[str | int]:
    """The distinct classes of the source."""
    store = text.store(f"labels in {text.source.label_field}")
    (found,) = store.get("labels.json")
    if found is None:
        seen: set[str | int] = {class_folder(file) for file in text.files if file.format == "text"}

        def scan(_: int, piece: Piece, advance: Advance) -> None:
            for file, place, record in read_records(piece, advance):
                try:
                    seen.add(label_in(record, text.source))
                except ValueError as error:
                    raise bad_record(file, place, str(error)) from None

        tables = plan_pieces([file for file in text.files if file.format != "text"])
        _in_parallel(scan, dict(enumerate(tables)), f"Scanning {text.source.label}")
        store.put("labels.json", found := sorted(seen, key=str))
    return found


def characters(text: SourceFiles) -> str:
    """The distinct characters of the source."""
    store = text.store("characters")
    (found,) = store.get("characters.json")
    if found is None:
        seen = np.zeros(sys.maxunicode + 1, bool)

        def scan(_: int, piece: Piece, advance: Advance) -> None:
            for batch in read_batches(piece, text.source.field, advance):
                seen[code_points("".join(passage.text for passage in batch))] = True

        _in_parallel(scan, dict(enumerate(plan_pieces(text.files))), f"Scanning {text.source.label}")
        found = "".join(map(chr, np.flatnonzero(seen)))
        store.put("characters.json", found)
    return found


def _in_parallel(work: Callable[[int, Piece, Advance], None], pieces: dict[int, Piece], title: str) -> None:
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
            list(pool.map(lambda i: work(i, pieces[i], advance), pieces))
        finally:
            abandoned.set()
