"""A Slurm job with one task on each node, which requeues itself."""

import contextlib
import os
import re
import subprocess
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from ...common.errors import Exit, InputError, RunError
from ...common.paths import is_remote, user_cache
from ...configs.section import Count, Section, Size, Text
from ...planner.chips import catalogue, find_chip
from ..job import Job
from ..launcher import Accelerators, Handle, Launcher, Progress
from ..processes import run_tool
from .environment import client_environment
from .script import batch_script, directive
from .stored import StoredJob

_PATIENCE_SECONDS = 60
_SAVE_SECONDS = 300
_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"
_FORGOTTEN = "FORGOTTEN"
_ASKS_FOR_GPUS = re.compile(r"-G|--gpus|SBATCH_GPUS|(--gres|--tres-per-task|SBATCH_GRES)\b.*gpu")
# Variables that are read before the worker starts: by enroot and its hooks, and by the script.
_READ_EARLY = re.compile(r"(NVIDIA|MELLANOX|ENROOT)_\w+|\w+_proxy")


class SlurmSettings(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    nodes: Size
    """How many nodes. Each runs one process."""
    gpus: Count = 0
    """GPUs on each node."""
    gpu_type: Text | None = None
    """As the cluster names it, such as h100."""
    cpus: Size | None = None
    """CPU cores on each node."""
    memory: Text | None = None
    """Memory on each node, such as 512G; 0 is all of it."""
    exclusive: bool = False
    """Take whole nodes."""
    account: Text | None = None
    """The account to charge."""
    partition: Text | None = None
    """The partition to queue in."""
    time: Text | None = None
    """The time limit of each attempt, such as 90, 12:00:00 or 2-0."""
    save_seconds: Annotated[int, Field(ge=1, le=65535)] | None = None
    """How long before the time limit to save: 300, or a quarter of a short limit."""
    options: tuple[Text, ...] = ()
    """More options for sbatch, such as --options=--qos=high."""
    image: Text | None = None
    """A container image to run in."""
    container: Literal["pyxis", "apptainer"] = "pyxis"
    """What runs the image: pyxis or apptainer."""
    mounts: tuple[Text, ...] = ()
    """Folders for the container besides run.dir, as PATH or PATH:INSIDE."""
    folder: Text | None = None
    """For snapshots and logs; every node must see it. By default in your cache."""


class Slurm(Launcher[SlurmSettings]):
    """A batch job on a Slurm cluster. Run it where sbatch works."""

    Settings = SlurmSettings

    @property
    def processes(self) -> int:
        return self.settings.nodes

    @property
    def devices(self) -> int | None:
        return self.settings.nodes * self.settings.gpus or None

    @property
    def accelerators(self) -> Accelerators | None:
        s = self.settings
        requests = [*s.options, *map("=".join, os.environ.items())]
        if s.gpus or any(map(_ASKS_FOR_GPUS.match, requests)):
            return Accelerators(True, _chip(s.gpu_type or ""), "--gpus 8")
        whole_nodes = s.exclusive or "--exclusive" in s.options
        return None if whole_nodes else Accelerators(False, flag="--gpus 8")

    def hosts_see(self, path: str) -> bool:
        """Besides run.dir, which a container always mounts. The cluster may add mounts that nothing here shows."""
        s = self.settings
        inside = [self._folder, *(mount.split(":")[":" in mount] for mount in s.mounts)]
        if s.container == "apptainer":
            inside += [Path.home(), Path.cwd()]
        return not s.image or any(map(Path(os.path.normpath(path)).is_relative_to, inside))

    def check(self, job: Job) -> list[str]:
        s = self.settings
        if "\\" in str(self._folder):
            raise InputError(f"Slurm cannot write logs to {self._folder}: it has a backslash. Set --folder.")
        for line in self._directives(job):
            if re.search(r"[\n\r\0]", line) or not line.startswith("-"):
                raise InputError(
                    f"sbatch cannot take {line!r}. Write an option as --name=value, on one line."
                )
        if s.image and (bad := [path for path in self._own_mounts(job) if re.search("[,:]", path)]):
            raise InputError(f"A container cannot mount {bad[0]}. Use a path without commas and colons.")
        if s.gpu_type and not s.gpus:
            raise InputError(f"--gpu-type {s.gpu_type} needs --gpus, the number on each node.")
        warnings = job.hidden_accelerators(tpus=False) if self._has_gpus else []
        if self._has_gpus and not (s.cpus or s.exclusive or re.search("cpus|exclusive", " ".join(s.options))):
            warnings.append("Slurm may give each node's process one CPU core. Set --cpus or --exclusive.")
        return warnings

    def render(self, job: Job) -> str:
        """Also unpacks the snapshot, without which the script could not be submitted by hand."""
        s = self.settings
        try:
            snapshot = job.snapshot.unpack(self._folder / "snapshots")
            self._logs(job).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write to {self._folder}: {error.strerror}. Set --folder.") from None
        variables = [f"{name}={value}" for name, value in job.environment.items()]
        worker, srun_options = ["env", *variables, "bash", str(snapshot / "start.sh"), *job.arguments], []
        mounts = ",".join(m if ":" in m else f"{m}:{m}" for m in [*self._own_mounts(job), *s.mounts])
        pyxis = s.image and s.container == "pyxis"
        if pyxis:
            srun_options = [f"--container-image={s.image}", f"--container-mounts={mounts}"]
        elif s.image:
            gpu = ["--rocm" if re.match("mi\\d|amd", s.gpu_type or "") else "--nv"] if self._has_gpus else []
            worker = ["apptainer", "exec", *gpu, "--bind", mounts, s.image, *worker]
        return batch_script(
            self._directives(job),
            {
                "worker": worker,
                "srun_options": srun_options,
                "max_restarts": str(job.restart.max_restarts),
                "sizes": [*map(str, [s.nodes, *job.restart.smaller])] if job.restart.smaller else [],
                "logs": str(self._logs(job)),
            },
            exports={name: value for name, value in job.environment.items() if _READ_EARLY.fullmatch(name)},
            enroot_gpus=bool(pyxis) and self._has_gpus,
            # A container cannot mount a folder that isn't there yet.
            folders=self._own_mounts(job)[1:] if s.image else [],
        )

    def submit(self, job: Job) -> Handle:
        # A variable such as SBATCH_EXPORT=NONE would overrule a directive, but not a flag.
        command = ["sbatch", "--parsable", "--export=ALL"]
        environment = {**client_environment(self._directives(job)), **job.secrets}
        done = _run(command, script=self.render(job), env=environment)
        if done.returncode or not (number := re.search(r"^\d+", done.stdout, re.MULTILINE)):
            raise InputError(f"Slurm refused the job. {done.stderr.strip()}")
        return {"id": number[0], "logs": str(self._logs(job) / number[0])}

    def progress(self, handle: Handle, seconds: float) -> Progress:
        job = StoredJob(handle)
        try:
            state, reason = _state(job, seconds)
            status, _, detail = (job.read(job.logs / "status") or "").partition(" ")
        except (InputError, RunError) as error:
            return Progress("unknown", detail=str(error))
        if state in ("RUNNING", "COMPLETING"):
            return Progress("running", detail=f"job {job.id}")
        if state not in (*_ENDED.split(), _FORGOTTEN):
            return Progress("queued", detail=f"job {job.id}: {state if reason == 'None' else reason}")
        by_slurm = "" if state in ("COMPLETED", "FAILED", _FORGOTTEN) else f"Slurm says {state}"
        with contextlib.suppress(ValueError):
            return Progress("ended", int(status), by_slurm or detail.strip())
        if state == "COMPLETED":
            return Progress("ended", Exit.FINISHED)
        return Progress("ended", Exit.FAILED, by_slurm or f"it left no status; see {job.output}")

    def logs(self, handle: Handle, process: int) -> str:
        job = StoredJob(handle)
        text = job.read(job.logs / f"{process}.log")
        # If a task could not start, the reason is in the script's own output.
        return (job.read(job.output) or "") if text is None else text

    def stop(self, handle: Handle) -> None:
        job = StoredJob(handle)
        state, _ = _state(job, _PATIENCE_SECONDS)
        if state in (*_ENDED.split(), _FORGOTTEN):
            return
        # A plain scancel would leave only Slurm's KillWait, usually 30 s, for saving.
        done = _run(["scancel", *(["--batch", "--signal=USR1"] if state == "RUNNING" else []), job.id])
        if done.returncode:
            raise RunError(f"Cannot stop job {job.id}. {done.stderr.strip()}")
        if state not in ("RUNNING", "COMPLETING"):
            job.write_status(f"{Exit.START_AGAIN:d} stopped in the queue\n")

    @property
    def _has_gpus(self) -> bool:
        return bool(self.accelerators and self.accelerators.wanted)

    @property
    def _folder(self) -> Path:
        return Path(self.settings.folder or user_cache() / "slurm").expanduser().absolute()

    def _logs(self, job: Job) -> Path:
        return self._folder / "logs" / job.name

    def _own_mounts(self, job: Job) -> list[str]:
        return [str(self._folder), *([] if is_remote(job.run_dir) else [job.run_dir])]

    def _directives(self, job: Job) -> list[str]:
        s = self.settings
        values = {
            "job-name": job.name,
            "nodes": f"{min(job.restart.smaller)}-{s.nodes}" if job.restart.smaller else s.nodes,
            # It is the default too. Stated beside a range of nodes, it makes Slurm give the fewest.
            "ntasks-per-node": None if job.restart.smaller else 1,
            # Requested for the node and not for the task, so that the one task sees them all.
            "gres": ":".join(filter(None, ["gpu", s.gpu_type, str(s.gpus)])) if s.gpus else None,
            "cpus-per-task": s.cpus,
            "mem": s.memory,
            "account": s.account,
            "partition": s.partition,
            "time": s.time,
            "signal": f"TERM@{self._save_seconds()}",
            "output": f"{str(self._logs(job)).replace('%', '%%')}/%j.out",
            "open-mode": "append",
        }
        options = [f"--{name}={value}" for name, value in values.items() if value is not None]
        return list(
            map(directive, [*options, "--requeue", *(["--exclusive"] if s.exclusive else []), *s.options])
        )

    def _save_seconds(self) -> int:
        s = self.settings
        limit = _seconds(s.time) if s.time else 0
        if limit and s.save_seconds and s.save_seconds >= limit:
            raise InputError(f"--save-seconds {s.save_seconds} leaves none of --time {s.time} for training.")
        return s.save_seconds or min(limit // 4, _SAVE_SECONDS) or _SAVE_SECONDS


def _chip(gpu_type: str) -> str | None:
    """A cluster names its GPUs as it likes: h100, a100_40gb, or as the driver does, nvidia_h100_80gb_hbm3."""
    if re.search(r"\dg\.\d", gpu_type):  # A part of a GPU, under MIG.
        return None
    words = re.split("[-_ ]", gpu_type)
    chip = catalogue().get("-".join(words).lower()) or find_chip(" ".join(words).upper())
    return chip and chip.name


def _seconds(time: str) -> int:
    """Of a Slurm time limit; 0 is no limit."""
    if time.upper() in ("INFINITE", "UNLIMITED"):
        return 0
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time, re.ASCII):
        raise InputError(f"--time {time}: write minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS.")
    days, _, clock = time.rpartition("-")
    units = (3600, 60, 1) if days or clock.count(":") == 2 else (60, 1)
    return int(days or 0) * 86400 + sum(
        int(n) * unit for n, unit in zip(clock.split(":"), units, strict=False)
    )


def _state(job: StoredJob, seconds: float) -> tuple[str, str]:
    """The job's state and Slurm's reason for it. Many clusters keep no accounts, so sacct is no help."""
    done = _run(["squeue", "--noheader", "--states=all", f"--jobs={job.id}", "--format=%T %r"], seconds)
    if done.returncode and "Invalid job id" not in done.stderr:
        raise RunError(done.stderr.strip())
    state, _, reason = done.stdout.strip().partition(" ")
    return state or _FORGOTTEN, reason


def _run(
    command: list[str],
    seconds: float = _PATIENCE_SECONDS,
    script: str = "",
    env: dict[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    if_missing = "Run this on the cluster's login node."
    env = client_environment() if env is None else env
    return run_tool(command, seconds, if_missing, input=script, env=env, errors="surrogateescape")
