"""A run, laid out on a mesh: the sizes that its memory and its time both follow from."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..common.errors import InputError
from ..configs import RunConfig
from ..configs.families import CustomConfig
from ..configs.mesh import MeshConfig
from ..configs.other_models import teacher_shape
from ..configs.pipeline import Pipeline
from .chips import Chip
from .counts import attention_matmuls, flops_per_step, has_reference, parameters, scored_share, step_tokens
from .widths import Layer


class Work:
    """What a step has to do, wherever it runs. A `frozen` model, such as a teacher, only runs forward."""

    def __init__(self, config: RunConfig, chip: Chip, frozen: bool = False) -> None:
        model, step = config.model, config.step
        if isinstance(model, CustomConfig):
            raise InputError(f"The planner cannot count the work of {model.family}. Use `meshrun compile`.")
        self.config, self.model, self.layers = config, model, model.layers
        self.chip = chip
        self.length, self.tokens, self.scored = config.data.seq_len, step_tokens(config), scored_share(config)
        self.reference_passes, self.backward_passes = int(has_reference(config)), int(not frozen)
        # These take the head by chunks of the vocabulary, which computes the logits twice.
        self.head_again = int(config.task.name in ("dpo", "grpo", "distill"))
        teacher = None if frozen else teacher_shape(config)
        teacher = None if isinstance(teacher, CustomConfig) else teacher
        self.teacher = teacher and Work(config.model_copy(update={"model": teacher}), chip, frozen=True)
        self.precision: Any = (
            ("bf16" if "bf16" in chip.tflops else "fp16") if step.precision == "auto" else step.precision
        )
        self.bytes = 4 if self.precision == "f32" else 2
        self.weight_bytes = 4 if step.reduce_in_f32 else self.bytes  # As they and their gradients travel.
        self.flash = step.attention in ("splash", "pallas", "cudnn") or (
            step.attention == "auto" and chip.flash
        )

        self.parameters = parameters(model)
        self.flops = flops_per_step(config, teacher)
        self.attention_matmuls = attention_matmuls(model, self.length)
        self.stream, self.widenings = model.d_model, 2 if model.gated_mlp else 1
        # For each token, an embedding of its own for every layer.
        self.layer_inputs = model.layers * getattr(model, "layer_input_dim", 0)
        self.layer_table = self.layer_inputs and self.layer_inputs * model.vocab

        shapes, main = model.layer_shapes, model.main_group
        distinct = {shape: Layer.of(shape, model) for shape in set(shapes)}
        layers = [distinct[shape] for shape in shapes]
        self.repeats = main.repeats
        # How many there are of each: in all, in the group that a pipeline divides, and outside that.
        self.stack, self.main = Counter(layers), Counter(layers[main.layers.start : main.layers.stop])
        self.others = self.stack - self.main
        self.stack_weights = total(self.stack, lambda layer: layer.weights)
        self.trained = total(self.stack, lambda layer: layer.trained) if model.lora else self.parameters
        self.trained *= self.backward_passes


def total(layers: Counter[Layer], of_one: Callable[[Layer], float]) -> float:
    return sum(count * of_one(layer) for layer, count in layers.items())


@dataclass(frozen=True)
class Choice:
    """The keys that a plan chooses."""

    mesh: MeshConfig
    microbatches: int
    remat: str
    shard_optimizer: bool
    pipeline: Pipeline | None

    @cached_property
    def parts(self) -> int:
        return self.pipeline.microbatches if self.pipeline else self.microbatches

    @cached_property
    def weight_shards(self) -> int:
        mesh = self.mesh
        return mesh.stage * mesh.fsdp * mesh.expert * mesh.context * mesh.tensor

    @cached_property
    def gathers(self) -> bool:
        """Whether each layer gathers its weights as it runs."""
        mesh = self.mesh
        return (
            1 if self.pipeline and self.pipeline.gather_once else mesh.fsdp
        ) * mesh.expert * mesh.context > 1

    def tokens(self, work: Work) -> float:
        """On a device in a step, before `tensor` splits them between matmuls."""
        return work.tokens / (self.mesh.batch_shards * self.mesh.context)

    def gathered_weights(self, layer: Layer) -> float:
        """As a device's matmuls use them."""
        experts = layer.expert_weights
        return (layer.weights - experts + experts / self.mesh.expert) / self.mesh.tensor

    def step_keys(self) -> dict[str, Any]:
        return {
            "microbatches": self.microbatches,
            "remat": self.remat,
            "shard_optimizer": self.shard_optimizer,
        }

    def overrides(self) -> list[str]:
        keys = (f"step.{key}={str(value).lower()}" for key, value in self.step_keys().items())
        return [f"mesh={self.mesh}", *keys]
