"""What a person sees while a run trains."""

import datetime
import sys
from typing import Any

from . import hosts


def say(text: str) -> None:
    if hosts.is_leader():
        print(text, file=sys.stderr, flush=True)


def progress_line(row: dict[str, Any], steps: int) -> str:
    left = datetime.timedelta(seconds=round((steps - row["step"]) * row["step_seconds"]))
    parts = [
        f"step {row['step']:>{len(str(steps))}}/{steps}",
        f"loss {row['loss']:.4f}",
        f"lr {row['lr']:.2e}",
        f"{row['tokens_per_s']:,.0f} tokens/s",
        *([f"MFU {row['mfu']:.1%}"] if row["mfu"] else []),
        f"{left} left",
        *(f"{name} {value:.4f}" for name, value in row.items() if name.startswith("eval_loss")),
    ]
    return "  ".join(parts)
