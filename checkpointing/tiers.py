"""The two places that take saves: the run folder, and a fast folder on each host."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import time
import uuid
import zipfile
from collections.abc import Callable, Mapping
from io import BytesIO
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np
from jaxtyping import PyTree

from ..common.errors import InputError
from ..configs.mesh import MeshConfig
from ..configs.run import CheckpointConfig
from ..configs.schema import RunConfig
from ..journal import RunFolder
from ..models.trees import by_name
from ..runtime import hosts
from .arrays import finish_writing, start_writing
from .info import CheckpointInfo, fixed_keys, load_info

type Shards = Mapping[str, np.ndarray]
# At the first error Orbax stops waiting for its other writes, which would bring a deleted folder back.
_STRAGGLER_SECONDS = 0.5
KEPT_FOR = "kept in place of step"


class Tier(Protocol):
    event: str
    durable: bool

    def path(self, step: int) -> os.PathLike[str]: ...

    def start(self, step: int, state: PyTree) -> Callable[[], None]:
        """On every host: copies to host memory, and gives a function that returns once all is stored."""
        ...

    def commit(self, info: CheckpointInfo) -> dict[str, Any]:
        """On the leader, once all have stored theirs. Returns what the event must say."""
        ...

    def discard(self, step: int) -> None:
        """On every host, after a failure."""

    def prune(self, step: int) -> None:
        """On every host, after a success."""


class DurableTier:
    event, durable = "save", True

    def __init__(self, config: CheckpointConfig, folder: RunFolder) -> None:
        self._config, self._folder, self.path = config, folder, folder.checkpoint_path
        self._saved_under = functools.cache(self._saved_under)

    def start(self, step: int, state: PyTree) -> Callable[[], None]:
        return start_writing(self.path(step), state)

    def commit(self, info: CheckpointInfo) -> dict[str, Any]:
        finish_writing(info.path)
        self._folder.commit_checkpoint(info.step, info.to_record())
        return {}

    def discard(self, step: int) -> None:
        if hosts.is_leader():
            time.sleep(_STRAGGLER_SECONDS)
            # The marker may have landed though its write failed.
            if step not in self._folder.checkpoint_steps():
                self._folder.discard_checkpoint(step)

    def prune(self, step: int) -> None:
        if hosts.is_leader():
            for newer, old in enumerate(reversed(self._folder.checkpoint_steps())):
                with contextlib.suppress(InputError):  # Nobody knows what a damaged one was promised.
                    if _expires(self._config, old, newer) and _expires(self._saved_under(old), old, newer):
                        self._folder.delete_checkpoint(old)

    def _saved_under(self, step: int) -> CheckpointConfig:
        info = load_info(self._folder, step)
        return info.config.checkpoint.model_copy(
            update={"keep_every": 1} if KEPT_FOR in info.provenance else {}
        )


def _expires(retention: CheckpointConfig, step: int, newer: int) -> bool:
    return newer >= retention.keep and not (retention.keep_every and step % retention.keep_every == 0)


class LocalTier:
    """A file of each process's shards. Its event commits it, so it means nothing without its run folder."""

    event, durable = "local_save", False

    def __init__(self, root: str, folder: RunFolder, mesh: MeshConfig) -> None:
        self._mesh = mesh
        run = hashlib.sha256(os.fsencode(folder.path)).hexdigest()[:16]
        self._folder = Path(root).expanduser().absolute() / f"meshrun-{run}"
        # Shards from different attempts must never meet: the data may have changed between them.
        self._attempt = hosts.from_leader(uuid.uuid4().hex[:12])

    def path(self, step: int, attempt: str = "") -> Path:
        return self._folder / f"{step}-{attempt or self._attempt}-{hosts.number()}.npz"

    def start(self, step: int, state: PyTree) -> Callable[[], None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        shards: Any = to_host(state)
        return lambda: np.savez(self.path(step), **shards)

    def commit(self, info: CheckpointInfo) -> dict[str, Any]:
        signature = self.signature(info.config, info.past_data, info.step)
        return {"attempt": self._attempt, "useful_seconds": info.useful_seconds, "signature": signature}

    def signature(self, config: RunConfig, past_data: dict[str, Any], step: int) -> str:
        """All that must be as it was, for the shards to be this run's state."""
        batches, averaging = config.data.stretches(0, step), bool(config.optimizer.ema)
        about = fixed_keys(config), past_data, batches, averaging, str(self._mesh)
        return hashlib.sha256(json.dumps(about).encode()).hexdigest()[:16]

    def discard(self, step: int) -> None:
        self.path(step).unlink(missing_ok=True)

    def prune(self, step: int) -> None:
        for path in self._folder.glob("*.npz"):
            saved, attempt, _ = path.stem.split("-")
            if attempt != self._attempt or int(saved) < step:  # A neighbour may have begun the next.
                path.unlink(missing_ok=True)

    def read(self, step: int, attempt: str) -> Shards | None:
        """None unless it is there and intact."""
        try:
            with zipfile.ZipFile(self.path(step, attempt)) as archive:
                # Read to its end, a member is checked against its CRC.
                return {n.removesuffix(".npy"): np.load(BytesIO(archive.read(n))) for n in archive.namelist()}
        except Exception:  # A damaged archive can raise nearly anything.
            return None

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def to_host(tree: PyTree) -> Shards:
    """This host's part of a state, which fits only the mesh that it came from. Replicas are copied once."""
    shards = {
        _key(name, shard.index): shard.data
        for name, array in by_name(tree).items()
        for shard in array.addressable_shards
    }
    for shard in shards.values():
        shard.copy_to_host_async()
    # On the CPU a view would keep the next step from reusing the memory.
    return {key: np.array(shard) for key, shard in shards.items()}


def from_host[T](shards: Shards, like: T) -> T:
    def place(name: str, one: jax.ShapeDtypeStruct) -> jax.Array:
        # NumPy's files hold bfloat16 as plain bytes.
        return jax.make_array_from_callback(
            one.shape, one.sharding, lambda index: shards[_key(name, index)].view(one.dtype)
        )

    return jax.tree.structure(like).unflatten([place(*item) for item in by_name(like).items()])


def _key(name: str, index: tuple[slice, ...] | None) -> str:
    return f"{name}@{'.'.join(str(part.start or 0) for part in index or ())}"
