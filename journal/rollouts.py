"""`rollouts.jsonl`: a few of the model's own completions, in a line for each logged step."""

from ..common.paths import Path
from .lines import Row, parse_row, raw_lines

FORMAT = 1


def read_rollouts(path: Path, most: int) -> list[Row]:
    """The first line, the last, and evenly spaced ones between."""
    kept, stride, last = list[bytes](), 1, b""
    for number, line in enumerate(line for line in raw_lines(path) if line.endswith(b"\n")):
        if number % stride == 0:
            kept.append(line)
        if len(kept) == most:
            kept, stride = kept[::2], 2 * stride
        last = line
    rows = map(parse_row, dict.fromkeys([*kept, last]))
    return [row for row in rows if row and row.get("format") == FORMAT]


def printable(text: str, keep: str = "") -> str:
    """A model can write a terminal's control sequences, and marks that reverse the text around it."""
    return "".join(each if each.isprintable() or each in keep else repr(each)[1:-1] for each in text)
