"""Stores the tokens of whichever of a source's files the cache lacks, several pieces at a time."""

import functools
import itertools
import os
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm import tqdm

from ..common.errors import InputError
from ..common.paths import Path
from ..common.plugins import code_digest, import_plugin, is_plugin_name
from ..configs.data import Source
from .cache.hashing import Hashed
from .cache.packs import FORMAT, INDEX, CachedTokens, Entry, PackWriter, index_of, stored_entries
from .cache.store import Store
from .examples.base import Examples, Unusable
from .files import File, Piece, Span, plan_pieces
from .readers import Advance, Document, Passage, bad_record, read_documents, read_records
from .remote import unpinned
from .tokenizer import Tokenizer
from .tokens import Ids, digest_of

# Threads, because the tokenizer, the decompressor and TensorStore release the GIL, and threads start at once
# beside JAX or in a notebook. More of them would only queue for the GIL; `prepare --shard` goes further.
WORKERS = min(os.cpu_count() or 1, 8)
BATCH_CHARACTERS = 1 << 20
_BATCH_CELLS = 1 << 20
_MOST_TWINS = 100


def file_key(file: File) -> str:
    return digest_of(unpinned(file.path), file.size, file.modified)


def how_it_is_read(source: Source) -> list[Any]:
    if code := source.format and is_plugin_name(source.format):
        import_plugin(str(source.format), "format")
        code = code_digest(str(source.format))
    return [source.field, source.label_field, source.columns, source.format, code]


class Builder:
    """A source has one folder for each tokenizer and task, which outlives changes to its files."""

    def __init__(self, source: Source, cache: Path, tokenizer: Tokenizer, examples: Examples | None) -> None:
        self._source, self._tokenizer, self._examples = source, tokenizer, examples
        self.made_for, self.notes = made_for(tokenizer, examples), list[str]()
        key = digest_of(unpinned(source.anchored().path), how_it_is_read(source), self.made_for)
        self.store = Store(cache / f"v{FORMAT}-{key}")
        # Rows that join examples are made last, so that they don't depend on how the records were divided.
        self._joins = bool(examples) and type(examples).rows is not Examples.rows
        narrowest = np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.uint32
        self._dtype = np.dtype(np.uint32 if self._joins else examples.dtype if examples else narrowest)

    def finished(self, files: Sequence[File] | None) -> CachedTokens | None:
        """The tokens of just these files or, with None, of those that were there last."""
        (index,) = self.store.get(INDEX)
        if index and (files is None or index["files"] == _listing_key(files)):
            return CachedTokens(self.store, index, rebuildable=files is not None)
        return None

    def build(self, files: Sequence[File], shard: tuple[int, int] = (0, 1)) -> CachedTokens | list[bool]:
        """Stores this share of what is missing. While other shares lack theirs, tells which pieces are stored."""
        pieces = plan_pieces(files)
        entries, missing = _match(pieces, self.store)
        if mine := [piece for piece in missing[shard[0] :: shard[1]] if piece]:
            in_parallel(self._write, mine, f"Tokenising {self._source.label}")
            entries, missing = _match(pieces, self.store)
        if any(missing):
            return [not piece for piece in missing]
        index = index_of(itertools.chain(*entries.values()), self._dtype)
        if self._examples and self._joins:
            index |= self._joined(self._examples, CachedTokens(self.store, index, rebuildable=True))
        index |= {"files": _listing_key(files), "made_for": self.made_for, "twins": _twins(entries)}
        if not self.store.get("tokenizer_config.json")[0]:
            with tempfile.TemporaryDirectory() as scratch:  # The store can take rival writers.
                self._tokenizer.save(scratch)
                for name in ("tokenizer.json", "tokenizer_config.json"):
                    self.store.write(name, Path(scratch, name).read_bytes())
        self._replace_index(index, files)
        return CachedTokens(self.store, index, rebuildable=True)

    def _replace_index(self, index: dict[str, Any], files: Sequence[File]) -> None:
        """Each version stays under a name of its own, as its text may have been archived."""
        paths, (last,) = [digest_of(unpinned(file.path))[:12] for file in files], self.store.get(INDEX)
        (kept,) = self.store.get(name := f"index-{last and last['files']}.json")
        if gone := kept and {*kept["paths"]} - {*paths}:
            self.notes.append(
                f"{len(gone):,} file(s) of its last preparation are gone, and left out. To train on that as it was, "
                f"name {self.store.folder / name}."
            )
        self.store.put(f"index-{index['files']}.json", index | {"paths": paths})
        self.store.put(INDEX, index)

    def _write(self, piece: Piece, advance: Advance) -> None:
        keys = [(file_key(span.file), span.start, span.stop) for span in piece]
        writer, entries = PackWriter(self.store, digest_of(keys), self._dtype), []
        for span, key in zip(piece, keys, strict=True):
            offset, counts, largest = writer.length, Counter[str](), [0]
            encode = self._examples_of if self._examples else self._stream_of
            hashed = writer.append(encode(span, counts, largest, advance))
            entries.append(Entry(*key, writer.name, offset, *hashed, max(largest), +counts))
        writer.close(entries)

    def _stream_of(
        self, span: Span, counts: Counter[str], largest: list[int], advance: Advance
    ) -> Iterator[Ids]:
        for batch in in_batches(read_documents(span, self._source, counts, advance)):
            for is_text, alike in itertools.groupby(batch, lambda each: isinstance(each, Passage)):
                documents: list[Any] = [*alike]
                ids = (
                    self._tokenizer.encode_documents(documents)
                    if is_text
                    else self._ended(documents, span.file)
                )
                largest.append(int(ids.max(initial=0)))
                yield ids

    def _ended(self, documents: list[Any], file: File) -> Ids:
        end, size = self._tokenizer.eos_id, self._tokenizer.vocab_size
        ended = (
            np.append(ids, [end]) if whole and ids[-1] != end else ids for ids, whole in documents if len(ids)
        )
        ids = np.concatenate([np.empty(0, np.int64), *ended], dtype=np.int64, casting="unsafe")
        if len(odd := ids[(ids < 0) | (ids >= size)]):
            raise InputError(
                f"{file.path} holds the id {odd[0]}, but data.tokenizer has {size} tokens. "
                "Name the tokenizer that made it."
            )
        return ids.astype(np.int32)

    def _examples_of(
        self, span: Span, counts: Counter[str], largest: list[int], advance: Advance
    ) -> Iterator[Ids]:
        examples: Any = self._examples
        for file, place, record in read_records(span, self._source, counts, advance):
            try:
                encoded = list(
                    examples.encode(examples.whole(file, record, self._source), self._source, counts)
                )
            except Unusable as reason:
                counts[f"unusable: {reason}"] += 1
                encoded = []
            except ValueError as error:
                raise bad_record(file, place, str(error)) from None
            counts.update(records=1, examples=len(encoded))
            largest[0] = max([largest[0], *map(examples.largest_token, encoded)])
            yield from (
                (np.append([len(each)], each) for each in encoded) if self._joins else examples.rows(encoded)
            )

    def _joined(self, examples: Examples, stored: CachedTokens) -> dict[str, Any]:
        """Each example is stored after its length."""
        dtype = np.dtype(examples.dtype)
        writer, position, rows = PackWriter(self.store, f"rows-{stored.digest}", dtype), 0, Hashed()
        while position < len(stored):
            cells, batch, used = stored.read(position, position + 2 * (_BATCH_CELLS + examples.width)), [], 0
            while used < len(cells) and used - len(batch) < _BATCH_CELLS and used + cells[used] < len(cells):
                batch.append(cells[used + 1 : used + 1 + cells[used]])
                used += 1 + len(batch[-1])
            if not used:
                raise InputError(f"{type(examples).__name__} made an example that is longer than its width.")
            rows, position = rows.then(writer.append(examples.rows(batch))), position + used
        writer.close([])
        return {"dtype": dtype.name, "digest": rows.digest, "extents": [[writer.name, 0, rows.length]]}


