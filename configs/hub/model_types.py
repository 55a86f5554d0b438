"""The `model_type`s that are a family under another name, or hold one beside towers for images and sound."""

import re
from typing import Any, NamedTuple

from ..model import hub_shape


class Wrapper(NamedTuple):
    text_type: str
    tied: bool
    """Transformers' default. The head is the wrapper's, so `text_config` has no say in this."""


class Relative(NamedTuple):
    model_type: str
    class_prefixes: tuple[str, str]
    """Of its architectures, and of the family's."""
    defaults: dict[str, Any]
    """Where they are not the family's."""


WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", tied=True),
    "gemma4": Wrapper("gemma4_text", tied=True),
    "gemma4_unified": Wrapper("gemma4_unified_text", tied=True),
    "qwen3_5": Wrapper("qwen3_5_text", tied=False),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", tied=False),
    "kimi_k25": Wrapper("deepseek_v3", tied=True),
}
RELATIVES = {
    "kimi_k2": Relative("deepseek_v3", ("KimiK2", "DeepseekV3"), {}),
    "gemma4_unified_text": Relative(
        "gemma4_text",
        ("Gemma4Unified", "Gemma4"),
        {"sliding_window": 1024, "hidden_size_per_layer_input": 0, "max_position_embeddings": 262_144},
    ),
    "glm4_moe_lite": Relative(
        "deepseek_v3",
        ("Glm4MoeLite", "DeepseekV3"),
        hub_shape(47, 2048, 20, 10240)
        | {"vocab_size": 154_880, "rms_norm_eps": 1e-5, "max_position_embeddings": 202_752}
        | {"moe_intermediate_size": 1536, "n_routed_experts": 64, "num_experts_per_tok": 4}
        | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8}
        | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256},
    ),
}
_OF_TOWERS = re.compile(
    r"(.*_)?(vision|audio|image|video|media|mm|projection)(_.*)?|ignore_index|language_model_only"
)


def text_model(hf_config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config as its family's own `model_type` has it, and the wrapper's keys that were not read."""
    outer: dict[str, Any] = {}
    if wrapper := WRAPPERS.get(str(hf_config.get("model_type"))):
        outer = {key: value for key, value in hf_config.items() if not _OF_TOWERS.fullmatch(key)}
        for architecture in outer.get("architectures") or ():
            if not architecture.endswith(("ForConditionalGeneration", "ForCausalLM", "Model")):
                raise ValueError(f"architecture {architecture}")
        if not isinstance(text := outer.pop("text_config", None) or {}, dict):
            raise ValueError(f"text_config={text!r:.80}")
        hf_config = text | {
            "model_type": text.get("model_type") or wrapper.text_type,
            "architectures": None,
            "tie_word_embeddings": outer.pop("tie_word_embeddings", wrapper.tied),
        }
    if relative := RELATIVES.get(str(hf_config.get("model_type"))):
        classes = [each.replace(*relative.class_prefixes) for each in hf_config.get("architectures") or ()]
        hf_config = relative.defaults | hf_config
        hf_config |= {"model_type": relative.model_type, "architectures": classes}
    return hf_config, outer
