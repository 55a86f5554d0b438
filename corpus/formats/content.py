"""Opens a file and tells from its first bytes what it holds, whatever its name says."""

import codecs
import contextlib
import functools
import io
import json
import math
import re
from collections.abc import Iterator
from typing import IO, Any

from ...common.errors import InputError, RunError, reason_of
from ...configs.data import FORMATS, TOKEN_FORMATS
from ..files import File, Span
from ..remote import open_file
from .records import MAX_RECORD_BYTES

_HEAD_BYTES = 4096
_COMPRESSION = {rb"\x1f\x8b": "gzip", rb"\x28\xb5\x2f\xfd": "zstd", rb"BZh\d1AY&SY": "bz2"}
_BINARY_RECORDS = {
    rb"PAR1\x15": "parquet",
    rb"ARROW1\0": "arrow",
    rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f": "arrayrecord",
}
_BINARY = "binary, not text. If it holds token ids, set the source's `format` to uint16 or uint32"
_NOT_TEXT = {
    rb"(?s).{257}ustar(  )?\x00": "a tar archive. Unpack it",
    rb"PK\x03\x04": "a zip archive or an office file. Unpack it, or save it as CSV",
    rb"\xfd7zXZ|7z\xbc\xaf|\x04\x22\x4d\x18|Rar!\x1a": "packed. Only .gz, .zst and .bz2 are unpacked: unpack it",
    rb"%PDF-": "a PDF. Extract its text",
    rb"(?s).*\x00": _BINARY,
}
_POINTER = re.compile(rb"version https://git-lfs\.|/annex/objects/")


class Content:
    """`file.format` is what it has proved to be."""

    def __init__(self, file: File, raw: IO[bytes], field: str) -> None:
        self.file, self.raw, self._stated = file, raw, bool(file.known_format)
        self._compression, self._encoding = None, "utf-8"
        self.head = raw.read(_HEAD_BYTES)
        if _POINTER.match(self.head):
            raise InputError(
                f"{file.path} is a pointer of Git LFS or git-annex, not the data. Run `git lfs pull`."
            )
        if file.format in TOKEN_FORMATS or file.format not in FORMATS:
            return
        binary = b"\0" in self.head and not _first_match(_BINARY_RECORDS, self.head)
        self._compression = _first_match(_COMPRESSION, self.head) or (binary and file.compression) or None
        if self._compression:
            self.head = self.whole().read(_HEAD_BYTES)
        if self.head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and file.format != "arrow":
            self._encoding = json.detect_encoding(self.head)
            self.head = self.head[: _HEAD_BYTES - 4].decode(self._encoding, "replace").encode()
        self.file = file._replace(known_format=file.known_format or self._format(field))

    def whole(self) -> IO[bytes]:
        """Unpacked and in UTF-8, from the beginning."""
        return self.enter(Span(self.file, 0, self.file.size), 0)[0]

    def enter(self, span: Span, position: int) -> tuple[IO[bytes], int, float]:
        """The plain bytes from `position` on, and the positions in them at which to start and stop."""
        plain = not self._compression and self._encoding == "utf-8"
        self.raw.seek(position if plain else 0)
        stream: Any = _Borrowed(self.raw)
        if plain:
            return io.BufferedReader(stream, 1 << 18), position, span.stop
        import pyarrow

        if (
            self._compression
        ):  # Arrow reads every frame and notices a truncated one, where others end in silence.
            stream = pyarrow.CompressedInputStream(stream, self._compression)
        if self._encoding != "utf-8":
            stream = pyarrow.transcoding_input_stream(
                pyarrow.input_stream(stream, None), self._encoding, "utf8"
            )
        # There is one way in, so the first span has it all.
        return io.BufferedReader(stream, 1 << 18), 0, 0 if span.start else math.inf

    def require_text(self) -> None:
        if self.file.format == "jsonl" and self.head.startswith(
            b'{"'
        ):  # Its reader will name the line at fault.
            return
        named_binary = self.file.suffix == ".bin" and not self._stated
        if what := _first_match(_NOT_TEXT, self.head) or (named_binary and _BINARY):
            raise InputError(f"{self.file.path} is {what}, or leave it out.")

    def decode(self, data: bytes | bytearray, position: int) -> str:
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            problem = (
                f"byte 0x{data[error.start]:02X} is not UTF-8. Convert the file to UTF-8 or leave it out."
            )
            raise self.bad_line(position + error.start, problem) from None

    def bad_line(self, position: int, problem: str) -> InputError:
        """Lines are counted only now, since a reader that starts in mid-file doesn't know its line."""
        line, stream = 1, self.whole()
        while block := stream.read(min(position, 1 << 20)):
            line += block.count(b"\n")
            position -= len(block)
        return InputError(f"{self.file.path}, line {line}: {problem}")

    def _format(self, field: str) -> str:
        if not self._compression and (binary := _first_match(_BINARY_RECORDS, self.head)):
            return binary
        named, start = self.file.format, self.head.removeprefix(codecs.BOM_UTF8).lstrip()
        if named not in ("text", "json", "jsonl"):
            return named
        if start.startswith(b"{"):
            return self._json_format(named)
        if named != "text":
            return "json" if start.startswith(b"[") else "jsonl"
        if re.match(rb'\[\s*{\s*"', start) and self.file.suffix in ("", ".txt"):
            return "json"
        header = re.match(rb'[\w" .-]{0,40}([,;\t])([\w" .-]{0,40}\1)*[\w" .-]{0,40}(?=\r?\n.*\1)', start)
        return "csv" if header and field.encode() in header[0].replace(b'"', b"").split(header[1]) else "text"

    def _json_format(self, named: str) -> str:
        raw = iter(functools.partial(self.whole().readline, MAX_RECORD_BYTES), b"")
        lines = (line for each in raw if (line := each.removeprefix(codecs.BOM_UTF8).strip()))
        first, second = next(lines), next(lines, b"")
        try:
            is_record = bool(json.loads(first))
        except (ValueError, RecursionError):
            return "json" if named == "jsonl" and first == b"{" else named
        if named == "json":
            return "jsonl" if second else "json"
        return "jsonl" if is_record and second[:1] in b"{" else named


class _Borrowed(io.RawIOBase):
    """A file that stays open when the stream around it is closed."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def opened(file: File, field: str = "text") -> Iterator[Content]:
    try:
        with open_file(file.path) as raw:
            yield Content(file, raw, field)
    except ConnectionError as error:  # A restart may get through.
        raise RunError(f"{file.path}: {error}.") from None
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"{file.path}: cannot be read ({reason_of(error)}). Replace it or leave it out."
        ) from None


def _first_match(meanings: dict[bytes, str], head: bytes) -> str | None:
    return next((meaning for pattern, meaning in meanings.items() if re.match(pattern, head)), None)
