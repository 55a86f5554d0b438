"""How one template wants calls, tools and reasoning spelt, found by trying each spelling on it.

Given another, a template may fail, write nothing, or encode JSON twice. A spelling that works is kept.
"""

import hashlib
import itertools
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from .messages import REASONING
from .template import Message, Template
from .tools import Json, from_json, function_of, to_json, unwrapped, with_function, wrapped

_QUESTION = {"role": "user", "content": "?"}
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOL = {"name": "probe_tool", "description": "x", "parameters": _SCHEMA}
_CALL = {"name": "probe_call", "arguments": {"probe_key": "probe_value"}}
SOME_TOOLS = {"tools": [wrapped(_TOOL) | _TOOL]}
"""Variables for a trial, as a template for tools may fail without any."""
_RESULT = re.compile(r"<tool_response>\s*(.*?)\s*</tool_response>", re.DOTALL)


class _Spelling(NamedTuple):
    """Of a reply that calls tools."""

    wrapped: bool
    json_string: bool
    null_content: bool
    short_ids: bool = False
    """Mistral's templates insist on nine letters or digits."""


class Dialect:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._spellings: dict[_Spelling, _Spelling] = {}

    def messages(self, messages: Sequence[Message]) -> list[Message]:
        spelt: list[Message] = []
        unanswered: list[str] = []
        for number, message in enumerate(messages):
            message = self._with_reasoning(message)
            if calls := message.get("tool_calls"):
                text = isinstance(function_of(calls[0])["arguments"], str)
                spelling = self._best(_Spelling("function" in calls[0], text, message["content"] is None))
                message = _spell(message, spelling, number)
                unanswered = [call["id"] for call in message["tool_calls"] if spelling.short_ids]
            if message["role"] == "developer" and not self._template.mentions("developer"):
                message = message | {"role": "system"}
            for each in self._results(message) if message["role"] == "tool" else [message]:
                if each["role"] == "tool" and unanswered:
                    id_ = unanswered.pop(0)
                    each = each | {"tool_call_id": _short_id(each.get("tool_call_id") or id_)}
                spelt.append(each)
        return spelt

    def tools(self, tools: Sequence[Json]) -> list[Json]:
        if len(self._tool_shapes) != 1:
            return [*tools]
        return [*map(self._tool_shapes[0], tools)]

    @cached_property
    def writes_calls(self) -> bool:
        return _CALL["name"] in self._trial(self._best(_Spelling(True, False, True)))

    @cached_property
    def writes_strings(self) -> bool:
        """As the arguments of a call, without encoding them again."""
        return _is_clean(self._trial(self._best(_Spelling(True, True, True))._replace(json_string=True)))

    def _with_reasoning(self, message: Message) -> Message:
        if not (reasoning := message.get("reasoning_content")):
            return message
        rest = {key: item for key, item in message.items() if key != "reasoning_content"}
        if self._reasoning_key:
            return rest | {self._reasoning_key: reasoning}
        if self._keeps_think_tags and "</think>" not in (content := message["content"] or ""):
            return rest | {"content": f"<think>\n{reasoning.strip()}\n</think>\n\n{content}"}
        return message

    def _results(self, message: Message) -> list[Message]:
        content = message["content"]
        if not isinstance(content, str):
            return [message if self._takes_objects else message | {"content": to_json(content)}]
        # Hermes' records hold the tags that such a template would add again.
        tagged = "<tool_response>" in self._template.source and content.lstrip().startswith("<tool_response>")
        if tagged and not _RESULT.sub("", content).strip():
            return [message | {"content": result} for result in _RESULT.findall(content)]
        return [message]

    def _best(self, given: _Spelling) -> _Spelling:
        if given not in self._spellings:
            nearest_first = itertools.starmap(_Spelling, itertools.product(*((x, not x) for x in given)))
            self._spellings[given] = max(nearest_first, key=self._merit)
        return self._spellings[given]

    def _merit(self, spelling: _Spelling) -> tuple[int, ...]:
        text, with_object = self._trial(spelling), self._trial(spelling._replace(json_string=False))
        # A template with a syntax of its own for arguments may pass a string through untouched.
        native = text == with_object or not _is_clean(with_object)
        return bool(text), _CALL["name"] in text, _is_clean(text) and native, -text.count("None")

    def _trial(self, spelling: _Spelling) -> str:
        reply = {"role": "assistant", "content": None, "tool_calls": [_CALL]}
        return self._template.attempt([_QUESTION, _spell(reply, spelling, 1)], SOME_TOOLS)

    @cached_property
    def _tool_shapes(self) -> list[Callable[[Json], Json]]:
        texts = {f: self._template.attempt([_QUESTION], {"tools": [f(_TOOL)]}) for f in (wrapped, unwrapped)}
        return [shape for shape, text in texts.items() if _TOOL["name"] in text]

    @cached_property
    def _reasoning_key(self) -> str | None:
        for key in REASONING:
            reply = {"role": "assistant", "content": "!", key: "probe_value"}
            if "probe_value" in self._template.attempt([_QUESTION, reply], SOME_TOOLS):
                return key
        return None

    @cached_property
    def _keeps_think_tags(self) -> bool:
        """Whether its model reasons between these tags, and it leaves them in a reply's text."""
        reply = {"role": "assistant", "content": "<think>probe_value</think>!"}
        text = self._template.attempt([_QUESTION, reply], SOME_TOOLS)
        return "<think>" in self._template.source and "probe_value" in text

    @cached_property
    def _takes_objects(self) -> bool:
        """As the results of tools."""
        call = {"role": "assistant", "content": "", "tool_calls": [wrapped({"name": "x", "arguments": {}})]}
        result = {"role": "tool", "content": _CALL["arguments"]}
        return _is_clean(self._template.attempt([_QUESTION, call, result], SOME_TOOLS))


def _is_clean(text: str) -> bool:
    """The probe's object is there, neither encoded twice nor as Python prints it."""
    return "probe_value" in text and '\\"probe_key' not in text and "{'probe_key" not in text


def _spell(reply: Message, spelling: _Spelling, number: int) -> Message:
    calls = []
    for place, call in enumerate(reply["tool_calls"]):
        arguments = function_of(call)["arguments"]
        if not spelling.json_string:
            arguments = from_json(arguments)
        elif not isinstance(arguments, str):
            arguments = to_json(arguments)
        call = (wrapped if spelling.wrapped else unwrapped)(with_function(call, arguments=arguments))
        if spelling.short_ids:
            call = call | {"id": _short_id(call.get("id") or f"{number} {place}")}
        calls.append(call)
    return reply | {
        "content": reply["content"] or (None if spelling.null_content else ""),
        "tool_calls": calls,
    }


def _short_id(id_: object) -> str:
    text = str(id_)
    return text if len(text) == 9 and text.isalnum() else hashlib.sha256(text.encode()).hexdigest()[:9]
