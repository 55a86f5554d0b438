"""The sweep's job: its runs in turn, with those that can share compiled programs next to each other."""

import contextlib
import gc
import time
from collections.abc import Iterator, Sequence

import yaml

from ...common.errors import Diverged, OutOfMemory
from ...common.run_files import LADDER, SWEEP_REPORT
from ...common.storage import write_atomically
from ...configs.sweeps import Grid, Point
from ...configs.sweeps.grid import blaming, describe, program_keys
from ...journal import Journal, RunFolder
from ...journal.faults import without_secrets
from ...journal.sweep import Result, Sweep, check_may_sweep
from ...journal.writer import NoJournal
from ...runtime import distributed, hosts
from ...runtime.console import say
from ...runtime.environment import require_accelerators
from ..run import Stopped, lock_folder, train_since
from .survey import FAILURES, Standing, result_of, survey


def run_sweep(grid: Grid, began: float) -> Sweep:
    """Trains what is left of the grid, and writes the report. If nothing is left, it needs no JAX."""
    distributed.join()
    folder = RunFolder(grid.dir)
    with contextlib.ExitStack() as services:
        with hosts.leader_first("survey"):
            standings = []
            if hosts.is_leader():
                check_may_sweep(folder)
                folder.check_writable()
                services.enter_context(lock_folder(folder))
                standings = survey(grid)
        results, queue = hosts.from_leader(
            ([each.result.model_dump() for each in standings], _queue(standings, grid))
        )
        job = _Job(folder, Sweep.model_validate({"ladder": grid.rule is not None, "runs": results}))
        _introduce(grid, standings, len(queue))
        with job.recorded(grid):
            if queue:
                job.train([grid.points[n] for n in queue], began)
            if hosts.is_leader():
                from ...journal.report.sweep import write_sweep_report

                write_sweep_report(job.sweep, folder.path / SWEEP_REPORT)
    hosts.barrier("swept")
    return job.sweep


class _Job:
    def __init__(self, folder: RunFolder, sweep: Sweep) -> None:
        self.folder, self.sweep = folder, sweep

    @contextlib.contextmanager
    def recorded(self, grid: Grid) -> Iterator[None]:
        """With the same events as a run, which is how `status` and the launchers know where it stands."""
        if hosts.is_leader():
            self.sweep.save(self.folder)
            if grid.rule:
                write_atomically(self.folder.path / LADDER, [_rule_as_yaml(grid).encode()])
        with Journal(self.folder) if hosts.is_leader() else NoJournal() as journal:
            journal.event("start", step=self._settled())
            try:
                yield
                journal.event("end", step=self._settled())
            except (Stopped, KeyboardInterrupt):
                journal.event("stop", step=self._settled())
                raise
            except Exception as error:
                journal.event("fault", error=without_secrets(str(error))[:1000])
                raise

    def train(self, points: Sequence[Point], began: float) -> None:
        import jax

        from ...runtime.compile_cache import use_compile_cache
        from ..trainer import Shared

        require_accelerators()
        for point in points:
            with blaming(point.overrides):
                point.config.mesh_on(jax.device_count())
        use_compile_cache(self.folder)
        shared = Shared()
        gc.freeze()  # Or each collection below would walk through all that has been imported.
        with shared.interrupts:
            for point in points:
                if shared.interrupts.should_stop():
                    raise self._stopped()
                say(f"\nRun {self._settled() + 1} of {len(self.sweep.runs)}: {describe(point.overrides)}")
                waiting = Result(name=point.name, overrides=point.overrides)
                self._record(waiting.model_copy(update={"state": "running"}))
                try:
                    train_since(point.config, began, shared=shared)
                    state, cause = "finished", None
                except (Diverged, OutOfMemory) as failure:
                    state, cause = FAILURES[type(failure).__name__], without_secrets(str(failure))[:1000]
                    say(f"{cause} The sweep goes on.")
                except Stopped:
                    self._record(waiting)
                    raise self._stopped() from None
                result = hosts.from_leader(hosts.is_leader() and result_of(point, state, cause).model_dump())
                self._record(Result.model_validate(result))
                gc.collect()  # The devices may have no room for the last run's state beside the next one's.
                began = time.time()

    def _record(self, result: Result) -> None:
        self.sweep = self.sweep.with_result(result)
        if hosts.is_leader():
            self.sweep.save(self.folder)

    def _settled(self) -> int:
        return sum(run.settled for run in self.sweep.runs)

    def _stopped(self) -> Stopped:
        return Stopped(
            f"Saved the sweep in {self.folder.path}, with {self._settled()} of {len(self.sweep.runs)} runs done. "
            "The same command carries on from there."
        )


def _queue(standings: Sequence[Standing], grid: Grid) -> list[int]:
    """A run that keeps taking the process down with it goes last, so that it holds up no other."""
    programs = [program_keys(point.config) for point in grid.points]
    left = (n for n, each in enumerate(standings) if not each.result.settled)
    return sorted(left, key=lambda n: (standings[n].crashing, programs.index(programs[n])))


def _introduce(grid: Grid, standings: Sequence[Standing], left: int) -> None:
    for note in grid.notes:
        say(note)
    done = len(grid.points) - left
    say(f"A sweep of {len(grid.points)} runs in {grid.dir}" + (f", {done} of them done." if done else "."))
    if len({each.extended for each in standings}) > 1:
        say(
            "Extended runs keep their first schedule, and new ones get a longer one. Mind that in the ranking."
        )
    if grid.rule and (epochs := max((each.epochs for each in standings), default=0)) > 1:
        say(f"The longest run sees its data {epochs:.1f} times. Repeated data bends a scaling law: add more.")


def _rule_as_yaml(grid: Grid) -> str:
    rule = dict(grid.rule or {})
    rule["run"] = (rule.get("run") or {}) | {"dir": f"{grid.dir}-larger"}
    header = "# The ladder's config at any size: set model.layers. The sweep rewrites this file.\n"
    return header + yaml.safe_dump(rule, sort_keys=False, allow_unicode=True)
