"""CSV and TSV as spreadsheets save them: with commas, semicolons or tabs, and perhaps a title above the header."""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator

from ...common.errors import InputError
from ..files import Span
from .content import Content
from .records import MAX_RECORD_BYTES, REMARK, TOO_LONG, Records

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs"}
_NONE = "\x1f"  # With one column, whatever delimiter a cell holds is text.
_ROWS_ABOVE_THE_HEADER = 20
_QUOTING = (
    'Save the file again from a spreadsheet, or put such cells in quotes and write each " in them twice.'
)


def read_table(content: Content, span: Span, wanted: Collection[str], counts: Counter[str]) -> Records:
    """The header is the first row that names a `wanted` column. A record's place is its first line."""
    if span.start:  # A cell may hold line ends, so no later byte is known to begin a row.
        return
    content.require_text()
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    above, delimiter = _layout(content, wanted)
    _, header = next(itertools.islice(_rows(content, delimiter), above, None), (0, []))
    spaced = bool(header[1:]) and all(name.startswith(" ") for name in header[1:])
    rows = (delimiter == "\t" and _unquoted_rows(content)) or _rows(content, delimiter, spaced)
    rows = itertools.islice(rows, above, None)
    _, header = next(rows, (0, []))
    names = [name.strip() for name in header]
    recased = {name.lower(): name for name in wanted if name not in names}
    names = [recased.get(name.lower(), name) for name in names]
    if twice := [name for name in wanted if names.count(name) > 1]:
        raise InputError(f"{content.file.path}: two columns are named {twice[0]!r}. Rename one.")
    counts[f"{REMARK}row(s) above a header left out"] += above
    for line, row in rows:
        if row == header and len(names) > 1:
            counts[f"{REMARK}repeat(s) of a header left out"] += 1
        elif any(row[len(names) :]) or any(name in wanted for name in names[len(row) :]):
            raise InputError(
                f"{content.file.path}, line {line}: {len(row)} cells under a header of {len(names)}, read with "
                f"{_DELIMITERS.get(delimiter, 'one column')}. A cell may hold one, or a line end. {_QUOTING}"
            )
        else:
            yield line, {name: cell for name, cell in zip(names, row, strict=False) if name}


def _layout(content: Content, wanted: Collection[str]) -> tuple[int, str]:
    """How many rows lie above the header, and the delimiter."""
    if stated := re.match(rb"(?:\xef\xbb\xbf)?sep=([,;\t])\r?\n", content.head):
        return 1, stated[1].decode()
    headers, first_rows, names = [], [], {*map(str.lower, wanted)}
    for delimiter in _DELIMITERS:
        rows: list[list[str]] = []
        with contextlib.suppress(_Malformed):
            rows.extend(row for _, row in itertools.islice(_rows(content, delimiter), _ROWS_ABOVE_THE_HEADER))
        filled = [sum(map(bool, map(str.strip, row))) for row in rows]
        first_rows += [(False, 0, -len(row), delimiter) for row in rows[:1]]
        for above, row in enumerate(rows):
            # A title has fewer cells than the header. A record may hold any word.
            if (
                names & {cell.strip().lower() for cell in row}
                and max(filled[:above], default=0) < filled[above]
            ):
                headers.append((len(row) == 1, above, -len(row), delimiter))
    # Without a known name the first row is the header, and the message will list its names.
    (alone, above, width, delimiter), *others = sorted(headers or first_rows) or [(True, 0, -1, _NONE)]
    if rivals := [other[-1] for other in others if headers and not alone and other[:2] == (False, above)]:
        raise InputError(
            f"{content.file.path}: its header can be read with {_DELIMITERS[delimiter]} or with "
            f"{_DELIMITERS[rivals[0]]}. Add a first line such as `sep={delimiter}`."
        )
    return above, delimiter if width < -1 else _NONE


def _unquoted_rows(content: Content) -> Iterator[tuple[int, list[str]]] | None:
    """Many programs write no quoting. Then all lines have as many tabs, and a quote is text unless it wraps a cell."""
    tabs = (line.count("\t") for line in _lines(content) if line.strip())
    if len([*itertools.islice(itertools.groupby(tabs), 2)]) > 1:
        return None

    def cell(text: str) -> str:
        return text[1:-1].replace('""', '"') if re.fullmatch('"(?:[^"]|"")*+"', text) else text

    lines = enumerate(_lines(content), 1)
    return ((number, [*map(cell, line.rstrip("\n").split("\t"))]) for number, line in lines if line.strip())


class _Malformed(InputError):
    pass


def _rows(content: Content, delimiter: str, spaced: bool = False) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(_lines(content), delimiter=delimiter, skipinitialspace=spaced, strict=True), 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        problem = (
            TOO_LONG if "limit" in str(error) else f"a quote is not closed where its cell ends. {_QUOTING}"
        )
        raise _Malformed(f"{content.file.path}, line {line}: {problem}") from None


def _lines(content: Content) -> Iterator[str]:
    # Bytes that are no UTF-8 come through, so that the message can name their line.
    stream = io.TextIOWrapper(content.whole(), "utf-8-sig", "surrogateescape")
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_BYTES + 1), ""), 1):
        if len(line) > MAX_RECORD_BYTES:
            raise InputError(f"{content.file.path}, line {number}: {TOO_LONG}")
        if not line.isascii() and (odd := re.search("[\udc80-\udcff]", line)):
            raise InputError(
                f"{content.file.path}, line {number}: byte 0x{ord(odd[0]) & 255:02X} is not UTF-8. "
                "Save the file as CSV UTF-8."
            )
        yield line
