"""A span of a file, in any format, as records or as documents."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from ..common.errors import InputError
from ..configs.data import TOKEN_FORMATS, Source
from .files import File, Span
from .formats import plugins
from .formats.array_records import read_array_record
from .formats.columnar import read_columnar
from .formats.content import Content, opened
from .formats.json_files import read_lines, read_whole
from .formats.records import MISSING, REMARK, Record, Records, lookup, renamed, text_in
from .formats.spreadsheets import read_table
from .formats.text import Passage, read_text
from .formats.token_files import Tokenised, read_tokens

__all__ = ["Passage", "Record", "bad_record", "read_documents", "read_records", "text_in"]

FILES_OF = "files of "
_IDS, _MASK, _LABELS = "input_ids", "attention_mask", "labels"
# By these, the header of a table is told from a title above it.
_USUAL_COLUMNS = (
    "messages",
    "conversations",
    "prompt",
    "completion",
    "instruction",
    "chosen",
    "rejected",
    _IDS,
)

type Document = Passage | Tokenised
type Advance = Callable[[int], object]
"""Hears of the stored bytes consumed."""


def read_documents(span: Span, source: Source, counts: Counter[str], advance: Advance) -> Iterator[Document]:
    field = source.field
    only = () if source.columns else (field, _MASK, _LABELS, *[_IDS] * (field == "text"))
    with _reading(span, source.field, counts, advance) as (content, file, paced):
        if content and file.format in ("text", *TOKEN_FORMATS):
            if field != "text" or source.columns:
                raise InputError(
                    f"{file.path} holds no records, so the source's `{'columns' if source.columns else 'field'}` "
                    "cannot apply to it. Set its `format`, or leave the file out."
                )
            yield from paced((read_text if file.format == "text" else read_tokens)(content, span))
            return
        for place, record in paced(_records(content, span, source, only, counts)):
            try:
                yield _document(renamed(record, source.columns) if source.columns else record, field, counts)
            except ValueError as error:
                raise bad_record(file, place, str(error)) from None


def read_records(
    span: Span, source: Source, counts: Counter[str], advance: Advance
) -> Iterator[tuple[File, int, Record]]:
    """Each with its place, for `bad_record`. A file of no format of records is one record, of its bytes."""
    nested = {field: field for field in (source.field, source.label_field) if "." in field}
    with _reading(span, source.field, counts, advance) as (content, file, paced):
        if content and file.format in ("text", *TOKEN_FORMATS):
            content.raw.seek(0)
            if not span.start:
                yield file._replace(known_format="text"), 0, {"bytes": content.raw.read()}
            return
        for place, record in paced(_records(content, span, source, (), counts)):
            try:
                record = renamed(record, source.columns) if source.columns else record
            except ValueError as error:
                raise bad_record(file, place, str(error)) from None
            found = {field: value for field in nested if (value := lookup(record, field)) is not MISSING}
            yield file, place, renamed(record, {field: field for field in found}) if found else record


def bad_record(file: File, place: int, problem: str) -> InputError:
    if file.format == "jsonl":
        with opened(file) as content:
            return content.bad_line(place, problem)
    unit = {"csv": "line", "tsv": "line", "parquet": "row", "arrow": "row"}.get(file.format, "record")
    return InputError(f"{file.path}{f', {unit} {place}' if place else ''}: {problem}")


@contextlib.contextmanager
def _reading(
    span: Span, field: str, counts: Counter[str], advance: Advance
) -> Iterator[tuple[Content | None, File, Callable[[Iterator[Any]], Iterator[Any]]]]:
    done = span.start

    def paced(items: Iterator[Any]) -> Iterator[Any]:
        nonlocal done
        for number, item in enumerate(items):
            if not number % 64:
                position = max(done, min(content.raw.tell(), span.stop)) if content else done
                advance(position - done)
                done = position
            yield item

    with (
        contextlib.nullcontext()
        if span.file.format == plugins.SOURCE
        else opened(span.file, field) as content
    ):
        file = content.file if content else span.file
        counts[FILES_OF + file.format] += not span.start
        yield content, file, paced
    advance(span.stop - done)


def _records(
    content: Content | None, span: Span, source: Source, only: Collection[str], counts: Counter[str]
) -> Records:
    if not content:
        return plugins.read_source(span, source.field)
    match content.file.format:
        case "jsonl":
            return read_lines(content, span)
        case "json":
            return read_whole(content, span, source.field)
        case "csv" | "tsv":
            stated = {*source.columns.values()} or ({source.field} - {"text"})
            return read_table(content, span, stated or {"text", source.label_field, *_USUAL_COLUMNS}, counts)
        case "parquet" | "arrow":
            return read_columnar(content, span, only)
        case "arrayrecord":
            return read_array_record(content, span, source.field)
        case _:
            return plugins.read_with(span, source.field)


def _document(record: Record, field: str, counts: Counter[str]) -> Document:
    if field == "text" and field not in record and _IDS in record:
        field = _IDS
    value = lookup(record, field)
    if field != "text":  # A tf.Example has no list of one.
        value = [value] if field == _IDS and isinstance(value, int) else _listed(value)
    if field != _IDS and (not isinstance(value, list) or (value and not isinstance(value[0], int))):
        counts[f"{REMARK}empty text(s) left out"] += value == ""
        return Passage(text_in(record, field))
    ids = np.array(value)
    if ids.ndim != 1 or (ids.size and (ids.dtype.kind != "i" or ids.min() < 0)):
        raise ValueError(f"field {field!r} holds other things than token ids: {value!r:.40}. Fix the record.")
    mask = _listed(record.get(_MASK))
    kept = (
        np.array(mask, bool) if isinstance(mask, list) and len(mask) == len(ids) else np.ones(len(ids), bool)
    )
    if isinstance(labels := _listed(record.get(_LABELS)), list) and len(labels) == len(ids):
        counts[f"{REMARK}record(s) trained whole, though their `labels` mask tokens"] += (
            -100 in np.array(labels)[kept]
        )
    return Tokenised(ids[kept], is_document=True)


def _listed(value: Any) -> Any:
    """A table's cell holds numbers as Python prints a list, or NumPy an array."""
    is_list = isinstance(value, str) and re.fullmatch(r"\[\s*+(-?\d++[,\s]*+)++\]", value)
    return [*map(int, re.findall(r"-?\d+", value))] if is_list else value
