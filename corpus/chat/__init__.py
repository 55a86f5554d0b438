"""A model's chat template, and which tokens of a conversation are the assistant's."""

import contextlib
import datetime
import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence, Sized
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from jaxtyping import Bool
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...common.errors import InputError
from ...common.time_limit import OutOfTime, time_limit
from ..tokenizer import Tokenizer, code_points
from ..tokens import Ids

type Message = dict[str, Any]
type Marked = tuple[Ids, Bool[np.ndarray, " tokens"]]

ROLES = ("system", "user", "assistant", "tool")
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
_PROBE = "\ue000"
# Today's date would change the data from one resume to the next.
_DATE = datetime.date(2025, 1, 1)
TEMPLATE_SECONDS = 5
_LARGEST_RESULT = 1 << 20


class _Sandbox(ImmutableSandboxedEnvironment):
    """No time limit can end a single operation, such as `9 ** 9 ** 9`."""

    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [
            abs(each) if isinstance(each, int) else len(each)
            for each in (left, right)
            if isinstance(each, int | Sized)
        ]
        if isinstance(left, int) and isinstance(right, int):
            sizes = [left.bit_length(), right if operator == "**" else right.bit_length()]
        if math.prod(sizes) > _LARGEST_RESULT:
            raise TemplateError(f"the result of a `{operator}` is too large")
        return super().call_binop(context, operator, left, right)


@contextlib.contextmanager
def _in_time() -> Iterator[None]:
    try:
        with time_limit(TEMPLATE_SECONDS):
            yield
    except OutOfTime:
        raise InputError(
            f"The chat template has not finished after {TEMPLATE_SECONDS} s. Set data.chat_template to another."
        ) from None


class Chat:
    """Renders as Transformers does. A template is somebody else's code, so it runs in Jinja's sandbox."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self.tokenizer = tokenizer
        jinja = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        tokens = {role: token for role, token in tokenizer.settings.items() if role.endswith("_token")}
        helpers = {"raise_exception": _refuse, "strftime_now": _DATE.strftime}
        # Transformers' marks around the assistant's text say nothing that we don't work out.
        template = re.sub(r"(\{%-?\s*)generation(\s*-?%})", r"\1if true\2", template)
        template = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%})", r"\1endif\2", template)
        try:
            with _in_time():  # Jinja works out constants as it compiles.
                self._template = jinja.from_string(template, tokens | helpers)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise InputError(
                f"The chat template is not valid Jinja ({error}). Set data.chat_template."
            ) from None

    def render(self, messages: Sequence[Message], tools: Any = None, reply: bool = False) -> str:
        with _in_time():
            try:
                return self._template.render(messages=messages, tools=tools, add_generation_prompt=reply)
            except Exception as error:  # A template can raise anything.
                raise ValueError(f"the chat template fails on it ({error!s:.200}). Change either.") from None

    def marked(
        self, messages: Sequence[Message], turns: Sequence[int], tools: Any = None
    ) -> Iterator[Marked]:
        """The tokens, with those turns of the assistant marked up to their end-of-turn tokens.

        Some templates rewrite a turn once another follows. Such a turn becomes an example of its own.
        """
        whole, spans = "", []
        for turn in reversed(turns):
            start, text = self._turn(messages, turn, tools)
            if spans and not whole.startswith(text):
                yield mark(self.tokenizer.encode_chat, whole, spans)
                spans = []
            whole = whole if spans else text
            spans.append((start, len(text)))
        yield mark(self.tokenizer.encode_chat, whole, spans)

    @cached_property
    def end_of_turn(self) -> int | None:
        """The first special token after what the assistant says."""
        ids = self.tokenizer.encode_chat([self._closing])[0].tolist()
        return next((token for token in ids if token in self.tokenizer.special_ids), None)

    @cached_property
    def _closing(self) -> str:
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
        return self.render(exchange).partition(_PROBE)[2]

    def _turn(self, messages: Sequence[Message], turn: int, tools: Any) -> tuple[int, str]:
        """Where the assistant's part begins, and the conversation up to its end."""
        before, text = messages[:turn], self.render(messages[: turn + 1], tools)
        prompt = self.render(before, tools, reply=True) if before else ""
        if not before or prompt == self.render(before, tools):  # The template offers no opening for a reply.
            prompt = self.render([*before, {"role": "assistant", "content": _PROBE}], tools).partition(
                _PROBE
            )[0]
        if self.end_of_turn is not None:
            after = self._closing.partition(self.tokenizer.token(self.end_of_turn))[2]
            text = text.removesuffix(after)
        return _shared(code_points(prompt), code_points(text)), text


def mark(encode: Callable[[list[str]], list[Ids]], text: str, spans: Sequence[tuple[int, int]]) -> Marked:
    """Tokenises the text as a whole, as it will be in use. A token that crosses into a span belongs to it."""
    ids, *parts = encode([text, *(text[:edge] for span in spans for edge in span)])
    trained = np.zeros(len(ids), bool)
    for before, through in zip(parts[::2], parts[1::2], strict=True):
        trained[_shared(before, ids) : len(through)] = True
    return ids, trained


def _shared(a: Ids, b: Ids) -> int:
    """The length of their common beginning."""
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())


def checked_messages(value: Any, field: str) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise ValueError(f'{field!r} must be a list such as [{{"role": "user", "content": "..."}}].')
    messages = []
    for number, message in enumerate(value, 1):
        where, role, content = f"message {number} of {field!r}", message.get("role"), message.get("content")
        if role not in ROLES:
            raise ValueError(f"{where} has the unknown role {role!r:.40}. Use one of {', '.join(ROLES)}.")
        if isinstance(content, list) and all(
            isinstance(p, dict) and p.get("type") == "text" for p in content
        ):
            content = "".join(str(part.get("text") or "") for part in content)
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise ValueError(f"{where} has no text. Put a string in its `content`.")
        # Parquet gives every message every key, and templates ask whether a key is there.
        messages.append(
            {key: item for key, item in message.items() if item is not None} | {"content": content or ""}
        )
    return messages


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """Every token that ends a text or a reply."""
    stated = tokenizer.settings.get("generation", {}).get("eos_token_id")
    ids = [tokenizer.eos_id, *(stated if isinstance(stated, list) else [stated])]
    if template := tokenizer.settings.get("chat_template"):
        with contextlib.suppress(ValueError, InputError):  # It then cannot have been trained with either.
            ids.append(Chat(tokenizer, template).end_of_turn)
    return [each for each in dict.fromkeys(ids) if each is not None]
