"""JSON Lines, and JSON that is read whole: an array, or objects that span lines."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from ...common.errors import InputError
from ..files import Span
from .content import Content
from .records import MAX_RECORD_BYTES, TOO_LONG, Records

MAX_JSON_BYTES = 2 << 30
_WRAPPERS = ("data", "rows", "records", "examples", "instances", "items")
_NO_OBJECT = 'not a JSON object. A record looks like {"text": "..."}.'
_VALUE = re.compile(r"\S")


def read_lines(content: Content, span: Span) -> Records:
    """A record's place is that of its first byte."""
    content.require_text()
    # A line belongs to the span in which it begins, so the line that holds byte `start - 1` is not ours.
    stream, position, stop = content.enter(span, max(span.start - 1, 0))
    ours = span.start == 0
    while position < stop and (line := stream.readline(MAX_RECORD_BYTES + 1)):
        if len(line) > MAX_RECORD_BYTES:
            raise content.bad_line(position, TOO_LONG)
        if ours and (text := line.removeprefix(codecs.BOM_UTF8).strip()):
            try:
                record = from_json(text, cache_strings="keys")
            except ValueError:
                record = _leniently(content, line, position)
            if not isinstance(record, dict):
                raise content.bad_line(position, _NO_OBJECT)
            yield position, record
        position += len(line)
        ours = True


def _leniently(content: Content, line: bytes, position: int) -> Any:
    """Half of a surrogate pair is no reason to refuse a record, unless it is in a field that is used."""
    text = content.decode(line, position).removeprefix("\ufeff").rstrip()
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        problem = f"broken JSON ({_reason(error)}). Each line must hold one whole JSON object."
        raise content.bad_line(position, problem) from None


def read_whole(content: Content, span: Span, field: str) -> Records:
    """An array may also hold bare texts, which become `field`."""
    if span.start:
        return
    content.require_text()
    values = [*_values(content)]
    values = _unwrapped(values[0], field) if len(values) == 1 else values
    for number, record in enumerate(values, 1):
        if not isinstance(record, dict):
            raise InputError(f"{content.file.path}, record {number}: {_NO_OBJECT}")
        yield number, record


def _unwrapped(value: Any, field: str) -> list[Any]:
    """The records in a file's one value."""
    match value:
        case list():
            return [{field: each} if isinstance(each, str) else each for each in value]
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
        case dict() if value and all(
            isinstance(column, dict) and "".join(column).isdecimal() for column in value.values()
        ):
            # As pandas writes a table by default.
            return [
                {name: column.get(row) for name, column in value.items()}
                for row in next(iter(value.values()))
            ]
        case dict() if field not in value:
            if len(keys := [key for key in _WRAPPERS if isinstance(value.get(key), list)]) == 1:
                shared = {key: each for key, each in value.items() if key != keys[0]}
                return [
                    shared | each if isinstance(each, dict) else each
                    for each in _unwrapped(value[keys[0]], field)
                ]
    return [value]


def _values(content: Content) -> Iterator[Any]:
    data, stream = bytearray(), content.whole()
    while content.file.size <= MAX_JSON_BYTES >= len(data) and (block := stream.read(1 << 20)):
        data += block
    if max(content.file.size, len(data)) > MAX_JSON_BYTES:
        raise InputError(
            f"{content.file.path} is one JSON value of over {MAX_JSON_BYTES >> 30} GiB. Save it as JSON Lines."
        )
    text, end, decoder = content.decode(data, 0).removeprefix("\ufeff"), 0, json.JSONDecoder()
    del data
    while start := _VALUE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            where = f"{content.file.path}, line {getattr(error, 'lineno', 1)}"
            raise InputError(f"{where}: broken JSON ({_reason(error)}). Mend it, or leave it out.") from None
        yield value


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return "nested too deeply" if isinstance(error, RecursionError) else str(error)
