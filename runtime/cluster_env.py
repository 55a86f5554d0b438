"""Which job this process belongs to, and which GPUs are its own: decided from the environment, without JAX."""

import re
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..common.errors import InputError
from . import hardware

type Environment = Mapping[str, str]

_LOOPBACK = "127.0.0.1"
_TPU_PORT = 8482  # JAX's own choice, so firewalls know it.


class Membership(NamedTuple):
    coordinator: str
    """The `host:port` at which process 0 listens."""
    processes: int
    process: int


def find_membership(env: Environment, tpu_attribute: Callable[[str], str]) -> Membership | None:
    """None for a lone process. `tpu_attribute` gives a TPU VM's metadata, and is empty elsewhere."""
    # The innermost starter decides: ours may run under srun, and so do mpirun's daemons.
    if "MESHRUN_PROCESSES" in env:
        return _member(env, "MESHRUN_PROCESSES", "MESHRUN_PROCESS", lambda: env["MESHRUN_COORDINATOR"])
    if "OMPI_COMM_WORLD_SIZE" in env:
        return _member(env, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", lambda: _mpi_coordinator(env))
    # Only srun sets the step's variables. What is typed into the shell of `srun --pty` runs once.
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PTY_PORT" not in env:
        return _member(env, "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", lambda: _slurm_coordinator(env))
    return None if env.get("JAX_PLATFORMS") == "cpu" else _tpu_worker(env, tpu_attribute)


def gpu_share(gpus: int, sharers: list[int], process: int) -> list[int]:
    """The local device numbers of `process`, one of the `sharers` that all see the same `gpus`."""
    each, left_over = divmod(gpus, len(sharers))
    if left_over:
        raise InputError(
            f"{len(sharers)} processes on one host see the same {gpus} GPU(s), and cannot take equal shares. "
            "Start one process for each host, or one for each GPU."
        )
    first = each * sorted(sharers).index(process)
    return list(range(first, first + each))


def _member(env: Environment, count: str, number: str, coordinator: Callable[[], str]) -> Membership | None:
    try:
        if (processes := whole_number(env, count)) == 1:
            return None
        member = Membership(
            env.get("MESHRUN_COORDINATOR") or coordinator(), processes, whole_number(env, number)
        )
    except KeyError as missing:
        raise InputError(f"{count} is set, but {missing.args[0]} is not. Set both, or neither.") from None
    if member.process >= processes:
        raise InputError(f"{number} is {member.process}, but {count} is {processes}. Count from 0.")
    if not (match := re.fullmatch(r"\S+:(\d+)", member.coordinator)) or not 0 < int(match[1]) < 65536:
        raise InputError(f"The coordinator is {member.coordinator!r}. Set MESHRUN_COORDINATOR to HOST:PORT.")
    return member


def whole_number(env: Environment, name: str) -> int:
    if not env[name].isdecimal():
        raise InputError(f"{name} is {env[name]!r}. It must be a whole number.")
    return int(env[name])


def _slurm_coordinator(env: Environment) -> str:
    # The first of `rack[1-2]-gpu[07,09-12],login` is `rack1-gpu07`.
    nodes = re.sub(r"\[(\d+)[^]]*]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")
    host = _LOOPBACK if env["SLURM_STEP_NUM_NODES"] == "1" else nodes[0]
    return _address(env, host, job=f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}")


def _mpi_coordinator(env: Environment) -> str:
    job = env.get("PMIX_NAMESPACE", "")
    if env["OMPI_COMM_WORLD_LOCAL_SIZE"] == env["OMPI_COMM_WORLD_SIZE"]:
        return _address(env, _LOOPBACK, job)
    # Open MPI 4 names the host of mpirun itself, which by default runs rank 0. Open MPI 5 names none.
    addresses = re.findall(r"\d+\.\d+\.\d+\.\d+", env.get("OMPI_MCA_orte_hnp_uri", ""))
    if host := next((address for address in addresses if not address.startswith("127.")), None):
        return _address(env, host, job)
    raise InputError("mpirun does not say where rank 0 runs. Add `-x MESHRUN_COORDINATOR=FIRST_HOST:PORT`.")


def _address(env: Environment, host: str, job: str) -> str:
    """Jobs that share a host get different ports, above those that Linux hands out by itself."""
    return f"{host}:{env.get('JAX_COORDINATOR_PORT') or 61000 + zlib.crc32(job.encode()) % 4500}"


def _tpu_worker(env: Environment, attribute: Callable[[str], str]) -> Membership | None:
    listed = hardware.read(env.get("TPU_PROCESS_ADDRESSES_PATH", ""))
    if workers := listed or env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES"):  # GKE
        hosts, worker = [name.partition(":")[0] for name in workers.split(",")], env.get("TPU_WORKER_ID")
    elif workers := attribute("worker-network-endpoints"):  # Each is a name, or `name:id:address`.
        hosts = [name.rpartition(":")[2] for name in workers.split(",")]
        worker = attribute("agent-worker-number")
        env = dict(re.findall(r"(MEGASCALE_\w+): *'([^']*)'", attribute("tpu-env"))) | dict(env)
    else:
        return None
    slices = int(env.get("MEGASCALE_NUM_SLICES") or 1)
    # These bounds are how one tells libtpu to use one host of a slice by itself.
    if slices == 1 and (len(hosts) == 1 or env.get("TPU_PROCESS_BOUNDS") == "1,1,1"):
        return None
    first = (env.get("MEGASCALE_COORDINATOR_ADDRESS") or hosts[0]).partition(":")[0]
    coordinator = env.get("MESHRUN_COORDINATOR") or f"{first}:{env.get('JAX_COORDINATOR_PORT') or _TPU_PORT}"
    process = int(env.get("MEGASCALE_SLICE_ID") or 0) * len(hosts) + int(worker or 0)
    return Membership(coordinator, slices * len(hosts), process)
