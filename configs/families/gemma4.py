from typing import Any, Self

from pydantic import model_validator

from ..model import Hub, hub_shape
from ..model.layers import LayerShape, Matrix, Part
from ..section import DERIVED, Count, NonNegative, Positive, Size
from .gemma import Gemma3Config
from .llama import PARTIAL_ROPE, RopeFraction
from .mixtral import MixtralConfig

_EXPERT_KEYS = ("experts", "experts_per_token", "expert_capacity", "balance_loss", "router_z_loss")
_HUB_EXPERTS = {
    "experts": "num_experts",
    "experts_per_token": "top_k_experts",
    "expert_dim": "moe_intermediate_size",
}
_GLOBAL = {"global_head_dim": "head_dim", "global_kv_heads": "num_key_value_heads"}


class Gemma4Config(Gemma3Config):
    """Gemma 3 with wider heads in full attention, a norm on values, and on request shared keys and values,
    embeddings for each layer, and experts beside the MLP."""

    hub = Hub(
        "gemma4_text",
        ("Gemma4ForCausalLM", "Gemma4TextModel"),
        {key: name for key, name in Gemma3Config.hub.keys.items() if key != "query_scale_dim"}
        | PARTIAL_ROPE
        | _HUB_EXPERTS
        | {
            "keys_as_values": "attention_k_eq_v",
            "kv_shared_layers": "num_kv_shared_layers",
            "wide_shared_mlp": "use_double_wide_mlp",
            "layer_input_dim": "hidden_size_per_layer_input",
            "layer_input_vocab": "vocab_size_per_layer_input",
        },
        hub_shape(30, 2304, 8, 9216)
        | {"head_dim": 256, "num_key_value_heads": 4, "vocab_size": 262_144, "sliding_window": 512}
        | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144, "rope_theta": 1e6},
        # Only an image's tokens see ahead under `vision`.
        Gemma3Config.hub.fixed | {"use_bidirectional_attention": (None, "vision")},
    )

    family: str = "gemma4"
    sliding_window: Size = 512  # pyright: ignore[reportIncompatibleVariableOverride]
    """How many tokens each one attends to, itself included."""
    query_scale_dim: Positive = 1.0
    """Scores are divided by its square root."""
    rope_fraction: RopeFraction = 0.25
    """In full attention, the share of the frequencies that turn: the fastest."""
    global_head_dim: Size = DERIVED
    """`head_dim` in full attention. Defaults to twice that of the others."""
    global_kv_heads: Size = DERIVED
    """`kv_heads` there. Defaults to the same."""
    keys_as_values: bool = False
    """Whether full attention takes its values from the keys' projection."""
    kv_shared_layers: Count = 0
    """So many of the last layers use the keys and values of the last layer before them that has their window."""
    wide_shared_mlp: bool = False
    """Whether their MLPs are twice as wide."""
    layer_input_dim: Count = 0
    """Width of a token's embedding for each layer; 0 for none."""
    layer_input_vocab: Size | None = None
    """Rows of that table, if it has more than the vocabulary."""
    experts: Size | None = None
    """Experts beside each MLP. The keys of `mixtral` that follow apply to them."""
    experts_per_token: Size = 2
    """As in `mixtral`."""
    expert_dim: Size = DERIVED
    """Hidden width of an expert. Defaults to `mlp_dim`."""
    expert_capacity: Positive | None = None
    """As in `mixtral`."""
    balance_loss: NonNegative = 0.01
    """As in `mixtral`."""
    router_z_loss: NonNegative = 0.001
    """As in `mixtral`."""

    @model_validator(mode="after")
    def _unlike_layers(self) -> Self:
        self._default("global_head_dim", lambda: 2 * self.head_dim)
        self._default("global_kv_heads", lambda: self.kv_heads)
        self._list_layers("full_attention_layers", ())
        if not self.qk_norm:
            raise ValueError("gemma4 scales attention's scores by its QK norm alone. Leave model.qk_norm on")
        if not self.experts and self.expert_dim not in (None, self.mlp_dim):
            raise ValueError(
                "model.expert_dim is the width of experts, and there are none. Set model.experts"
            )
        self._default("expert_dim", lambda: self.mlp_dim)
        if self.layer_input_vocab and not self.vocab_size:
            raise ValueError("model.layer_input_vocab must cover the vocabulary. State model.vocab_size too")
        if self.layer_input_vocab == self.vocab_size:
            object.__setattr__(self, "layer_input_vocab", None)
        if self.rope_fraction < 1 and self.rope_scaling and self.rope_scaling.rope_type != "linear":
            raise ValueError(
                f"gemma4 turns only some frequencies, which RoPE scaling of type {self.rope_scaling.rope_type} "
                "does not allow for. Use linear"
            )
        if self.global_head_dim % 2 or self.heads % self.global_kv_heads:
            raise ValueError(
                f"model.global_head_dim={self.global_head_dim} must be even, and model.global_kv_heads="
                f"{self.global_kv_heads} must divide model.heads={self.heads}"
            )
        for kind in self.kinds:
            if kind.removesuffix("_shared") not in self.kinds:
                raise ValueError(
                    f"model.kv_shared_layers={self.kv_shared_layers} leaves no layer with "
                    f"{kind.removesuffix('_shared')} attention to compute keys and values. Lower it"
                )
        if self.experts and self.experts_per_token > self.experts:
            raise ValueError(
                f"model.experts_per_token={self.experts_per_token} is more than model.experts={self.experts}. "
                "Lower it, or add experts"
            )
        if self.layer_input_vocab and self.layer_input_vocab < (self.vocab_size or 0):
            raise ValueError(f"model.layer_input_vocab={self.layer_input_vocab} is less than the vocabulary")
        return self

    @classmethod
    def usual_full_layers(cls, layers: int, every: int | None = None) -> tuple[int, ...]:
        return tuple(sorted({*super().usual_full_layers(layers), layers - 1}))

    @property
    def rotated_dim(self) -> int:
        return self.global_head_dim or 2 * self.head_dim

    @property
    def kinds(self) -> tuple[str, ...]:
        own = self.layers - self.kv_shared_layers
        return tuple(
            ("sliding" if window else "full") + ("" if layer < own else "_shared")
            for layer, window in enumerate(self.windows)
        )

    def kv_source(self, kind: str) -> int | None:
        """The layer whose keys and values are shared by those with this kind's window, if any are."""
        own, kinds = kind.removesuffix("_shared"), self.kinds
        return max(n for n, each in enumerate(kinds) if each == own) if f"{own}_shared" in kinds else None

    def of_kind(self, kind: str) -> Self:
        """As if all layers were like these."""
        keys: dict[str, Any] = {"full_attention_layers": ()}
        if kind.startswith("full"):
            keys |= {
                "sliding_window": None,
                "head_dim": self.global_head_dim,
                "kv_heads": self.global_kv_heads,
            }
        if kind.endswith("shared") and self.wide_shared_mlp:
            keys["mlp_dim"] = 2 * self.mlp_dim
        return self.model_copy(update=keys)

    @property
    def of_experts(self) -> MixtralConfig:
        keys = {key: getattr(self, key) for key in ("layers", "d_model", "init_std", *_EXPERT_KEYS)}
        return MixtralConfig.model_construct(mlp_dim=self.expert_dim, **keys)

    @property
    def expert_count(self) -> int | None:
        return self.experts

    def layer_shape(self, kind: str, window: int | None) -> LayerShape:
        return Gemma3Config.layer_shape(self.of_kind(kind), kind, window)

    def attention_of(self, kind: str) -> Part:
        whole = super().attention_of(kind)
        query, key, value, out = whole.matrices
        absent = (
            [key, value]
            if kind.endswith("shared")
            else [value]
            if kind == "full" and self.keys_as_values
            else []
        )
        biases = sum(matrix.outputs for matrix in absent) if self.attention_bias else 0
        kept = tuple(matrix for matrix in (query, key, value, out) if matrix not in absent)
        return Part(kept, whole.vectors - biases - (self.head_dim if key in absent else 0))

    def mlp_of(self, kind: str) -> Part:
        part, width = super().mlp_of(kind) + Part(vectors=1), self.d_model
        if self.experts:
            part += self.of_experts.mlp_of(kind) + Part(vectors=4 * width + self.experts)
        if inputs := self.layer_input_dim:
            gate, out = (
                Matrix("per_layer_input_gate", width, inputs),
                Matrix("per_layer_projection", inputs, width),
            )
            part += Part((gate, out), width)
        return part

    @property
    def outer_vectors(self) -> int:
        """With the table for each layer, which is only looked up."""
        rows = self.layer_input_vocab or self.vocab
        return self.d_model + self.layer_input_dim * (1 + self.layers * rows)

    @property
    def table_weights(self) -> int:
        return super().table_weights + self.d_model * self.layers * self.layer_input_dim

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        _proportional_as_linear(hf_config)
        every = hf_config.pop("sliding_window_pattern", None)  # Transformers doesn't read it.
        if every not in (None, 6) and not hf_config.get("layer_types"):
            raise ValueError(f"sliding_window_pattern={every} without layer_types")
        if not hf_config.pop("enable_moe_block", False):
            for name in (*_HUB_EXPERTS.values(), "expert_intermediate_size"):
                hf_config.pop(name, None)
        hf_config["hidden_size_per_layer_input"] = hf_config["hidden_size_per_layer_input"] or 0
        rows = hf_config["vocab_size_per_layer_input"]
        if rows == hf_config["vocab_size"] or not hf_config["hidden_size_per_layer_input"]:
            del hf_config["vocab_size_per_layer_input"]
        width, heads = (
            hf_config.pop("global_head_dim", 512),
            hf_config.pop("num_global_key_value_heads", None),
        )
        usual = {
            "head_dim": width,
            "num_key_value_heads": heads if hf_config.get("attention_k_eq_v") else None,
        }
        stated = hf_config.pop("per_layer_config", None)
        keys = super().from_hub(hf_config)
        keys["full_attention_layers"] = full = sorted({*keys["full_attention_layers"], keys["layers"] - 1})
        by_layer = (
            dict.fromkeys(full, usual) if stated is None else {int(n): v for n, v in stated.items() if v}
        )
        own = by_layer.get(full[0], {})
        if (by_layer and by_layer != dict.fromkeys(full, own)) or own.keys() - _GLOBAL.values():
            raise ValueError(f"per_layer_config={stated}")
        return keys | {
            "global_head_dim": own.get("head_dim") or keys["head_dim"],
            "global_kv_heads": own.get("num_key_value_heads") or keys.get("kv_heads", keys["heads"]),
        }

    def to_hub(self) -> dict[str, Any]:
        # Gemma 4 reads none of the older keys.
        older = (
            "query_pre_attn_scalar",
            "rope_theta",
            "rope_scaling",
            "rope_local_base_freq",
            "partial_rotary_factor",
        )
        hf_config = {name: value for name, value in super().to_hub().items() if name not in older}
        if (full := hf_config["rope_parameters"]["full_attention"])["rope_type"] in ("default", "linear"):
            full["rope_type"] = "proportional"
        if self.global_kv_heads != self.kv_heads and not self.keys_as_values:
            own = {name: getattr(self, key) for key, name in _GLOBAL.items()}
            hf_config["per_layer_config"] = {str(layer): own for layer in self.full_attention_layers}
        return hf_config | {
            "enable_moe_block": bool(self.experts),
            "vocab_size_per_layer_input": self.layer_input_vocab or self.vocab,
            "global_head_dim": self.global_head_dim,
            "num_global_key_value_heads": self.global_kv_heads,
            **({} if self.experts else dict.fromkeys(_HUB_EXPERTS.values())),
        }


def _proportional_as_linear(hf_config: dict[str, Any]) -> None:
    """Transformers' `proportional` is our `rope_fraction`, with linear scaling if it has a factor."""
    if not (rope := hf_config.get("rope_parameters")):
        return
    full = dict(rope["full_attention"])
    kind, fraction = full.get("rope_type", "default"), full.get("partial_rotary_factor", 1)
    if kind == "proportional":
        full["rope_type"] = "linear" if "factor" in full else "default"
    elif kind != "default" and fraction != 1:
        raise ValueError(f"RoPE of type {kind} with partial_rotary_factor={fraction}")
    full["partial_rotary_factor"] = fraction if kind == "proportional" else 1
    hf_config["rope_parameters"] = rope | {"full_attention": full}
