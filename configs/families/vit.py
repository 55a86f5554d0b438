from typing import Any, Self

from pydantic import model_validator

from ..model import HUB_SHAPE, Hub, hub_shape
from ..model.layers import Part, Projections
from ..section import Positive, Size
from .classifier import ImageConfig


class ViTConfig(ImageConfig):
    """An encoder over an image's patches, with a class token. It sets `data.seq_len` itself."""

    hub = Hub(
        "vit",
        ("ViTForImageClassification", "ViTModel"),
        HUB_SHAPE
        | {
            "norm_eps": "layer_norm_eps",
            "image_size": "image_size",
            "patch_size": "patch_size",
            "channels": "num_channels",
            "qkv_bias": "qkv_bias",
        },
        hub_shape(12, 768, 12, 3072),
        {"hidden_act": ("gelu",)},
    )
    projections = Projections(
        "attention.attention.query",
        "attention.attention.key",
        "attention.attention.value",
        "attention.output.dense",
        up="intermediate.dense",
        down="output.dense",
    )

    family: str = "vit"
    norm_eps: Positive = 1e-12
    """The epsilon of every norm."""
    image_size: Size | None = 224
    """Images are resized to a square of this side."""
    patch_size: Size = 16
    """The side of a patch."""
    qkv_bias: bool = True
    """Whether queries, keys and values have biases."""

    @model_validator(mode="after")
    def _whole_patches(self) -> Self:
        if not self.image_size or self.image_size % self.patch_size:
            raise ValueError(
                f"model.patch_size={self.patch_size} does not divide model.image_size={self.image_size}. "
                "Change one of them"
            )
        return self

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        hf_config.pop("tie_word_embeddings", None)  # Transformers 4 has it for every model.
        for name in ("image_size", "patch_size"):
            if isinstance(sides := hf_config.get(name), list):
                if len(set(sides)) != 1:
                    raise ValueError(f"{name}={sides}")
                hf_config[name] = sides[0]
        return super().from_hub(hf_config)

    @property
    def fixed_length(self) -> int:
        return 1 + ((self.image_size or 0) // self.patch_size) ** 2

    @property
    def tasks(self) -> tuple[str, ...]:
        return ("classify",)

    def attention_part(self, qkv_bias: bool, out_bias: bool) -> Part:
        return super().attention_part(self.qkv_bias, out_bias)

    @property
    def outer_vectors(self) -> int:
        return (self.fixed_length + 4) * self.d_model + len(self.labels)

    @property
    def table_weights(self) -> int:
        return (self.channels * self.patch_size**2 + len(self.labels)) * self.d_model

    @property
    def outer_weights_used(self) -> float:
        return self.channels * self.patch_size**2 * self.d_model
