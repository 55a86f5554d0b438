"""`model.init_from` brings a shape and a tokenizer with it."""

import re
from typing import Any

import yaml
from pydantic import ValidationError

from ...common.errors import InputError
from ...common.paths import Path, as_path
from ...common.plugins import refuse_code_in
from ...common.run_files import CONFIG, holds_a_run
from ..families import family_of
from ..subclasses import is_stored, with_base
from .config_json import TRAINING_KEYS, keys_from_hub
from .files import fetch, fetch_tokenizer, is_hub_name, read_json
from .peft import base_refused, find_adapter

KEY = "model.init_from"
# A fine-tuning run may differ from its source in these too.
_ADAPTABLE = {"labels", "rope_theta", "rope_scaling", "sliding_window", "image_mean", "image_std"}

type Tree = dict[str, Any]


def run_behind(name: str) -> Path | None:
    """The run folder, if the name is `RUN` or `RUN/checkpoints/STEP`."""
    path = as_path(re.sub(r"/checkpoints/\d+/*$", "", name))
    ours = (path / CONFIG).exists() and holds_a_run(path)
    return path if ours and not (path / "config.json").exists() else None


def forget_shape(tree: Tree) -> None:
    """For when `model.init_from` is about to be laid over a config that describes a model of its own."""
    model, data = tree.get("model"), tree.get("data")
    if isinstance(model, dict) and not model.get("init_from"):
        model = with_base(model, must_import=True)
        subclass = ("family", "base", "options") if model.get("base") else ()
        tree["model"] = {key: model[key] for key in ("lora", "dropout", *subclass) if key in model}
        if isinstance(data, dict):
            tree["data"] = {
                key: value for key, value in data.items() if key not in ("tokenizer", "eos_token")
            }


def with_source(tree: Tree) -> Tree:
    model, data = tree.get("model"), tree.get("data") or {}
    if not (isinstance(model, dict) and isinstance(data, dict) and model.get("init_from")):
        return tree
    if is_stored(model):
        return tree
    name = str(model["init_from"])
    shape, tokenizer = _from_own_run(tree, name) or describe(name)
    if "family" in model:
        shape = _as_relative(shape, model, name)
    else:
        for run in filter(None, (run_behind(name), _own_run(tree))):
            refuse_code_in(run, shape.get("family"))
    if not model.keys() <= TRAINING_KEYS | _ADAPTABLE:
        _check_unchanged(model, shape, name)
    longest = int(shape.get("max_positions") or 256)
    # A row holds a completion and its prompt.
    completion = str(task.get("max_tokens")) if isinstance(task := tree.get("task"), dict) else ""
    wanted = max(256, 2 * int(completion) if completion.isdecimal() else 0)
    defaults = {"seq_len": min(longest, wanted)} | ({"tokenizer": tokenizer} if tokenizer else {})
    anchored = name if is_hub_name(name) else str(as_path(name))
    return tree | {"model": shape | model | {"init_from": anchored}, "data": defaults | data}


def describe(name: str) -> tuple[Tree, str | None]:
    """A model's keys, and its tokenizer's name if it has one."""
    if run := run_behind(name):
        return _shape(_stored(run)), str(run)
    if not (adapter := find_adapter(name)):
        return _published(name)
    try:
        shape, tokenizer = _published(adapter.base)
    except InputError as error:
        raise base_refused(name, str(error).removeprefix(f"{KEY}: ").partition(". ")[0] + ".") from None
    return shape, _tokenizer_of(name) or tokenizer


def _published(name: str) -> tuple[Tree, str | None]:
    folder = fetch(name, ["config.json"], ["preprocessor_config.json"], key=KEY)
    if not (hf_config := read_json(folder / "config.json", KEY)):
        raise InputError(
            f"{folder} holds no run and no config.json. Name a run, a Hugging Face folder or a Hugging Face model."
            if not run_behind(name)
            else f"{folder} is a run. Export it first."
        )
    shape = keys_from_hub(hf_config, name)
    if "image_size" in shape:
        images = read_json(folder / "preprocessor_config.json", KEY)
        shape |= {key: images[key] for key in ("image_mean", "image_std") if key in images}
        shape |= {} if images.get("do_normalize", True) else {"image_mean": [0], "image_std": [1]}
        return shape, None
    return shape, _tokenizer_of(name)


def _tokenizer_of(name: str) -> str | None:
    if not fetch_tokenizer(name, key=KEY):
        return None
    return name if is_hub_name(name) else str(as_path(name))


def _from_own_run(tree: Tree, name: str) -> tuple[Tree, str] | None:
    """A run that resumes needs its source no more."""
    if (run := _own_run(tree)) and (stored := _stored(run))["model"].get("init_from") in (
        name,
        str(as_path(name)),
    ):
        return _shape(stored), stored["data"]["tokenizer"]
    return None


def _own_run(tree: Tree) -> Path | None:
    section = tree.get("run")
    return run_behind(str(section.get("dir") or "")) if isinstance(section, dict) else None


def _stored(run: Path) -> Tree:
    return yaml.safe_load((run / CONFIG).read_bytes())


def _shape(stored: Tree) -> Tree:
    return {key: value for key, value in stored["model"].items() if key not in TRAINING_KEYS}


def _as_relative(shape: Tree, model: Tree, name: str) -> Tree:
    """A family and its subclasses can start from each other's weights."""
    wanted, found = (keys.get("base") or keys["family"] for keys in (model, shape))
    if model.get("base") and wanted != found:
        raise InputError(
            f"model.family={model['family']} subclasses {wanted}, but {name} is a {found}. Subclass that family."
        )
    if wanted != found or model["family"] == shape["family"]:
        return shape
    of_class = ("family", "base", "options")
    return {k: v for k, v in shape.items() if k not in of_class} | {
        k: model[k] for k in of_class if k in model
    }


def _check_unchanged(stated: Tree, shape: Tree, name: str) -> None:
    family = family_of(shape)
    try:
        source, wanted = (family.model_validate(keys).model_dump() for keys in (shape, shape | stated))
        changed = [
            key for key in stated.keys() - TRAINING_KEYS - _ADAPTABLE if source.get(key) != wanted.get(key)
        ]
    except ValidationError:  # The config as a whole fails too, and explains itself.
        return
    if changed:
        key = min(changed)
        raise InputError(
            f"model.{key}={wanted.get(key)}, but {name} has {source.get(key)}. Leave the key out."
        )
