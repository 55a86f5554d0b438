"""What a run says of itself as it starts."""

import math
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
    for note in (*plan.corpus.notes, *model.notes):
        say(note)
    if is_plugin_name(name := model.config.optimizer.name):
        say(f"optimizer.weight_decay, betas and eps have no effect on {name}. Set them in that function.")
    optimizer, last = model.config.optimizer, model.config.run.steps
    ended = plan.origin and (optimizer.decay_steps or last) <= plan.origin.step < last
    if ended and optimizer.schedule in ("cosine", "linear", "wsd"):
        say(
            f"The schedule ended at optimizer.decay_steps={optimizer.decay_steps}, so the rate stays at "
            f"optimizer.min_lr={optimizer.min_lr:g}. To decay up to the last step, set optimizer.decay_steps={last}."
        )
    planned = {"chosen": chosen, "planned_step_seconds": planned_step_seconds(model.config, layout)}
    devices = {"device": kind, "devices": count, "processes": jax.process_count(), "mesh": dict(layout.sizes)}
    return devices | {key: value for key, value in planned.items() if value}


def _size(definition: ModelDef) -> str:
    paths = [path for path in flat(definition.shapes) if "adapter" not in path]
    whole = sum(math.prod(definition.unpadded_shape(path)) for path in paths)
    trained = sum(weight.size for weight in jax.tree.leaves(definition.trained(definition.shapes)))
    return (
        f"{whole:,} parameters, training {trained:,}," if definition.config.lora else f"{whole:,} parameters"
    )