def made_for(tokenizer: Tokenizer, examples: Examples | None) -> dict[str, Any]:
    """All that must be the same for a run to use the stored ids."""
    rows = examples and digest_of(type(examples).__name__, examples.width, examples.settings())
    return {"tokenizer": digest_of(tokenizer.fingerprint, tokenizer.start_ids), "rows": rows}


def in_batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(document[0]) + 100  # Python's overhead bounds a batch of tiny records.
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def in_parallel(work: Callable[[Piece, Advance], None], pieces: Sequence[Piece], title: str) -> None:
    """Raises the error of the earliest piece that has one, so the same files always get the same message."""
    total = sum(span.stop - span.start for piece in pieces for span in piece)
    bar = tqdm(desc=title, total=total, unit="B", unit_scale=True, delay=0.5, leave=False, disable=None)
    abandoned = threading.Event()

    def advance(size: int) -> None:
        if abandoned.is_set():  # One piece can take hours, and neither Ctrl-C nor an error should wait.
            raise CancelledError
        with bar.get_lock():
            bar.update(size)

    with bar, ThreadPoolExecutor(WORKERS) as pool:
        try:
            list(pool.map(lambda piece: work(piece, advance), pieces))
        finally:
            abandoned.set()


def _listing_key(files: Sequence[File]) -> str:
    return digest_of([(unpinned(file.path), *file[1:]) for file in files])


def _match(pieces: Sequence[Piece], store: Store) -> tuple[dict[File, list[Entry]], list[Piece]]:
    """The entries of each file that is stored whole, and the spans that each piece still lacks."""
    stored = defaultdict[str, dict[tuple[int, int], Entry]](dict)
    for entry in stored_entries(store):
        stored[entry.file][entry.start, entry.stop] = entry
    key_of, whole = functools.cache(file_key), {}
    for file in dict.fromkeys(span.file for piece in pieces for span in piece):
        # It may have been divided otherwise, when the corpus had another size.
        ways: dict[int, Any] = {0: ()}
        for (start, stop), entry in sorted(stored[key_of(file)].items()):
            if start in ways:
                ways.setdefault(stop, (*ways[start], entry))
        if file.size in ways:
            whole[file] = [*ways[file.size]]
    lacking = [
        [span for span in piece if span.file not in whole and span[1:] not in stored[key_of(span.file)]]
        for piece in pieces
    ]
    return whole, lacking


def _twins(entries: dict[File, list[Entry]]) -> list[tuple[str, str]]:
    """Files that gave the very tokens of an earlier one."""
    first: dict[Hashed, str] = {}
    twins = []
    for file, parts in entries.items():
        hashed = functools.reduce(Hashed.then, (Hashed(part.length, part.hash) for part in parts))
        if hashed.length and first.setdefault(hashed, file.path) != file.path:
            twins.append((file.path, first[hashed]))
    return twins[:_MOST_TWINS]
