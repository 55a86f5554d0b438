"""The tasks of lm-evaluation-harness. Loading and checking them needs no JAX.

Only the first host runs the harness, and the others repeat its calls of the model. A task that shuffles or
downloads could otherwise give each host other requests.
"""

import contextlib
import difflib
import functools
import importlib.util
import math
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any
from unittest import mock

import numpy as np
from tqdm import tqdm

from ..common.errors import InputError, RunError
from ..common.process import default_environment
from ..configs import RunConfig
from ..corpus import Tokenizer
from ..runtime import hosts
from ..runtime.console import say
from .harness_model import HarnessModel, answer
from .requests import Reader

if TYPE_CHECKING:
    from .model import Model

type Scores = dict[str, dict[str, float | None]]
"""By task or group, and by metric."""

# The harness's own, so that a task shows a model the same examples here as there.
_PYTHON_SEED, _SEED = 0, 1234
_RESAMPLINGS = 1000


class BenchmarkFailed(RunError):
    """In a task's own code, and so on every host alike."""


class Benchmarks:
    """Those of `eval.tasks`. Every host must make the same calls."""

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, unsafe_code: bool = False) -> None:
        self._config, self._unsafe_code, failure = config.eval, unsafe_code, None
        self._lm = HarnessModel(Reader(config, tokenizer), tokenizer, config.eval.chat)
        try:
            self._tasks: Any = self._load() if hosts.is_leader() else None
        except InputError as error:
            failure = str(error)
        if failure := hosts.from_leader(failure):
            raise InputError(failure)

    def run(self, model: "Model", in_training: Callable[[], None] | None = None) -> Scores:
        """`in_training` hears of progress, in place of a bar, and no standard errors are then worked out."""

        def call(request: dict[str, Any]) -> list[Any]:
            work = functools.partial(answer, model, request, in_training or (lambda: None))
            # Hosts that trace a program from unlike stacks wait for good in its collectives. A thread's is the
            # same on all. The harness keeps the main one, as tasks set alarms.
            return ThreadPoolExecutor(1).submit(work).result() if hosts.several() else work()

        if hosts.is_leader():
            outcome = hosts.from_leader(self._lead(call, model.served.reach, alone=not in_training))
        else:
            while "call" in (outcome := hosts.from_leader({})):
                call(outcome["call"])
        if "failure" in outcome:
            raise BenchmarkFailed(f"The benchmarks failed in the harness: {outcome['failure']}")
        return outcome["scores"]

    def _lead(self, call: Callable[[Any], Any], reach: int, alone: bool) -> dict[str, Any]:
        from lm_eval.evaluator import evaluate

        in_the_model = False

        def call_everywhere(request: Any) -> Any:
            nonlocal in_the_model
            in_the_model = True
            result, in_the_model = call(hosts.from_leader({"call": request})["call"]), False
            return result

        self._lm.attach(call_everywhere, reach, progress=alone)
        for task in self._tasks["tasks"].values():
            task.set_fewshot_seed(_SEED)
        try:
            with _contained():
                found: Any = evaluate(
                    lm=self._lm,  # pyright: ignore[reportArgumentType]
                    task_dict=self._tasks,
                    limit=self._config.limit,
                    bootstrap_iters=_RESAMPLINGS if alone else 0,
                    log_samples=False,
                    apply_chat_template=self._config.chat,
                    fewshot_as_multiturn=True,
                    confirm_run_unsafe_code=self._unsafe_code,
                )
        except Exception as error:
            if in_the_model:  # The other hosts may still be in that call.
                raise
            return {"failure": _cause(error)}
        named_first = dict.fromkeys(self._config.tasks, {}) | found["results"]  # noqa: RUF024
        return {"scores": {name: scores for name, each in named_first.items() if (scores := _numbers(each))}}

    def _load(self) -> Any:
        if not importlib.util.find_spec("lm_eval"):
            raise InputError("Benchmarks need lm-evaluation-harness. Install meshrun's `eval` extra.")
        folder, code = self._config.include_path, os.path.join(os.environ.get("MESHRUN_SNAPSHOT", ""), "code")
        shipped = "MESHRUN_SNAPSHOT" in os.environ and self._config.shipped_folder
        with contextlib.chdir(code) if shipped else contextlib.nullcontext():
            if folder and not os.path.isdir(folder := os.path.abspath(os.path.expanduser(folder))):
                raise InputError(
                    f"The include path {folder} is not a folder. Name a local one with tasks' YAML files."
                )
            if self._unsafe_code:
                default_environment({"HF_ALLOW_CODE_EVAL": "1"})
            with _contained():
                manager = self._find(folder)
                try:
                    loaded = manager.load([*dict.fromkeys(self._config.tasks)])
                except Exception as error:
                    raise InputError(
                        f"Cannot load {', '.join(self._config.tasks)} ({_cause(error)}). Check each task's file, "
                        "that its data can be reached, and that the packages it needs are installed."
                    ) from None
                for name, task in loaded["tasks"].items():
                    self._prepare(name, task)
        return loaded

    def _find(self, folder: str | None) -> Any:
        from lm_eval.tasks.manager import TaskManager

        names = self._config.tasks
        manager = TaskManager(include_path=folder, include_defaults=False)
        if not all(entry for _, entry in _entries(manager.task_index, names)):
            manager = TaskManager(include_path=folder)  # It reads some 14,000 files.
        if unknown := next((name for name in names if name not in manager.task_index), None):
            close = difflib.get_close_matches(unknown, manager.all_tasks)
            hint = f"Did you mean {' or '.join(close)}?" if close else "`lm-eval ls tasks` lists its own."
            local = f", nor has any valid YAML file in {folder}" if folder else ""
            raise InputError(f"The harness has no task {unknown}{local}. {hint}")
        for name, entry in _entries(manager.task_index, names):  # Merely loading such a task may run code.
            self._refuse_unsafe(name, entry and (entry.cfg or {}).get("unsafe_code"))
        return manager

    def _prepare(self, name: str, task: Any) -> None:
        """Sets its number of examples, and writes one prompt to see that it can."""
        self._refuse_unsafe(name, getattr(task, "UNSAFE_CODE", False))
        if getattr(task, "MULTIMODAL", False):
            raise InputError(f"The task {name} has images or audio, and only text can be read. Leave it out.")
        own, wanted = task.get_config("num_fewshot"), self._config.num_fewshot
        if wanted and own == 0:
            say(f"{name} allows no examples in its prompts, so it gets none.")
        task.set_config(key="num_fewshot", value=(own or 0) if wanted is None or own == 0 else wanted)
        try:
            task.build_all_requests(
                limit=1,
                apply_chat_template=self._config.chat,
                fewshot_as_multiturn=True,
                chat_template=self._lm.apply_chat_template if self._config.chat else None,
            )
            if task.instances[0].request_type == "generate_until":
                self._lm.sampling(task.instances[0].args[1])
        except Exception as error:
            raise InputError(f"The task {name} cannot write its first prompt: {_cause(error)}") from None

    def _refuse_unsafe(self, name: str, unsafe: object) -> None:
        if unsafe and not self._unsafe_code:
            raise InputError(
                f"The task {name} executes code that the model writes. Run it in a sandbox, with "
                "`meshrun eval --confirm-run-unsafe-code`."
            )


