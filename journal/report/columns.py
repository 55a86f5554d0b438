"""`metrics.jsonl` as an array for each metric. A million rows as dictionaries would take gigabytes."""

import io
import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow
import pyarrow.json

from ...common.paths import Path
from ..lines import parse_row, raw_lines
from .curves import Array

METRICS = (
    *("step", "loss", "eval_loss", "grad_norm", "lr", "tokens", "step_seconds", "tokens_per_s", "mfu"),
    *("elapsed_seconds", "cost_usd", "energy_kwh"),
    *("memory_gib", "data_wait_seconds", "gpu_utilisation", "gpu_watts"),
)
EVAL_SET = "eval_loss/"
_BATCH = 20_000


def read_columns(path: Path) -> dict[str, Array]:
    """All of `METRICS` and each evaluation set's loss, with NaN where a row has no value."""
    pieces = [piece for lines in itertools.batched(raw_lines(path), _BATCH) if (piece := _piece(lines))]
    return {
        name: np.concatenate([[], *(piece.get(name, piece["step"] * np.nan) for piece in pieces)])
        for name in sorted(set(METRICS).union(*pieces))
    }


def _piece(lines: Sequence[bytes]) -> dict[str, Array]:
    try:
        table = pyarrow.json.read_json(io.BytesIO(b"".join(lines)))
    except pyarrow.ArrowInvalid:  # Looking for torn lines takes several times as long as reading.
        if not (whole := b"".join(filter(parse_row, lines))):
            return {}
        table = pyarrow.json.read_json(io.BytesIO(whole))
    wanted = [name for name in table.column_names if name in METRICS or name.startswith(EVAL_SET)]
    return {name: table[name].to_numpy().astype(float) for name in wanted}
