"""Where the assistant's replies are in a rendered conversation, and the tokens that end them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..tokenizer import Tokenizer
from .dialect import SOME_TOOLS, Dialect
from .marking import Marked, Span, mark, shared
from .template import Message, Template
from .tracers import TRACER, traced

type Variables = Mapping[str, Any]

EXACT_REPLIES = 32
"""Up to so many replies, each is rendered with all that precedes it, which takes quadratic time."""
_PROBE = "\ue000"
_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": _PROBE}


@dataclass
class Rendered:
    """A conversation up to the end of a reply."""

    text: str
    spans: dict[int, Span] = field(default_factory=dict)
    """The trained replies, by their places among the messages."""
    rewritten: int = 0
    """How many of them the template would write otherwise if they came last."""


class Chat:
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self.tokenizer, self.template = tokenizer, Template(template, tokenizer.settings)
        self.dialect = Dialect(self.template)

    def render(self, messages: Sequence[Message], tools: Any = None, reply: bool = False) -> str:
        return self.template.render(messages, {"tools": tools}, reply)

    def examples(
        self, messages: Sequence[Message], turns: Sequence[int], variables: Variables, length: int
    ) -> list[Rendered]:
        """Texts that hold those replies, the longest first. Replies beyond `length` tokens may be missing.

        Some templates rewrite a reply once another follows. Such a reply becomes an example of its own.
        """
        if len(turns) > EXACT_REPLIES:
            early = self.template.render(messages[: turns[EXACT_REPLIES - 1] + 1], variables)
            if len(self.tokenizer.encode_chat([early])[0]) > length:
                turns = turns[:EXACT_REPLIES]
        examples: list[Rendered] = []
        for turn in reversed(turns):
            if examples and turn in examples[0].spans:
                continue
            start, text = self._reply(messages[: turn + 1], variables)
            example = next(
                (each for each in examples[:1] + examples[-1:] if each.text.startswith(text)), None
            )
            if example is None:
                examples.append(example := Rendered(text))
            example.spans[turn] = start, len(text)
            if turn == turns[-1] and len(turns) > EXACT_REPLIES:
                self._locate(example, messages[: turn + 1], turns[:-1], variables)
        return examples

    def marked(self, example: Rendered) -> Marked:
        spans = sorted(example.spans.values())
        return mark(self.tokenizer.encode_chat, example.text, spans, self._boundaries)

    def stops_in(self, reply: str) -> bool:
        return any(token in reply for token in self.stops.values())

    @cached_property
    def end_of_turn(self) -> int | None:
        """The first special token after what the assistant says."""
        return self._first_special(self._closing)

    @cached_property
    def stops(self) -> dict[int, str]:
        """The tokens at which generation stops."""
        return self._tokens(*stated_stop_ids(self.tokenizer), self.end_of_turn)

    @cached_property
    def _boundaries(self) -> dict[int, str]:
        """The special tokens that end a reply, be it the last or not."""
        history = self._after_answer([_QUESTION, _ANSWER, _QUESTION])
        tokens = self.stops | self._tokens(self._first_special(history))
        return {
            id_: token for id_, token in tokens.items() if id_ in self.tokenizer.special_ids | self._added
        }

    @cached_property
    def _headers(self) -> dict[str, str]:
        """By role, the next turn's text up to its stop token, where only that ends a reply, as in GLM."""
        if self.end_of_turn is not None:
            return {}
        found = {}
        for role in ("user", "tool"):
            after = self._after_answer([_QUESTION, _ANSWER, {"role": role, "content": "?"}])
            after = after.removeprefix(self._closing)
            for token in self.stops.values():
                if after.lstrip().startswith(token):
                    found[role] = after[: after.index(token) + len(token)]
        return found

    def _header_after(self, reply: Message) -> str:
        return self._headers.get("tool" if reply.get("tool_calls") else "user", "")

    @cached_property
    def _closing(self) -> str:
        return self._after_answer([_QUESTION, _ANSWER])

    @cached_property
    def _added(self) -> set[int]:
        return {
            each["id"] for each in self.tokenizer.spec.get("added_tokens") or () if each["content"].strip()
        }

    def _after_answer(self, messages: Sequence[Message]) -> str:
        text = self.template.attempt(messages, {}) or self.template.attempt(messages, SOME_TOOLS)
        return text.partition(_PROBE)[2]

    def _first_special(self, text: str) -> int | None:
        """Some tokenizers add their template's tokens without calling them special."""
        tokenizer = self.tokenizer
        unknown = {
            tokenizer.id_of("unk_token"),
            tokenizer.vocab.get(tokenizer.spec["model"].get("unk_token")),
        }
        ids = [
            id_
            for id_ in tokenizer.encode_chat([text])[0].tolist()
            if id_ not in unknown - {tokenizer.eos_id}
        ]
        kinds = tokenizer.special_ids, self._added
        return next((id_ for kind in kinds for id_ in ids if id_ in kind), None)

    def _tokens(self, *ids: int | None) -> dict[int, str]:
        return {id_: token for token, id_ in self.tokenizer.vocab.items() if id_ in ids}

    def _reply(self, messages: Sequence[Message], variables: Variables) -> tuple[int, str]:
        """Where the last message's own part begins, and the conversation up to its end."""
        render, before = self.template.render, messages[:-1]
        text, prompt = render(messages, variables), render(before, variables, reply=True) if before else ""
        if not before or prompt == render(before, variables):  # The template offers no opening for a reply.
            prompt = ""
        start = shared(prompt, text)
        if not prompt or start < len(prompt):
            start = max(start, shared(render([*before, _ANSWER], variables).partition(_PROBE)[0], text))
        if self.end_of_turn is not None:
            text = text.removesuffix(self._closing.partition(self.stops[self.end_of_turn])[2])
        return min(start, len(text)), text + self._header_after(messages[-1])

    def _locate(
        self, example: Rendered, messages: Sequence[Message], turns: Sequence[int], variables: Variables
    ) -> None:
        """Adds the spans that can be found in linear time.

        Tracers show where each question or result is in the whole text. What stands between one and its
        reply is learnt by rendering that exchange alone.
        """
        messages = [
            each | {"content": traced(each["content"], number)}
            if each["role"] in ("user", "tool") and isinstance(each["content"], str)
            else each
            for number, each in enumerate(messages)
        ]
        pieces, whole = TRACER.split(self.template.attempt(messages, variables)), example.text
        if not ("".join(pieces[::2]) + self._header_after(messages[-1])).startswith(whole):
            return
        places, place = {}, 0
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            places[int(number)] = place = place + len(piece)
        for turn in turns:
            if turn - 1 not in places:
                continue
            exchange, place = [*_exchange(messages, turn)], places[turn - 1]
            if not self.template.attempt(exchange, variables):
                continue
            start, text = self._reply(exchange, variables)
            reply, opening = text[start:], _after_tracer(text[:start])
            if opening is not None and not whole.startswith(opening, place):
                as_history = self.template.attempt([*exchange[:-1], _ANSWER, _QUESTION], variables)
                opening = _after_tracer(as_history.partition(_PROBE)[0])
            if opening is None or not whole.startswith(opening, place):
                continue
            start = place + len(opening)
            if whole.startswith(reply, start):
                example.spans[turn] = start, start + len(reply)
            elif end := self._last_boundary(whole, start, places.get(turn + 1, start)):
                example.spans[turn] = start, end
                example.rewritten += 1

    def _last_boundary(self, text: str, start: int, end: int) -> int:
        found = ((text.rfind(token, start, end), token) for token in self._boundaries.values())
        return max((place + len(token) for place, token in found if place >= 0), default=0)


