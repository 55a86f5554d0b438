"""Does a run's steps again with the compiled step, and one that is not finite once more, on one device."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from ...checkpointing.arrays import read_checked
from ...checkpointing.checksums import Checksummer
from ...checkpointing.frozen import read_frozen
from ...common.errors import InputError, RunError
from ...configs import RunConfig
from ...configs.loading import stored_config
from ...journal import Damaged
from ...journal.lines import Row
from ...models.sharded import ShardedModel
from ...models.trees import Params, by_name
from ...runtime.console import say
from ...sharding.placement import shardings, stored_shapes, to_live, to_stored
from ...trainer.data.loader import TrainBatches
from ...trainer.record import code_digests
from ...trainer.recovery.nonfinite import Weight, is_fault, weights_not_finite
from ...trainer.rollouts.source import make_batch_source
from ...trainer.state import TrainState
from ...trainer.step import TrainStep
from ...trainer.tasks import Batch
from .attempt import Attempt
from .finding import Finding, Phase
from .interpreter import Value, trace_origins

_SAME_LOSS = 0.01  # Other chips, and 16 bits, move a loss by less than this share.


def debug(attempt: Attempt) -> Finding:
    finding, logged = Replay(attempt).examine(attempt.step), attempt.logged_loss()
    if attempt.undone:
        finding = finding.noting(
            "The run has since gone back behind this step. --latest replays it as it now stands."
        )
    if (
        logged is not None
        and finding.loss is not None
        and not math.isclose(logged, finding.loss, rel_tol=_SAME_LOSS)
    ):
        finding = finding.noting(f"The run logged a loss of {logged:.6g}, so the replay differs from it.")
    if (then := attempt.setup.get("device")) not in (None, now := jax.devices()[0].device_kind):
        finding = finding.noting(f"The run was on {then}, and {now} may round otherwise. See step.precision.")
    return finding


class Replay:
    state: TrainState
    frozen: Params

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._use(attempt.config)

    def examine(self, step: int) -> Finding:
        done = self._restore(step)
        if weight := self._first_not_finite():
            return Finding(step, "weights", weight=weight.name, layer=weight.layer)
        for earlier in tqdm(range(done + 1, step), "Replaying", leave=False, disable=None):
            self._advance(self._batch(earlier))
            if self._first_not_finite():
                finding = self.examine(earlier)
                return dataclasses.replace(
                    finding, step=step, phase="weights", made_at=earlier, loss=None, grad_norm=None
                )
        batch = self._batch(step)
        placements = self._step.placements, self._step.frozen_placements
        # Copied, as the step consumes the state.
        state, frozen = jax.device_get(to_stored(placements, (self.state, self.frozen)))
        metrics = self._advance(batch)
        finding = Finding(step, loss=metrics["loss"], grad_norm=metrics["grad_norm"])
        weight = self._first_not_finite()
        if not weight and math.isfinite(metrics["loss"] + metrics["grad_norm"]):
            return finding
        if weight:
            finding = dataclasses.replace(finding, phase="update", weight=weight.name, layer=weight.layer)
        elif not is_fault(metrics):
            finding = finding.noting(
                "In float16 this is routine: the update is skipped, and the loss scale halved."
            )
        del self.state, self.frozen
        return self._traced(finding, state, frozen, jax.device_get(batch))

    def _traced(self, finding: Finding, state: TrainState, frozen: Params, batch: Batch) -> Finding:
        say(f"Following step {finding.step} an operation at a time.")
        step = _step_on(self._config, jax.devices()[:1], self._attempt.setup, tracing=True)
        with jax.set_mesh(step.model.layout.mesh), _explaining_shortage():
            state, metrics = trace_origins(step.train_step, *jax.device_put((state, batch, frozen)))
        given = [name for name, x in batch.items() if not np.isfinite(x).all()]
        finding = finding.noting(*(f"The batch's `{name}` is not finite to begin with." for name in given))
        losses = [x for name, x in metrics.items() if name == "loss" or name.endswith("_loss")]
        results: dict[Phase, list[Any]] = {
            "forward": losses,
            "backward": [metrics["grad_norm"]],
            "update": jax.tree.leaves(
                (state.params, state.opt_state), is_leaf=lambda x: isinstance(x, Value)
            ),
        }
        for phase, values in results.items():
            if origin := next((x.origin for x in values if isinstance(x, Value) and x.origin), None):
                layer = finding.layer if phase == "update" else origin.layer
                return dataclasses.replace(finding, phase=phase, layer=layer, origin=origin)
        phase = finding.phase or ("backward" if math.isfinite(finding.loss or 0) else "forward")
        return dataclasses.replace(finding, phase=phase).noting(
            "An operation at a time, on one device, it is finite. So it hangs on rounding, or on how the step is "
            "compiled or split: try again with step.precision=f32, step.attention=reference or another mesh."
        )

    def _use(self, config: RunConfig) -> None:
        self._config, self._step = config, _step_on(config, jax.devices(), self._attempt.setup)
        self._checksummer = Checksummer(self._step.model.layout)
        self._source = make_batch_source(self._step.objective, self._attempt.corpus.tokenizer)
        self._read = TrainBatches(self._step.objective.task, self._attempt.corpus).read

    def _restore(self, before: int) -> int:
        """Returns the step of the nearest intact state."""
        step, attempt = self._step, self._attempt
        frozen = read_frozen(attempt.folder, step.frozen_placements, step.model.layout)
        self.frozen = to_live(step.frozen_placements, frozen)
        for info in (each for each in attempt.checkpoints() if not each or each.step < before):
            say(f"Replaying up to step {before}, from {info.path if info else 'the initial weights'}.")
            if not info:
                self.state = step.initial_state()
                return 0
            if edited := [k for k, x in code_digests(self._config).items() if info.provenance.get(k, x) != x]:
                say(f"The code of {', '.join(edited)} has changed since step {info.step} was saved.")
            try:
                stored = read_checked(
                    info.path, info.checksums, stored_shapes(step.placements), self._checksummer
                )
            except Damaged as damage:
                say(f"That checkpoint is damaged: {damage.cause}.")
                continue
            self.state = to_live(step.placements, stored)
            return info.step
        raise InputError(f"No intact checkpoint leads to step {before}. Restore one from a copy.")

    def _batch(self, step: int) -> Batch:
        """Also changes to that step's config, if a resume has changed it on the way."""
        if (config := self._attempt.config_at(step)) != self._config:
            held = self.state, self.frozen
            stored = to_stored((self._step.placements, self._step.frozen_placements), held, consume=True)
            self._use(config)
            placements = self._step.placements, self._step.frozen_placements
            moved = jax.device_put(stored, shardings(stored_shapes(placements)))
            self.state, self.frozen = to_live(placements, moved)
        like = self._step.objective.shapes_of(config.data.batch_size_at(step))
        batches = self._source.batches(
            self._read, range(step - 1, step), lambda: (self.state.params, self.frozen), True, like
        )
        with contextlib.closing(batches):
            return next(batches)

    def _advance(self, batch: Batch) -> Row:
        self.state, metrics = self._step.jitted(
            self.state, batch, self.frozen, self._step.rates(self.state.step)
        )
        return self._step.logged(0, metrics)

    def _first_not_finite(self) -> Weight | None:
        if all(self._checksummer(each).finite for each in (self.state, self.frozen) if each):
            return None
        model = self._step.model
        if weights := weights_not_finite(model, self.frozen) or weights_not_finite(model, self.state.params):
            return weights[0]
        rest = by_name({"opt_state": self.state.opt_state} | self.frozen).items()
        return next((Weight(name, None) for name, x in rest if not np.isfinite(x).all()), None)


