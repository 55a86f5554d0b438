from typing import Any, Self

from pydantic import model_validator

from ..model import Hub, hub_shape
from ..model.layers import Heads, Matrix, Part, Projections
from ..section import DERIVED, Count, NonNegative, Positive, Size
from .llama import HUB_FIXED, HUB_KEYS, PARTIAL_ROPE, RopeFraction
from .mixtral import MixtralConfig

_KEYS = HUB_KEYS | {
    "attention_bias": "attention_bias",
    "mlp_dim": "moe_intermediate_size",
    "dense_mlp_dim": "intermediate_size",
    "dense_layers": "first_k_dense_replace",
    "experts": "n_routed_experts",
    "experts_per_token": "num_experts_per_tok",
    "shared_experts": "n_shared_experts",
    "expert_groups": "n_group",
    "groups_per_token": "topk_group",
    "normalise_gates": "norm_topk_prob",
    "gate_scale": "routed_scaling_factor",
}
_FIXED = HUB_FIXED | {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}
_ALIASES = {"num_local_experts": "n_routed_experts"}
# Layers that predict further tokens are left out, as in Transformers. The rest say how it was trained.
_UNUSED = ("num_nextn_predict_layers", "num_mtp_layers", "ep_size", "aux_loss_alpha", "seq_aux")


class BalancedExpertsConfig(MixtralConfig):
    """Dense first layers, then experts that a sigmoid chooses and a bias balances (arXiv:2408.15664)."""

    dense_layers: Count = 1
    """How many of the first layers have a plain MLP."""
    dense_mlp_dim: Size = DERIVED
    """Its hidden width. Defaults to that of the experts which a token meets, together."""
    shared_experts: Count = 1
    """Experts that every token meets."""
    expert_groups: Size = 1
    """Equal groups of the routed experts."""
    groups_per_token: Size = DERIVED
    """A token's experts come from so many groups: those whose two best score highest. Defaults to all."""
    gate_scale: Positive = 1.0
    """Multiplies the chosen experts' shares."""
    bias_rate: NonNegative = DERIVED
    """After each step an expert's bias falls by this if it had more than an even share of the tokens, and rises
    if it had less. The bias steers the choice, but not the shares. Defaults to 0.01, which keeps up
    with the high learning rates of small runs, or with `init_from` to DeepSeek's own 0.001."""
    balance_loss: NonNegative = 0.0001
    """Weight of the loss that evens the experts' load in each row. That loss is 1 when the load is even."""
    router_z_loss: NonNegative = 0.0
    """Weight of the loss that keeps the router's logits small."""

    @model_validator(mode="after")
    def _enough_groups(self) -> Self:
        self._default("dense_mlp_dim", lambda: (self.experts_per_token + self.shared_experts) * self.mlp_dim)
        self._default("bias_rate", lambda: 0.001 if self.init_from else 0.01)
        self._default("groups_per_token", lambda: self.expert_groups)
        size, extra = divmod(self.experts, self.expert_groups)
        if extra or (size < 2 and self.expert_groups > 1):
            raise ValueError(
                f"model.expert_groups={self.expert_groups} does not divide model.experts={self.experts} "
                "into twos or more. Change one of them"
            )
        if (
            self.groups_per_token > self.expert_groups
            or self.groups_per_token * size < self.experts_per_token
        ):
            raise ValueError(
                f"model.groups_per_token={self.groups_per_token} must be at most model.expert_groups="
                f"{self.expert_groups}, and hold model.experts_per_token={self.experts_per_token} in groups of {size}"
            )
        return self

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("dense",) * (self.layers - self.expert_layers) + ("block",) * self.expert_layers

    @property
    def expert_count(self) -> int | None:
        return self.experts if self.expert_layers else None

    @property
    def expert_layers(self) -> int:
        return max(self.layers - self.dense_layers, 0)

    def mlp_of(self, kind: str) -> Part:
        if kind == "dense":
            return self.mlp_part(self.dense_mlp_dim)
        names = Projections.of_mlp("mlp.shared_experts")
        shared = (
            self.mlp_part(self.shared_experts * self.mlp_dim, names=names) if self.shared_experts else Part()
        )
        return super().mlp_of(kind) + shared + Part(vectors=self.experts)

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        for name in _UNUSED:
            hf_config.pop(name, None)
        if types := hf_config.pop("mlp_layer_types", None):
            dense = hf_config["first_k_dense_replace"] = types.count("dense")
            if set(types[dense:]) - {"sparse"}:
                raise ValueError(f"mlp_layer_types={types!r:.80}")
        return super().from_hub(hf_config)

    def to_hub(self) -> dict[str, Any]:
        return super().to_hub() | {"num_nextn_predict_layers": 0}


