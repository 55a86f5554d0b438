"""Tools and calls of them, as records hold them."""

import json
from collections.abc import Container
from typing import Any

from .cells import from_repr

type Json = dict[str, Any]

_JSON = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))


def from_json(value: Any) -> Any:
    """The list or object that a string spells, as JSON or as a repr. Anything else comes back as it is."""
    return from_repr(_decoded(value))


def _decoded(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return _JSON.decode(value)
        except (ValueError, RecursionError):
            return value
    return value


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def without_nulls(value: Any, but: Container[str] = ()) -> Any:
    """A table gives each object the keys of all the others, and templates ask whether a key is there."""
    if isinstance(value, dict):
        return {k: without_nulls(v, but) for k, v in value.items() if v is not None or k in but}
    return [without_nulls(each, but) for each in value] if isinstance(value, list) else value


def function_of(item: Json) -> Json:
    """OpenAI's layout wraps a tool or a call in `function`, and others don't."""
    return item.get("function", item)


def with_function(item: Json, **changes: Any) -> Json:
    return item | ({"function": item["function"] | changes} if "function" in item else changes)


def wrapped(item: Json) -> Json:
    if "function" in item:
        return item if "type" in item else {"type": "function"} | item
    outer = {"id": item["id"]} if "id" in item else {}
    inner = {key: value for key, value in item.items() if key not in ("id", "type")}
    return outer | {"type": "function", "function": inner}


def unwrapped(item: Json) -> Json:
    return ({"id": item["id"]} if "id" in item else {}) | item["function"] if "function" in item else item


def read_tools(value: Any, field: str) -> list[Json]:
    tools = [without_nulls(tool, but=("default", "const")) for tool in _objects(value, repr(field))]
    return [
        with_function(tool, parameters=from_json(function_of(tool)["parameters"]))
        if "parameters" in function_of(tool)
        else tool
        for tool in tools
    ]


def read_calls(value: Any, where: str) -> list[Json]:
    """Each with a `name` and `arguments`."""
    calls = []
    for call in _objects(value, f"the tool calls of {where}"):
        function = {key: item for key, item in function_of(call).items() if item is not None}
        if not isinstance(function.get("name"), str):
            raise ValueError(f"a tool call in {where} names no tool. Give it a `name` and `arguments`.")
        key = next((key for key in ("arguments", "parameters", "input", "args") if key in function), "")
        arguments = function.pop(key, None) or {}
        # A string may reach the template as it is, which suits JSON but not a repr.
        function["arguments"] = from_repr(arguments) if isinstance(_decoded(arguments), str) else arguments
        calls.append(call | {"function": function} if "function" in call else function)
    return calls


def _objects(value: Any, what: str) -> list[Json]:
    value = from_json(value)
    if value in (None, "", "null", {}):
        return []
    objects = []
    for item in map(from_json, value if isinstance(value, list) else [value]):
        if isinstance(item, dict):
            item = {k: from_json(v) if k == "function" else v for k, v in item.items() if v is not None}
        if not isinstance(item, dict) or not isinstance(function_of(item), dict):
            raise ValueError(f"{what} must be a list of objects, or the JSON of one, not {value!r:.60}.")
        objects.append(item)
    return objects
