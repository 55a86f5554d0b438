"""A user's own class or function, named as `module:name`."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from .errors import InputError
from .paths import as_path
from .process import on_return
from .run_files import is_run_folder


def is_plugin_name(text: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+:\w+", text))


def check_choice(name: str, built_in: Collection[str]) -> str:
    """For the validator of a key that also takes a plug-in."""
    if name not in built_in and not is_plugin_name(name):
        raise ValueError(f"{name} is unknown. Use one of {', '.join(built_in)}, or module:name")
    return name


def import_plugin(text: str, key: str) -> Any:
    module, _, name = text.partition(":")
    # A run folder may be someone else's, and must not supply what a library tries to import.
    needless = is_run_folder(as_path(here := os.getcwd())) and any(_places(module, sys.path))
    if here not in sys.path and not needless:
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


def refuse_code_in(folder: str | os.PathLike[str], stored: object) -> None:
    """A folder is data: no name in the config that it has `stored` may lead to a module inside it."""
    root = os.path.realpath(folder)
    trusted = os.environ.get("MESHRUN_TRUST", "").split(os.pathsep)
    if any(Path(root).is_relative_to(os.path.realpath(os.path.expanduser(each))) for each in trusted if each):
        return
    for name in _plugin_names(stored):
        if (module := name.partition(":")[0]) in sys.modules:  # The user's own program has imported it.
            continue
        for place in _places(module, [*sys.path, os.getcwd()]):
            if Path(os.path.realpath(place)).is_relative_to(root):
                raise InputError(
                    f"The config in {folder} names {name}, which would run {place}, inside that folder. "
                    f"If you trust that code, set MESHRUN_TRUST={folder}."
                )


def _plugin_names(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _plugin_names(each)
    elif isinstance(value, str) and is_plugin_name(value):
        yield value


def _places(module: str, search: Sequence[str]) -> Iterator[str]:
    """The files and folders that importing it would use, found without running any."""
    for part in module.split("."):
        if not (spec := PathFinder.find_spec(part, search)):
            return
        # A namespace's own list would look for its parent among the imported modules.
        folders = [os.path.join(each, part) for each in search if os.path.isdir(os.path.join(each, part))]
        search = [*(spec.submodule_search_locations or ())] if spec.origin else folders
        yield from [spec.origin] if spec.origin else folders
