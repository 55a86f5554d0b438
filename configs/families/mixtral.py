from typing import Self

from pydantic import model_validator

from ..model import Hub
from ..model.layers import Matrix, Part, Projections
from ..section import NonNegative, Positive, Size
from .llama import HUB_FIXED, HUB_KEYS, MISTRAL_DEFAULTS, LlamaConfig


class MixtralConfig(LlamaConfig):
    """Llama with a mixture of experts for each MLP; `mlp_dim` is the width of one expert."""

    hub = Hub(
        "mixtral",
        ("MixtralForCausalLM", "MixtralModel"),
        HUB_KEYS
        | {
            "sliding_window": "sliding_window",
            "experts": "num_local_experts",
            "experts_per_token": "num_experts_per_tok",
        },
        MISTRAL_DEFAULTS | {"rope_theta": 1e6},
        HUB_FIXED | {"router_jitter_noise": (0.0,)},
        {"num_experts": "num_local_experts"},
    )

    family: str = "mixtral"
    experts: Size = 8
    """Experts in each layer."""
    experts_per_token: Size = 2
    """How many of them a token is routed to."""
    normalise_gates: bool = True
    """Whether the chosen experts' shares are scaled to add up to 1."""
    expert_capacity: Positive | None = None
    """An expert takes at most this multiple of an even share of each row, earliest tokens first. Null drops
    no token."""
    balance_loss: NonNegative = 0.01
    """Weight of the loss that evens the experts' load in each row. That loss is 1 when the load is even."""
    router_z_loss: NonNegative = 0.001
    """Weight of the loss that keeps the router's logits small."""

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if self.experts_per_token > self.experts:
            raise ValueError(
                f"model.experts_per_token={self.experts_per_token} is more than model.experts={self.experts}. "
                "Lower it, or add experts"
            )
        if self.mlp_bias:
            raise ValueError("the family decides whether experts have biases. Leave model.mlp_bias out")
        return self

    @property
    def expert_count(self) -> int | None:
        return self.experts

    @property
    def expert_layers(self) -> int:
        return self.layers

    def mlp_of(self, kind: str) -> Part:
        one = self.mlp_part(self.mlp_dim, names=Projections.of_mlp("experts"))
        experts = (
            matrix._replace(experts=self.experts, used=self.experts_per_token) for matrix in one.matrices
        )
        return Part((Matrix("router", self.d_model, self.experts), *experts))
