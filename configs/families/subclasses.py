"""Which family, if any, a user's class subclasses. That decides its keys."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from ...common.plugins import import_plugin, is_plugin_name
from . import FAMILIES

_ANSWER = "meshrun base: "


def is_stored(model: Mapping[str, Any]) -> bool:
    """A stored config states every key. It must open after its class, or the source of its weights, has gone."""
    return {"family", "layers", "norm_eps", "init_std", "lora"} <= model.keys()


def with_base(model: dict[str, Any]) -> dict[str, Any]:
    """The `model` section, with `base` filled in."""
    if not is_plugin_name(name := str(model.get("family"))):
        return {key: value for key, value in model.items() if key != "base"}
    if is_stored(model) or model.get("base"):
        return model
    base = _base_of(name) if name.partition(":")[0] in sys.modules else _ask_a_child(name)
    return model | {"base": base} if base else model


def _base_of(name: str) -> str | None:
    schema = getattr(import_plugin(name, "model.family"), "config_class", None)
    return next((family for family, each in FAMILIES.items() if each is schema), None)


def _ask_a_child(name: str) -> str | None:
    """Imported here, the class could start JAX before the hosts have joined, or take the accelerator.

    One that fails to import passes for a model of its own, and fails again with its own message when it is built.
    """
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, name],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    return next(iter(re.findall(f"{_ANSWER}(\\w+)", child.stdout)), None)


if __name__ == "__main__":
    print(_ANSWER + (_base_of(sys.argv[1]) or ""))
