from typing import Any

from ..model import Hub, hub_shape
from .llama import HUB_FIXED, HUB_KEYS, LlamaConfig, full_layers
from .mixtral import MixtralConfig

_DEFAULTS = hub_shape(32, 4096, 32, 22016) | {
    "vocab_size": 151_936,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_QWEN3_KEYS = HUB_KEYS | {"attention_bias": "attention_bias"}


class Qwen2Config(LlamaConfig):
    """Qwen 2 and 2.5: Llama with biases on queries, keys and values."""

    hub = Hub("qwen2", ("Qwen2ForCausalLM", "Qwen2Model"), HUB_KEYS, _DEFAULTS, HUB_FIXED)
    qkv_bias = True

    family: str = "qwen2"

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        window, first, types = (
            hf_config.pop(k, None) for k in ("sliding_window", "max_window_layers", "layer_types")
        )
        keys = super().from_hub(hf_config)
        if not (hf_config.pop("use_sliding_window", False) and window):
            return keys
        full = full_layers(types) if types else list(range(min(first, keys["layers"])))
        return keys | {"sliding_window": window, "full_attention_layers": full}

    def to_hub(self) -> dict[str, Any]:
        window = {"use_sliding_window": bool(self.sliding_window), "sliding_window": self.sliding_window}
        return super().to_hub() | window | {"layer_types": self.layer_types}


class Qwen3Config(Qwen2Config):
    """Llama with a norm on each query and key."""

    hub = Hub(
        "qwen3", ("Qwen3ForCausalLM", "Qwen3Model"), _QWEN3_KEYS, _DEFAULTS | {"head_dim": 128}, HUB_FIXED
    )
    qkv_bias = False

    family: str = "qwen3"
    qk_norm: bool = True
    """Whether each head's queries and keys get an RMSNorm."""


class Qwen3MoeConfig(MixtralConfig):
    """Qwen 3's attention with Mixtral's experts."""

    hub = Hub(
        "qwen3_moe",
        ("Qwen3MoeForCausalLM", "Qwen3MoeModel"),
        _QWEN3_KEYS
        | {
            "mlp_dim": "moe_intermediate_size",
            "experts": "num_experts",
            "experts_per_token": "num_experts_per_tok",
            "normalise_gates": "norm_topk_prob",
        },
        _DEFAULTS
        | hub_shape(24, 2048, 32, 6144)
        | {"num_key_value_heads": 4, "moe_intermediate_size": 768}
        | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": False},
        HUB_FIXED | {"decoder_sparse_step": (1,), "mlp_only_layers": ([],)},
        {"num_local_experts": "num_experts"},
    )

    family: str = "qwen3_moe"
    qk_norm: bool = True
    """Whether each head's queries and keys get an RMSNorm."""

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        # Transformers reads the last two only for layers without experts, or not at all.
        window, *_ = (
            hf_config.pop(k, None) for k in ("sliding_window", "intermediate_size", "max_window_layers")
        )
        used = hf_config.pop("use_sliding_window", False)
        return super().from_hub(hf_config) | {"sliding_window": window if used else None}

    def to_hub(self) -> dict[str, Any]:
        window = {"use_sliding_window": bool(self.sliding_window), "sliding_window": self.sliding_window}
        return super().to_hub() | window
