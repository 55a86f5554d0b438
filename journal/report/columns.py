"""`metrics.jsonl` as an array for each metric. A million rows as dictionaries would take gigabytes."""

import io
import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow
import pyarrow.json

from ...common.paths import Path
from ..lines import BENCHMARK, LAYERS, NORMS, parse_row, raw_lines
from .curves import Array

METRICS = (
    *("step", "loss", "eval_loss", "grad_norm", "lr", "tokens", "step_seconds", "tokens_per_s", "mfu"),
    *("elapsed_seconds", "cost_usd", "energy_kwh"),
    *("memory_gib", "data_wait_seconds", "gpu_utilisation", "gpu_watts"),
    *("reward", "eval_reward", "completion_length", "entropy", "kl"),
)
EVAL_SET, REWARD = "eval_loss/", "reward/"
_FAMILIES = (EVAL_SET, REWARD, BENCHMARK, *NORMS)
_BATCH = 20_000


def read_columns(path: Path) -> dict[str, Array]:
    """All of `METRICS` and those of each evaluation set, reward, benchmark and norm. NaN where a row has no value.

    The norms of a stack are `[rows, layers]`.
    """
    pieces = [piece for lines in itertools.batched(raw_lines(path), _BATCH) if (piece := _piece(lines))]
    return {name: _joined(name, pieces) for name in sorted(set(METRICS).union(*pieces))}


def _joined(name: str, pieces: list[dict[str, Array]]) -> Array:
    none = next((piece[name][:0] for piece in pieces if name in piece), np.zeros(0))
    parts = (
        piece[name] if name in piece else np.full((len(piece["step"]), *none.shape[1:]), np.nan, none.dtype)
        for piece in pieces
    )
    return np.concatenate([none, *parts])


def _piece(lines: Sequence[bytes]) -> dict[str, Array]:
    try:
        table = pyarrow.json.read_json(io.BytesIO(b"".join(lines)))
    except pyarrow.ArrowInvalid:  # Looking for torn lines takes several times as long as reading.
        if not (whole := b"".join(filter(parse_row, lines))):
            return {}
        table = pyarrow.json.read_json(io.BytesIO(whole))
    wanted = [name for name in table.column_names if name in METRICS or name.startswith(_FAMILIES)]
    # A task of the user's may log an array as `entropy`.
    scalars = [name for name in wanted if not pyarrow.types.is_nested(table[name].type)]
    stacks = [
        name for name in wanted if name.startswith(NORMS) and name.endswith(LAYERS) and name not in scalars
    ]
    columns = {name: table[name].to_numpy().astype(float) for name in scalars}
    return columns | {name: _by_layer(table[name].combine_chunks()) for name in stacks}


def _by_layer(lists: pyarrow.ListArray) -> Array:
    present = lists.is_valid().to_numpy(zero_copy_only=False)
    values = lists.flatten().to_numpy(zero_copy_only=False).reshape(present.sum(), -1)
    rows = np.full((len(lists), values.shape[1]), np.nan, np.float32)
    rows[present] = values
    return rows
