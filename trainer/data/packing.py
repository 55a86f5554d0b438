"""Windows of a token stream as rows in which documents don't see each other."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, Shaped


def pack(
    windows: Sequence[Int[np.ndarray, " tokens"]], seq_len: int, eos_id: int
) -> dict[str, Shaped[np.ndarray, "batch length"]]:
    """A full window has `seq_len + 1` tokens, since the last input needs its target. A shorter one is padded."""
    stream = np.zeros((len(windows), seq_len + 1), np.int32)
    for row, window in zip(stream, windows, strict=True):
        row[: len(window)] = window
    tokens, targets = stream[:, :-1], stream[:, 1:]
    index = np.arange(seq_len, dtype=np.int32)
    # Padding is known by its place, never by its id: any id may also be a real token.
    lengths = np.array([len(window) for window in windows])[:, None]

    ends = tokens == eos_id
    starts = np.ones_like(ends)
    starts[:, 1:] = ends[:, :-1]
    return {
        "tokens": tokens,
        "targets": targets,
        "weights": (~ends & (index + 1 < lengths)).astype(np.float32),
        "positions": index - np.maximum.accumulate(starts * index, axis=1),
        "segments": starts.cumsum(axis=1, dtype=np.int32) * (index < lengths),
    }