class DeepseekV3Config(BalancedExpertsConfig):
    """DeepSeek-V3 and Kimi K2: latent attention, dense first layers, and experts that a bias balances."""

    hub = Hub(
        "deepseek_v3",
        ("DeepseekV3ForCausalLM", "DeepseekV3Model"),
        {key: name for key, name in _KEYS.items() if key != "head_dim"}
        | {
            "query_rank": "q_lora_rank",
            "kv_rank": "kv_lora_rank",
            "rope_head_dim": "qk_rope_head_dim",
            "value_head_dim": "v_head_dim",
            "interleaved_rope": "rope_interleave",
        },
        hub_shape(61, 7168, 128, 18432)
        | {"vocab_size": 129_280, "rms_norm_eps": 1e-6, "max_position_embeddings": 4096}
        | {"moe_intermediate_size": 2048, "n_routed_experts": 256, "num_experts_per_tok": 8}
        | {"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
        | {"q_lora_rank": 1536, "kv_lora_rank": 512}
        | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
        _FIXED,
        _ALIASES,
    )

    family: str = "deepseek_v3"
    kv_heads: Size = DERIVED
    """Always as many as `heads`, whatever it says: each expands its own keys and values from the latent."""
    query_rank: Size | None = None
    """Width of the latent that queries come from; null for none."""
    kv_rank: Size = DERIVED
    """Width of the one for keys and values. Defaults to half of `d_model`."""
    rope_head_dim: Size = DERIVED
    """How much of `head_dim` is rotated. All heads share that part of the key. Defaults to about a third."""
    value_head_dim: Size = DERIVED
    """Width of a head's values. Defaults to the rest of `head_dim`."""
    interleaved_rope: bool = True
    """Whether neighbouring elements turn together, not those half of the width apart."""

    @property
    def rotated_dim(self) -> int:
        return self.rope_head_dim or max(self.head_dim // 6 * 2, 2)

    @model_validator(mode="after")
    def _latent_shapes(self) -> Self:
        self._default("kv_rank", lambda: max(self.d_model // 2, 1))
        self._default("rope_head_dim", lambda: self.rotated_dim)
        if self.rope_head_dim >= self.head_dim or self.rope_fraction != 1:
            raise ValueError(
                f"latent attention rotates model.rope_head_dim={self.rope_head_dim}, which must be less than "
                f"model.head_dim={self.head_dim}, and takes no model.rope_fraction"
            )
        self._default("value_head_dim", lambda: self.head_dim - self.rope_head_dim)
        object.__setattr__(self, "kv_heads", self.heads)  # Each head expands its own from the latent.
        return self

    def attention_heads(self, window: int | None) -> Heads:
        return super().attention_heads(window)._replace(value_dim=self.value_head_dim)

    def attention_of(self, kind: str) -> Part:
        width, rank, rope = self.d_model, self.query_rank, self.rope_head_dim
        queries, values = self.heads * self.head_dim, self.heads * self.value_head_dim
        sides = (
            {"q_a_proj": (width, rank), "q_b_proj": (rank, queries)} if rank else {"q_proj": (width, queries)}
        )
        sides |= {
            "kv_a_proj_with_mqa": (width, self.kv_rank + rope),
            "kv_b_proj": (self.kv_rank, queries - self.heads * rope + values),
            "o_proj": (values, width),
        }
        norms = (rank or 0) + self.kv_rank
        matrices = tuple(Matrix(f"self_attn.{name}", *shape) for name, shape in sides.items())
        biases = norms + rope + width if self.attention_bias else 0
        return Part(matrices, norms + biases + (self.head_dim + rope if self.qk_norm else 0))

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        for derived in ("head_dim", "qk_head_dim"):
            hf_config.pop(derived, None)
        unrotated = hf_config.pop("qk_nope_head_dim")
        keys = super().from_hub(hf_config)
        return keys | {"head_dim": unrotated + keys["rope_head_dim"]}

    def to_hub(self) -> dict[str, Any]:
        return super().to_hub() | {"qk_nope_head_dim": self.head_dim - self.rope_head_dim}


class Glm4MoeConfig(BalancedExpertsConfig):
    """GLM 4.5 to 4.7: DeepSeek's experts with Llama's attention, half of each head rotated."""

    hub = Hub(
        "glm4_moe",
        ("Glm4MoeForCausalLM", "Glm4MoeModel"),
        _KEYS | PARTIAL_ROPE | {"qk_norm": "use_qk_norm"},
        hub_shape(46, 4096, 96, 10944)
        | {"vocab_size": 151_552, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
        | {"moe_intermediate_size": 1408, "n_routed_experts": 128, "num_experts_per_tok": 8, "topk_group": 1},
        _FIXED,
        _ALIASES,
    )

    family: str = "glm4_moe"
    attention_bias: bool = False
    """Whether queries, keys and values have biases."""
    rope_fraction: RopeFraction = 0.5
    """The share of each head that is rotated."""

    @property
    def out_bias(self) -> bool:
        return False
