"""A user's own reader of files, or a source of records such as Grain's."""

import inspect
import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ...common.errors import InputError
from ...common.plugins import call_plugin, code_digest, import_plugin
from ..files import File, Span
from ..tokens import digest_of
from .array_records import decoded
from .records import Record, Records

SOURCE = "records"
_RECORD_BYTES = 1024  # Nobody knows, and pieces are planned by bytes.
_SAMPLED = 64
_sources: dict[str, Any] = {}


def describe_source(name: str, key: str) -> File:
    """As if it were a file. It counts as changed when its code, its length or a sample of its records does."""
    source = _sources[name] = _made(name, key)
    if _is_indexed(source):
        if len(source) >= sys.maxsize:
            raise InputError(
                f"{key}: {name} has no end. Leave out `.repeat()`: meshrun repeats and shuffles."
            )
        places = np.unique(np.linspace(0, len(source) - 1, min(len(source), _SAMPLED), dtype=int)).tolist()
        size, sample = len(source) * _RECORD_BYTES, [source[place] for place in places]
    else:
        size, sample = 1, [*itertools.islice(source, _SAMPLED)]
    seen = repr([item and _as_record(item, name, "text") for item in map(_plain, sample)])
    return File(name, size, digest_of(code_digest(name), seen), SOURCE)


def read_source(span: Span, field: str) -> Records:
    name = span.file.path
    if _is_indexed(source := _sources[name]):
        numbers = span.share_of(len(source))
        return _records((source[number] for number in numbers), name, field, numbers.start)
    return _records(_made(name, "data"), name, field)


def read_with(span: Span, field: str) -> Records:
    if span.start:
        return iter(())
    return _records(
        call_plugin(span.file.format, "format", "a file's path", span.file.path), span.file.format, field
    )


def _made(name: str, key: str) -> Any:
    source = import_plugin(name, key)
    made = source() if inspect.isclass(source) or (callable(source) and not _is_indexed(source)) else source
    # An iterator that no function makes could be read only once, and the sample takes from it.
    if isinstance(made, str | bytes | dict) or not (
        _is_indexed(made) or (isinstance(made, Iterable) and (made is not source or iter(made) is not made))
    ):
        raise InputError(
            f"{key}: {name} is a {type(made).__name__}. Name a Grain source, a list, or a function that gives records."
        )
    return made


def _is_indexed(source: Any) -> bool:
    return hasattr(source, "__len__") and hasattr(source, "__getitem__")


def _records(items: Iterable[Any], name: str, field: str, before: int = 0) -> Records:
    for number, item in enumerate(items, before + 1):
        if item is not None:  # What Grain has filtered out.
            yield number, _as_record(_plain(item), name, field)


def _plain(item: Any) -> Any:
    if isinstance(item, Mapping):
        return {key: _plain(value) for key, value in item.items()}
    return item.tolist() if hasattr(item, "tolist") else item


def _as_record(item: Any, name: str, field: str) -> Record:
    if isinstance(item, bytes):
        return decoded(item, field)
    if isinstance(item, str | list):
        return {field: item}
    if not isinstance(item, dict):
        raise InputError(f"{name} gave {item!r:.40}. A record is a dict, a text, or a list of token ids.")
    return item
