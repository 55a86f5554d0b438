"""One file for each family. `configs/families/` has its keys."""

from typing import Any

from .bert import Bert
from .deepseek import DeepseekV3, Glm4Moe
from .gemma import Gemma2, Gemma3
from .gemma4 import Gemma4
from .gpt2 import GPT2
from .gpt_oss import GptOss
from .llama import Llama, Mistral, Qwen2, Qwen3, SmolLM3
from .mixtral import Mixtral, Qwen3Moe
from .olmo3 import Olmo3
from .phi3 import Phi3
from .qwen3_5 import Qwen3_5, Qwen3_5Moe
from .vit import ViT

MODELS: dict[str, Any] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "mixtral": Mixtral,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5": Qwen3_5,
    "qwen3_5_moe": Qwen3_5Moe,
    "gemma4": Gemma4,
    "deepseek_v3": DeepseekV3,
    "glm4_moe": Glm4Moe,
    "gpt_oss": GptOss,
    "olmo3": Olmo3,
    "smollm3": SmolLM3,
    "phi3": Phi3,
    "gpt2": GPT2,
    "bert": Bert,
    "vit": ViT,
}
