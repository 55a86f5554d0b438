"""Between a family's keys and Transformers' `config.json`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from ...common.errors import InputError
from ..families import FAMILIES
from ..model import MOST_LAYERS, ModelConfig
from .model_types import RELATIVES, WRAPPERS, text_model
from .other_keys import check_other_keys
from .quantization import KEY as QUANTIZATION
from .quantization import quantization_of

# They change no weight's shape and no published logit, so they are the user's to set on any model.
TRAINING_KEYS = {
    *("init_from", "lora", "dropout", "init_std"),
    *("expert_capacity", "balance_loss", "router_z_loss", "bias_rate"),
}


def keys_from_hub(hf_config: dict[str, Any], where: str) -> dict[str, Any]:
    """Refuses whatever may make it another model than the family's."""
    quantization_of(hf_config, where)
    with _refusing(where):
        hf_config, of_wrapper = text_model(hf_config)
    families = {family.hub.model_type: family for family in FAMILIES.values()}
    if not (family := families.get(str(hf_config.get("model_type")))):
        raise InputError(
            f"{where}: model_type {hf_config.get('model_type')!r} is not implemented. "
            f"meshrun reads {', '.join([*families, *WRAPPERS, *RELATIVES])}."
        )
    hub = family.hub
    unread = hub.defaults | hf_config
    unread |= {name: value for alias, name in hub.aliases.items() if (value := unread.pop(alias, None))}
    with _refusing(where):
        for architecture in hf_config.get("architectures") or ():
            # PyTorch's FSDP renames the class that it wraps, and the first Llamas were spelt LLaMA.
            if architecture.removeprefix("FSDP").lower() not in map(str.lower, hub.architectures):
                raise ValueError(f"architecture {architecture}")
        for key, values in hub.fixed.items():
            if (value := unread.pop(key, None)) is not None and value not in values:
                raise ValueError(f"{key}={value!r}")
        # Families count through their layers before anything is validated.
        if not isinstance(layers := unread.get("num_hidden_layers", 1), int) or layers > MOST_LAYERS:
            raise ValueError(f"num_hidden_layers={layers!r}")
        keys = family.from_hub(unread)
    implied = _validated(family, keys, where).implied_in_hub()
    # Some tools repeat the text model's keys in the wrapper, where Transformers never looks.
    unread |= {k: v for k, v in of_wrapper.items() if v and v != (hub.defaults | hf_config).get(k)}
    unread.pop(QUANTIZATION, None)
    check_other_keys({k: v for k, v in unread.items() if k not in implied or v != implied[k]}, where)
    return keys


@contextlib.contextmanager
def _refusing(where: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{where}: {error} is not implemented. Choose a model without it.") from None


def _validated(family: type[ModelConfig], keys: dict[str, Any], where: str) -> ModelConfig:
    """An error names the key as the file does, since the user has written none of ours."""
    try:
        return family.model_validate(keys)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        what = f"{family.hub.keys.get(key, key)}={first['input']!r:.80}" if key else "the shape"
        problem = first["msg"].removeprefix("Value error, ").partition(". ")[0]
        raise InputError(f"{where}: {what} is not valid ({problem}). Correct its config.json.") from None


def config_for_hub(model: ModelConfig, seq_len: int) -> dict[str, Any]:
    """Refuses a model that Transformers would read as another."""
    keys = model.for_export(seq_len)
    hf_config = FAMILIES[keys["family"]].model_validate(keys).to_hub()
    back = keys_from_hub(hf_config, "the export")
    again = FAMILIES[back["family"]].model_validate(back)
    free = {*TRAINING_KEYS, "family", "max_positions", *model.kept_elsewhere}
    free |= {"full_attention_layers"} if again.layer_types == model.layer_types else set()
    for key, value in model:
        if getattr(again, key) != value and key not in free:
            raise InputError(
                f"Transformers' {hf_config['model_type']} has no setting for model.{key}={value}, "
                "so this model cannot be exported."
            )
    return hf_config
