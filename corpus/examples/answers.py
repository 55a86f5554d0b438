"""What the built-in rewards compare: a record's right answers, and a completion's."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

_NUMBER = re.compile(
    r"""(?P<minus>(?<![\w.)])[-\u2212]\\?[$€£]?)?       # After a word or a number it is a hyphen.
    (?: \\[dt]?frac\{(?P<above>-?\d+)\}\{(?P<below>[1-9]\d*)\}
      | (?P<whole>\d{1,3}(,\d{3})+(?!\d) | \d+ | (?<![\w.])(?=\.\d))
        (?P<decimals>(\.\d+)?([eE][-+]?\d{1,3}(?!\d))?) (/(?P<divisor>[1-9]\d*))? )""",
    re.VERBOSE,
)
_MOST_DIGITS = 1000  # Python refuses to convert many more.


def last_number(text: str) -> Fraction | None:
    matches = [*_NUMBER.finditer(text.replace("{,}", ","))]
    if not matches or len((last := matches[-1])[0]) > _MOST_DIGITS:
        return None
    above = Fraction(last["above"] or last["whole"].replace(",", "") + last["decimals"])
    return (-above if last["minus"] else above) / int(last["below"] or last["divisor"] or 1)


READERS: dict[str, Callable[[str], object]] = {"exact_match": str.strip, "number_match": last_number}


def right_answers(reward: str, value: Any) -> list[object]:
    """A field holds one, or a list of all that are right."""
    read = _only_number if reward == "number_match" else READERS[reward]
    return [read(str(each)) for each in (value if isinstance(value, list) else [value])]


def _only_number(text: str) -> Fraction | None:
    """Alone, or after GSM8K's `####`. The last of several would make 5 of `1234,5`, and 3 of `2x+3`."""
    text = text.rpartition("####")[2].replace("{,}", ",").strip().strip("$€£").rstrip("%.").removeprefix("+")
    return last_number(text) if _NUMBER.fullmatch(text) else None
