"""Puts a record's conversation through the chat template, and checks what came out."""

import re
from collections import Counter
from collections.abc import Sequence

from ..chat.chat import Chat, Rendered, Variables, stated_stop_ids
from ..chat.marking import Marked
from ..chat.messages import MEDIA
from ..chat.template import Message, Refused
from ..chat.tools import from_json, function_of, read_tools
from ..chat.tracers import Lost, left_out
from ..tokenizer import Tokenizer
from . import layouts
from .base import Unusable
from .layouts import Fields, is_blank

# Tracers follow these through the template, or they only tie a result to its call.
_FOLLOWED = {"role", "content", "tool_calls", "tool_call_id", "name", "reasoning_content"}
_OF_REPLIES = {Lost.BESIDE_CALL, Lost.REASONING}
_MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")
_PLACEHOLDER = re.compile("<(image|audio|video)>")


class Renderer:
    def __init__(self, tokenizer: Tokenizer, template: str, length: int) -> None:
        self._tokenizer, self._length = tokenizer, length
        self._chat = Chat(tokenizer, template)
        for_tools = tokenizer.settings.get("chat_templates", {}).get("tool_use")
        self._tool_chat = Chat(tokenizer, for_tools) if for_tools else self._chat

    def settings(self) -> object:
        templates = [(chat.template.source, chat.template.tokens) for chat in (self._chat, self._tool_chat)]
        return templates, sorted({*stated_stop_ids(self._tokenizer)})

    def examples(
        self,
        fields: Fields,
        messages: list[Message],
        first: int,
        found: Counter[str],
        allow_empty: bool = False,
    ) -> list[Marked]:
        """Those that train the replies from message `first` on, the longest first."""
        _check_text_only(fields, messages)
        wanted = [n >= first and each.get("weight", 1) for n, each in enumerate(messages) if _is_reply(each)]
        messages = layouts.system_prompt(fields, messages) + messages
        chat, variables = self._setting(fields, messages)
        _note_unused_keys(fields, chat, messages)
        _check_arguments(chat, messages)
        messages = chat.dialect.messages(
            [{k: v for k, v in each.items() if k != "weight"} for each in messages]
        )
        replies = [n for n, each in enumerate(messages) if _is_reply(each)]
        turns = [n for n, is_wanted in zip(replies, wanted, strict=True) if is_wanted]
        if not turns:
            raise Unusable("a weight of 0 on every reply" if wanted and not first else "no reply")
        if not allow_empty and any(_is_empty(messages[turn]) for turn in turns):
            raise Unusable("an empty reply")

        try:
            examples = chat.examples(messages, turns, variables, self._length)
        except Refused as objection:
            raise Unusable(str(objection), "change the conversation, or data.chat_template") from None
        for example in examples:
            _check_stops(chat, example, found)
            lost = left_out(chat.template, messages[: max(example.spans) + 1], variables, example.spans)
            if kind := next((kind for kind in (Lost.REPLY, Lost.CALL) if lost[kind]), None):
                raise Unusable(
                    f"{kind} that the chat template leaves out",
                    "set data.chat_template to one that writes them",
                )
            # The later examples repeat the context of the first.
            found.update(
                {f"lost: {k}": n for k, n in lost.items() if example is examples[0] or k in _OF_REPLIES}
            )
            found["rewritten"] += example.rewritten
        found["conversations"] = 1
        return [*map(chat.marked, examples)]

    def _setting(self, fields: Fields, messages: Sequence[Message]) -> tuple[Chat, Variables]:
        """The template for this record, and its variables."""
        given = layouts.template_arguments(fields)
        tools = layouts.tools(fields, messages) or read_tools(given.pop("tools", None), "tools")
        has_calls = any("tool_calls" in each for each in messages)
        chat = self._tool_chat if tools or (has_calls and not self._chat.dialect.writes_calls) else self._chat
        template = chat.template
        variables = {
            name: from_json(fields.take(name)) for name in fields.unused() if name in template.options
        }
        variables |= {name: value for name, value in given.items() if name in template.variables}
        fields.unused_within += [f"chat_template_kwargs.{name}" for name in given if name not in variables]
        return chat, variables | {"tools": chat.dialect.tools(tools) or None}


def _is_reply(message: Message) -> bool:
    return message["role"] == "assistant"


def _is_empty(reply: Message) -> bool:
    return not (reply.get("tool_calls") or reply["content"].strip())


def _check_text_only(fields: Fields, messages: Sequence[Message]) -> None:
    attached = not is_blank(fields.record.get(fields.find(*_MEDIA_FIELDS) or ""))
    if any(each.get(MEDIA) or (attached and _PLACEHOLDER.search(str(each["content"]))) for each in messages):
        raise Unusable("an image, audio or file", "only text can be trained")


def _check_arguments(chat: Chat, messages: Sequence[Message]) -> None:
    for message in messages:
        for call in message.get("tool_calls", ()):
            broken = isinstance(from_json(function_of(call)["arguments"]), str)
            if broken and chat.dialect.writes_calls and not chat.dialect.writes_strings:
                raise Unusable("a tool call whose arguments are not a JSON object")


def _check_stops(chat: Chat, example: Rendered, found: Counter[str]) -> None:
    endless = sum(not chat.stops_in(example.text[start:end]) for start, end in example.spans.values())
    if endless and chat.end_of_turn is None:
        raise ValueError(
            "the chat template ends a reply with no stop token of this tokenizer "
            f"({', '.join(chat.stops.values())}), so the model would never learn to stop. "
            "Set data.chat_template to one that writes {{ eos_token }} after each reply."
        )
    found["no stop"] += endless


def _note_unused_keys(fields: Fields, chat: Chat, messages: Sequence[Message]) -> None:
    for message in messages:
        for key, value in message.items():
            if key == "weight":
                fields.unused_within += (
                    [] if _is_reply(message) else [f"weight of a {message['role']} message"]
                )
            elif key not in _FOLLOWED and not is_blank(value) and not chat.template.mentions(key):
                fields.unused_within.append(f"messages.{key}")