def _step_on(config: RunConfig, devices: Sequence[Any], setup: Row, tracing: bool = False) -> TrainStep:
    """The run's own step if these devices can do it, and otherwise one with the same mathematics."""
    tree = config.to_dict()
    tree["log"]["norms"], tree["optimizer"]["ema"] = False, None
    if tracing or setup.get("device") != devices[0].device_kind:
        tree["step"] |= {"attention": "auto", "grouped_matmul": "auto", "offload_optimizer": False}
        tree["step"]["remat"] = "full" if config.step.remat == "offload" else config.step.remat
    if tracing:  # Only a loop's body is compiled once for all layers.
        tree["step"]["scan"] = True
    if setup.get("devices") != len(devices):
        # So that a device has no more rows at once than it had in the run.
        parts = config.step.microbatches * math.prod(
            setup.get("mesh", {}).get(x, 1) for x in ("data", "fsdp", "expert")
        )
        tree["step"] |= {"microbatches": parts // math.gcd(parts, len(devices)), "interleave": None}
        tree["mesh"] = "auto"
    return TrainStep(ShardedModel.on(stored_config(tree), devices))


@contextlib.contextmanager
def _explaining_shortage() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise RunError(
            "The step is not finite, but one device has no room to follow it. Add step.remat=full, or use the "
            "host's memory with JAX_PLATFORMS=cpu."
        ) from None
