"""What would waste a job's hosts, found before any is rented. It asks no scheduler and opens no bucket."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path

from ..common.errors import InputError
from ..common.paths import user_cache
from ..common.plugins import is_plugin_name
from ..configs import RunConfig
from ..configs.data import STANDARD_LIBRARY, SYNTHETIC
from ..configs.mesh import AutoMesh
from ..planner.chips import catalogue, chip_named
from ..planner.cluster import Cluster
from ..planner.layouts import Work
from ..planner.memory import GIB, Memory, capacity
from ..planner.search import as_configured, best_layouts, does_not_fit
from .job import Job
from .launcher import Launcher

# The planner has been as much as 44% above the compiler.
_SURELY_TOO_MUCH = 1.5


def check_accelerators(launcher: Launcher) -> Iterator[str]:
    if (asked := launcher.accelerators) and not asked.wanted:
        yield f"The job asks for no accelerator, and will train on CPUs. For some, add {asked.flag}."


def check_paths(config: RunConfig, job: Job, launcher: Launcher) -> Iterator[str]:
    """Only warnings: an image or the site's `setup` may put anything anywhere. Launchers check run.dir."""
    for path, key in job.paths.items():
        if not (launcher.hosts_see(path) or Path(path).is_relative_to(job.run_dir)):
            yield (
                f"{key} is {path}, which the hosts cannot see unless you have put it there. "
                "Use gs://, s3://, or a folder that they all mount."
            )
    if "AWS_SESSION_TOKEN" in job.secrets:
        yield (
            "The hosts get this shell's temporary AWS keys, and lose the bucket when those expire. For a long job, "
            "give the hosts a role, and leave the keys out of `secrets` in the site file."
        )
    sources = {source.path for source in (*config.data.train_sources, *config.data.eval_sources)}
    if config.data.cache or sources <= {SYNTHETIC, STANDARD_LIBRARY}:
        return
    if not launcher.hosts_see(job.environment.get("XDG_CACHE_HOME") or str(user_cache())):
        yield (
            "data.cache is not set, so each host without a shared home tokenises all the data onto its own disk, "
            "as does each that replaces one. Set it to gs://, s3:// or a folder that all mount, and run "
            "`meshrun data prepare` first."
        )


def check_memory(config: RunConfig, launcher: Launcher, *, may_refuse: bool) -> Iterator[str]:
    # Without a tokenizer at hand, the smallest vocabulary keeps the estimate on the low side.
    config = config.with_keys("model", vocab_size=config.model.vocab_size or 256)
    try:
        if not (cluster := _cluster(launcher)):
            return
        work, chip = Work(config, cluster.chip), cluster.chip
        if not (memory := _overflow(work, cluster)):
            return
    except InputError:  # The planner doesn't know the chip or the model.
        return
    need, room = (size * chip.devices / GIB for size in (sum(memory), capacity(chip)))
    figures = (
        f"By the planner, the job needs {need:,.1f} GiB on each chip of {cluster}, which has {room:,.1f} GiB."
    )
    # The planner only guesses at the user's own code.
    guessed = config.model.base or any(map(is_plugin_name, (config.optimizer.name, config.task.name)))
    if may_refuse and not guessed and need > _SURELY_TOO_MUCH * room:
        raise InputError(f"{figures} {_way_out(work, cluster)} --ignore-memory launches it as it is.")
    yield f"{figures} It may not fit: `meshrun compile --on {cluster}` can tell. {_way_out(work, cluster)}"


def _cluster(launcher: Launcher) -> Cluster | None:
    if not ((asked := launcher.accelerators) and asked.chip and launcher.devices):
        return None
    chip = chip_named(asked.chip, catalogue())
    chips = max(launcher.devices // chip.devices, 1)
    with contextlib.suppress(InputError):
        return Cluster.of(chip, chips)
    return Cluster(chip, chips, launcher.processes)  # A scheduler also hands out parts of nodes.


def _overflow(work: Work, cluster: Cluster) -> Memory | None:
    """Of the layout that `train` would run, unless that fits with room to spare."""
    config = work.config
    if isinstance(config.mesh, AutoMesh) and best_layouts(work, cluster, config.step):
        return None
    plain = config.model_copy(update={"mesh": config.mesh_on(cluster.devices)})
    memory = as_configured(Work(plain, cluster.chip), cluster).memory
    return None if memory.fits(cluster.chip) else memory


def _way_out(work: Work, cluster: Cluster) -> str:
    with contextlib.suppress(InputError):
        if best := best_layouts(work, cluster):
            return f"It fits with {shlex.join(best[0].choice.overrides())}."
    return f"`meshrun plan` says: {does_not_fit(work, cluster)}"
