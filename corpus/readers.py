"""Streams text and records out of text, JSON Lines and Parquet files."""

import codecs
import contextlib
import io
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

from pydantic_core import from_json

from ..common.errors import InputError
from .files import File, Piece, Span
from .remote import open_file

MAX_RECORD_BYTES = 16 << 20
PASSAGE_BYTES = 64 << 10  # Divides `PIECE_BYTES`, so a text is cut in the same places however it is read.
BATCH_CHARACTERS = 1 << 20

# Where to cut a text, best first. Tokens don't run from a word into the white space after it.
_CUTS = [re.compile(cut) for cut in (rb"[A-Za-z0-9](?=\s)", rb"\S(?=\s)", rb"[^\r](?=[^\x80-\xbf])")]
_TOO_LONG = (
    f"the record is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB. Split it, or use a text file."
)


type Record = dict[str, Any]


class Passage(NamedTuple):
    """A document, or a part of one that is too long to hold in memory."""

    text: str
    first: bool = True
    last: bool = True


def read_batches(piece: Piece, field: str, advance: Callable[[int], object]) -> Iterator[list[Passage]]:
    """The piece's text, about a megabyte at a time. `advance` hears of the stored bytes consumed."""
    batch, size = [], 0
    for span in piece:
        file, done = span.file, span.start
        with _reading(file) as raw:
            for passage in _READERS[file.format](raw, span, field):
                batch.append(passage)
                size += len(passage.text) + 100  # Python's overhead bounds a batch of tiny records.
                if size >= BATCH_CHARACTERS:
                    yield batch
                    position = max(done, min(raw.tell(), span.stop))
                    advance(position - done)
                    batch, size, done = [], 0, position
        advance(span.stop - done)
    if batch:
        yield batch


def _read_text(raw: IO[bytes], span: Span, field: str) -> Iterator[Passage]:
    stream, position, stop = _enter(raw, span, span.start)
    block = stream.read(PASSAGE_BYTES)
    skip = _cut(block) if position else 0
    while block and position < stop:
        following = stream.read(PASSAGE_BYTES)
        cut = _cut(following)
        text = _decode(block[skip:] + following[:cut], span.file, position + skip)
        text = text if position else text.removeprefix("\ufeff")
        yield Passage(text.replace("\r\n", "\n"), first=not position, last=not following)
        block, skip, position = following, cut, position + len(block)


def _cut(block: bytes) -> int:
    matches = (cut.search(block, 0, 4096) for cut in _CUTS)
    return next((match.end() for match in matches if match), len(block))


def read_records(piece: Piece, advance: Callable[[int], object]) -> Iterator[tuple[File, int, Record]]:
    """Each record with its place, for `bad_record`. A file of another kind is one record, of its bytes."""
    for span in piece:
        file = span.file
        with _reading(file) as raw:
            if file.format != "text":
                records = _jsonl_records(raw, span) if file.format == "jsonl" else _parquet_records(raw, span)
                yield from ((file, place, record) for place, record in records)
            elif span.start == 0:
                yield file, 0, {"bytes": raw.read()}
        advance(span.stop - span.start)


def bad_record(file: File, place: int, problem: str) -> InputError:
    if file.format == "jsonl":
        return _bad_line(file, place, problem)
    row = f", row {place}" if file.format == "parquet" else ""
    return InputError(f"{file.path}{row}: {problem}")


def text_in(record: Record, field: str) -> str:
    if not isinstance(text := record.get(field), str):
        raise ValueError(_not_text(field, text) if field in record else _no_field(field, record))
    return text


def _read_jsonl(raw: IO[bytes], span: Span, field: str) -> Iterator[Passage]:
    return _passages(span.file, _jsonl_records(raw, span), field)


def _read_parquet(raw: IO[bytes], span: Span, field: str) -> Iterator[Passage]:
    return _passages(span.file, _parquet_records(raw, span, field), field)


def _passages(file: File, records: Iterator[tuple[int, Record]], field: str) -> Iterator[Passage]:
    for place, record in records:
        try:
            text = text_in(record, field)
        except ValueError as error:
            raise bad_record(file, place, str(error)) from None
        if len(text) > MAX_RECORD_BYTES // 4 and len(text.encode()) > MAX_RECORD_BYTES:
            raise bad_record(file, place, _TOO_LONG)
        yield Passage(text)


