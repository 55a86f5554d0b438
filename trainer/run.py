"""The way in: from a config to a finished run."""

import contextlib
import dataclasses
import errno
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from ..common.errors import Explained, InputError, RunError
from ..common.paths import as_path
from ..common.process import library_call
from ..common.tables import Table
from ..configs import RunConfig
from ..configs.loading import require_config
from ..journal import RunFolder
from ..journal.lines import Row
from ..journal.lock import RunLock
from ..journal.sweep import check_is_no_sweep
from ..runtime import distributed, hosts
from ..runtime.environment import require_accelerators
from .past import check_hosts_agree
from .plan import plan_run

if TYPE_CHECKING:
    from .state import TrainState
    from .trainer import Shared

# A scheduler may start a job again while its last processes are still saving on other hosts.
_HANDOVER_SECONDS = 300
_ROWS_SHOWN = 8
_COLUMNS = (
    "step",
    "reward",
    "eval_reward",
    "loss",
    "eval_loss",
    "eval_accuracy",
    "grad_norm",
    "lr",
    "tokens_per_s",
    "mfu",
    "cost_usd",
)


class TrainResult(NamedTuple):
    state: "TrainState"
    """The final state, on the devices. What `step.offload_optimizer` keeps in host memory stays there."""
    metrics: list[Row]
    """The lines of `metrics.jsonl`, those from before a resume included."""

    def _repr_html_(self) -> str:
        shown = self.metrics[:: -max(len(self.metrics) // _ROWS_SHOWN, 1)][::-1]
        names = [name for name in _COLUMNS if any(row.get(name) is not None for row in shown)]
        return Table(names, [[row.get(name) for name in names] for row in shown])._repr_html_()

    def __repr__(self) -> str:
        return f"TrainResult(step {int(self.state.step)}, {len(self.metrics)} lines of metrics)"


class Stopped(Explained):
    """A signal stopped the run after it had saved. Calling `train` again carries on."""


@library_call()
def train(config: RunConfig, callback: Callable[[Row], object] | None = None) -> TrainResult:
    """Trains for `run.steps`, `epochs` or `tokens`, resuming if `run.dir` already holds the run.

    `callback` gets each logged step's metrics. If it raises, the run saves and stops, and `train` raises that error.
    """
    require_config(config)
    state, folder = train_since(config, time.time(), callback)
    return TrainResult(state, folder.metrics())


def train_since(
    config: RunConfig,
    began: float,
    callback: Callable[[Row], object] | None = None,
    shared: "Shared | None" = None,
) -> tuple["TrainState", RunFolder]:
    distributed.join()
    require_accelerators()
    with _explaining_a_full_disk(config), contextlib.ExitStack() as services:
        with hosts.leader_first("data"):
            plan, lock = plan_run(config), None
            if hosts.is_leader():
                check_is_no_sweep(plan.folder)
                lock = services.enter_context(lock_folder(plan.folder))
                if plan.kept != plan.folder.checkpoint_steps():  # The job before this one was still saving.
                    plan = dataclasses.replace(plan_run(config), folder=plan.folder)
        hosts.check_shared(plan.folder)
        check_hosts_agree(plan.corpus)

        from .trainer import Trainer

        trainer = Trainer(plan, services, lock, began, callback, shared)
        state = trainer.train()
    if trainer.logger.callback_error:
        raise trainer.logger.callback_error
    if (step := int(state.step)) < plan.config.run.steps:
        moved = plan.folder.path != as_path(config.run.dir)
        command = f"`meshrun train {plan.folder.config_path}`" if moved else "The same command"
        # A launcher would start again in the old place, and from step 0.
        raise (InputError if moved and hosts.launched() else Stopped)(
            f"Saved step {step} in {plan.folder.path}. {command} carries on from there."
        )
    hosts.barrier("journal closed")
    return state, plan.folder


def lock_folder(folder: RunFolder) -> RunLock:
    return RunLock(folder, _HANDOVER_SECONDS if hosts.launched() else 0, hosts.may_exit())


@contextlib.contextmanager
def _explaining_a_full_disk(config: RunConfig) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise RunError(
            f"Cannot write {error.filename or f'to {config.run.dir}'} ({error.strerror}). Free some space; the same "
            "command carries on from the last checkpoint."
        ) from None
