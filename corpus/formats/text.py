"""A text file is one document, which streams in passages."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..files import Span
from .content import Content

PASSAGE_BYTES = 64 << 10  # Divides `PIECE_BYTES`, so a text is cut in the same places however it is read.
# Where to cut a text, best first. Tokens don't run from a word into the white space after it.
_CUTS = [re.compile(cut) for cut in (rb"[A-Za-z0-9](?=\s)", rb"\S(?=\s)", rb"[^\r](?=[^\x80-\xbf])")]


class Passage(NamedTuple):
    """A document, or a part of one that is too long to hold in memory."""

    text: str
    first: bool = True
    last: bool = True


def read_text(content: Content, span: Span) -> Iterator[Passage]:
    content.require_text()
    stream, position, stop = content.enter(span, span.start)
    block = stream.read(PASSAGE_BYTES)
    skip = _cut(block) if position else 0
    while block and position < stop:
        following = stream.read(PASSAGE_BYTES)
        cut = _cut(following)
        text = content.decode(block[skip:] + following[:cut], position + skip)
        text = text if position else text.removeprefix("\ufeff")
        yield Passage(text.replace("\r\n", "\n"), first=not position, last=not following)
        block, skip, position = following, cut, position + len(block)


def _cut(block: bytes) -> int:
    matches = (cut.search(block, 0, 4096) for cut in _CUTS)
    return next((match.end() for match in matches if match), len(block))
