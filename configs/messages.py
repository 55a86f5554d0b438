"""Turns pydantic's list of errors into one sentence that a user can act on."""

import difflib
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from .data import Source
from .families import FAMILIES, CustomConfig
from .families.llama import RopeScaling
from .model import LoraConfig
from .scaling import Scaling
from .schema import RunConfig


def suggest(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_problem(error: ValidationError) -> tuple[str, str, str]:
    """For schemas other than a run's: pydantic's name for the problem, its key, and a sentence about it."""
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return problem["type"], key, f"{key}: {reason}." if key else f"{reason}."


def explain(error: ValidationError, tree: dict[str, Any], within: str = "") -> str:
    """`within` names the section, if the error is of that alone."""
    # A union reports once for each member. The one that got furthest is the one the user meant.
    problem = max(error.errors(), key=lambda e: (e["type"] == "extra_forbidden", len(e["loc"])))
    parts = [str(part) for part in problem["loc"] if "[" not in str(part) and part not in ("str", "float")]
    parts = [within, *parts] if within else parts
    key = ".".join(parts)
    match problem["type"]:
        case "extra_forbidden":
            return _unknown_key(parts, tree)
        case "value_error":
            text = problem["msg"].removeprefix("Value error, ").rstrip(".")
            text += "" if text.endswith("?") else "."
            return text if len(parts) < 2 else f"{key}: {text}"
        case "missing":
            return f"{key} is missing. Give it a value."
        case "model_type":
            return f"{key} takes keys and values, not {problem['input']!r}. See docs/config.md for its keys."
        case _:
            wanted = problem["msg"].removeprefix("Input ").split(", unable to")[0]
            return f"{key}={str(problem['input'])[:80]} is not valid: {wanted[0].lower()}{wanted[1:]}."


def _unknown_key(parts: list[str], tree: dict[str, Any]) -> str:
    *where, name = parts
    key = ".".join(parts)
    sections: dict[str, Any] = {
        section: field.annotation for section, field in RunConfig.model_fields.items()
    }
    model = tree.get("model")
    model = model if isinstance(model, dict) else {}
    sections["model"] = FAMILIES.get(str(model.get("base") or model.get("family", "llama")), CustomConfig)
    inner = {"lora": LoraConfig, "rope_scaling": RopeScaling}.get(where[-1], Source) if where[1:] else None
    schemas = sections | {"scaling": Scaling}
    neighbours = (inner or schemas[where[0]]).model_fields if where else schemas
    everywhere = {f"{section}.{k}": k for section, schema in sections.items() for k in schema.model_fields}

    if elsewhere := [full for full, k in everywhere.items() if k == name]:
        return f"{key} is not a config key. Did you mean {' or '.join(elsewhere)}?"
    if families := [family for family, schema in FAMILIES.items() if name in schema.model_fields]:
        return f"{key} is not a key of this family. It needs model.family={' or '.join(families)}."
    close = [".".join([*where, k]) for k in difflib.get_close_matches(name, neighbours) if _is_slip(name, k)]
    far = [k for k in difflib.get_close_matches(name, everywhere.values(), cutoff=0.8) if _is_slip(name, k)]
    close += [full for full, k in everywhere.items() if k in far]
    hint = f"Did you mean {close[0]}?" if close else f"The keys here are {', '.join(neighbours)}."
    return f"{key} is not a config key. {hint}"


def _is_slip(typed: str, key: str) -> bool:
    """A slip misspells, shortens or drops words. With a word of its own, as `embedding_lr`, it means another thing."""
    if typed.replace("_", "") == key.replace("_", ""):
        return True
    words = key.split("_")
    return all(
        word in ("n", "num")
        or difflib.get_close_matches(word, words)
        or any(each.startswith(word) for each in words)
        for word in typed.lower().replace("-", "_").split("_")
    )
