"""A run, laid out on a mesh: the sizes that its memory and its time both follow from."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..common.errors import InputError
from ..configs import RunConfig
from ..configs.families import CustomConfig
from ..configs.mesh import MeshConfig
from ..configs.pipeline import Pipeline
from .chips import Chip
from .counts import attention_matmuls, flops_per_token, parameters


class Work:
    """What a step has to do, wherever it runs. Widths are numbers for each token in one layer."""

    def __init__(self, config: RunConfig, chip: Chip) -> None:
        model, step = config.model, config.step
        if isinstance(model, CustomConfig):
            raise InputError(f"The planner cannot count the work of {model.family}. Use `meshrun compile`.")
        self.config, self.model, self.layers = config, model, model.layers
        self.chip = chip
        self.length, pairs = config.data.seq_len, config.task.name == "dpo"
        self.tokens = config.data.tokens_per_step * (2 if pairs else 1)
        self.reference_passes = 1 if pairs else 0
        self.precision: Any = (
            ("bf16" if "bf16" in chip.tflops else "fp16") if step.precision == "auto" else step.precision
        )
        self.bytes = 4 if self.precision == "f32" else 2
        self.weight_bytes = 4 if step.reduce_in_f32 else self.bytes  # As they and their gradients travel.
        self.flash = step.attention in ("splash", "pallas", "cudnn") or (
            step.attention == "auto" and chip.flash
        )

        self.parameters = parameters(model)
        shapes, self.repeats = model.layer_shapes, model.main_group.repeats
        self.attention_weights = sum(layer.attention.weights for layer in shapes) / model.layers
        self.active_mlp_weights = sum(layer.mlp.active_weights for layer in shapes) / model.layers
        mlp_weights = sum(layer.mlp.weights for layer in shapes) / model.layers
        self.layer_weights = self.attention_weights + mlp_weights
        self.experts_per_token = getattr(model, "experts_per_token", 1)
        self.expert_weights = mlp_weights if model.expert_count else 0
        self.trained = self._adapter_weights() if model.lora else self.parameters
        self.flops = flops_per_token(model, self.length) * self.tokens
        self.attention_matmuls = attention_matmuls(model, self.length)

        self.stream, self.queries = model.d_model, model.heads * model.head_dim
        self.keys_and_values = 2 * model.kv_heads * model.head_dim
        self.hidden = self.experts_per_token * model.mlp_dim
        self.widenings = 2 if model.gated_mlp else 1

    def _adapter_weights(self) -> int:
        model: Any = self.model
        attention = 4 * model.d_model + 2 * model.head_dim * (model.heads + model.kv_heads)
        mlp = 0 if model.expert_count else (2 + model.gated_mlp) * (model.d_model + model.mlp_dim)
        sides = {"attention": attention, "mlp": mlp}
        return model.layers * model.lora.rank * sum(sides[target] for target in set(model.lora.targets))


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

    def gathered_weights(self, work: Work) -> float:
        """Of one layer, as a device's matmuls use them."""
        experts = work.expert_weights
        return (work.layer_weights - experts + experts / self.mesh.expert) / self.mesh.tensor

    def step_keys(self) -> dict[str, Any]:
        return {
            "microbatches": self.microbatches,
            "remat": self.remat,
            "shard_optimizer": self.shard_optimizer,
        }

    def overrides(self) -> list[str]:
        keys = (f"step.{key}={str(value).lower()}" for key, value in self.step_keys().items())
        return [f"mesh={self.mesh}", *keys]
