"""Joins a process to the others of its job."""

import os
import socket
import sys
import threading
from concurrent.futures import Future, wait

from ..common.errors import RunError
from ..common.process import set_environment
from . import hardware
from .cluster_env import Membership, find_membership, gpu_share, whole_number
from .console import in_notebook
from .environment import configure_jax, on_the_cpu, set_option
from .hosts import gather, number, several
from .jax_internals import backends_are_initialized, moved

# One host may still be installing when the others want to join, and in a large job some host often stalls.
_DEFAULTS = {"MESHRUN_JOIN_SECONDS": "900", "MESHRUN_HEARTBEAT_SECONDS": "100"}
_NOTICE_SECONDS = 20


class PeersMissing(RunError):
    """No failure of the run: the other hosts may be waiting for capacity."""


def join() -> None:
    """Joins the job that started this process, if it has several: see `cluster_env.py`."""
    configure_jax()
    if several() or not (member := _membership()):
        return
    _connect(member)
    if not several():
        raise moved("the client of jax.distributed")
    _share_gpus()
    if (
        on_the_cpu()
    ):  # JAX's cache would serve only the first process, and their collectives would never meet.
        set_option("jax_compilation_cache_dir", None)


def leave() -> None:
    """Waits for the others, after which any process may exit without alarming them."""
    if several():
        import jax

        jax.distributed.shutdown()


def expected_processes() -> int:
    """How many processes the job has, known before they have joined."""
    member = _membership()
    return member.processes if member else 1


def _membership() -> Membership | None:
    # A notebook, or a program that has begun to compute, merely inherited its surroundings.
    if (in_notebook() or backends_are_initialized()) and "MESHRUN_PROCESSES" not in os.environ:
        return None
    return find_membership(os.environ, hardware.tpu_attribute)


def _connect(member: Membership) -> None:
    host, _, port = member.coordinator.rpartition(":")
    # By default the coordinator listens on every interface.
    loopback = host.startswith("127.") or host in ("localhost", "[::1]")
    settings = _DEFAULTS | os.environ
    patience = whole_number(settings, "MESHRUN_JOIN_SECONDS")
    heartbeat = whole_number(settings, "MESHRUN_HEARTBEAT_SECONDS")
    if any(os.environ.get(name) for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        # gRPC would ask the proxy for the coordinator, and joining would time out.
        direct = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
        set_environment({"no_grpc_proxy": f"{direct},{host.strip('[]')}".lstrip(",")})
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
        raise PeersMissing(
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
    sharers = [process for process, seen in neighbours if seen == view]
    unwanted = os.environ.get("JAX_PLATFORMS") == "cpu" or "JAX_LOCAL_DEVICE_IDS" in os.environ
    if gpus and len(sharers) > 1 and not unwanted:
        share = ",".join(map(str, gpu_share(gpus, sharers, number())))
        for platform in ("cuda", "rocm"):
            jax.config.update(f"jax_{platform}_visible_devices", share)
