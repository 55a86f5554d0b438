"""`model.init_from` brings a shape and a tokenizer with it."""

import re
from typing import Any

import yaml
from pydantic import ValidationError

from .errors import InputError
from .families import family_of
from .hub import fetch, is_hub_name, read_json
from .hub_config import TRAINING_KEYS, keys_from_hub
from .paths import Path, as_path

KEY = "model.init_from"
# A fine-tuning run may differ from its source in these too.
_ADAPTABLE = {"labels", "rope_theta", "rope_scaling", "sliding_window", "image_mean", "image_std"}

type Tree = dict[str, Any]


def run_behind(name: str) -> Path | None:
    """The run folder, if the name is `RUN` or `RUN/checkpoints/STEP`."""
    path = as_path(re.sub(r"/checkpoints/\d+/*$", "", name))
    return path if (path / "config.yaml").exists() and not (path / "config.json").exists() else None


def forget_shape(tree: Tree) -> None:
    """For when `model.init_from` is about to be laid over a config that describes a model of its own."""
    model, data = tree.get("model"), tree.get("data")
    if isinstance(model, dict) and not model.get("init_from"):
        tree["model"] = {key: model[key] for key in ("lora", "dropout") if key in model}
        if isinstance(data, dict):
            tree["data"] = {
                key: value for key, value in data.items() if key not in ("tokenizer", "eos_token")
            }


def with_source(tree: Tree) -> Tree:
    model, data = tree.get("model"), tree.get("data") or {}
    if not (isinstance(model, dict) and isinstance(data, dict) and model.get("init_from")):
        return tree
    # A stored config states every key, and must open after its source has gone.
    if {"family", "layers", "norm_eps", "init_std", "lora"} <= model.keys():
        return tree
    name = str(model["init_from"])
    shape, tokenizer = _from_own_run(tree, name) or describe(name)
    if not model.keys() <= TRAINING_KEYS | _ADAPTABLE:
        _check_unchanged(model, shape, name)
    longest = int(shape.get("max_positions") or 256)
    defaults = {"seq_len": min(longest, 256)} | ({"tokenizer": tokenizer} if tokenizer else {})
    anchored = name if is_hub_name(name) else str(as_path(name))
    return tree | {"model": shape | model | {"init_from": anchored}, "data": defaults | data}


def describe(name: str) -> tuple[Tree, str | None]:
    """A model's keys, and its tokenizer's name if it has one."""
    if run := run_behind(name):
        return _shape(_stored(run)), str(run)
    folder = fetch(name, ["config.json"], ["tokenizer.json", "preprocessor_config.json"], key=KEY)
    if not (theirs := read_json(folder / "config.json", KEY)):
        adapter = "is a PEFT adapter. Merge it into its model first"
        other = "holds no run and no config.json. Name a run, a Hugging Face folder or a Hugging Face model"
        raise InputError(f"{folder} {adapter if (folder / 'adapter_config.json').exists() else other}.")
    shape = keys_from_hub(theirs, name)
    if "image_size" in shape:
        images = read_json(folder / "preprocessor_config.json", KEY)
        shape |= {key: images[key] for key in ("image_mean", "image_std") if key in images}
        shape |= {} if images.get("do_normalize", True) else {"image_mean": [0], "image_std": [1]}
    tokenizer = name if is_hub_name(name) else str(folder)
    return shape, tokenizer if (folder / "tokenizer.json").exists() else None


def _from_own_run(tree: Tree, name: str) -> tuple[Tree, str] | None:
    """A run that resumes needs its source no more."""
    section = tree.get("run")
    run = run_behind(str(section.get("dir") or "")) if isinstance(section, dict) else None
    if run and (stored := _stored(run))["model"].get("init_from") in (name, str(as_path(name))):
        return _shape(stored), stored["data"]["tokenizer"]
    return None


def _stored(run: Path) -> Tree:
    return yaml.safe_load((run / "config.yaml").read_bytes())


def _shape(stored: Tree) -> Tree:
    return {key: value for key, value in stored["model"].items() if key not in TRAINING_KEYS}


def _check_unchanged(stated: Tree, shape: Tree, name: str) -> None:
    family = family_of(shape["family"])
    try:
        source, wanted = (family.model_validate(keys).model_dump() for keys in (shape, shape | stated))
        changed = [key for key in stated.keys() - TRAINING_KEYS - _ADAPTABLE if source[key] != wanted[key]]
    except ValidationError:  # The config as a whole fails too, and explains itself.
        return
    if changed:
        key = min(changed)
        raise InputError(f"model.{key}={wanted[key]}, but {name} has {source[key]}. Leave the key out.")
