from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from ..model import HUB_SHAPE, Hub, ModelConfig, hub_shape
from ..model.layers import LayerShape, Part
from ..model.rope import RopeScaling, rope_from_hub
from ..section import DERIVED, Count, Positive, Size

HUB_KEYS = HUB_SHAPE | {
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "max_positions": "max_position_embeddings",
}
HUB_FIXED: dict[str, tuple[Any, ...]] = {"hidden_act": ("silu", "swish")}
PARTIAL_ROPE = {"rope_fraction": "partial_rotary_factor"}
RopeFraction = Annotated[float, Field(gt=0, le=1)]
MISTRAL_DEFAULTS = hub_shape(32, 4096, 32, 14336) | {"vocab_size": 32_000, "num_key_value_heads": 8}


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
    gated_attention: ClassVar[bool] = False
    norms_before: ClassVar[bool] = True
    norms_after: ClassVar[bool] = False

    family: str = "llama"
    rope_theta: Positive = 10_000.0
    """Base of the rotary frequencies."""
    rope_scaling: RopeScaling | None = None
    """Such as Llama 3.1's `{rope_type: llama3, factor: 8}`."""
    rope_fraction: RopeFraction = Field(default=1.0, exclude_if=lambda fraction: fraction == 1)
    """The share of each head that is rotated."""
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
        if self.rotated_dim % 2 or not self.rotated_dim:
            raise ValueError(
                f"rotary positions turn pairs, but {self.rotated_dim} of a head's {self.head_dim} elements "
                "would be rotated. Make that an even number"
            )
        scaling = self.rope_scaling
        for factors in filter(None, [scaling.short_factor, scaling.long_factor] if scaling else []):
            if len(factors) != self.rotated_dim // 2:
                raise ValueError(
                    f"longrope has {len(factors)} factors for {self.rotated_dim // 2} frequencies. Give one for each"
                )
        return self

    def _list_layers(self, key: str, usual: tuple[int, ...]) -> None:
        """For the validator of a key that names layers."""
        layers = sorted({*(usual if getattr(self, key) is None else getattr(self, key))})
        if layers and layers[-1] >= self.layers:
            raise ValueError(
                f"model.{key} has {layers[-1]}, but the layers are 0 to {self.layers - 1}. Correct it"
            )
        object.__setattr__(self, key, tuple(layers))

    @property
    def rotated_dim(self) -> int:
        return int(self.head_dim * self.rope_fraction)

    @property
    def short_text(self) -> int | None:
        scaling = self.rope_scaling
        return scaling.original_max_position_embeddings if scaling and scaling.long_factor else None

    @property
    def gated_mlp(self) -> bool:
        return True

    @property
    def windows(self) -> tuple[int | None, ...]:
        full = set(self.full_attention_layers)
        return tuple(None if layer in full else self.sliding_window for layer in range(self.layers))

    @property
    def outer_vectors(self) -> int:
        return self.d_model

    def layer_shape(self, kind: str, window: int | None) -> LayerShape:
        norms = Part(vectors=(self.norms_before + self.norms_after) * self.d_model)
        return LayerShape(
            self.attention_of(kind) + norms, self.mlp_of(kind) + norms, self.attention_heads(window)
        )

    def attention_of(self, kind: str) -> Part:
        return self.attention_part(self.attention_bias or self.qkv_bias, self.out_bias)

    def mlp_of(self, kind: str) -> Part:
        return self.mlp_part(self.mlp_dim, self.mlp_bias)

    @property
    def out_bias(self) -> bool:
        return self.attention_bias

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        rope = rope_from_hub(hf_config, cls.hub.defaults.get("rope_theta", 10_000.0))
        if hf_config.get("partial_rotary_factor") is None:
            hf_config.pop("partial_rotary_factor", None)
        elif (
            "rope_fraction" not in cls.hub.keys and (fraction := hf_config.pop("partial_rotary_factor")) != 1
        ):
            raise ValueError(f"partial_rotary_factor={fraction}")
        if hf_config.get("use_sliding_window") is False and "sliding_window" not in cls.hub.keys:
            hf_config.pop("sliding_window", None)  # Left over from the Qwen that this once was.
            hf_config.pop("max_window_layers", None)
        return super().from_hub(hf_config) | rope

    def implied_in_hub(self) -> dict[str, Any]:
        biased = self.attention_bias or self.qkv_bias
        return super().implied_in_hub() | {
            **dict.fromkeys(["attention_bias", "qkv_bias"], biased),
            **dict.fromkeys(["use_qk_norm", "qk_norm"], self.qk_norm),
            "use_sliding_window": bool(self.sliding_window),
            "sliding_window": self.max_positions,  # A window as long as any row hides nothing.
            "position_embedding_type": "rope",
        }

    def to_hub(self) -> dict[str, Any]:
        scaling = self.rope_scaling.to_hub() if self.rope_scaling else None
        newer = {"rope_theta": self.rope_theta, **(scaling or {"rope_type": "default"})}
        if "rope_fraction" in self.hub.keys:
            newer["partial_rotary_factor"] = self.rope_fraction
        return super().to_hub() | {
            "rope_theta": self.rope_theta,
            "rope_scaling": scaling,
            "rope_parameters": newer,
        }

    def for_export(self, seq_len: int) -> dict[str, Any]:
        keys = dict(self) | {"max_positions": max(self.max_positions or 0, seq_len)}
        # Transformers' Llama has no QK norm and no window, and is otherwise its Qwen 3 or its Mistral.
        if self.family in ("llama", "mistral") and (self.qk_norm or self.sliding_window):
            keys["family"] = "qwen3" if self.qk_norm else "mistral"
        return keys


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