def _entries(index: dict[str, Any], names: Iterable[Any], above: tuple[str, ...] = ()) -> Iterator[Any]:
    """Each name with its entry, if it has one, and then those of its members."""
    for each in names:
        name = str((each.get("group") or each.get("task")) if isinstance(each, dict) else each)
        yield name, (entry := index.get(name))
        if entry and name not in above:
            members = (entry.cfg or {}).get("task") if entry.cfg else sorted(entry.tags)
            yield from _entries(index, members if isinstance(members, list) else (), (*above, name))


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """The harness prints, forks, and draws from the process's own generators."""
    import datasets.config

    states = random.getstate(), np.random.get_state()
    random.seed(_PYTHON_SEED)
    np.random.seed(_SEED)
    try:
        with (
            contextlib.redirect_stdout(sys.stderr),
            mock.patch.dict(os.environ, DISABLE_MULTIPROC="1"),
            mock.patch("lm_eval.api.task.tqdm", functools.partial(tqdm, disable=True)),
            # It would report to Hugging Face that a local file has been read.
            mock.patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        ):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _numbers(found: dict[str, Any]) -> dict[str, float | None]:
    """The harness writes `METRIC,FILTER`, with `none` for no filter."""
    return {
        key.removesuffix(",none"): float(value) if math.isfinite(value) else None
        for key, value in found.items()
        if "," in key and isinstance(value, int | float | np.number)
    }


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
