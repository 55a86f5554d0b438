"""From a preset or file, through `extends` and overrides, to a RunConfig."""

import copy
import os
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from ..common.errors import InputError
from ..common.paths import Path, as_path
from ..common.plugins import refuse_code_in
from ..common.run_files import CONFIG, holds_a_run
from ..common.yaml_text import MAX_BYTES, MAX_STORED_BYTES, parse_yaml, read_yaml
from .hub.init_from import forget_shape, with_source
from .messages import explain, suggest
from .run import LENGTHS
from .scaling import DECIDES, Scaling, scaled
from .schema import RunConfig
from .subclasses import with_base

type Overrides = Iterable[str] | Mapping[str, Any]

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.yaml"))}
# Keys that say the same thing in different units.
_ALTERNATIVES = {"run": LENGTHS, "optimizer": ("warmup_steps", "warmup")}


def load_config(name_or_path: str | os.PathLike[str] = "quickstart", overrides: Overrides = ()) -> RunConfig:
    """Reads a preset or a YAML file. Overrides are `"model.layers=2"` strings or `{"model.layers": 2}`."""
    return config_from(read_tree(name_or_path), overrides)


def require_config(config: object) -> None:
    if not isinstance(config, RunConfig):
        raise InputError(f"A config is needed, not a {type(config).__name__}. Get one from load_config.")


def read_tree(name_or_path: str | os.PathLike[str], to_run: bool = True) -> dict[str, Any]:
    """The keys that a file and its ancestors state, unchecked and with nothing derived.

    If it is `to_run`, a run folder's config may name no code in that folder.
    """
    return _read(os.fspath(name_or_path), (), to_run)


def config_from(values: Mapping[str, Any], overrides: Overrides = ()) -> RunConfig:
    tree = with_source(overridden(values, overrides))
    if (section := tree.pop("scaling", None)) is not None:
        tree = scaled(scaling_from(section), tree)
    return stored_config(tree)


def overridden(values: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    """A copy of the stated keys, with the overrides among them."""
    tree = copy.deepcopy(dict(values))
    if isinstance(overrides, str):
        overrides = [overrides]
    changes = list(overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides))
    if any(value if key == "model.init_from" else _has_source({key: value}) for key, value in changes):
        forget_shape(tree)
    _give_way(tree, _as_layer(changes), "The overrides")
    for key, value in changes:
        _assign(tree, key, os.fspath(value) if isinstance(value, os.PathLike) else copy.deepcopy(value))
    if isinstance(model := tree.get("model"), dict):
        tree["model"] = with_base(model)
    return tree


def scaling_from(section: Any) -> Scaling:
    try:
        return Scaling.model_validate(section)
    except ValidationError as error:
        raise InputError(explain(error, {}, within="scaling")) from None


def stored_config(tree: dict[str, Any]) -> RunConfig:
    """From keys that need nothing derived. It imports no code and fetches no model."""
    try:
        return RunConfig.model_validate(tree)
    except ValidationError as error:
        raise InputError(explain(error, tree)) from None


