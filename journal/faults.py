"""Each failing process leaves its error in the run folder, so that one of them can be shown as the cause."""

import contextlib
import json
import os
import re
import socket
import time
from collections.abc import Mapping
from typing import NamedTuple

from ..common.storage import children, make_folder, write_atomically
from .folder import RunFolder

DEFAULT_SECRETS = ("HF_TOKEN", "WANDB_API_KEY")
AWS_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")

# What the other processes say when one is gone.
_ECHO = re.compile(
    r"gloo|heartbeat|barrier timed out|coordination service|remote process exited", re.IGNORECASE
)
_ONE_FAILURE_SECONDS = 120
_LONGEST = 8000


class Fault(NamedTuple):
    time: float
    host: str
    error: str


def without_secrets(text: str, secrets: Mapping[str, str] | None = None) -> str:
    """A library's error may quote the token that it was refused with. By default, this process's secrets."""
    if secrets is None:
        names = (*DEFAULT_SECRETS, *AWS_SECRETS, *os.environ.get("MESHRUN_SECRETS", "").split())
        secrets = {name: os.environ[name] for name in names if os.environ.get(name)}
    for name, value in secrets.items():
        text = text.replace(value, f"${name}")
    return text


def record_fault(folder: RunFolder, error: str) -> None:
    """Echoes are not recorded: there may be thousands, and none of them is news."""
    # Indented lines are a traceback's frames.
    if any(_ECHO.search(line) for line in error.splitlines() if not line.startswith(" ")):
        return
    fault = Fault(time.time(), socket.gethostname(), without_secrets(error)[-_LONGEST:])
    with contextlib.suppress(Exception):  # The storage may be the very thing that failed.
        make_folder(folder.faults_path)
        name = f"{fault.time:.6f}-{fault.host}-{os.getpid()}.json"
        write_atomically(folder.faults_path / name, [json.dumps(fault._asdict()).encode()])


def first_fault(folder: RunFolder, since: float) -> Fault | None:
    """The earliest error of the latest failure."""
    files = {
        float(path.name.partition("-")[0]): path
        for path in children(folder.faults_path)
        if path.suffix == ".json"
    }
    start = max(since, max(files, default=0) - _ONE_FAILURE_SECONDS)
    first = min((when for when in files if when >= start), default=None)
    return None if first is None else Fault(**json.loads(files[first].read_bytes()))
