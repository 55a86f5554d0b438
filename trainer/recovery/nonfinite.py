"""Says that a step was not finite, and where it went wrong.

The step itself gathers no evidence, so a finite one pays nothing. A program of its own, compiled at the first
fault, takes that batch's gradient again and watches what enters and leaves each layer.
"""

import shlex
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...checkpointing.anomalies import LossSpike
from ...configs.data import Ranges
from ...journal import Journal, RunFolder
from ...journal.goodput import GoodputTracker
from ...journal.lines import NOT_FINITE, Row
from ...models.layers.block import Hidden
from ...models.sharded import OTHERS, ShardedModel
from ...models.trees import Params, TreePath, dotted, flat
from ...runtime.console import say
from ..objective import Objective
from ..optim.groups import WeightGroups
from ..optim.norms import by_layer
from ..tasks import Batch

_ALWAYS_TOLD = 4  # Of later stretches, the 8th, the 16th and so on.
_MOST_NAMES = 3

# By weight, and for a stacked one by layer: the largest magnitude, with infinity for a NaN.
type Peaks = dict[str, Float[Array, "*layers"]]


class Weight(NamedTuple):
    name: str
    layer: int | None

    def __str__(self) -> str:
        return self.name if self.layer is None else f"{self.name} in layer {self.layer}"


class Evidence(NamedTuple):
    loss: Float[Array, ""]
    weights: Peaks
    gradients: Peaks
    marks: Float[Array, "layers input_output forward_backward"]
    """Not 0 where the residual stream, or its gradient, was not finite."""


def is_fault(metrics: Row) -> bool:
    """An overflow that a smaller loss scale will cure is none."""
    routine = metrics.get("loss_scale", 1) > 1
    return not (np.isfinite(metrics["loss"]) and (routine or np.isfinite(metrics["grad_norm"])))


class FiniteCheck:
    """Every host makes the same calls, as all see the same metrics."""

    def __init__(
        self, objective: Objective, folder: RunFolder, journal: Journal, goodput: GoodputTracker
    ) -> None:
        self._objective, self._folder, self._journal, self._goodput = objective, folder, journal, goodput
        self.rewind(())

    def rewind(self, skips: Ranges) -> None:
        self._skips, self._latest = skips, -1
        self._causes: dict[int, str] = {}  # By the first step of each stretch.

    def check(self, step: int, metrics: Row, params: Params, batch: Batch, frozen: Params) -> None:
        """A step that is not finite changes no weight, so `params` are its own unless the next was finite."""
        wanted = {name: metrics[name] for name in ("loss", "grad_norm", "loss_scale") if name in metrics}
        if not is_fault(values := {name: float(x) for name, x in wanted.items()}):
            return
        begins, self._latest, count = step != self._latest + 1, step, len(self._causes) + 1
        if telling := begins and (count <= _ALWAYS_TOLD or count.bit_count() == 1):
            what = "gradient" if np.isfinite(values["loss"]) else "loss"
            often = f" That makes {count} times, so it is told less often." if count >= _ALWAYS_TOLD else ""
            say(f"Step {step}: the {what} is not finite, so the update is skipped.{often}")
        if begins:
            scale = self._objective.scale(values["loss_scale"], batch) if "loss_scale" in values else 1
            with self._goodput.during("checks"):
                self._causes[step] = self._cause(params, batch, frozen, np.int32(step - 1), np.float32(scale))
        if telling:
            say(f"{self._causes[step]} To find the line, run {self._command(step)}.")
        # With the skips, `debug` finds this batch even after a rollback has left it out.
        told = {"cause": self._causes[step]} if telling else {}
        self._journal.event(NOT_FINITE, at=step, skip_batches=self._skips, **told)

    def explained(self, spike: LossSpike) -> LossSpike:
        step = next((step for step in self._causes if step >= spike.step), None)
        if step is None:
            return spike
        when = "" if step == spike.step else f"Step {step} was not finite. "
        advice = f"{when}{self._causes[step]} To find the line, run {self._command(step)}. {spike.advice}"
        return LossSpike(spike.step, spike.finite, advice)

    def first_weight(self, params: Params) -> str:
        """For when a save has found that the state is not finite."""
        weights = weights_not_finite(self._objective.model, params)
        return (
            f"The first weight at fault is {weights[0]}." if weights else "The optimiser's state is at fault."
        )

    @cached_property
    def _evidence(self) -> jax.stages.Wrapped:
        return _evidence_program(self._objective)

    def _command(self, step: int) -> str:
        return f"`meshrun debug {shlex.quote(str(self._folder.path))} --step {step}`"

    def _cause(self, *arguments: object) -> str:
        # Results of a step that was loaded from a file have types that JAX's check of custom derivatives rejects.
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=getattr(x, "sharding", None)), arguments
        )
        try:
            evidence = jax.device_get(self._evidence.lower(*shapes).compile()(*arguments))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return "The devices have no room to look for the layer at fault."
        return cause_of(evidence, self._objective.model)


def peaks(model: ShardedModel, live: Params) -> Peaks:
    placements = flat(model.placements)

    def peak(path: TreePath, x: Array) -> Array:
        # A maximum across devices may lose a NaN.
        size = jnp.where(jnp.isfinite(x), jnp.abs(x), jnp.inf).astype(jnp.float32)
        return by_layer(jnp.max, size, placements[path], _layers_of(model, path))

    return {
        dotted(path): peak(path, x)
        for path, x in flat(live).items()
        if path[0] != OTHERS and x.size and jnp.issubdtype(x.dtype, jnp.floating)
    }


