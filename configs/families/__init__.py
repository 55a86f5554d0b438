"""One shape description for each family. `models/families/` has a file of the same name."""

from collections.abc import Mapping
from typing import Any

from ...common.plugins import is_plugin_name
from ..model import ModelConfig
from .bert import BertConfig
from .custom import CustomConfig
from .deepseek import DeepseekV3Config, Glm4MoeConfig
from .gemma import Gemma2Config, Gemma3Config
from .gemma4 import Gemma4Config
from .gpt2 import GPT2Config
from .gpt_oss import GptOssConfig
from .llama import LlamaConfig, MistralConfig, SmolLM3Config
from .mixtral import MixtralConfig
from .olmo3 import Olmo3Config
from .phi3 import Phi3Config
from .qwen import Qwen2Config, Qwen3Config, Qwen3MoeConfig
from .qwen3_5 import Qwen3_5Config, Qwen3_5MoeConfig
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
    "qwen3_5": Qwen3_5Config,
    "qwen3_5_moe": Qwen3_5MoeConfig,
    "gemma4": Gemma4Config,
    "deepseek_v3": DeepseekV3Config,
    "glm4_moe": Glm4MoeConfig,
    "gpt_oss": GptOssConfig,
    "olmo3": Olmo3Config,
    "smollm3": SmolLM3Config,
    "phi3": Phi3Config,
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
