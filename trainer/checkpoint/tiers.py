"""The two places that take saves: the run folder, and a fast folder on each host."""

import hashlib
import os
import shutil
import time
import uuid
import zipfile
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ...configs.run import CheckpointConfig
from ...journal import RunFolder
from .. import hosts
from ..state import TrainState
from .arrays import finish_writing, start_writing
from .shards import Shards, to_host

# At the first error Orbax stops waiting for its other writes, which would bring a deleted folder back.
_STRAGGLER_SECONDS = 0.5


class Tier(Protocol):
    event: str

    def path(self, step: int) -> os.PathLike[str]: ...

    def start(self, step: int, state: TrainState) -> Callable[[], None]:
        """On every host: copies to host memory, and gives a function that returns once all is stored."""
        ...

    def commit(self, step: int, record: dict[str, Any]) -> dict[str, Any]:
        """On the leader, once all have stored theirs. Returns what the event must say."""
        ...

    def discard(self, step: int) -> None:
        """On every host, after a failure."""

    def prune(self, step: int) -> None:
        """On every host, after a success."""


class Durable:
    event = "save"

    def __init__(self, config: CheckpointConfig, folder: RunFolder) -> None:
        self._config, self._folder, self.path = config, folder, folder.checkpoint_path

    def start(self, step: int, state: TrainState) -> Callable[[], None]:
        return start_writing(self.path(step), state)

    def commit(self, step: int, record: dict[str, Any]) -> dict[str, Any]:
        finish_writing(self.path(step))
        self._folder.commit_checkpoint(step, record)
        return {}

    def discard(self, step: int) -> None:
        if hosts.is_leader():
            time.sleep(_STRAGGLER_SECONDS)
            self._folder.delete_checkpoint(step)

    def prune(self, step: int) -> None:
        if hosts.is_leader():
            for old in self._folder.checkpoint_steps()[: -self._config.keep]:
                if not self._config.keep_every or old % self._config.keep_every:
                    self._folder.delete_checkpoint(old)


class Local:
    """A file of each process's shards. Its event commits it, so it means nothing without its run folder."""

    event = "local_save"

    def __init__(self, root: str, folder: RunFolder) -> None:
        run = hashlib.sha256(os.fsencode(folder.path)).hexdigest()[:16]
        self._folder = Path(root).expanduser().absolute() / f"meshrun-{run}"
        # Shards from different attempts must never meet: the data may have changed between them.
        self._attempt = hosts.from_leader(uuid.uuid4().hex[:12])

    def path(self, step: int, attempt: str = "") -> Path:
        return self._folder / f"{step}-{attempt or self._attempt}-{hosts.number()}.npz"

    def start(self, step: int, state: TrainState) -> Callable[[], None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        shards: Any = to_host(state)
        return lambda: np.savez(self.path(step), **shards)

    def commit(self, step: int, record: dict[str, Any]) -> dict[str, Any]:
        return {"attempt": self._attempt, **record}

    def discard(self, step: int) -> None:
        self.path(step).unlink(missing_ok=True)

    def prune(self, step: int) -> None:
        for path in self._folder.glob("*.npz"):
            saved, attempt, _ = path.stem.split("-")
            if attempt != self._attempt or int(saved) < step:  # A neighbour may have begun the next.
                path.unlink(missing_ok=True)

    def read(self, step: int, attempt: str) -> Shards | None:
        """None unless it is there and sound."""
        try:
            with zipfile.ZipFile(self.path(step, attempt)) as archive:
                # Read to its end, a member is checked against its CRC.
                return {n.removesuffix(".npy"): np.load(BytesIO(archive.read(n))) for n in archive.namelist()}
        except Exception:  # A damaged archive can raise nearly anything.
            return None

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
