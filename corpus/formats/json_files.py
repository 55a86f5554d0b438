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
    if len(values) == 1:
        (value,) = values
        wrapped = [value[key] for key in _WRAPPERS if key in value] if isinstance(value, dict) else [value]
        if (
            len(wrapped) == 1
            and isinstance(wrapped[0], list)
            and not (isinstance(value, dict) and field in value)
        ):
            values = [{field: each} if isinstance(each, str) else each for each in wrapped[0]]
    for number, record in enumerate(values, 1):
        if not isinstance(record, dict):
            raise InputError(f"{content.file.path}, record {number}: {_NO_OBJECT}")
        yield number, record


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
