"""A job's number and logs, as a stored handle names them. The run folder may be someone else's."""

import os
import re
from pathlib import Path

from ...common.errors import InputError, reason_of
from ..launcher import Handle


class StoredJob:
    def __init__(self, handle: Handle) -> None:
        self.id = _stored(handle, "id", r"\d+")
        self.logs = Path(_stored(handle, "logs", r"(/[^\0]*)?/logs/[a-z][-a-z0-9]*/\d+"))
        self.output = self.logs.with_suffix(".out")
        if any(map(os.path.islink, [self.logs, self.logs.parent])):
            raise InputError(f"{self.logs} leads through a link, so it holds no job's logs. Remove the link.")

    def read(self, path: Path) -> str | None:
        """None unless it is a plain file: a link could lead anywhere, and a pipe would never end."""
        try:
            return path.read_text(errors="replace") if path.is_file() and not path.is_symlink() else None
        except FileNotFoundError:  # A requeued job removes its status.
            return None
        except OSError as error:
            raise InputError(f"Cannot read {path}: {reason_of(error)}. Ask the job's owner.") from None

    def write_status(self, text: str) -> None:
        self.logs.mkdir(exist_ok=True)
        (self.logs / "status").unlink(missing_ok=True)
        with open(self.logs / "status", "x") as file:  # Which follows no link.
            file.write(text)


def _stored(handle: Handle, key: str, pattern: str) -> str:
    if isinstance(text := handle.get(key), str) and re.fullmatch(pattern, text, re.ASCII):
        return text
    raise InputError(
        f"launch.json is damaged: {text!r} cannot be a Slurm job's {key}. Delete it once its job has ended."
    )
