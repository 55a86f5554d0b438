"""Model families, and the layers and kernels that they share. docs/extending.md describes these names."""

from .context import Context
from .decoder import Decoder, LanguageModel
from .families.bert import Bert
from .families.gemma import Gemma2, Gemma3
from .families.gpt2 import GPT2
from .families.llama import Llama, Mistral, Qwen2, Qwen3
from .families.mixtral import Mixtral, Qwen3Moe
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

__all__ = [
    "GPT2",
    "MLP",
    "Attention",
    "AttentionSpec",
    "Bert",
    "Block",
    "Context",
    "Decoder",
    "Embedding",
    "Experts",
    "Gemma2",
    "Gemma3",
    "Hidden",
    "LanguageModel",
    "LayerNorm",
    "Linear",
    "Llama",
    "MaskSpec",
    "Mistral",
    "Mixtral",
    "Qwen2",
    "Qwen3",
    "Qwen3Moe",
    "RMSNorm",
    "Rotary",
    "Stack",
    "ViT",
]