def _after_tracer(text: str) -> str | None:
    *before, after = TRACER.split(text)
    return after if before else None


def _exchange(messages: Sequence[Message], turn: int) -> Iterator[Message]:
    """A reply with as little before it as a template accepts."""
    first = turn - 1
    while first and messages[first]["role"] == "tool":
        first -= 1
    if messages[0]["role"] in ("system", "developer") and first:
        yield messages[0] | {"content": "!"}
    if messages[first]["role"] == "assistant":
        yield _QUESTION
    yield from messages[first : turn + 1]


def stated_stop_ids(tokenizer: Tokenizer) -> list[int]:
    stated = tokenizer.settings.get("generation", {}).get("eos_token_id")
    return [
        each
        for each in (tokenizer.eos_id, *(stated if isinstance(stated, list) else [stated]))
        if each is not None
    ]


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """Every token that ends a text or a reply."""
    ids: list[int | None] = [*stated_stop_ids(tokenizer)]
    settings = tokenizer.settings
    for template in filter(
        None, [settings.get("chat_template"), settings.get("chat_templates", {}).get("tool_use")]
    ):
        with contextlib.suppress(ValueError):  # It then cannot have been trained with either.
            ids.append(Chat(tokenizer, template).end_of_turn)
    return [each for each in dict.fromkeys(ids) if each is not None]
