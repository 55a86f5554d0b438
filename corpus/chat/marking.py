"""From spans of a text to its trained tokens."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jaxtyping import Bool

from ..tokenizer import code_points
from ..tokens import Ids

type Span = tuple[int, int]
type Marked = tuple[Ids, Bool[np.ndarray, " tokens"]]


def mark(
    encode: Callable[[list[str]], list[Ids]], text: str, spans: Sequence[Span], stops: Mapping[int, str]
) -> Marked:
    """Tokenises the text as a whole, as it will be in use. A token that crosses into a span belongs to it.

    A span's edge is found by tokenising up to it. Nothing merges across one of `stops`, so that can start
    from the last of them, and the work is linear.
    """
    (ids,) = encode([text])
    trained = np.zeros(len(ids), bool)
    character = token = 0
    for start, end in spans:
        before, through = encode([text[character:start], text[character:end]])
        last = token + len(through) - 1
        trained[token + shared(before, ids[token:]) : last + 1] = True
        stop = stops.get(int(through[-1])) if len(through) else None
        if stop and text.endswith(stop, 0, end) and shared(through, ids[token:]) == len(through):
            character, token = end - len(stop), last
    return ids, trained


def shared[T: (Ids, str)](a: T, b: T) -> int:
    """The length of their common beginning."""
    length = min(len(a), len(b))
    left, right = (code_points(x[:length]) if isinstance(x, str) else x[:length] for x in (a, b))
    return int(np.append(left != right, True).argmax())
