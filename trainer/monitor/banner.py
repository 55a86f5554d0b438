"""What a run says of itself as it starts."""

import math
from collections.abc import Iterator
from typing import Any

import jax

from ...common.plugins import is_plugin_name
from ...models.definition import ModelDef
from ...models.sharded import ShardedModel
from ...models.trees import flat
from ...runtime.console import say
from ...runtime.environment import accelerators_go_unused
from ..plan import RunPlan
from .gauges import planned_step_seconds


def introduce(plan: RunPlan, model: ShardedModel) -> dict[str, Any]:
    """Tells the user, and returns the same for the `start` event."""
    layout = model.layout
    kind, count = layout.device.device_kind, layout.mesh.size
    say(f"{_size(model.definition)} on {count} x {kind}, mesh={layout.sizes}, in {plan.folder.path}")
    if accelerators_go_unused(layout.device.platform):
        say("Training on the CPU, though the job has accelerators. `meshrun doctor` tells why.")
    chosen = {key: value for key, value in model.config.step if value != getattr(plan.config.step, key)}
    if chosen:
        say(f"The planner chose {' '.join(f'step.{key}={value}' for key, value in chosen.items())}.")
    for note in (*plan.corpus.notes, *model.notes, *_length(plan), *plan.length.notes, *_schedule(plan)):
        say(note)
    if is_plugin_name(name := model.config.optimizer.name):
        say(f"optimizer.weight_decay, betas and eps have no effect on {name}. Set them in that function.")
    # The plan is for the largest batch, and would be compared with steps of every size.
    seconds = isinstance(plan.config.data.batch_size, int) and planned_step_seconds(model.config, layout)
    planned = {"chosen": chosen, "planned_step_seconds": seconds}
    devices = {"device": kind, "devices": count, "processes": jax.process_count(), "mesh": dict(layout.sizes)}
    length = {"steps": plan.config.run.steps, "epochs": plan.length.epochs}
    comparable = {
        "parameters": _parameters(model.definition),
        "tokenizer_digest": plan.corpus.tokenizer.fingerprint,
        "eval_digests": plan.corpus.eval_digests(plan.config),
    }
    return devices | length | comparable | {key: value for key, value in planned.items() if value}


def _length(plan: RunPlan) -> Iterator[str]:
    run, first, epochs = plan.config.run, plan.length.epochs_from, plan.length.epochs
    if run.key != "run.steps":
        yield f"{run.length} makes {run.steps:,} steps."
    if epochs:
        seen = (f"{n:{',.2f' if n >= 0.1 else '.2g'}} epochs of {label}" for label, n in epochs.items())
        yield f"Steps {first + 1:,} to {run.steps:,} see {', '.join(seen)}."


def _schedule(plan: RunPlan) -> Iterator[str]:
    optimizer, last = plan.config.optimizer, plan.config.run.steps
    if optimizer.warmup_steps >= last and not is_plugin_name(optimizer.schedule):
        yield (
            f"The warm-up takes {optimizer.warmup_steps:,} steps and the run {last:,}, so the rate never reaches "
            f"optimizer.lr={optimizer.lr:g}. Shorten it, as with optimizer.warmup_steps=5%."
        )
    if late := [start for start in plan.config.data.batch_schedule if start >= last]:
        yield f"The run ends at step {last:,}, so it never reaches the batch size that follows step {late[0]:,}."
    ended = plan.origin and (optimizer.decay_steps or last) <= plan.origin.step < last
    if ended and optimizer.schedule in ("cosine", "linear", "wsd"):
        yield (
            f"The schedule ended at optimizer.decay_steps={optimizer.decay_steps}, so the rate stays at "
            f"optimizer.min_lr={optimizer.min_lr:g}. To decay up to the last step, set optimizer.decay_steps={last}."
        )


def _parameters(definition: ModelDef) -> int:
    paths = [path for path in flat(definition.shapes) if "adapter" not in path]
    return sum(math.prod(definition.unpadded_shape(path)) for path in paths)


def _size(definition: ModelDef) -> str:
    whole = _parameters(definition)
    trained = sum(weight.size for weight in jax.tree.leaves(definition.trained(definition.shapes)))
    return (
        f"{whole:,} parameters, training {trained:,}," if definition.config.lora else f"{whole:,} parameters"
    )
