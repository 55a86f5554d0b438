"""The processes of one job: joining them, and agreeing among them. A lone process needs no JAX for it."""

import functools
import itertools
import json
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..configs import InputError
from ..configs.storage import fresh, write_atomically
from ..journal import RunFolder
from .environment import configure_jax

_HEARTBEAT_SECONDS = 30
# The leader may be tokenising a corpus. If it dies instead, the heartbeat says so.
_PATIENCE_MS = 7 * 24 * 3600 * 1000
_agreements = itertools.count()


@functools.cache
def join() -> None:
    configure_jax()
    if int(os.environ.get("MESHRUN_PROCESSES", 1)) == 1 or _client():
        return
    import jax

    coordinator = os.environ["MESHRUN_COORDINATOR"]
    jax.distributed.initialize(
        coordinator,
        int(os.environ["MESHRUN_PROCESSES"]),
        int(os.environ["MESHRUN_PROCESS"]),
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        # By default the coordinator listens on every interface.
        coordinator_bind_address=coordinator if coordinator.startswith("127.") else None,
    )


def several() -> bool:
    return _client() is not None


def is_leader() -> bool:
    return not several() or _distributed().process_id == 0


def barrier(name: str) -> None:
    if several():
        _client().wait_at_barrier(f"meshrun/{next(_agreements)}/{name}", _PATIENCE_MS)


def from_leader[T](value: T) -> T:
    """The leader's value, on every host. It travels as JSON, and not through the devices."""
    if not several():
        return value
    key = f"meshrun/{next(_agreements)}"
    if is_leader():
        _client().key_value_set(key, json.dumps(value))
    return json.loads(_client().blocking_key_value_get(key, _PATIENCE_MS))


@contextmanager
def leader_first(name: str) -> Iterator[None]:
    """The others run the block once the leader has, and so find whatever it has stored."""
    if not is_leader():
        barrier(name)
    yield
    if is_leader():
        barrier(name)


def check_shared(folder: RunFolder) -> None:
    """Hosts that each save their shards to a disk of their own would make a checkpoint that nobody can open."""
    if not several():
        return
    probe = folder.path / f".probe-{from_leader(uuid.uuid4().hex)}"
    with leader_first("probe written"):
        if is_leader():
            write_atomically(probe, [])
        elif not fresh(probe).exists():
            raise InputError(
                f"run.dir: {folder.path} on {os.uname().nodename} is not the folder that the first host sees. "
                "Use gs:// or a file system that all hosts mount."
            )
    barrier("probe seen")
    if is_leader():
        probe.unlink()


def _distributed() -> Any:
    # JAX has no public handle on its coordination service.
    module = sys.modules.get("jax._src.distributed")
    return module and module.global_state


def _client() -> Any:
    return getattr(_distributed(), "client", None)
