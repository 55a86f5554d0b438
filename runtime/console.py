"""What a person is told while a run goes on."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from . import hosts


def say(text: str) -> None:
    if not hosts.is_leader():
        return
    # One write, as several threads speak. A notebook shows stderr in red.
    with unheard():
        if sys.stderr.isatty():
            tqdm.write(f"{text}\n", sys.stderr, end="")  # Above the live line.
        else:
            print(f"{text}\n", end="", file=sys.stdout if in_notebook() else sys.stderr, flush=True)


def unheard() -> contextlib.AbstractContextManager[None]:
    """A closed pipe, terminal or file, or a full log disk, is no reason to stop."""
    return contextlib.suppress(OSError, ValueError)


@contextlib.contextmanager
def clean_stdout() -> Iterator[None]:
    """What is written there meanwhile goes to stderr. Gloo, and programs that a benchmark starts, write past Python."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


class NeverFailing(io.FileIO):
    """A stream that drops what it cannot write. Python would otherwise raise, and at exit change the status."""

    def write(self, data: Any) -> int:
        with unheard():
            return super().write(data)
        return len(data)


def in_notebook() -> bool:
    """Any library may import ipykernel. Only in a notebook does IPython's shell have a kernel."""
    ipython = sys.modules.get("IPython")
    return bool(ipython) and hasattr(ipython.get_ipython(), "kernel")