class SmolLM3Config(LlamaConfig):
    """Llama with no rotation in some layers."""

    hub = Hub(
        "smollm3",
        ("SmolLM3ForCausalLM", "SmolLM3Model"),
        LlamaConfig.hub.keys,
        hub_shape(36, 2048, 16, 11008)
        | {"vocab_size": 128_256, "num_key_value_heads": 4, "rms_norm_eps": 1e-6, "rope_theta": 2e6}
        | {"tie_word_embeddings": True},
        HUB_FIXED,
    )

    family: str = "smollm3"
    layers_without_rope: tuple[Count, ...] = DERIVED
    """Counted from 0. Defaults to every fourth."""

    @model_validator(mode="after")
    def _derive_more(self) -> Self:
        self._list_layers("layers_without_rope", every_nth(4, self.layers))
        return self

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        names = (
            "no_rope_layers",
            "no_rope_layer_interval",
            "layer_types",
            "sliding_window",
            "use_sliding_window",
        )
        rotated, interval, types, window, windowed = (hf_config.pop(name, None) for name in names)
        hf_config.pop("max_window_layers", None)  # Left over from Qwen, and never read.
        keys = super().from_hub(hf_config)
        layers = range(keys["layers"])
        plain = [n for n in layers if not rotated[n]] if rotated else every_nth(interval or 4, len(layers))
        keys["layers_without_rope"] = plain
        if not (window and (windowed or "sliding_attention" in (types or ()))):
            return keys
        full = full_layers(types) if types else [n for n in layers if n not in plain]
        return keys | {"sliding_window": window, "full_attention_layers": full}

    def to_hub(self) -> dict[str, Any]:
        return super().to_hub() | {
            "no_rope_layers": [int(n not in self.layers_without_rope) for n in range(self.layers)],
            "use_sliding_window": bool(self.sliding_window),
            "sliding_window": self.sliding_window,
            "layer_types": self.layer_types,
        }


def every_nth(nth: int, layers: int) -> tuple[int, ...]:
    return tuple(range(nth - 1, layers, nth))


def full_layers(layer_types: list[str], other: str = "sliding_attention") -> list[int]:
    if unknown := set(layer_types) - {"full_attention", other}:
        raise ValueError(f"layer type {min(unknown)}")
    return [layer for layer, kind in enumerate(layer_types) if kind == "full_attention"]
