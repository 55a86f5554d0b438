"""Follows texts through a template, by putting a number into each and looking for it in the result.

Looking for the texts themselves would miss those that were escaped, and find short ones that were not written.
"""

import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from enum import StrEnum
from typing import Any

from .messages import REASONING
from .template import Message, Template
from .tools import Json, function_of, with_function

# Digits survive escaping and changes of case.
_PREFIX = "7391046825513"
TRACER = re.compile(_PREFIX + r"(\d{8})")
# Templates trim these, or test for them.
_LEAD = re.compile(r"(?:\s|<[^<>]{1,40}>)*")


class Lost(StrEnum):
    REPLY = "replies"
    CALL = "tool calls"
    ARGUMENTS = "arguments"
    BESIDE_CALL = "texts beside tool calls"
    REASONING = "reasoning"
    SYSTEM = "system prompts"
    MESSAGE = "messages"
    RESULT = "tool results"
    TOOL = "tool definitions"
    NAME = "names"


def traced(text: str, number: int, place: int | None = None) -> str:
    if place is None:
        place = lead.end() if (lead := _LEAD.match(text)) else 0
    return f"{text[:place]}{_PREFIX}{number:08}{text[place:]}"


def left_out(
    template: Template, messages: Sequence[Message], variables: Mapping[str, Any], trained: Container[int]
) -> Counter[Lost]:
    """How many of each kind the template does not write."""
    tracers = _Tracers()
    messages = [tracers.message(message, number in trained) for number, message in enumerate(messages)]
    if tools := variables.get("tools"):
        variables = {**variables, "tools": [tracers.named(tool, Lost.TOOL) for tool in tools]}
    if not (text := template.attempt(messages, variables)):  # It takes no such names, so nothing is known.
        return Counter()
    found = {*map(int, TRACER.findall(text))}
    return Counter(kind for number, kind in enumerate(tracers.kinds) if number not in found)


class _Tracers:
    def __init__(self) -> None:
        self.kinds: list[Lost] = []

    def message(self, message: Message, trained: bool) -> Message:
        role, content, calls = message["role"], message["content"], message.get("tool_calls")
        changes: Message = {"tool_calls": [*map(self._call, calls)]} if calls else {}
        if role != "tool" and "name" in message:
            changes["name"] = self._text(message["name"], Lost.NAME)
        if role != "assistant":
            kind = {"user": Lost.MESSAGE, "tool": Lost.RESULT}.get(role, Lost.SYSTEM)
            return message | changes | {"content": self._text(content, kind)}
        # Of a reply that is only context, templates rightly drop the reasoning and the words around a call.
        if trained:
            changes |= {key: self._text(message[key], Lost.REASONING) for key in REASONING if key in message}
        if content and content.strip() and (trained or not calls):
            kind = Lost.MESSAGE if not trained else Lost.BESIDE_CALL if calls else Lost.REPLY
            thought, closing, answer = content.rpartition("</think>")
            if trained and _LEAD.sub("", thought):
                thought = self._text(thought, Lost.REASONING)
            changes["content"] = thought + closing + self._text(answer, kind, len(answer.rstrip()))
        return message | changes

    def named(self, item: Json, kind: Lost) -> Json:
        name = function_of(item).get("name")
        return with_function(item, name=self._text(name, kind)) if name else item

    def _call(self, call: Json) -> Json:
        arguments = function_of(call)["arguments"]
        if isinstance(arguments, dict) and arguments:
            (first, value), *others = arguments.items()
            arguments = dict([(self._text(first, Lost.ARGUMENTS), value), *others])
        elif isinstance(arguments, str) and '"' in arguments:
            arguments = self._text(arguments, Lost.ARGUMENTS, arguments.index('"') + 1)
        return with_function(self.named(call, Lost.CALL), arguments=arguments)

    def _text(self, text: Any, kind: Lost, place: int | None = None) -> Any:
        if not isinstance(text, str) or not text.strip():
            return text
        self.kinds.append(kind)
        return traced(text, len(self.kinds) - 1, place)
