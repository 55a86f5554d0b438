from typing import Any, Self

from pydantic import model_validator

from ..model import Hub, hub_shape
from ..model.layers import Projections
from .llama import HUB_FIXED, HUB_KEYS, PARTIAL_ROPE, LlamaConfig

_ORIGINAL = "original_max_position_embeddings"


class Phi3Config(LlamaConfig):
    """Phi 3 and 4: Llama, whose projections Transformers stores fused."""

    hub = Hub(
        "phi3",
        ("Phi3ForCausalLM", "Phi3Model"),
        HUB_KEYS | PARTIAL_ROPE | {"sliding_window": "sliding_window"},
        hub_shape(32, 3072, 32, 8192)
        | {"vocab_size": 32_064, "max_position_embeddings": 4096, _ORIGINAL: 4096},
        HUB_FIXED | {"full_attn_mod": (1,), "interpolate_factor": (1,)},
    )
    projections = Projections(*["self_attn.qkv_proj"] * 3, gate="mlp.gate_up_proj", up="mlp.gate_up_proj")

    family: str = "phi3"

    @model_validator(mode="after")
    def _only_longrope(self) -> Self:
        if self.rope_scaling and self.rope_scaling.rope_type != "longrope":
            raise ValueError(f"phi3 has no RoPE scaling of type {self.rope_scaling.rope_type}. Use longrope")
        return self

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        for name in ("rope_scaling", "rope_parameters"):
            rope = hf_config.get(name) or {}
            if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # Its first names.
                hf_config[name] = rope | {"rope_type": "longrope"}
        return super().from_hub(hf_config)

    def to_hub(self) -> dict[str, Any]:
        hf_config = super().to_hub()
        for name in ("full_attn_mod", "interpolate_factor"):
            del hf_config[name]
        if not (scaling := self.rope_scaling):
            return hf_config
        # Transformers 4 takes only the type and the two lists, and derives the factor.
        older = {k: v for k, v in scaling.to_hub().items() if k not in ("rope_type", _ORIGINAL)}
        if scaling.factor * scaling.original_max_position_embeddings == self.max_positions:
            del older["factor"]
        return hf_config | {
            "rope_scaling": {"type": scaling.rope_type, **older},
            _ORIGINAL: scaling.original_max_position_embeddings,
        }
