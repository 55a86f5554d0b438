"""Points from a CSV file, or from the JSON that `meshrun forecast` has printed."""

import math
import re
from collections import Counter

from pydantic import TypeAdapter, ValidationError

from ...common.errors import InputError
from ...common.paths import Path
from ...common.storage import size_of
from ...configs.run import AMOUNTS, quantity_in
from ...corpus.files import File, Span
from ...corpus.formats.content import Content, opened
from ...corpus.formats.records import REMARK
from ...corpus.formats.spreadsheets import read_table
from .fit import FORMAT, Point, listed

# The first that a file has counts.
_HEADINGS = {
    "parameters": ("parameters", "params", "n_params", "num_params", "num_parameters", "model_size", "n"),
    "tokens": ("tokens", "n_tokens", "num_tokens", "training_tokens", "train_tokens", "d"),
    "flops": ("flops", "flop", "training_flops", "training_flop", "compute", "c"),
    "loss": ("loss", "eval_loss", "val_loss", "validation_loss", "final_loss"),
}
_SPELLINGS = {
    role: [*dict.fromkeys(each for name in names for each in (name, name.replace("_", " ")))]
    for role, names in _HEADINGS.items()
}
_NO_LOSS = ("", "nan", "inf", "na", "n/a", "#n/a", "null", "none", "-")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\s\u2019])\d{3}(\1\d{3})*(?!\1)([.,]0+)?")
_FEWEST = 100  # A smaller count is in millions or billions.


def read_points(path: Path) -> tuple[list[Point], list[str]]:
    """With notes on what was left out."""
    with opened(File(str(path), size_of(path), "", "csv")) as content:
        if content.head.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{"):
            return _from_forecast(path, content.whole().read()), []
        return _from_table(path, content)


def count_in(text: str) -> float | None:
    """Of `7B`, `7e9`, `7,000,000,000`, or `7,5E+09` with a decimal comma."""
    if grouped := _GROUPED.fullmatch(text := text.strip()):
        return float(re.sub(r"\D", "", text.removesuffix(grouped[3] or "")))
    if re.search(r",\d{3} ?[a-df-z]", text, re.IGNORECASE):  # 1,500M may be 1.5 million or 1.5 billion.
        return None
    try:
        value = float(text := text.replace(",", "."))
    except ValueError:
        return quantity_in(text, AMOUNTS)
    return value if 1 <= value < 1e40 else None


def _from_forecast(path: Path, text: bytes) -> list[Point]:
    try:
        forecast = TypeAdapter(dict).validate_json(text.removeprefix(b"\xef\xbb\xbf"))
        if (found := forecast.get("format", FORMAT)) != FORMAT:
            raise InputError(f"{path} has format {found}, but this meshrun reads {FORMAT}. Upgrade meshrun.")
        points = TypeAdapter(list[Point]).validate_python(forecast.get("runs"))
    except ValidationError:
        points = []
    if not points or not all(0 < value < math.inf for point in points for value in point[1:]):
        raise InputError(
            f"{path} does not list a forecast's `runs`. Name what `meshrun forecast --json` printed, or a CSV file."
        )
    return points


def _from_table(path: Path, content: Content) -> tuple[list[Point], list[str]]:
    counts, wanted = Counter(), [name for names in _SPELLINGS.values() for name in names]
    if not (rows := [*read_table(content, Span(content.file, 0, content.file.size), wanted, counts)]):
        raise InputError(
            f"{path} has no rows. Write a header, parameters,tokens,loss, and a row for each run."
        )
    present = {role: [name for name in names if name in rows[0][1]] for role, names in _SPELLINGS.items()}
    columns = {role: names[0] for role, names in present.items() if names}
    if "loss" not in columns or len(columns) < 3:
        raise InputError(
            f"{path} needs the column loss, and two of parameters, tokens and flops. Its header has "
            f"{listed([repr(name[:40]) for name in rows[0][1]])}. Rename them."
        )
    if len(columns) > 3:
        del columns["flops"]
    notes = [f"{path.name}: {n} {what.removeprefix(REMARK)}." for what, n in counts.items() if n]
    notes += (
        f"{path.name}: the column {names[0]} is used, and not {' or '.join(names[1:])}."
        for role, names in present.items()
        if role in columns and names[1:]
    )

    points, blank = [], []
    for line, row in rows:
        if row[columns["loss"]].strip().lower() in _NO_LOSS:
            blank.append(f"line {line}")
            continue
        found = {role: _number(role, row[name], f"{path}, line {line}") for role, name in columns.items()}
        if flops := found.pop("flops", None):
            known, missing = ("parameters", "tokens") if "parameters" in found else ("tokens", "parameters")
            found[missing] = flops / (6 * found[known])
            if found[missing] < _FEWEST:
                raise InputError(
                    f"{path}, line {line}: {flops:g} FLOPs make {found[missing]:.3g} {missing}. Give FLOPs in full, "
                    "such as 6e18."
                )
        points.append(Point(f"{path.name}:{line}", **found))
    if "flops" in columns:
        notes.append(f"{path.name}: FLOPs are taken to be 6 x parameters x tokens.")
    return points, notes + (
        [f"{path.name}: left out, with no finite loss: {listed(blank)}."] if blank else []
    )


def _number(role: str, text: str, where: str) -> float:
    if role == "loss":
        try:
            if 0 < (loss := float(text.replace(",", "."))) < math.inf:
                return loss
        except ValueError:
            pass
        raise InputError(f"{where}: the loss {text[:40]!r} is not a number above 0. Write it as 2.75.")
    # One dot before three digits may be a decimal point, in a column of billions, or divide thousands.
    if re.fullmatch(r"\s*\d{1,3}\.\d{3}\s*", text) or (count := count_in(text) or 0) < _FEWEST:
        raise InputError(
            f"{where}: {text[:40]!r} is not a full count of {role}. Write it as 1500000000, 1.5e9 or 1.5B."
        )
    return count
