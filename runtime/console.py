"""What a person is told while a run goes on."""

import sys

from tqdm import tqdm

from . import hosts


def say(text: str) -> None:
    if not hosts.is_leader():
        return
    # One write, as several threads speak. A notebook shows stderr in red.
    if sys.stderr.isatty():
        tqdm.write(f"{text}\n", sys.stderr, end="")  # Above the live line.
    else:
        print(f"{text}\n", end="", file=sys.stdout if in_notebook() else sys.stderr, flush=True)


def in_notebook() -> bool:
    """Any library may import ipykernel. Only in a notebook does IPython's shell have a kernel."""
    ipython = sys.modules.get("IPython")
    return bool(ipython) and hasattr(ipython.get_ipython(), "kernel")
