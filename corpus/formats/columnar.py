"""Parquet, and Arrow's files and streams, which `datasets` saves."""

import itertools
import json
from collections.abc import Collection, Iterable
from typing import Any

from ...common.errors import InputError
from ..files import Span
from .content import Content
from .records import Record, Records, no_field

_ROWS_AT_ONCE = 128


def read_columnar(content: Content, span: Span, only: Collection[str]) -> Records:
    """With `only`, the columns that hold none of those fields are not read. A record's place is its row."""
    import pyarrow

    try:
        yield from (_parquet if content.file.format == "parquet" else _arrow)(content, span, only)
    except (pyarrow.ArrowException, json.JSONDecodeError) as error:
        raise OSError(error) from None


def _parquet(content: Content, span: Span, only: Collection[str]) -> Records:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(content.raw, buffer_size=1 << 20, pre_buffer=False)
    columns, groups = _columns(content, table.schema_arrow.names, only), span.share_of(table.num_row_groups)
    rows_before = sum(table.metadata.row_group(group).num_rows for group in range(groups.start))
    batches = (
        batch
        for group in groups
        for batch in table.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False)
    )
    return _rows(batches, rows_before)


def _arrow(content: Content, span: Span, only: Collection[str]) -> Records:
    import pyarrow.ipc

    if span.start:  # A stream has no index of its batches.
        return iter(())
    if content.head.startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(content.raw)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = batches = pyarrow.ipc.open_stream(content.whole())
    columns = _columns(content, reader.schema.names, only)
    slices = (
        batch.select(columns).slice(start, _ROWS_AT_ONCE)
        for batch in batches
        for start in range(0, batch.num_rows, _ROWS_AT_ONCE)
    )
    return _rows(slices, 0)


def _columns(content: Content, present: list[str], only: Collection[str]) -> list[str]:
    roots = {*only, *(field.partition(".")[0] for field in only)}
    if not (columns := [name for name in present if not only or name in roots]):
        raise InputError(f"{content.file.path}: {no_field(next(iter(only), 'text'), present)}")
    # Beside the text, its ids are no use.
    return ["text"] if "text" in only and "text" in columns else columns


def _rows(batches: Iterable[Any], before: int) -> Records:
    return enumerate(itertools.chain.from_iterable(map(_as_python, batches)), before + 1)


def _as_python(batch: Any) -> list[Record]:
    import pyarrow

    kind = pyarrow.struct(batch.schema)
    if "[ns" in str(kind):  # Python's times have no nanoseconds.
        batch = batch.cast(pyarrow.schema(_without_nanoseconds(kind)))
    rows = batch.to_pylist()
    return [_json_decoded(row, kind) for row in rows] if "arrow.json" in str(kind) else rows


def _without_nanoseconds(kind: Any) -> Any:
    import pyarrow

    if "[ns" not in str(kind):
        return kind
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([field.with_type(_without_nanoseconds(field.type)) for field in kind])
    return (
        pyarrow.large_list(_without_nanoseconds(kind.value_type))
        if hasattr(kind, "value_type")
        else pyarrow.int64()
    )


def _json_decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores a field whose type varies as JSON text."""
    if isinstance(value, dict):
        return {name: _json_decoded(each, kind.field(name).type) for name, each in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_json_decoded(each, kind.value_type) for each in value]
    is_json = getattr(kind, "extension_name", "") == "arrow.json"
    return json.loads(value) if is_json and isinstance(value, str) else value
