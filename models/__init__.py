"""Model families, and the layers and kernels that they share. docs/extending.md describes these names."""

from .context import Context
from .decoder import Decoder, LanguageModel
from .families.bert import Bert
from .families.deepseek import DeepseekV3, Glm4Moe
from .families.gemma import Gemma2, Gemma3
from .families.gemma4 import Gemma4
from .families.gpt2 import GPT2
from .families.gpt_oss import GptOss
from .families.llama import Llama, Mistral, Qwen2, Qwen3, SmolLM3
from .families.mixtral import Mixtral, Qwen3Moe
from .families.olmo3 import Olmo3
from .families.phi3 import Phi3
from .families.qwen3_5 import Qwen3_5, Qwen3_5Moe
from .families.vit import ViT
from .kernels.attention.plain import MaskSpec
from .layers.attention import Attention, AttentionSpec
from .layers.block import Block, Hidden
from .layers.experts import Experts
from .layers.linear import Embedding, Linear
from .layers.mlp import MLP
from .layers.norms import LayerNorm, RMSNorm
from .layers.rotary import Rotary
from .layers.stack import Stack
from .layers.state import State

__all__ = [
    "GPT2",
    "MLP",
    "Attention",
    "AttentionSpec",
    "Bert",
    "Block",
    "Context",
    "Decoder",
    "DeepseekV3",
    "Embedding",
    "Experts",
    "Gemma2",
    "Gemma3",
    "Gemma4",
    "Glm4Moe",
    "GptOss",
    "Hidden",
    "LanguageModel",
    "LayerNorm",
    "Linear",
    "Llama",
    "MaskSpec",
    "Mistral",
    "Mixtral",
    "Olmo3",
    "Phi3",
    "Qwen2",
    "Qwen3",
    "Qwen3Moe",
    "Qwen3_5",
    "Qwen3_5Moe",
    "RMSNorm",
    "Rotary",
    "SmolLM3",
    "Stack",
    "State",
    "ViT",
]
