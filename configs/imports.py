"""A user's own class, named as `module:Class`."""

import importlib
import os
import re
import sys
from typing import Any

from .errors import InputError


def is_class_name(text: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+:\w+", text))


def import_class(text: str, key: str) -> Any:
    module, _, name = text.partition(":")
    if os.getcwd() not in sys.path:  # Last, so that it hides no library and no launch's snapshot.
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{key}={text}: {error}. Run from the folder that holds the module, or set PYTHONPATH."
        ) from None
