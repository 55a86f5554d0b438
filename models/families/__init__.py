"""One file for each family. `configs/families/` has its keys."""

from typing import Any

from .bert import Bert
from .gemma import Gemma2, Gemma3
from .gpt2 import GPT2
from .llama import Llama, Mistral, Qwen2, Qwen3
from .mixtral import Mixtral, Qwen3Moe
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
    "gpt2": GPT2,
    "bert": Bert,
    "vit": ViT,
}
