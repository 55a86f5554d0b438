"""Text that is already tokenised: bare ids as in nanoGPT, NumPy's `.npy`, and Megatron's `.bin` with its `.idx`."""

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from ...common.errors import InputError
from ..files import File, Span
from ..remote import open_file
from .content import Content

_IDS_AT_ONCE = 1 << 20
# llm.c and modded-nanogpt begin their files with 256 numbers, of which the first is a date.
_HEADED, _HEADER_BYTES = {20240520: "<u2", 20240801: "<u4"}, 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class Tokenised(NamedTuple):
    ids: Int[np.ndarray, " tokens"]
    is_document: bool
    """If so, it is to end with an end token. If not, it is part of a stream that has its own."""


class TokenFile(NamedTuple):
    file: File
    dtype: np.dtype
    offset: int
    """In bytes, of the first id."""
    length: int


def token_file(content: Content) -> TokenFile:
    file = content.file
    if file.compression:
        raise InputError(
            f"{file.path}: token ids are read in place, so they cannot be compressed. Unpack the file."
        )
    if file.format == "npy" or content.head.startswith(np.lib.format.MAGIC_PREFIX):
        dtype, offset, length = _npy(content)
    elif file.format == "megatron":
        dtype, offset, length = _megatron(file)
    elif headed := _HEADED.get(int.from_bytes(content.head[:4], "little")):
        dtype, offset, length = np.dtype(headed), _HEADER_BYTES, int.from_bytes(content.head[8:12], "little")
    else:
        dtype, offset = np.dtype(file.format).newbyteorder("<"), 0
        length = -(-file.size // dtype.itemsize)
    if (size := offset + length * dtype.itemsize) != file.size:
        raise InputError(
            f"{file.path} has {file.size:,} bytes, but {length:,} ids of {dtype.name} need {size:,}. "
            "Copy it again, or check the source's `format`."
        )
    return TokenFile(file, dtype, offset, length)


def document_ends(file: File, most: int | None = None) -> Int[np.ndarray, " documents"]:
    """Of a Megatron file, in tokens. A document may be several sequences, as sentences are for BERT."""
    with open_file(_index_of(file)) as index:
        *_, sequences, entries = _MEGATRON_HEADER.unpack(index.read(_MEGATRON_HEADER.size))
        index.seek(_MEGATRON_HEADER.size + 12 * sequences)
        firsts = np.frombuffer(index.read(8 * min(entries, most or entries)), "<i8")
        index.seek(_MEGATRON_HEADER.size)
        sizes = np.frombuffer(index.read(4 * int(firsts[-1])), "<i4")
    return np.unique(np.append([0], sizes).cumsum(dtype=np.int64)[firsts])[1:]


def read_tokens(content: Content, span: Span) -> Iterator[Tokenised]:
    """For ids that cannot be read in place."""
    _, dtype, offset, length = token_file(content)
    if documents := content.file.format == "megatron":
        if span.start:
            return
        edges = [0, *document_ends(content.file).tolist()]
    else:
        mine = span.share_of(length)
        edges = [*mine[::_IDS_AT_ONCE], mine.stop]
    content.raw.seek(offset + edges[0] * dtype.itemsize)
    for count in np.diff(edges).tolist():
        yield Tokenised(np.frombuffer(content.raw.read(count * dtype.itemsize), dtype), documents)


def _npy(content: Content) -> tuple[np.dtype, int, int]:
    npy, path = np.lib.format, content.file.path
    content.raw.seek(0)
    try:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(content.raw) == (1, 0) else npy.read_array_header_2_0
        )
        shape, by_columns, dtype = read_header(content.raw)
    except ValueError:
        raise InputError(
            f"{path} has no NumPy header. If it holds bare ids, set `format` to uint16 or uint32."
        ) from None
    if dtype.kind not in "iu" or (by_columns and len(shape) > 1):
        raise InputError(
            f"{path} holds {dtype}{' by columns' * by_columns}. Save the ids as a flat array of integers."
        )
    return dtype, content.raw.tell(), math.prod(shape)


def _megatron(file: File) -> tuple[np.dtype, int, int]:
    """Its length is where the index says that the last sequence ends."""
    try:
        with open_file(_index_of(file)) as index:
            magic, _, code, sequences, _ = _MEGATRON_HEADER.unpack(index.read(_MEGATRON_HEADER.size))
            if magic != b"MMIDIDX\0\0":
                raise ValueError
            dtype = np.dtype(_MEGATRON_TYPES[code])
            index.seek(_MEGATRON_HEADER.size + 4 * (sequences - 1))
            (size,) = struct.unpack("<i", index.read(4))
            index.seek(_MEGATRON_HEADER.size + 12 * sequences - 8)
            (start,) = struct.unpack("<q", index.read(8))
    except (OSError, ValueError, KeyError, struct.error):
        raise InputError(
            f"{_index_of(file)} is missing, damaged or no index of Megatron's. Replace it, or set the source's "
            "`format` to uint16 or uint32 to read the ids without it."
        ) from None
    return dtype, 0, start // dtype.itemsize + size


def _index_of(file: File) -> str:
    return f"{file.path.removesuffix('.bin')}.idx"
