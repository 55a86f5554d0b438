"""What all formats give: records, and the fields in them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MAX_RECORD_BYTES = 16 << 20
TOO_LONG = (
    f"the record is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB. Split it, or use a text file."
)
REMARK = "remark: "  # Counts under this are shown to the user.
MISSING: Any = object()

type Record = dict[str, Any]
type Records = Iterator[tuple[int, Record]]
"""Each with its place in the file."""


def lookup(record: Record, field: str) -> Any:
    """`doc.text` is a key of that very name, or else `text` within `doc`. A number picks from a list."""
    if field in record:
        return record[field]
    value: Any = record
    for part in field.split("."):
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            return MISSING
    return value


def renamed(record: Record, columns: Mapping[str, str]) -> Record:
    found = {name: lookup(record, column) for name, column in columns.items()}
    if all(value is MISSING for value in found.values()):
        raise ValueError(
            f"none of the source's `columns` is there (present: {_names(record)}). Correct them."
        )
    used = {*columns, *columns.values(), *(column.partition(".")[0] for column in columns.values())}
    rest = {name: value for name, value in record.items() if name not in used}
    return rest | {name: value for name, value in found.items() if value is not MISSING}


def text_in(record: Record, field: str) -> str:
    if (text := lookup(record, field)) is MISSING:
        raise ValueError(no_field(field, record))
    try:
        text = text.decode() if isinstance(text, bytes) else text
        if not isinstance(text, str):
            found = "null" if text is None else f"{text!r:.40}"
            raise ValueError(
                f"field {field!r} holds {found}, not a string. Fix the record, or set the source's `field`."
            )
        if (len(text) if text.isascii() else len(text.encode())) > MAX_RECORD_BYTES:
            raise ValueError(TOO_LONG)
    except UnicodeError as error:
        raise ValueError(f"field {field!r} is not Unicode text ({error.args[-1]}). Fix the record.") from None
    return text


def no_field(field: str, present: Iterable[str]) -> str:
    return (
        f"no field {field!r} (present: {_names(present)}). Name the text's field, as in "
        "{path: ..., field: NAME}, or read whole files with `format: text`."
    )


def _names(present: Iterable[str]) -> str:
    return ", ".join(repr(str(name)[:40]) for name in itertools.islice(present, 20)) or "none"
