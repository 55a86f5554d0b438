from typing import Any, ClassVar, Self

from pydantic import model_validator

from ..model import Hub, hub_shape
from ..model.rope import by_layer_type, local_theta_from_hub
from ..section import DERIVED, Count, Positive, Size
from .llama import HUB_KEYS, LlamaConfig, every_nth, full_layers

_KEYS = HUB_KEYS | {
    "attention_bias": "attention_bias",
    "sliding_window": "sliding_window",
    "query_scale_dim": "query_pre_attn_scalar",
    "logit_cap": "final_logit_softcapping",
}
_DEFAULTS = hub_shape(26, 2304, 8, 9216) | {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "vocab_size": 256_000,
}
_GELU = ("gelu_pytorch_tanh", "gelu_new")
_FIXED = {"hidden_activation": _GELU, "hidden_act": (*_GELU, "gelu")}


class Gemma2Config(LlamaConfig):
    """Llama with GeGLU, norms on both sides of attention and MLP, capped logits, and windows in most layers."""

    hub = Hub(
        "gemma2",
        ("Gemma2ForCausalLM", "Gemma2Model"),
        _KEYS | {"attention_cap": "attn_logit_softcapping"},
        _DEFAULTS,
        _FIXED,
    )
    norms_after = True
    full_attention_every: ClassVar[int] = 2

    family: str = "gemma2"
    tie_embeddings: bool = True
    """Whether the head reuses the embedding."""
    norm_eps: Positive = 1e-6
    """The epsilon of every norm."""
    sliding_window: Size | None = 4096
    """How many tokens each one attends to, itself included."""
    full_attention_layers: tuple[Count, ...] = DERIVED
    """The layers that `sliding_window` does not apply to. Defaults to every second, or sixth in Gemma 3."""
    query_scale_dim: Positive = DERIVED
    """Scores are divided by its square root. Defaults to `head_dim`."""
    attention_cap: Positive | None = 50.0
    """Scores are squashed to within this by tanh."""
    logit_cap: Positive | None = 30.0
    """So are the final logits."""

    @model_validator(mode="after")
    def _derive_more(self) -> Self:
        self._default("full_attention_layers", lambda: self.usual_full_layers(self.layers))
        self._default("query_scale_dim", lambda: float(self.head_dim))
        return self

    @classmethod
    def usual_full_layers(cls, layers: int, every: int | None = None) -> tuple[int, ...]:
        return every_nth(every or cls.full_attention_every, layers)

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        hf_config.pop("sliding_window_size", None)  # An older name, always beside the newer.
        types, every = hf_config.pop("layer_types", None), hf_config.pop("sliding_window_pattern", None)
        keys = super().from_hub(hf_config)
        full = full_layers(types) if types else cls.usual_full_layers(keys["layers"], every)
        return keys | {"full_attention_layers": full}

    def to_hub(self) -> dict[str, Any]:
        scale = int(self.query_scale_dim) if self.query_scale_dim.is_integer() else self.query_scale_dim
        return super().to_hub() | {"layer_types": self.layer_types, "query_pre_attn_scalar": scale}


class Gemma3Config(Gemma2Config):
    """Gemma 3's text model: Gemma 2 with a norm on each query and key in place of the caps."""

    hub = Hub(
        "gemma3_text",
        ("Gemma3ForCausalLM", "Gemma3TextModel"),
        _KEYS | {"local_rope_theta": "rope_local_base_freq"},
        _DEFAULTS | {"rope_theta": 1e6, "vocab_size": 262_208},
        _FIXED,
    )
    full_attention_every = 6

    family: str = "gemma3"
    qk_norm: bool = True
    """Whether each head's queries and keys get an RMSNorm."""
    rope_theta: Positive = 1e6
    """Base of the rotary frequencies in layers with full attention. Only they get `rope_scaling`."""
    local_rope_theta: Positive = 10_000.0
    """In the others."""
    attention_cap: Positive | None = None
    """As in Gemma 2."""
    logit_cap: Positive | None = None
    """As in Gemma 2."""

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        if theta := local_theta_from_hub(hf_config):
            hf_config["rope_local_base_freq"] = theta
        return super().from_hub(hf_config)

    def to_hub(self) -> dict[str, Any]:
        hf_config = super().to_hub()
        return hf_config | by_layer_type(hf_config["rope_parameters"], self.local_rope_theta)
