"""One shape description for each family. `models/families/` has a file of the same name."""

from collections.abc import Mapping
from typing import Any

from ...common.plugins import is_plugin_name
from ..model import ModelConfig
from .bert import BertConfig
from .custom import CustomConfig
from .gemma import Gemma2Config, Gemma3Config
from .gpt2 import GPT2Config
from .llama import LlamaConfig, MistralConfig
from .mixtral import MixtralConfig
from .qwen import Qwen2Config, Qwen3Config, Qwen3MoeConfig
from .vit import ViTConfig

FAMILIES: dict[str, type[ModelConfig]] = {
    "llama": LlamaConfig,
    "mistral": MistralConfig,
    "qwen2": Qwen2Config,
    "qwen3": Qwen3Config,
    "gemma2": Gemma2Config,
    "gemma3": Gemma3Config,
    "mixtral": MixtralConfig,
    "qwen3_moe": Qwen3MoeConfig,
    "gpt2": GPT2Config,
    "bert": BertConfig,
    "vit": ViTConfig,
}


OwnConfig = CustomConfig  # As released.


def family_of(keys: Mapping[str, Any]) -> type[ModelConfig]:
    """The schema of a `model` section."""
    name = str(keys.get("base") or keys.get("family", "llama"))
    if name not in FAMILIES and not is_plugin_name(name):
        raise ValueError(f"model.family={name} is unknown. Use one of {', '.join(FAMILIES)}, or module:Class")
    return FAMILIES.get(name, CustomConfig)
