"""What tells a user's own launch from what someone else put in a run folder. It is kept in the user's cache."""

import contextlib
import hashlib
import os
import secrets
from pathlib import Path

from ..common.paths import user_cache

COMPILED = "MESHRUN_COMPILED"
"""Names the job's own folder in `RUN/compiled/`."""


def keep_receipt(record: bytes) -> None:
    with contextlib.suppress(OSError):  # The job has started by now, and `--trust` still reaches it.
        _write(_place(record, "receipt"), "")


def has_receipt(record: bytes) -> bool:
    return os.path.exists(_place(record, "receipt"))


def compiled_name(run_dir: str) -> str:
    """One that nobody can have guessed, and filled beforehand. A dry run shows that of the next launch."""
    path, name = _place(os.fsencode(run_dir), "compiled"), secrets.token_hex(16)
    with contextlib.suppress(OSError):
        if path.exists() and (kept := path.read_text()):
            return kept
        _write(path, name)
    return name


def retire_compiled_name(run_dir: str) -> None:
    """Once a job has used it, all who can list the run folder know it."""
    with contextlib.suppress(OSError):
        _place(os.fsencode(run_dir), "compiled").unlink()


def _place(key: bytes, kind: str) -> Path:
    return Path(user_cache(), "launches", f"{hashlib.sha256(key).hexdigest()}.{kind}")


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    path.write_text(text)
