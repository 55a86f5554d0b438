"""A user's own class or function, named as `module:name`."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Collection
from typing import Any

from .errors import InputError
from .process import on_return


def is_plugin_name(text: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+:\w+", text))


def check_choice(name: str, built_in: Collection[str]) -> str:
    """For the validator of a key that also takes a plug-in."""
    if name not in built_in and not is_plugin_name(name):
        raise ValueError(f"{name} is unknown. Use one of {', '.join(built_in)}, or module:name")
    return name


def import_plugin(text: str, key: str) -> Any:
    module, _, name = text.partition(":")
    if (here := os.getcwd()) not in sys.path:
        sys.path.append(here)  # Last, so that it hides no library and no launch's snapshot.
        on_return(sys.path.remove, here)
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{key}={text}: {error}. Run from the folder that holds the module, or set PYTHONPATH."
        ) from None


def call_plugin(text: str, key: str, what: str, argument: Any) -> Any:
    """`what` describes the argument, for when the function cannot take it."""
    function = import_plugin(text, key)
    try:
        inspect.signature(function).bind(argument)
    except TypeError as error:
        raise InputError(f"{key}={text}: {error}. Name a function of one argument, {what}.") from None
    return function(argument)
