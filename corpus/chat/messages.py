"""Messages in the spellings of public datasets, read into one.

A message then has a `role` and a `content`. A reply may have `tool_calls`, `reasoning_content` and a
`weight` of 0 or 1. Other keys stay as they were, for the template.
"""

import itertools
import re
from typing import Any

from .template import Message
from .tools import from_json, read_calls, to_json, wrapped

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING = ("reasoning_content", "reasoning", "thinking", "thought")
MEDIA = "media"
"""The key that marks a message with a part that is not text."""

_CALLS = ("function_call", "tool_call", "tool_use")
_RESULTS = ("tool_result", "tool_response", "function_response")
_ROLE_OF = {
    **{role: role for role in ROLES},
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "ai", *_CALLS], "assistant"),
    **dict.fromkeys(["observation", "function", "ipython", "tool_results", *_RESULTS], "tool"),
}
_TEXT = ("content", "value", "text", "parts")
_WEIGHTS = ("weight", "train", "training", "loss", "loss_mask")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_NOT_TEXT = re.compile("image|audio|video|file|document")
_PRINTED = re.compile(r"\s*\[\s*\{'(role|from|content|value|tool_calls)': ")


class NoText(ValueError):
    """A message's text is null, which is a gap in the data and no fault of its layout."""


def holds_messages(value: Any) -> bool:
    """Whether a field that may be text is messages instead. A text may well be JSON of another kind."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    listed = _listed(value)
    objects = [each for each in listed if isinstance(each, dict)]
    if _PRINTED.match(value) and (objects != listed or {"role", "content"} <= objects[0].keys()):
        return True  # If it is cut short or has an unknown role, it is then refused and not trained as text.
    return any(
        _role_name(each.get("role") or each.get("from")) in _ROLE_OF
        for each in objects
        if not each.keys().isdisjoint([*_TEXT, "tool_calls"])
    )


def _listed(value: Any) -> list[Any]:
    value = from_json(value)
    if isinstance(value, dict) and value and all(isinstance(each, list) for each in value.values()):
        # `datasets` turns a sequence of objects into an object of lists.
        value = [dict(zip(value, each, strict=True)) for each in itertools.zip_longest(*value.values())]
    return [*map(from_json, value)] if isinstance(value, list) else [value]


def read_messages(value: Any, field: str) -> list[Message]:
    listed = _listed(value)
    if not all(isinstance(message, dict) for message in listed):
        raise ValueError(
            f'{field!r} must be a list such as [{{"role": "user", "content": "..."}}], or its whole JSON or repr.'
        )
    messages: list[Message] = []
    for number, given in enumerate(listed, 1):
        where = f"message {number} of {field!r}"
        rest = {key: item for key, item in given.items() if item is not None}
        name = _take(rest, "role", "from")
        if not (role := _ROLE_OF.get(_role_name(name))):
            raise ValueError(f"{where} has the unknown role {name!r:.40}. Use one of {', '.join(ROLES)}.")
        is_call = _role_name(name) in _CALLS
        found = _read(_as_call(rest) if is_call else rest, role, where)
        if is_call and messages and _continues(messages[-1], found[0]):
            calls = messages[-1].get("tool_calls", []) + found[0].get("tool_calls", [])
            messages[-1] = found[0] | messages[-1] | {"tool_calls": calls}
        else:
            messages += found
    return messages


def _role_name(name: Any) -> str:
    return str(name).lower().replace("-", "_")


def _take(fields: dict[str, Any], *keys: str) -> Any:
    """Removes the first that is there. A second spelling stays, and is named as unused."""
    return next((fields.pop(key) for key in keys if key in fields), None)


def _as_call(rest: Message) -> Message:
    """ShareGPT's calls are turns of their own, with JSON for text."""
    calls = _take(rest, *_TEXT)
    if isinstance(calls, str) and (thought := _THOUGHT.match(calls)):
        rest["reasoning_content"], calls = thought[1].strip(), calls[thought.end() :]
    return {"function_call": calls} | rest


