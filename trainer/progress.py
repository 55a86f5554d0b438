"""How fast a run goes, and what a person sees of that."""

import datetime
import sys
from collections.abc import Sequence
from typing import Any

from ..configs import RunConfig
from ..configs.families import OwnConfig
from ..planner.chips import peak_flops
from ..planner.counts import flops_per_token
from . import hosts


def say(text: str) -> None:
    if hosts.is_leader():
        print(f"{text}\n", end="", file=sys.stderr, flush=True)  # One write, as several threads speak.


def speed_metrics(config: RunConfig, devices: Sequence[Any], step: int, seconds: float) -> dict[str, Any]:
    tokens, peak = config.data.tokens_per_step, peak_flops(devices[0].device_kind)
    peak = None if isinstance(config.model, OwnConfig) else peak  # Its operations are unknown.
    flops = tokens * flops_per_token(config.model, config.data.seq_len)
    return {
        "tokens": step * tokens,
        "step_seconds": seconds,
        "tokens_per_s": tokens / seconds,
        "mfu": peak and flops / (seconds * peak * len(devices)),
    }


def progress_line(row: dict[str, Any], steps: int) -> str:
    left = datetime.timedelta(seconds=round((steps - row["step"]) * row["step_seconds"]))
    parts = [
        f"step {row['step']:>{len(str(steps))}}/{steps}",
        f"loss {row['loss']:.4f}",
        f"lr {row['lr']:.2e}",
        f"{row['tokens_per_s']:,.0f} tokens/s",
        *([f"MFU {row['mfu']:.1%}"] if row["mfu"] else []),
        f"{left} left",
        *(
            f"{name} {value:.4f}"
            for name, value in row.items()
            if name.startswith(("eval_loss", "eval_accuracy"))
        ),
    ]
    return "  ".join(parts)
