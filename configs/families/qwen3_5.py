from typing import Any, Self

from pydantic import model_validator

from ..model import Hub, hub_shape
from ..model.layers import LayerShape, Matrix, Part, Projections, Recurrence
from ..section import DERIVED, Count, Positive, Size
from .llama import HUB_FIXED, HUB_KEYS, PARTIAL_ROPE, LlamaConfig, RopeFraction, every_nth, full_layers
from .mixtral import MixtralConfig

_KEYS = HUB_KEYS | PARTIAL_ROPE
_KEYS |= {
    "attention_bias": "attention_bias",
    "linear_heads": "linear_num_value_heads",
    "linear_key_heads": "linear_num_key_heads",
    "linear_key_dim": "linear_key_head_dim",
    "linear_value_dim": "linear_value_head_dim",
    "convolution_width": "linear_conv_kernel_dim",
}
_DEFAULTS = {"vocab_size": 248_320, "head_dim": 256, "max_position_embeddings": 32_768}
_DEFAULTS |= {"linear_num_value_heads": 32, "linear_num_key_heads": 16}
_DEFAULTS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_FIXED = HUB_FIXED | {
    "attn_output_gate": (True,),
    "output_gate_type": ("swish", "silu"),
    "mlp_only_layers": ([],),
}


class Qwen3_5Config(LlamaConfig):
    """Qwen 3.5 and 3.6: gated delta nets (arXiv:2412.06464) in most layers, and gated attention in the rest."""

    hub = Hub(
        "qwen3_5_text",
        ("Qwen3_5ForCausalLM", "Qwen3_5TextModel"),
        _KEYS,
        hub_shape(32, 4096, 16, 12288) | _DEFAULTS | {"num_key_value_heads": 4},
        _FIXED,
    )
    gated_attention = True

    family: str = "qwen3_5"
    qk_norm: bool = True
    """Whether each head's queries and keys get an RMSNorm."""
    norm_eps: Positive = 1e-6
    """The epsilon of every norm."""
    rope_fraction: RopeFraction = 0.25
    """The share of each head that is rotated."""
    full_attention_layers: tuple[Count, ...] = DERIVED
    """The layers, counted from 0, that have attention in place of a delta net. Defaults to every fourth, or
    else the last."""
    linear_heads: Size = DERIVED
    """A delta net's heads, each with a state of `linear_key_dim x linear_value_dim`. Defaults to `heads`."""
    linear_key_heads: Size = DERIVED
    """Those of its queries and keys, a divisor of `linear_heads`. Defaults to as many."""
    linear_key_dim: Size = DERIVED
    """Width of a query or key. Defaults to `head_dim`."""
    linear_value_dim: Size = DERIVED
    """Width of a value. Defaults to the same."""
    convolution_width: Size = 4
    """How many tokens its queries, keys and values are each mixed from."""

    @model_validator(mode="after")
    def _delta_net_shapes(self) -> Self:
        self._list_layers("full_attention_layers", every_nth(4, self.layers) or (self.layers - 1,))
        self._default("linear_heads", lambda: self.heads)
        self._default("linear_key_heads", lambda: self.linear_heads)
        self._default("linear_key_dim", lambda: self.head_dim)
        self._default("linear_value_dim", lambda: self.linear_key_dim)
        if self.linear_heads % self.linear_key_heads:
            raise ValueError(
                f"model.linear_key_heads={self.linear_key_heads} does not divide "
                f"model.linear_heads={self.linear_heads}. Change one of them"
            )
        if self.sliding_window:
            raise ValueError(f"{self.family} has no windows. Leave model.sliding_window out")
        return self

    @property
    def kinds(self) -> tuple[str, ...]:
        full = set(self.full_attention_layers)
        return tuple("full" if layer in full else "linear" for layer in range(self.layers))

    @property
    def layer_types(self) -> list[str]:
        return [f"{kind}_attention" for kind in self.kinds]

    @property
    def recurrence(self) -> Recurrence:
        return Recurrence(
            self.linear_heads, self.linear_key_heads, self.linear_key_dim, self.linear_value_dim
        )

    def layer_shape(self, kind: str, window: int | None) -> LayerShape:
        shape = super().layer_shape(kind, window)
        return shape._replace(mixing=self.recurrence) if kind == "linear" else shape

    def attention_of(self, kind: str) -> Part:
        if kind == "full":
            plain = super().attention_of(kind)
            query, *others = plain.matrices
            gate_bias = query.outputs if self.attention_bias else 0
            return Part((query._replace(outputs=2 * query.outputs), *others), plain.vectors + gate_bias)
        heads, key_heads, key_dim, value_dim = self.recurrence
        keys, values = key_heads * key_dim, heads * value_dim
        outputs = [("qkv", keys), ("qkv", keys), ("qkv", values), ("z", values), ("b", heads), ("a", heads)]
        matrices = (Matrix(f"linear_attn.in_proj_{name}", self.d_model, width) for name, width in outputs)
        vectors = self.convolution_width * (2 * keys + values) + 2 * heads + value_dim
        return Part((*matrices, Matrix("linear_attn.out_proj", values, self.d_model)), vectors)

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        # Layers that predict further tokens are left out, as in Transformers. The state is always float32.
        for name in ("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "mamba_ssm_dtype"):
            hf_config.pop(name, None)
        types, every = hf_config.pop("layer_types", None), hf_config.pop("full_attention_interval", None)
        keys = super().from_hub(hf_config)
        full = full_layers(types, "linear_attention") if types else every_nth(every or 4, keys["layers"])
        return keys | {"full_attention_layers": full}

    def to_hub(self) -> dict[str, Any]:
        return super().to_hub() | {"layer_types": self.layer_types}


class Qwen3_5MoeConfig(Qwen3_5Config, MixtralConfig):
    """Qwen 3.5 with Mixtral's experts, and a gated one that every token meets."""

    hub = Hub(
        "qwen3_5_moe_text",
        ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeTextModel"),
        _KEYS
        | {
            "mlp_dim": "moe_intermediate_size",
            "shared_mlp_dim": "shared_expert_intermediate_size",
            "experts": "num_experts",
            "experts_per_token": "num_experts_per_tok",
        },
        hub_shape(40, 2048, 16, 0)
        | _DEFAULTS
        | {"num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
        | {"num_experts": 256, "num_experts_per_tok": 8},
        _FIXED | {"decoder_sparse_step": (1,), "norm_topk_prob": (True,)},
    )

    family: str = "qwen3_5_moe"
    shared_mlp_dim: Size = DERIVED
    """Hidden width of the shared expert. Defaults to `mlp_dim`."""

    @model_validator(mode="after")
    def _shared_width(self) -> Self:
        self._default("shared_mlp_dim", lambda: self.mlp_dim)
        return self

    def mlp_of(self, kind: str) -> Part:
        shared = self.mlp_part(self.shared_mlp_dim, names=Projections.of_mlp("mlp.shared_expert"))
        return super().mlp_of(kind) + shared + Part((Matrix("mlp.shared_expert_gate", self.d_model, 1),))

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        hf_config.pop("intermediate_size", None)  # No layer is without experts.
        return super().from_hub(hf_config)
