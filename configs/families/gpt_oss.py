from typing import Any, Self

from pydantic import model_validator

from ..model import Hub, hub_shape
from ..model.layers import Heads, Part
from ..section import DERIVED, Count, Positive, Size
from .llama import HUB_FIXED, every_nth, full_layers
from .mixtral import MixtralConfig

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0}


class GptOssConfig(MixtralConfig):
    """Mixtral with attention sinks, biases everywhere, a clamped SwiGLU, and short windows in half of the layers."""

    hub = Hub(
        "gpt_oss",
        ("GptOssForCausalLM", "GptOssModel"),
        MixtralConfig.hub.keys | {key: key for key in ("attention_bias", "swiglu_limit", "swiglu_alpha")},
        hub_shape(36, 2880, 64, 2880)
        | {"vocab_size": 201_088, "head_dim": 64, "num_key_value_heads": 8, "rope_theta": 1.5e5}
        | {"num_local_experts": 128, "num_experts_per_tok": 4, "max_position_embeddings": 131_072},
        HUB_FIXED,
        MixtralConfig.hub.aliases,
    )

    family: str = "gpt_oss"
    attention_bias: bool = True
    """Whether attention's four projections have biases."""
    sliding_window: Size | None = 128
    """How many tokens each one attends to, itself included."""
    full_attention_layers: tuple[Count, ...] = DERIVED
    """The layers that `sliding_window` does not apply to. Defaults to every second."""
    swiglu_limit: Positive = 7.0
    """An expert's two hidden values are clamped to this."""
    swiglu_alpha: Positive = 1.702
    """The slope within the sigmoid of its gate."""

    @model_validator(mode="after")
    def _derive_more(self) -> Self:
        self._list_layers("full_attention_layers", every_nth(2, self.layers))
        return self

    def attention_heads(self, window: int | None) -> Heads:
        return super().attention_heads(window)._replace(sinks=True)

    def attention_of(self, kind: str) -> Part:
        return super().attention_of(kind) + Part(vectors=self.heads)

    def mlp_of(self, kind: str) -> Part:
        return super().mlp_of(kind) + Part(vectors=self.experts * (1 + 2 * self.mlp_dim + self.d_model))

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        hf_config["rope_parameters"] = hf_config.get("rope_parameters") or _YARN
        for name in (
            "experts_per_token",
            "initial_context_length",
        ):  # For OpenAI's own code, which repeats others.
            hf_config.pop(name, None)
        types = hf_config.pop("layer_types", None)
        keys = super().from_hub(hf_config)
        return keys | {"full_attention_layers": full_layers(types) if types else every_nth(2, keys["layers"])}

    def to_hub(self) -> dict[str, Any]:
        return super().to_hub() | {"layer_types": self.layer_types}
