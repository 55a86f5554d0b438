"""Between a family's keys and Transformers' `config.json`."""

import re
from typing import Any

from ...common.errors import InputError
from ..families import FAMILIES
from ..model import MOST_LAYERS, ModelConfig

# Bookkeeping, generation defaults, and regularisers, which a run sets for itself.
_HARMLESS = re.compile(
    r"_.*|.*_version|.*_token_ids?|.*dropout.*|.*_pdrop|summary_.*|unsloth.*|transformers\.js_config|(torch_)?dtype"
    r"|architectures|model_type|name_or_path|use_cache|cache_implementation|initializer_range|pretraining_tp|n_ctx"
    r"|is_llama_config|task_specific_params|gradient_checkpointing|output_.*|return_dict|router_aux_loss_coef"
    r"|id2label|label2id|num_labels|finetuning_task|encoder_stride|pooler_.*|reorder_and_upcast_attn|max_length"
    r"|tokenizer_class|attn_implementation|do_sample|temperature|top_[kp]"
)
# They change no weight's shape and no published logit, so they are the user's to set on any model.
TRAINING_KEYS = {
    *("init_from", "lora", "dropout", "init_std"),
    *("expert_capacity", "balance_loss", "router_z_loss"),
}


def keys_from_hub(hf_config: dict[str, Any], where: str) -> dict[str, Any]:
    """Refuses whatever it does not know to be harmless."""
    families = {family.hub.model_type: family for family in FAMILIES.values()}
    if not (family := families.get(str(hf_config.get("model_type")))):
        raise InputError(
            f"{where}: model_type {hf_config.get('model_type')!r} is not implemented. "
            f"meshrun reads {', '.join(families)}."
        )
    unread = family.hub.defaults | hf_config
    try:
        for architecture in hf_config.get("architectures") or ():
            if architecture not in family.hub.architectures:
                raise ValueError(f"architecture {architecture}")
        for key, values in family.hub.fixed.items():
            if (value := unread.pop(key, None)) is not None and value not in values:
                raise ValueError(f"{key}={value!r}")
        if isinstance(layers := unread.get("num_hidden_layers"), int | float) and layers > MOST_LAYERS:
            raise ValueError(f"num_hidden_layers={layers}")
        keys = family.from_hub(unread)
        for key, value in unread.items():
            if value not in (None, False, {}, []) and not _HARMLESS.fullmatch(key):
                raise ValueError(f"{key}={value!r:.80}")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{where}: {error} is not implemented. Choose a model without it.") from None
    return keys


def config_for_hub(model: ModelConfig, seq_len: int) -> dict[str, Any]:
    """Refuses a model that Transformers would read as another."""
    hf_config = model.for_export(seq_len).to_hub()
    back = keys_from_hub(hf_config, "the export")
    again = FAMILIES[back["family"]].model_validate(back).model_dump()
    for key, value in model.model_dump(exclude={*TRAINING_KEYS, "family", "max_positions"}).items():
        if again[key] != value and key not in model.kept_elsewhere:
            raise InputError(
                f"Transformers' {hf_config['model_type']} has no setting for model.{key}={value}, "
                "so this model cannot be exported."
            )
    return hf_config
