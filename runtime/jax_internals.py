"""All of JAX's private API that meshrun uses. Whatever has moved is an error, never a default.

A missing coordination client, taken for a lone process, would make every host the leader.
"""

import importlib
import operator
import sys
from collections.abc import Sequence
from typing import Any

from ..common.errors import RunError


def coordination_client() -> Any:
    """With the key-value store and barriers of `jax.distributed`. None until several processes have joined."""
    return _private("jax._src.distributed", "global_state.client") if "jax" in sys.modules else None


def process_id() -> int:
    return _private("jax._src.distributed", "global_state.process_id")


def backends_are_initialized() -> bool:
    return "jax" in sys.modules and _private("jax._src.xla_bridge", "backends_are_initialized")()


def device_list(devices: Sequence[Any]) -> Any:
    """As a PJRT client's `compile` takes them."""
    return _private("jax._src.lib", "xla_client.DeviceList")(tuple(devices))


def moved(what: str) -> RunError:
    return RunError(
        f"meshrun needs {what}, which JAX {sys.modules['jax'].__version__} does not have. "
        "Install the version in meshrun's constraints.txt, or upgrade meshrun."
    )


def _private(module: str, name: str) -> Any:
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise moved(f"{module}.{name}") from error
