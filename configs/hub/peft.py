"""PEFT's `adapter_config.json`: which base an adapter names, and whether it is a plain LoRA."""

import contextlib
import re
from typing import Any, NamedTuple

from ...common.errors import InputError
from ...common.paths import as_path
from .files import fetch, is_hub_name, read_json

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEY = "model.init_from"
# Each is read here, shows in which tensors the file has, or matters only while PEFT trains or starts an adapter.
_HARMLESS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "runtime_config"),
    *(
        "base_model_name_or_path",
        "revision",
        "r",
        "rank_pattern",
        "lora_alpha",
        "alpha_pattern",
        "use_rslora",
    ),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "bias"),
    *(
        "fan_in_fan_out",
        "lora_dropout",
        "init_lora_weights",
        "eva_config",
        "megatron_core",
        "qalora_group_size",
    ),
}
# The others, such as PiSSA, also change the base.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
MERGE = "Merge it with PEFT's merge_and_unload, and name the folder that you save."


class PeftAdapter(NamedTuple):
    name: str
    base: str
    settings: dict[str, Any]

    def scale(self, module: str, rank: int) -> float:
        patterns = (self.settings.get("alpha_pattern") or {}).items()
        stated = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(stated, self.settings.get("lora_alpha", 8))
        return alpha / rank ** (0.5 if self.settings.get("use_rslora") else 1)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{each}") for each in self.settings.get("target_parameters") or ())


def find_adapter(name: str) -> PeftAdapter | None:
    """None for any other model, and for a name that leads nowhere."""
    folder = None
    with contextlib.suppress(InputError):
        folder = fetch(name, [SETTINGS], key=_KEY)
    if not folder or not (folder / SETTINGS).exists():
        return None
    adapter = PeftAdapter(name, "", settings := read_json(folder / SETTINGS, _KEY))
    if (kind := settings.get("peft_type")) != "LORA":
        raise InputError(f"{name}: PEFT's {kind} is not implemented, only LORA. {MERGE}")
    odd = [key for key, value in settings.items() if value and key not in _HARMLESS]
    if odd := odd or ([] if settings.get("init_lora_weights") in _PLAIN_STARTS else ["init_lora_weights"]):
        raise InputError(f"{name}: {odd[0]}={settings[odd[0]]!r:.80} is not implemented. {MERGE}")
    try:
        for module in ("", *(settings.get("alpha_pattern") or ())):
            adapter.scale(module, 1)
        adapter.targets_parameter("")
    except (TypeError, AttributeError, re.error) as error:
        raise InputError(f"{folder / SETTINGS} is not as PEFT writes it ({error}). Save it again.") from None
    return adapter._replace(base=name if _holds_a_model(name) else _base(name, settings))


def base_refused(name: str, problem: str) -> InputError:
    return InputError(
        f"{name} is a PEFT adapter, and its base cannot be used: {problem} In a local copy of the adapter, set "
        f"base_model_name_or_path in {SETTINGS} to the base's Hugging Face folder or name."
    )


def _holds_a_model(name: str) -> bool:
    """Transformers then puts the adapter on that model."""
    folder, weights = as_path(name), ("model.safetensors", "model.safetensors.index.json")
    return (folder / "config.json").exists() and any((folder / file).exists() for file in weights)


def _base(name: str, settings: dict[str, Any]) -> str:
    base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not base or not isinstance(base, str):
        raise base_refused(name, "it names none.")
    if revision not in (None, "main") and is_hub_name(base):
        raise base_refused(name, f"it is revision {revision} of {base}, which you must download yourself.")
    return base
