"""Which of a record's fields hold its conversation, and which went unused."""

from collections.abc import Container, Sequence
from typing import Any

from ..chat.messages import NoText, holds_messages, read_messages
from ..chat.template import Message
from ..chat.tools import Json, from_json, function_of, read_tools, to_json, without_nulls, wrapped
from ..readers import Record
from .base import Unusable

MESSAGES = ("messages", "conversations", "conversation")
SYSTEM = ("system", "system_prompt")
REPLIES = ("completion", "output", "response")
_OF_CHATS = (*SYSTEM, "tools", "functions", "history", "chat_template_kwargs")


class Fields:
    """A record that remembers what was taken from it."""

    def __init__(self, record: Record, mapped: Container[str] = ()) -> None:
        """`mapped` are the names in the source's `columns`."""
        self.record, self.mapped, self._taken = record, mapped, set[str]()
        self.unused_within: list[str] = []
        """Keys of messages, and variables for the template."""

    def find(self, *names: str) -> str | None:
        """The first that has a value, or else the first that is there. A mapped name hides the others."""
        there = [name for name in self.mapped_among(*names) or names if name in self.record]
        return next((name for name in there if not is_blank(self.record[name])), there[0] if there else None)

    def mapped_among(self, *names: str) -> list[str]:
        return [name for name in names if name in self.mapped]

    def take(self, *names: str) -> Any:
        if (name := self.find(*names)) is None:
            return None
        self._taken.add(name)
        return self.record[name]

    def give_back(self, name: str | None) -> None:
        self._taken.discard(name or "")

    def unused(self) -> list[str]:
        left = [
            name for name, value in self.record.items() if name not in self._taken and not is_blank(value)
        ]
        return [*dict.fromkeys(left + self.unused_within)]

    def text(self, *names: str) -> str:
        value = self.take(*names)
        if isinstance(value, int | float):
            return to_json(value)
        if not isinstance(value, str | None):
            raise ValueError(f"{self.find(*names)!r} holds {value!r:.40}, not text. Put a string in it.")
        return value or ""

    def messages(self, name: str) -> list[Message]:
        return [] if is_blank(value := self.take(name)) else _messages(value, name)

    def turns(self, name: str, role: str) -> list[Message]:
        """Of a field that holds either messages or the text of one."""
        if holds_messages(self.record.get(name)):
            return self.messages(name)
        text = self.text(name)
        return [{"role": role, "content": text}] if text or role == "assistant" else []

    def is_plain(self, *names: str) -> bool:
        """Whether these are strings to be joined as they are. A system prompt or tools call for a template."""
        if any(holds_messages(self.record.get(name)) for name in names):
            return False
        system = self.record.get(self.find(*SYSTEM) or "")
        if isinstance(system, str) and system.strip() and system in str(self.record.get("prompt")):
            return True  # The prompt has been through a template already.
        # An empty cell is as an absent field, or a table would give other rows than JSON does.
        given = {name: without_nulls(from_json(self.record.get(name))) for name in _OF_CHATS}
        empty = {name for name, value in given.items() if is_blank(value) or value == "null"}
        self._taken |= empty
        return empty == given.keys()

    def repeats_prompt(self, name: str) -> bool:
        """Whether this text begins with the whole of `prompt`, and not just with a longer word."""
        prompt, text = self.record.get("prompt"), self.record.get(name)
        if not (isinstance(prompt, str) and isinstance(text, str) and (prompt := prompt.strip())):
            return False
        text = text.lstrip()
        seam = text[len(prompt) - 1 : len(prompt) + 1]
        return text.startswith(prompt) and not (len(seam) == 2 and seam.isascii() and seam.isalnum())

    def lacks(self, wanted: str, columns: str) -> ValueError:
        has = ", ".join(map(repr, list(self.record)[:20])) or "no field"
        return ValueError(
            f"the record needs {wanted}, but has {has:.400}. Map its fields in the source's `columns`, {columns}."
        )


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def _messages(value: Any, name: str) -> list[Message]:
    try:
        return read_messages(value, name)
    except NoText as reason:
        raise Unusable(str(reason)) from None


def instruction(fields: Fields) -> list[Message]:
    """Alpaca's and Dolly's question."""
    parts = fields.text("instruction"), fields.text("input"), fields.text("context")
    return [*history(fields), {"role": "user", "content": "\n\n".join(filter(str.strip, parts))}]


def history(fields: Fields) -> list[Message]:
    """Earlier exchanges, as pairs of strings or as messages."""
    pairs = from_json(fields.take("history")) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return _messages(pairs, "history")
    said = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return _messages(said, "history")


def system_prompt(fields: Fields, messages: Sequence[Message]) -> list[Message]:
    """What goes before the messages. A system prompt among them comes first, and the field is then unused."""
    name = fields.find(*SYSTEM)
    if name is None or not (given := fields.turns(name, "system")):
        return []
    if not messages or messages[0]["role"] not in ("system", "developer"):
        return given
    if messages[0]["content"] != given[0]["content"]:
        fields.give_back(name)
    return []


def tools(fields: Fields, messages: Sequence[Message]) -> list[Json]:
    if (name := fields.find("tools", "functions")) is None:
        return []
    found = read_tools(fields.take(name), name)
    # Hermes' records list them in the system prompt too, and a template would do so again.
    system = "".join(message["content"] for message in messages[:1] if message["role"] == "system")
    if found and "<tools>" in system and all(str(function_of(tool).get("name")) in system for tool in found):
        fields.give_back(name)
        return []
    return [*map(wrapped, found)] if name == "functions" else found


def template_arguments(fields: Fields) -> Json:
    given = from_json(fields.take("chat_template_kwargs")) or {}
    if not isinstance(given, dict):
        raise ValueError(f"'chat_template_kwargs' must be an object, or the JSON of one, not {given!r:.40}.")
    return {name: value for name, value in given.items() if value is not None}


def after_prompt(
    fields: Fields, prompt: list[Message], rest: list[Message]
) -> tuple[list[Message], int | None]:
    """The whole conversation, and where the prompt ends in it if that is known. `rest` may repeat the prompt."""
    if not rest or rest[0]["role"] == "assistant":
        return prompt + rest, len(prompt)
    if prompt and rest[: len(prompt)] == prompt:
        return rest, len(prompt) if holds_messages(fields.record.get("prompt")) else None
    if prompt and prompt[-1]["role"] != "user" and rest[0] != prompt[0]:
        return prompt + rest, len(prompt)
    said = {str(message["content"]).strip() for message in rest}
    if not all(str(message["content"]).strip() in said for message in prompt):
        fields.give_back("prompt")
    return rest, None