def _read(name: str, extended_by: tuple[Path, ...], to_run: bool) -> dict[str, Any]:
    path = _locate(name, extended_by[-1] if extended_by else None)
    if path in extended_by:
        raise InputError(f"{path} extends itself, by way of {extended_by[-1]}. Remove one `extends`.")
    of_a_run = path.name == CONFIG and holds_a_run(path.parent)
    in_a_snapshot = os.fspath(path.parent) == os.environ.get("MESHRUN_SNAPSHOT")
    most_bytes = MAX_STORED_BYTES if of_a_run or in_a_snapshot else MAX_BYTES
    tree = read_yaml(path, f"the config {path}", "Name a YAML file.", most_bytes)
    if not tree:  # More likely a failed copy than a wish for every default.
        raise InputError(f"{path} is empty. Write `extends: quickstart` into it, and the keys to change.")
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold sections, such as `model: {{layers: 4}}`.")
    if of_a_run and isinstance(tree.get("run"), dict) and as_path(tree["run"].get("dir", "")) != path.parent:
        tree["run"]["dir"] = str(path.parent)  # It has been copied or moved, or is named from elsewhere.
    parent = tree.pop("extends", None)
    if not isinstance(parent, str | None):
        raise InputError(f"{path}: `extends` takes one preset or file.")
    merged = _read(parent, (*extended_by, path), to_run) if parent else {}
    if of_a_run and to_run:
        refuse_code_in(path.parent, [tree, merged])
    if _has_source(tree):
        forget_shape(merged)
    _give_way(merged, tree, str(path))
    for section, keys in tree.items():
        # Half of one mesh and half of another is no mesh that anybody meant.
        if isinstance(keys, dict) and isinstance(merged.get(section), dict) and section != "mesh":
            merged[section] |= keys
        elif keys is not None:
            merged[section] = copy.copy(keys)
    return merged


def _give_way(below: dict[str, Any], layer: dict[str, Any], where: str) -> None:
    """Removes what a later layer states in other units, or makes stale."""
    for section, names in _ALTERNATIVES.items():
        keys = _section(layer, section)
        named = [name for name in names if keys.get(name) is not None]
        # What meshrun writes spells out all three lengths, with the steps that the epochs or tokens came to.
        derived = keys.keys() >= {*LENGTHS} and named in (["steps", "epochs"], ["steps", "tokens"])
        if len(named) > 1 and not derived:
            stated = " and ".join(f"{section}.{name}={keys[name]}" for name in named)
            raise InputError(f"{where}: {stated} set the same length. Keep one.")
        for name in names if named else ():
            _section(below, section).pop(name, None)
    for key in _section(layer, "scaling").keys() & DECIDES.keys():
        section, names = DECIDES[key]
        for name in names:
            _section(below, section).pop(name, None)
    run = _section(below, "run")
    still_derived = any((run | _section(layer, "run")).get(name) for name in ("epochs", "tokens"))
    if still_derived and layer.keys() & {"data", "model", "task"}:
        run.pop("steps", None)


def _as_layer(changes: list[tuple[str, Any]]) -> dict[str, Any]:
    """Overrides count together, as the keys of one file do."""
    layer: dict[str, Any] = {}
    for key, value in changes:
        section, _, name = key.partition(".")
        layer[section] = _section(layer, section) | {name: value} if name else value
    return layer


def _section(tree: dict[str, Any], name: str) -> dict[str, Any]:
    return keys if isinstance(keys := tree.get(name), dict) else {}


def _has_source(tree: dict[str, Any]) -> bool:
    return isinstance(model := tree.get("model"), dict) and bool(model.get("init_from"))


def _locate(name: str, child: Path | None) -> Path:
    if name in PRESETS:
        return PRESETS[name]
    relative_to_child = child and "://" not in name and not name.startswith("~")
    path = as_path(child.parent / name if child and relative_to_child else name)
    if not path.exists():
        raise InputError(
            f"{name} is neither a file nor a preset.{suggest(name, PRESETS)} Presets: {', '.join(PRESETS)}."
        )
    return path


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"{override!r} is not an override. Write key=value, such as model.layers=2.")
    # Anything else is one scalar, taken as it is: `*.jsonl` and `a #b` are not YAML syntax here.
    is_yaml = text.startswith(("[", "{", '"', "'")) or text in ("", "null", "~")
    return key, parse_yaml(text, f"the value of {key}") if is_yaml else text


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    node: Any = tree
    try:
        for part in parents:
            if isinstance(node, dict) and not isinstance(node.get(part), dict | list):
                node[part] = {}
            node = node[int(part) if isinstance(node, list) else part]
        node[int(last) if isinstance(node, list) else last] = value
    except (ValueError, IndexError, TypeError):
        raise InputError(f"{key}: there is no such item. Count from 0, or set the whole list.") from None
