from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from ..model import HUB_SHAPE, Hub, ModelConfig, hub_shape
from ..section import Count, Positive, Section, Size

HUB_KEYS = HUB_SHAPE | {
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "max_positions": "max_position_embeddings",
}
HUB_FIXED = {"hidden_act": ("silu", "swish"), "partial_rotary_factor": (1.0,)}
MISTRAL_DEFAULTS = hub_shape(32, 4096, 32, 14336) | {"vocab_size": 32_000, "num_key_value_heads": 8}
_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class RopeScaling(Section):
    """Slows the rotation, for longer rows. The names are those of Transformers."""

    rope_type: Literal["linear", "llama3"]
    """`linear` slows every frequency, and `llama3` the low ones."""
    factor: Positive
    """By how much."""
    low_freq_factor: Positive = 1.0
    """A frequency that turns fewer times within the original length is slowed in full."""
    high_freq_factor: Positive = 4.0
    """One that turns more often is left alone."""
    original_max_position_embeddings: Size = 8192
    """The original length."""


class LlamaConfig(ModelConfig):
    """RMSNorm, rotary positions, grouped-query attention and SwiGLU."""

    hub = Hub(
        "llama",
        ("LlamaForCausalLM", "LlamaModel"),
        HUB_KEYS | {"attention_bias": "attention_bias", "mlp_bias": "mlp_bias"},
        hub_shape(32, 4096, 32, 11008) | {"vocab_size": 32_000, "rms_norm_eps": 1e-6},
        HUB_FIXED,
    )
    # What tells the families that descend from this one apart.
    qkv_bias: ClassVar[bool] = False
    head_norms: ClassVar[bool] = False
    norms_in_a_block: ClassVar[int] = 2

    family: str = "llama"
    rope_theta: Positive = 10_000.0
    """Base of the rotary frequencies."""
    rope_scaling: RopeScaling | None = None
    """Such as Llama 3.1's `{rope_type: llama3, factor: 8}`."""
    full_attention_layers: tuple[Count, ...] = ()
    """The layers, counted from 0, that `sliding_window` does not apply to."""
    attention_bias: bool = False
    """Whether attention's four projections have biases."""
    mlp_bias: bool = False
    """Whether the MLP's have."""
    max_positions: Size | None = None
    """The longest row that a published model was trained on, which `sample` then allows."""

    @model_validator(mode="after")
    def _even_heads(self) -> Self:
        if self.head_dim % 2:
            raise ValueError(f"rotary positions turn pairs, so model.head_dim={self.head_dim} must be even")
        return self

    @property
    def gated_mlp(self) -> bool:
        return True

    @property
    def windows(self) -> tuple[int | None, ...]:
        full = set(self.full_attention_layers)
        return tuple(None if layer in full else self.sliding_window for layer in range(self.layers))

    @property
    def vector_weights(self) -> int:
        vectors = self.norms_in_a_block * self.d_model
        if self.attention_bias or self.qkv_bias:
            vectors += self.head_dim * (self.heads + 2 * self.kv_heads)
        if self.attention_bias:
            vectors += self.d_model
        if self.mlp_bias:
            vectors += 2 * self.mlp_dim + self.d_model
        if self.head_norms:
            vectors += 2 * self.head_dim
        return self.layers * vectors + self.d_model

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        # Transformers 4 has two keys for the rotation, and 5 has one. Users add `rope_scaling` to either.
        older, newer = (
            {key: value for key, value in (hf_config.pop(name, None) or {}).items() if value is not None}
            for name in ("rope_scaling", "rope_parameters")
        )
        theta = hf_config.pop("rope_theta", None) or cls.hub.defaults.get("rope_theta", 10_000.0)
        rope = {"rope_theta": newer.get("rope_theta", theta)} | (older or newer)
        old_name = rope.pop("type", "default")
        kind, theta = rope.pop("rope_type", old_name), rope.pop("rope_theta")
        if kind == "llama3" and (longest := hf_config.get("max_position_embeddings")):
            rope.setdefault("original_max_position_embeddings", longest)
        if kind not in ("default", "linear", "llama3"):
            raise ValueError(f"RoPE scaling of type {kind}")
        if rope.pop("partial_rotary_factor", 1) != 1 or rope.keys() - _SCALING:
            raise ValueError(f"RoPE with {min(rope.keys() - _SCALING, default='partial_rotary_factor')}")
        scaling = None if kind == "default" else {"rope_type": kind, **rope}
        if hf_config.get("use_sliding_window") is False and "sliding_window" not in cls.hub.keys:
            hf_config.pop("sliding_window", None)  # Left over from the Qwen that this once was.
            hf_config.pop("max_window_layers", None)
        return super().from_hub(hf_config) | {"rope_theta": theta, "rope_scaling": scaling}

    def implied_in_hub(self) -> dict[str, Any]:
        biased = self.attention_bias or self.qkv_bias
        return super().implied_in_hub() | {
            **dict.fromkeys(["attention_bias", "qkv_bias"], biased),
            **dict.fromkeys(["use_qk_norm", "qk_norm"], self.head_norms),
            "use_sliding_window": bool(self.sliding_window),
            "sliding_window": self.max_positions,  # A window as long as any row hides nothing.
            "position_embedding_type": "rope",
        }

    def to_hub(self) -> dict[str, Any]:
        scaling = self.rope_scaling and self.rope_scaling.model_dump()
        if scaling and scaling["rope_type"] == "linear":
            scaling = {key: scaling[key] for key in ("rope_type", "factor")}
        newer = {"rope_theta": self.rope_theta, **(scaling or {"rope_type": "default"})}
        return super().to_hub() | {
            "rope_theta": self.rope_theta,
            "rope_scaling": scaling,
            "rope_parameters": newer,
        }

    def for_export(self, seq_len: int) -> ModelConfig:
        keys = dict(self) | {"max_positions": max(self.max_positions or 0, seq_len)}
        # Transformers' Llama has no window, and is otherwise its Mistral.
        return (
            MistralConfig if self.family == "llama" and self.sliding_window else type(self)
        ).model_validate(keys)


class MistralConfig(LlamaConfig):
    """Llama, usually with a `sliding_window`."""

    hub = Hub(
        "mistral",
        ("MistralForCausalLM", "MistralModel"),
        HUB_KEYS | {"sliding_window": "sliding_window"},
        MISTRAL_DEFAULTS | {"rms_norm_eps": 1e-6, "sliding_window": 4096},
        HUB_FIXED,
    )

    family: str = "mistral"


def full_layers(layer_types: list[str]) -> list[int]:
    if unknown := set(layer_types) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"layer type {min(unknown)}")
    return [layer for layer, kind in enumerate(layer_types) if kind == "full_attention"]
