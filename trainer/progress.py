"""What a person is told while a run goes on."""

import datetime
import sys

from tqdm import tqdm

from ..journal.lines import Row
from . import hosts
from .environment import in_notebook


def say(text: str) -> None:
    if not hosts.is_leader():
        return
    # One write, as several threads speak. A notebook shows stderr in red.
    if sys.stderr.isatty():
        tqdm.write(f"{text}\n", sys.stderr, end="")  # Above the live line.
    else:
        print(f"{text}\n", end="", file=sys.stdout if in_notebook() else sys.stderr, flush=True)


def progress_line(row: Row, steps: int, brief: bool = False) -> str:
    """A brief one fits 80 columns."""
    left = datetime.timedelta(seconds=round((steps - row["step"]) * row["step_seconds"]))
    evaluation = [name for name in row if name.startswith(("eval_loss", "eval_accuracy"))]
    parts = [
        f"step {row['step']:>{len(str(steps))}}/{steps}",
        f"loss {row['loss']:.4f}",
        *([] if brief else [f"lr {row['lr']:.2e}"]),
        f"{row['tokens_per_s']:,.0f} tokens/s",
        *([f"MFU {row['mfu']:.1%}"] if row["mfu"] else []),
        f"{row['memory_gib']:.1f} GiB",
        f"{left} left",
        *([f"${row['cost_usd']:,.2f}"] if row["cost_usd"] and not brief else []),
        *(f"{name} {row[name]:.4f}" for name in evaluation if not brief),
    ]
    return "  ".join(parts)
