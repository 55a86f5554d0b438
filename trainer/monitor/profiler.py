"""Traces a few steps on the first host, when the config or `meshrun profile` asks. No other host need know."""

import contextlib
import pathlib
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax

from ...common.paths import Path, is_remote
from ...common.storage import make_folder, write_atomically
from ...journal import Journal, RunFolder
from ...journal.faults import without_secrets
from ...journal.profiles import describe, leave_request, take_request
from ...models.sharded import ShardedModel
from ...runtime import hosts
from ...runtime.annotations import END, STEP
from ...runtime.console import say
from .operations import read_operations
from .timeline import seconds_spent
from .verdict import judge


class Profiler:
    """Whatever may be slow or fail, from looking for a request to storing the trace, is done on a thread."""

    def __init__(
        self, model: ShardedModel, programs: Mapping[int, Any], folder: RunFolder, journal: Journal
    ) -> None:
        """`programs` has the compiled step for each batch size. A trace ends where that changes."""
        self._model, self._programs, self._folder, self._journal = model, programs, folder, journal
        self._thread = ThreadPoolExecutor(1, "profiler")
        self._errand: Future[int | None] = self._thread.submit(lambda: None)
        self._look_at, self._wanted = 0.0, model.config.log.profile
        self._tracing: tuple[int, int, tempfile.TemporaryDirectory[str]] | None = None
        self._step = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._thread.shutdown()
        if count := self._errand.result():  # The next start answers it.
            with self._never_failing():
                self._folder.require_ours()
                leave_request(self._folder, count)

    @contextlib.contextmanager
    def step(self, step: int, before: jax.Array) -> Iterator[None]:
        """`before` is a result of the step before, which the devices may still be working on."""
        if self._tracing and step > self._tracing[1]:
            before.block_until_ready()
            self.stop()
        if hosts.is_leader() and not self._tracing and (last := self._last_to_trace(step)):
            before.block_until_ready()
            self._start(step, last)
        self._step = step
        with (
            jax.profiler.StepTraceAnnotation(STEP, step_num=step)
            if self._tracing
            else contextlib.nullcontext()
        ):
            yield

    def stop(self) -> None:
        if self._tracing:
            first, _, scratch = self._tracing
            with jax.profiler.TraceAnnotation(END):  # The next step may begin before the trace has stopped.
                self._tracing = None
            self._errand = self._thread.submit(self._finish, first, self._step, scratch)

    def _last_to_trace(self, step: int) -> int | None:
        if self._wanted and self._wanted[0] <= step <= self._wanted[1]:
            self._errand.result()  # JAX takes one trace at a time.
            last, self._wanted = self._wanted[1], None
            return last
        if not self._errand.done():
            return None
        count = self._errand.result()
        if count or time.monotonic() >= self._look_at:
            # A bucket bills each look.
            self._look_at = time.monotonic() + (10 if is_remote(self._folder.path) else 1)
            self._errand = self._thread.submit(lambda: None if count else take_request(self._folder))
        return count and step + count - 1

    def _start(self, first: int, last: int) -> None:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # It would slow the host, and so change the verdict.
        with self._never_failing():
            scratch = tempfile.TemporaryDirectory()
            jax.profiler.start_trace(scratch.name, create_perfetto_trace=True, profiler_options=options)
            self._tracing = first, self._model.config.data.stretches(first - 1, last)[0].stop, scratch

    def _finish(self, first: int, last: int, scratch: tempfile.TemporaryDirectory[str]) -> None:
        with self._never_failing(), scratch:
            jax.profiler.stop_trace()
            (trace,) = pathlib.Path(scratch.name).rglob("*.xplane.pb")
            # The layout in which XProf looks for profiles.
            path = self._folder.profiles_path / "plugins" / "profile" / f"steps-{first}-{last}"
            self._folder.require_ours()
            _store([trace, trace.with_name("perfetto_trace.json.gz")], path)
            program = self._programs[self._model.config.data.batch_size_at(first)]
            operations = read_operations(program.as_text())
            spent = seconds_spent(jax.profiler.ProfileData.from_file(str(trace)), operations)
            found = {"first": first, "last": last, "path": str(path)} | judge(spent, operations, self._model)
            self._journal.event("profile", **found)
            say(describe(found))

    @contextlib.contextmanager
    def _never_failing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._journal.event("profile_failed", error=(cause := without_secrets(str(error))[:300]))
            say(f"The profile failed: {cause}. Training goes on.")


def _store(files: list[pathlib.Path], folder: Path) -> None:
    make_folder(folder)
    for file in files:
        write_atomically(folder / file.name, [file.read_bytes()])
