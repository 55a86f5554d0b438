"""How the processes of one job agree. A lone process needs no JAX for it."""

import itertools
import json
import os
import socket
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..common.errors import InputError
from ..common.process import in_library_call
from ..common.storage import fresh, write_atomically
from ..journal import RunFolder
from .jax_internals import coordination_client, process_id

# The leader may be tokenising a corpus. If it dies instead, the heartbeat says so.
_PATIENCE_MS = 7 * 24 * 3600 * 1000
# Agreements pair up by their order, so each thread that makes any counts its own.
_agreements = defaultdict(itertools.count)
_AGREEMENTS_KEPT = 16
_thread = threading.local()


def several() -> bool:
    return coordination_client() is not None


def launched() -> bool:
    """Whether something else started this process, and may start it again."""
    return several() or "MESHRUN_SNAPSHOT" in os.environ


def may_exit() -> bool:
    """Whether a fault may end the process. A script that only calls meshrun gets an error instead."""
    return launched() or not in_library_call()


def number() -> int:
    """This process's place in the job. On TPUs `jax.process_index()` follows the wiring, and may differ."""
    return process_id() if several() else 0


def is_leader() -> bool:
    return number() == 0


def barrier(name: str) -> None:
    if several():
        # The coordinator remembers each name for good, so they repeat.
        coordination_client().wait_at_barrier(f"{_channel()}/{name}", _PATIENCE_MS)


def from_leader[T](value: T) -> T:
    """The leader's value, on every host. Here and below, values travel as JSON, and not through the devices."""
    if not several():
        return value
    key = _next_agreement()
    if is_leader():
        coordination_client().key_value_set(key, json.dumps(value))
    return json.loads(coordination_client().blocking_key_value_get(key, _PATIENCE_MS))


def to_leader[T](value: T) -> list[T]:
    """On the leader, everyone's value in the processes' order. On the others, nothing."""
    return _gather(value, "all", read=is_leader())


def first[T](value: T) -> T | None:
    """On every host, the first true value of any, such as an error."""
    return from_leader(next(filter(None, to_leader(value)), None))


def gather[T](value: T, among: str = "all") -> list[T]:
    """In the processes' order, the values of those who name the same `among`. The traffic is their number squared."""
    return _gather(value, among, read=True)


def _gather[T](value: T, among: str, read: bool) -> list[T]:
    if not several():
        return [value]
    folder = f"{_next_agreement()}/{among}/"
    coordination_client().key_value_set(f"{folder}{number():08}", json.dumps(value))
    barrier("gathered")
    found = coordination_client().key_value_dir_get(folder) if read else []
    return [json.loads(text) for _, text in sorted(found)]


def open_channel(name: str) -> None:
    """From now on this thread agrees with the other hosts' threads on that channel, and not with their main ones."""
    _thread.channel = name


def post(topic: str, value: Any, shared: bool = False) -> None:
    """Replaces what this process last said on a topic or, if `shared`, what any did. It waits for nobody."""
    key = f"meshrun/posts/{topic}/{0 if shared else number()}"
    coordination_client().key_value_set(key, json.dumps(value), allow_overwrite=True)


def posts(topic: str) -> dict[int, Any]:
    found = coordination_client().key_value_dir_get(f"meshrun/posts/{topic}/")
    return {int(key.rpartition("/")[2]): json.loads(text) for key, text in found}


def name() -> str:
    return f"{socket.gethostname()} (process {number()})"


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
                "Use gs://, s3:// or a file system that all hosts mount."
            )
    barrier("probe seen")
    if is_leader():
        probe.unlink()


def _channel() -> str:
    return f"meshrun/{getattr(_thread, 'channel', 'main')}"


def _next_agreement() -> str:
    """A key that all hosts choose alike. Now and then they meet, and the keys that all have read are deleted."""
    era, turn = divmod(next(_agreements[_channel()]), _AGREEMENTS_KEPT)
    if era and not turn:
        barrier("read")
        if is_leader():
            coordination_client().key_value_delete(f"{_channel()}/{era - 1}/")
    return f"{_channel()}/{era}/{turn}"
