"""Which family, if any, a user's class subclasses. That decides its keys."""

import functools
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from ..common.errors import InputError
from ..common.plugins import code_stamp, import_plugin, is_plugin_name
from ..common.process import library_call
from .families import FAMILIES, CustomConfig

_ANSWER = "meshrun base: "


def is_stored(model: Mapping[str, Any]) -> bool:
    """A stored config states every key. It must open after its class, or the source of its weights, has gone."""
    return {"family", "layers", "norm_eps", "init_std", "lora"} <= model.keys()


def with_base(model: dict[str, Any], must_import: bool = False) -> dict[str, Any]:
    """The `model` section, with `base` filled in."""
    if not is_plugin_name(name := str(model.get("family"))):
        return {key: value for key, value in model.items() if key != "base"}
    # A model of its own need not be importable here, as on a machine that only launches it.
    could_be_custom = model.keys() <= CustomConfig.model_fields.keys()
    if model.get("base") or (could_be_custom and is_stored(model)):
        return model
    try:
        imported = name.partition(":")[0] in sys.modules
        base = _ask_here(name) if imported else _ask_a_child(name, code_stamp(name))
    except InputError:
        if must_import or model.get("init_from") or not could_be_custom:
            raise
        return model
    return model | {"base": base} if base else model


@library_call()
def _ask_here(name: str) -> str | None:
    return base_of(import_plugin(name, "model.family"))


def base_of(cls: object) -> str | None:
    schema = getattr(cls, "config_class", None)
    return next((family for family, each in FAMILIES.items() if each is schema), None)


@functools.cache  # It takes seconds, and a sweep loads many configs.
def _ask_a_child(name: str, _stamp: object) -> str | None:
    """Imported here, the class could start JAX before the hosts have joined, or take the accelerator."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, name],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if answer := re.search(f"{_ANSWER}(\\w*)", child.stdout):
        return answer[1]
    cause = child.stderr.strip().rpartition("\n")[2].partition(f"model.family={name}: ")
    raise InputError(f"model.family={name} cannot be imported: {cause[2] or cause[0]}")


if __name__ == "__main__":
    print(_ANSWER + (_ask_here(sys.argv[1]) or ""))
