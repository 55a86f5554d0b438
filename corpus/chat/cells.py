"""What pandas and `datasets` write into a cell: Python's or NumPy's repr of a list, and NaN for nothing."""

import ast
import math
import re
import warnings
from typing import Any

_PRINTED = re.compile(r"""\s*(\[\s*|array\(|list\()*\{?['"]""")
# An item, and the space after it if another follows with no comma.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\w.]++|[]})])(\s++(?![]}),:]|\Z))?""")


def from_repr(value: Any) -> Any:
    """The list or object that a string is the repr of. Anything else comes back as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    if not _PRINTED.match(value):
        return value
    # NumPy leaves out the commas, and Python would join two strings that have none between them.
    source = _ITEM.sub(lambda item: item[1] + ("," if item[2] else ""), value.strip())
    try:
        with warnings.catch_warnings(action="ignore"):  # Of escapes, in a text that is no repr.
            return _literal(ast.parse(source, mode="eval").body, top=True)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return value


def nan_as_null(value: Any) -> Any:
    """NaN is how pandas spells an empty cell."""
    if isinstance(value, dict):
        return {key: nan_as_null(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(nan_as_null, value)]
    return None if isinstance(value, float) and math.isnan(value) else value


def _literal(node: ast.expr | None, top: bool = False) -> Any:
    match node:
        case ast.List(items):
            return [*map(_literal, items)]
        case ast.Tuple(items) if not top:
            return [*map(_literal, items)]
        case ast.Dict(keys, values):
            return dict(zip(map(_literal, keys), map(_literal, values), strict=True))
        case ast.Call(ast.Name("array" | "list") | ast.Attribute(ast.Name("np")), [inner]):
            return _literal(inner)
        case ast.Name("nan"):
            return None
    # This refuses the `...` with which NumPy abridges a long array.
    if node is None or not isinstance(value := ast.literal_eval(node), str | int | float | None):
        raise ValueError("not a value of JSON")
    return value
