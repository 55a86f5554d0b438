"""The `model` section: what all families share. Each family's own keys are in `families/`."""

from .base import HUB_SHAPE, MOST_LAYERS, Hub, ModelConfig, hub_shape
from .lora import LoraConfig

__all__ = ["HUB_SHAPE", "MOST_LAYERS", "Hub", "LoraConfig", "ModelConfig", "hub_shape"]
