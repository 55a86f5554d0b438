"""The processes of one job: joining them, and agreeing among them. A lone process needs no JAX for it."""

import functools
import itertools
import json
import os
import socket
import sys
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

from ..configs import InputError, RunError
from ..configs.storage import fresh, write_atomically
from ..journal import RunFolder
from . import hardware
from .environment import configure_jax, in_notebook
from .membership import Membership, find_membership, gpu_share

_HEARTBEAT_SECONDS = "10"
_JOIN_SECONDS = "900"  # One host may still be installing.
_NOTICE_SECONDS = 20
# The leader may be tokenising a corpus. If it dies instead, the heartbeat says so.
_PATIENCE_MS = 7 * 24 * 3600 * 1000
# Agreements pair up by their order, so each thread that makes any counts its own.
_agreements = defaultdict(itertools.count)
_thread = threading.local()


@functools.cache
def join() -> None:
    """Joins the job that started this process, if it has several: see `membership.py`."""
    configure_jax()
    if several() or not (member := _membership()):
        return
    _connect(member)
    _share_gpus()


def leave() -> None:
    """Waits for the others, after which any process may exit without alarming them."""
    if several():
        _distributed().shutdown()


def expected_processes() -> int:
    """How many processes the job has, known before they have joined."""
    member = _membership()
    return member.processes if member else 1


def several() -> bool:
    return _client() is not None


def launched() -> bool:
    """Whether something else started this process, and may start it again."""
    return several() or "MESHRUN_SNAPSHOT" in os.environ


def number() -> int:
    """This process's place in the job. On TPUs `jax.process_index()` follows the wiring, and may differ."""
    return _distributed().process_id if several() else 0


def is_leader() -> bool:
    return number() == 0


def barrier(name: str) -> None:
    if several():
        _client().wait_at_barrier(f"{_next_agreement()}/{name}", _PATIENCE_MS)


def from_leader[T](value: T) -> T:
    """The leader's value, on every host. It travels as JSON, and not through the devices."""
    if not several():
        return value
    key = _next_agreement()
    if is_leader():
        _client().key_value_set(key, json.dumps(value))
    return json.loads(_client().blocking_key_value_get(key, _PATIENCE_MS))


def gather[T](value: T, among: str = "all") -> list[T]:
    """In the processes' order, the values of those who name the same `among`. They travel as JSON."""
    if not several():
        return [value]
    folder = f"{_next_agreement()}/{among}/"
    _client().key_value_set(f"{folder}{number():08}", json.dumps(value))
    barrier("gathered")
    return [json.loads(text) for _, text in sorted(_client().key_value_dir_get(folder))]


def open_channel(name: str) -> None:
    """From now on this thread agrees with the other hosts' threads on that channel, and not with their main ones."""
    _thread.channel = name


def post(topic: str, value: Any) -> None:
    """Replaces what this process last said on a topic, and waits for nobody."""
    _client().key_value_set(f"meshrun/posts/{topic}/{number()}", json.dumps(value), allow_overwrite=True)


def posts(topic: str) -> dict[int, Any]:
    found = _client().key_value_dir_get(f"meshrun/posts/{topic}/")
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
                "Use gs:// or a file system that all hosts mount."
            )
    barrier("probe seen")
    if is_leader():
        probe.unlink()


def _next_agreement() -> str:
    channel = getattr(_thread, "channel", "main")
    return f"meshrun/{channel}/{next(_agreements[channel])}"


def _seconds(variable: str, default: str) -> int:
    if not (text := os.environ.get(variable, default)).isdecimal():
        raise InputError(f"{variable} is {text!r}. It must be a whole number.")
    return int(text)


def _membership() -> Membership | None:
    # A notebook, or a program that has begun to compute, merely inherited its surroundings.
    bridge = sys.modules.get("jax._src.xla_bridge")
    on_its_own = in_notebook() or (bridge and bridge.backends_are_initialized())
    if on_its_own and "MESHRUN_PROCESSES" not in os.environ:
        return None
    return find_membership(os.environ, hardware.tpu_attribute)


def _connect(member: Membership) -> None:
    host, _, port = member.coordinator.rpartition(":")
    # By default the coordinator listens on every interface.
    loopback = host.startswith("127.") or host in ("localhost", "[::1]")
    patience = _seconds("MESHRUN_JOIN_SECONDS", _JOIN_SECONDS)
    heartbeat = _seconds("MESHRUN_HEARTBEAT_SECONDS", _HEARTBEAT_SECONDS)
    if member.process == 0:
        _check_port(host.strip("[]") if loopback else "", int(port))
    import jax

    def initialize() -> None:
        try:
            jax.distributed.initialize(
                *member,
                cluster_detection_method="deactivate",
                initialization_timeout=patience + 60,
                heartbeat_timeout_seconds=heartbeat,
                coordinator_bind_address=member.coordinator if loopback else None,
            )
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    # When JAX's own time runs out it aborts the process, and until then it is deaf to Ctrl-C.
    joined: Future[None] = Future()
    threading.Thread(target=initialize, daemon=True).start()
    peers = f"all {member.processes} processes to meet at {member.coordinator}"
    notice = min(_NOTICE_SECONDS, patience / 2)
    if not wait([joined], notice).done:
        print(f"Process {member.process} is waiting up to {patience} s for {peers}.", file=sys.stderr)
    if not wait([joined], patience - notice).done:
        raise RunError(
            f"Process {member.process} waited {patience} s for {peers}. Check that every one has started and "
            "can reach that address, or allow more time with MESHRUN_JOIN_SECONDS."
        )
    joined.result()


def _check_port(host: str, port: int) -> None:
    """gRPC would crash on a busy port or, if another job's coordinator has it, quietly share it."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise RunError(
            f"The coordinator cannot listen on port {port} of {socket.gethostname()}: "
            f"{os.strerror(error.errno or 0)}. Free it, or choose another with MESHRUN_COORDINATOR=HOST:PORT."
        ) from None


def _share_gpus() -> None:
    """No variable says reliably whether neighbours were given the same GPUs, so they compare what they see."""
    import jax

    gpus, view = hardware.gpu_view(os.environ, hardware.nvidia_gpus() or hardware.amd_gpus())
    neighbours = gather((number(), view), among=socket.gethostname())
    sharers = [process for process, theirs in neighbours if theirs == view]
    unwanted = os.environ.get("JAX_PLATFORMS") == "cpu" or "JAX_LOCAL_DEVICE_IDS" in os.environ
    if gpus and len(sharers) > 1 and not unwanted:
        share = ",".join(map(str, gpu_share(gpus, sharers, number())))
        for platform in ("cuda", "rocm"):
            jax.config.update(f"jax_{platform}_visible_devices", share)


def _distributed() -> Any:
    # JAX has no public handle on its coordination service.
    module = sys.modules.get("jax._src.distributed")
    return module and module.global_state


def _client() -> Any:
    return getattr(_distributed(), "client", None)