def _jsonl_records(raw: IO[bytes], span: Span) -> Iterator[tuple[int, Record]]:
    # A line belongs to the span in which it begins, so the line that holds byte `start - 1` is not ours.
    stream, position, stop = _enter(raw, span, max(span.start - 1, 0))
    ours = span.start == 0
    while position < stop and (line := stream.readline(MAX_RECORD_BYTES + 1)):
        if len(line) > MAX_RECORD_BYTES:
            raise _bad_line(span.file, position, _TOO_LONG)
        if ours and (content := line.removeprefix(codecs.BOM_UTF8).strip()):
            try:
                record = from_json(content, cache_strings="keys")
            except ValueError as error:
                _decode(line, span.file, position)
                reason = str(error).replace("line 1 ", "")
                problem = f"broken JSON ({reason}). Each line must hold one whole JSON object."
                raise _bad_line(span.file, position, problem) from None
            if not isinstance(record, dict):
                problem = 'not a JSON object. Write one per line, such as {"text": "..."}.'
                raise _bad_line(span.file, position, problem)
            yield position, record
        position += len(line)
        ours = True


def _parquet_records(raw: IO[bytes], span: Span, field: str | None = None) -> Iterator[tuple[int, Record]]:
    import pyarrow
    import pyarrow.parquet

    file = span.file
    try:
        table = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        if field and field not in table.schema_arrow.names:
            raise InputError(f"{file.path}: {_no_field(field, table.schema_arrow.names)}")
        # A span takes the same share of the row groups as it has of the bytes.
        first, stop = (byte * table.num_row_groups // file.size for byte in (span.start, span.stop))
        rows_before = sum(table.metadata.row_group(group).num_rows for group in range(first))
        batches = (
            batch.to_pylist()
            for group in range(first, stop)
            for batch in table.iter_batches(128, [group], [field] if field else None, use_threads=False)
        )
        yield from enumerate(itertools.chain.from_iterable(batches), rows_before + 1)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise OSError(error) from None


_READERS = {"text": _read_text, "jsonl": _read_jsonl, "parquet": _read_parquet}


@contextlib.contextmanager
def _reading(file: File) -> Iterator[IO[bytes]]:
    try:
        with _open(file) as raw:
            yield raw
    except OSError as error:
        reason = error.strerror or error
        raise InputError(f"{file.path}: cannot be read ({reason}). Replace it or leave it out.") from None


def _open(file: File) -> IO[bytes]:
    return open_file(file.path)


def _enter(raw: IO[bytes], span: Span, position: int) -> tuple[IO[bytes], int, float]:
    """The file's plain bytes from `position` on, and the positions in them at which to start and stop."""
    if not span.file.compression:
        raw.seek(position)
        # A remote file's own `readline` takes no limit.
        return raw if isinstance(raw, io.BufferedReader) else _buffered(raw), position, span.stop
    # Arrow reads every frame and notices a truncated one, where `zstandard` ends in silence.
    import pyarrow

    return _buffered(pyarrow.CompressedInputStream(raw, span.file.compression)), 0, math.inf


def _buffered(stream: Any) -> IO[bytes]:
    return io.BufferedReader(stream, 1 << 18)


def _decode(data: bytes, file: File, position: int) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        packed = file.path.lower().endswith((".xz", ".bz2", ".zip", ".lz4", ".7z"))
        remedy = "Only .gz and .zst are unpacked: unpack the file" if packed else "Convert the file to UTF-8"
        problem = f"byte 0x{data[error.start]:02X} is not UTF-8. {remedy} or leave it out."
        raise _bad_line(file, position + error.start, problem) from None


def _bad_line(file: File, position: int, problem: str) -> InputError:
    """Lines are counted only now, since a reader that starts in mid-file doesn't know its line."""
    line = 1
    with _open(file) as raw:
        stream, _, _ = _enter(raw, Span(file, 0, file.size), 0)
        while block := stream.read(min(position, 1 << 20)):
            line += block.count(b"\n")
            position -= len(block)
    return InputError(f"{file.path}, line {line}: {problem}")


def _no_field(field: str, present: Iterable[str]) -> str:
    names = ", ".join(repr(name[:40]) for name in itertools.islice(present, 20)) or "none"
    return f"no field {field!r} (present: {names}). Name the text's field: {{path: ..., field: NAME}}."


def _not_text(field: str, value: object) -> str:
    found = "null" if value is None else f"{value!r:.40}"
    return f"field {field!r} holds {found}, not a string. Fix the record, or set the source's `field`."
