"""ArrayRecord files. A record is a `tf.train.Example`, JSON or bare text."""

import contextlib
import functools
import json
import shutil
import tempfile
from typing import Any

from ...common.errors import InputError
from ...common.paths import is_remote
from ..files import Span
from .content import Content
from .records import Record, Records

_RECORDS_AT_ONCE = 128


def read_array_record(content: Content, span: Span, field: str) -> Records:
    from array_record.python.array_record_module import ArrayRecordReader  # pyright: ignore[reportMissingImports]

    path, remote = content.file.path, is_remote(content.file.path)
    if remote and span.start:
        return
    with tempfile.NamedTemporaryFile() as copy:
        if remote:  # The library opens files by name.
            shutil.copyfileobj(content.whole(), copy)
            copy.flush()
        reader = ArrayRecordReader(copy.name if remote else path)
        try:
            if not reader.ok():
                reader.close()  # Which raises the reason.
            numbers = range(reader.num_records()) if remote else span.share_of(reader.num_records())
            for start in numbers[::_RECORDS_AT_ONCE]:
                batch = reader.read(start, min(start + _RECORDS_AT_ONCE, numbers.stop))
                yield from enumerate((decoded(data, field) for data in batch), start + 1)
            reader.close()
        except RuntimeError as error:
            raise InputError(
                f"{path}: cannot be read ({error!s:.200}). Replace it or leave it out."
            ) from None


def decoded(data: bytes, field: str) -> Record:
    from google.protobuf.message import DecodeError

    if data.startswith(b"{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(data)
    if data.startswith(b"\n"):
        with contextlib.suppress(DecodeError):
            if entries := _example_class().FromString(data).features.entries:
                return {entry.key.decode(errors="replace"): _value(entry.value) for entry in entries}
    return {field: data}


def _value(feature: Any) -> Any:
    values = [*feature.strings.values, *feature.floats.values, *feature.integers.values]
    with contextlib.suppress(UnicodeDecodeError):
        values = [value.decode() if isinstance(value, bytes) else value for value in values]
    return values[0] if len(values) == 1 else values


@functools.cache
def _example_class() -> Any:
    """`tf.train.Example` without TensorFlow. On the wire, only the fields' numbers and types matter."""
    from google.protobuf import descriptor_pb2, message_factory

    kinds: Any = descriptor_pb2.FieldDescriptorProto
    many, schema = (
        kinds.LABEL_REPEATED,
        descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3"),
    )
    messages: dict[str, dict[str, dict[str, Any]]] = {
        "Strings": {"values": {"type": kinds.TYPE_BYTES, "label": many}},
        "Floats": {"values": {"type": kinds.TYPE_FLOAT, "label": many}},
        "Integers": {"values": {"type": kinds.TYPE_INT64, "label": many}},
        "Feature": {name.lower(): {"type_name": name} for name in ("Strings", "Floats", "Integers")},
        "Entry": {"key": {"type": kinds.TYPE_BYTES}, "value": {"type_name": "Feature"}},
        "Features": {"entries": {"type_name": "Entry", "label": many}},
        "Example": {"features": {"type_name": "Features"}},
    }
    for name, fields in messages.items():
        message = schema.message_type.add(name=name)
        for number, (field, options) in enumerate(fields.items(), 1):
            message.field.add(name=field, number=number, **options)
    return message_factory.GetMessages([schema])["Example"]
