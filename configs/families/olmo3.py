from typing import Any, Self

from pydantic import model_validator

from ..model import Hub, hub_shape
from ..model.rope import by_layer_type, local_theta_from_hub
from ..section import DERIVED, Count, Positive, Size
from .llama import HUB_FIXED, HUB_KEYS, LlamaConfig, every_nth, full_layers


class Olmo3Config(LlamaConfig):
    """Llama with norms after attention and the MLP, not before, one on all queries and one on all keys."""

    hub = Hub(
        "olmo3",
        ("Olmo3ForCausalLM", "Olmo3Model"),
        HUB_KEYS | {"attention_bias": "attention_bias", "sliding_window": "sliding_window"},
        hub_shape(32, 4096, 32, 11008) | {"vocab_size": 50_304, "rope_theta": 5e5},
        HUB_FIXED,
    )
    norms_before, norms_after = False, True

    family: str = "olmo3"
    qk_norm: bool = True
    """Here one norm spans all heads."""
    rope_theta: Positive = 5e5
    """Base of the rotary frequencies in layers with full attention. Only they get `rope_scaling`."""
    local_rope_theta: Positive = DERIVED
    """In the others. Defaults to the same."""
    sliding_window: Size | None = 4096
    """How many tokens each one attends to, itself included."""
    full_attention_layers: tuple[Count, ...] = DERIVED
    """The layers that `sliding_window` does not apply to. Defaults to every fourth."""

    @model_validator(mode="after")
    def _derive_more(self) -> Self:
        self._list_layers("full_attention_layers", every_nth(4, self.layers))
        self._default("local_rope_theta", lambda: self.rope_theta)
        return self

    @property
    def qk_norm_scales(self) -> int:
        return (self.heads + self.kv_heads) * self.head_dim

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        theta, types = local_theta_from_hub(hf_config), hf_config.pop("layer_types", None)
        keys = super().from_hub(hf_config)
        full = full_layers(types) if types else every_nth(4, keys["layers"])
        return keys | {"full_attention_layers": full, "local_rope_theta": theta or keys["rope_theta"]}

    def to_hub(self) -> dict[str, Any]:
        hf_config = super().to_hub()
        rope = by_layer_type(hf_config["rope_parameters"], self.local_rope_theta)
        return hf_config | rope | {"layer_types": self.layer_types}
