"""Phi 3 (arXiv:2404.14219) and Phi 4."""

from ...configs.families.phi3 import Phi3Config
from .hub_names import fused
from .llama import LAYER, Llama


class Phi3(Llama):
    config_class = Phi3Config
    names = Llama.names.and_in_blocks(
        LAYER,
        fused("self_attn.qkv_proj", "attention.query", "attention.key", "attention.value")
        | fused("mlp.gate_up_proj", "mlp.gate", "mlp.up"),
    )