def _continues(reply: Message, call: Message) -> bool:
    alike = reply["role"] == "assistant" and reply.get("weight", 1) == call.get("weight", 1)
    return alike and "reasoning_content" not in call


def _read(rest: Message, role: str, where: str) -> list[Message]:
    """One message, after any results of tools that were among its parts."""
    content, results = _take(rest, *_TEXT), []
    message: Message = {"role": role}
    weights = _weights(rest, where)
    calls = read_calls(rest.pop("tool_calls", None), where)
    calls = calls or [*map(wrapped, read_calls(rest.pop("function_call", None), where))]
    thoughts = [rest.pop(key) for key in REASONING if isinstance(rest.get(key), str)]
    if role == "assistant" and not content and rest.get("refusal"):
        content = rest.pop("refusal")

    if _has_parts(content, role):
        texts = []
        for part in content if isinstance(content, list) else [content]:
            part = {"text": part} if isinstance(part, str) else part
            part = {key: item for key, item in part.items() if item is not None}
            kind = str(part.pop("type", "text"))
            weights |= _weights(part, where)
            if _NOT_TEXT.search(kind):
                message[MEDIA] = True
            elif kind in _CALLS:
                calls += map(wrapped, read_calls(part.get("value", part), where))
            elif kind in _RESULTS:
                if "tool_use_id" in part:
                    part["tool_call_id"] = part.pop("tool_use_id")
                results += _read({"content": ""} | part if "value" not in part else part, "tool", where)
            elif part or kind != "text":
                (thoughts if kind in REASONING else texts).append(_text_of(part, kind, where))
        if results and not (texts or calls or MEDIA in message):
            return results
        content = "".join(texts)
    elif isinstance(content, int | float):
        content = to_json(content)

    if reasoning := "\n\n".join(dict.fromkeys(filter(str.strip, thoughts))):
        message["reasoning_content"] = reasoning
    if content is None and not calls and (reasoning or weights == {0}):
        content = ""
    if content is None and not calls:
        raise NoText("an empty reply" if role == "assistant" else f"a {role} message with no `content`")
    if not (isinstance(content, str | None) or role == "tool"):
        raise ValueError(f"{where} has no text. Put a string in its `content`.")
    if len(weights) > 1:
        raise ValueError(f"{where} has a `weight` of both 0 and 1. Give the whole message one weight.")
    # Only replies are ever trained, so a 0 on any other message says nothing.
    if weights and (role == "assistant" or weights == {1}):
        message["weight"] = weights.pop()
    return [*results, message | {"content": content} | ({"tool_calls": calls} if calls else {}) | rest]


def _has_parts(content: Any, role: str) -> bool:
    parts = content if isinstance(content, list) else [content]
    if role == "tool":  # A result may be any JSON.
        kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in parts]
        known = [kind in ("text", *_RESULTS) or kind.startswith(("image", "input_")) for kind in kinds]
        return isinstance(content, list) and bool(known) and all(known)
    return isinstance(content, list | dict) and all(isinstance(part, str | dict) for part in parts)


def _text_of(part: dict[str, Any], kind: str, where: str) -> str:
    text = _take(part, kind, *_TEXT)
    if not isinstance(text, str) or not (kind.endswith("text") or kind in (*REASONING, "refusal")):
        raise ValueError(
            f"{where} has a part of type {kind!r:.40} with no `text`. "
            'Write it as {"type": "text", "text": "..."}, or remove it.'
        )
    return text


def _weights(fields: dict[str, Any], where: str) -> set[int]:
    """Removes them from the fields."""
    found = set()
    for key in (*_WEIGHTS, "masked"):
        if key not in fields:
            continue
        if (weight := fields.pop(key)) not in (0, 1):
            raise ValueError(f"{where} has the `{key}` {weight!r:.40}. Use 0 or 1, or false or true.")
        found.add(int(not weight if key == "masked" else weight))
    return found