def sizes_of(model: ShardedModel, found: Peaks) -> dict[Weight, float]:
    """Roughly in the order of the forward pass: the embedding, the layers, and the rest."""
    paths = {dotted(path): path for path in flat(model.placements)}
    sizes = {
        Weight(name, layer): float(size)
        for name, each in found.items()
        for layer, size in zip(_layers_of(model, paths[name]) or [None], np.ravel(each), strict=True)
    }

    def place(weight: Weight) -> tuple[int, int]:
        return (1, weight.layer) if weight.layer is not None else (0 if "embed" in weight.name else 2, 0)

    return {weight: sizes[weight] for weight in sorted(sizes, key=place)}


def not_finite(model: ShardedModel, found: Peaks) -> list[Weight]:
    return [weight for weight, size in sizes_of(model, found).items() if size == np.inf]


def weights_not_finite(model: ShardedModel, live: Params) -> list[Weight]:
    found = model.jit(lambda live: peaks(model, live), out_shardings=model.layout.sharding())(live)
    return not_finite(model, jax.device_get(found))


def cause_of(evidence: Evidence, model: ShardedModel) -> str:
    if weights := not_finite(model, evidence.weights):
        return f"An earlier update, or the source, has left the weight {weights[0]} not finite."
    forward, backward = np.moveaxis(np.asarray(evidence.marks) != 0, -1, 0)
    stacked = any(_layers_of(model, path) for path in flat(model.placements))
    if not np.isfinite(evidence.loss):  # All gradients are poisoned, and so tell nothing.
        if not forward.any():
            after = " after the last layer, in the head or the loss" if stacked else ""
            return f"It begins in the forward pass{after}."
        layer, leaving = np.argwhere(forward)[0]
        return f"It begins in the forward pass, {'in' if leaving else 'before'} layer {layer}."

    # The backward pass poisons all earlier layers, so the last one is at fault.
    weights = not_finite(model, evidence.gradients)
    layers = {*np.flatnonzero(backward[:, 0]), *(each.layer for each in weights if each.layer is not None)}
    if layers and not backward[last := max(layers), 1]:
        own = [each.name for each in weights if each.layer == last]
        return f"It begins in the backward pass, in layer {last}{_reaching(_last_sublayer(own))}."
    outside = [each.name for each in reversed(weights) if each.layer is None]
    if backward[:, 1].any():
        later = [name for name in outside if "embed" not in name]
        last = np.flatnonzero(backward[:, 1])[-1]
        return f"It begins in the backward pass, between layer {last} and the loss{_reaching(later)}."
    if outside:
        return f"It begins in the backward pass{_reaching(outside)}."
    weight, size = max(sizes_of(model, evidence.gradients).items(), key=lambda item: item[1])
    if size > 1e15:
        return f"The gradient's norm overflows, as that of {weight} reaches {size:.1e}."
    return "It did not happen again with that batch, perhaps as the weights have moved on."


def _last_sublayer(names: list[str]) -> list[str]:
    """The MLP's weights if it has any, as it comes after attention. Norms go last."""
    return sorted([name for name in names if ".mlp" in name] or names, key=lambda name: "norm" in name)


def _reaching(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else ""
    return f", and reaches the gradient of {', '.join(names[:_MOST_NAMES])}{more}" if names else ""


def _layers_of(model: ShardedModel, path: TreePath) -> tuple[int, ...]:
    """A quantised weight is several arrays."""
    definition = model.definition
    return definition.layers_of(path[:-1] if path[:-1] in definition.narrow else path)


def _evidence_program(objective: Objective) -> jax.stages.Wrapped:
    model, groups = objective.model, WeightGroups(objective.model)
    depth = 1 + max((max(_layers_of(model, path), default=0) for path in flat(model.placements)), default=0)

    def evidence(params: Params, batch: Batch, frozen: Params, step: Array, scale: Array) -> Evidence:
        watcher = jax.tree_util.Partial(_mark, jnp.zeros((depth, 2, 2)))
        loss, gradients, marks = objective.watched_gradients(watcher, params, batch, step, scale, frozen)
        gradients = groups.unless_frozen(gradients, jax.tree.map(jnp.zeros_like, gradients))
        weights = peaks(model, frozen) | peaks(model, params)
        return Evidence(loss.objective, weights, peaks(model, gradients), *jax.tree.leaves(marks))

    return model.jit(evidence, out_shardings=model.layout.sharding())


def _mark(marks: Array, x: Hidden, layer: Int[Array, ""], leaving: bool) -> Hidden:
    return _marked(x, marks[layer, int(leaving)])


@jax.custom_vjp
def _marked(x: Hidden, _mark: Float[Array, " forward_backward"]) -> Hidden:
    """The mark's gradient carries the news out, through any scan, pipeline or task."""
    return x


def _flag(x: Array) -> Array:
    return 1 - jnp.isfinite(x).all().astype(jnp.float32)


_marked.defvjp(lambda x, _: (x, _flag(x)), lambda flag, d_x: (d_x, jnp.stack([flag, _flag(d_x)])))
