"""A user's own class or function, named as `module:name`."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from .errors import InputError
from .paths import as_path
from .process import on_return
from .run_files import holds_a_run


def is_plugin_name(text: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+:\w+", text))


def check_choice(name: str, built_in: Collection[str]) -> str:
    """For the validator of a key that also takes a plug-in."""
    if name not in built_in and not is_plugin_name(name):
        raise ValueError(f"{name} is unknown. Use one of {', '.join(built_in)}, or module:name")
    return name


def import_plugin(text: str, key: str) -> Any:
    module, _, name = text.partition(":")
    top, here = module.partition(".")[0], os.getcwd()
    # A run folder may be someone else's, and must not supply what a library tries to import.
    needless = holds_a_run(as_path(here)) and (top in sys.modules or importlib.util.find_spec(top))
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


def code_digest(text: str) -> str | None:
    """Of the file of a plug-in that has been imported. What that file imports in turn is not covered."""
    file = getattr(sys.modules.get(text.partition(":")[0]), "__file__", None)
    return file and hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]


def code_stamp(text: str) -> tuple[tuple[str, int], ...]:
    """Where a plug-in's module is and when it was last edited, found without importing it."""
    places = _places(text.partition(":")[0], [*sys.path, os.getcwd()])
    return tuple((place, os.stat(place).st_mtime_ns) for place in places if os.path.isfile(place))


def refuse_code_in(folder: str | os.PathLike[str], stored: object) -> None:
    """A folder is data: no name in the config that it has `stored` may lead to a module inside it."""
    root = os.path.realpath(folder)
    trusted = os.environ.get("MESHRUN_TRUST", "").split(os.pathsep)
    if any(Path(root).is_relative_to(os.path.realpath(os.path.expanduser(each))) for each in trusted if each):
        return
    for key, folder_of_tasks in _texts(stored):  # A benchmark's YAML file can name Python beside it.
        if key == "include_path" and Path(
            os.path.realpath(os.path.expanduser(folder_of_tasks))
        ).is_relative_to(root):
            raise InputError(
                f"The config in {folder} has benchmarks in {folder_of_tasks}, inside that folder, and they can run "
                f"code. If you trust it, set MESHRUN_TRUST={folder}."
            )
    libraries = [os.path.realpath(sysconfig.get_path(name)) for name in ("purelib", "platlib")]
    for key, name in (each for each in _texts(stored) if is_plugin_name(each[1])):
        module = name.partition(":")[0]
        places = [Path(os.path.realpath(place)) for place in _places(module, [*sys.path, os.getcwd()])]
        # A reader is handed a path of the config's choosing, and `runpy` or `pickle` would run that file.
        installed = key == "format" and any(
            place.is_relative_to(each) for place in places for each in libraries
        )
        if installed or (key in ("format", "path") and module.partition(".")[0] in sys.stdlib_module_names):
            problem = "a library's function"
        elif module not in sys.modules and (
            inside := [place for place in places if place.is_relative_to(root)]
        ):
            problem = f"which would run {inside[0]}, inside that folder"
        else:
            continue
        raise InputError(
            f"The config in {folder} names {name}, {problem}. If you trust it, set MESHRUN_TRUST={folder}."
        )


def _texts(value: object, key: object = None) -> Iterator[tuple[object, str]]:
    if isinstance(value, dict | list):
        for inner, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(each, inner)
    elif isinstance(value, str):
        yield key, value


def _places(module: str, search: Sequence[str]) -> Iterator[str]:
    """The files and folders that importing it would use, found without running any."""
    for part in module.split("."):
        if not (spec := PathFinder.find_spec(part, search)):
            return
        # A namespace's own list would look for its parent among the imported modules.
        folders = [os.path.join(each, part) for each in search if os.path.isdir(os.path.join(each, part))]
        search = [*(spec.submodule_search_locations or ())] if spec.origin else folders
        yield from [spec.origin] if spec.origin else folders
