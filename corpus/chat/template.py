"""Renders as Transformers does. A template is somebody else's code, so it runs in Jinja's sandbox."""

import contextlib
import datetime
import functools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, NoReturn

from jinja2 import TemplateError, meta, nodes, pass_environment
from jinja2.filters import sync_do_sum
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...common.errors import InputError
from ...common.time_limit import OutOfTime, time_limit

type Message = dict[str, Any]

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
# Today's date would change the data from one resume to the next.
_DATE = datetime.date(2025, 1, 1)
TEMPLATE_SECONDS = 5
_LARGEST_RESULT = 1 << 20


class Refused(ValueError):
    """The template says that it takes no such conversation."""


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


@pass_environment
def _sum(environment: Any, items: Any, attribute: Any = None, start: Any = 0) -> Any:
    """An item at a time, where Python's own would join a million lists in one operation."""
    for item in items:
        start = sync_do_sum(environment, [item], attribute, start)
    return start


@contextlib.contextmanager
def _in_time() -> Iterator[None]:
    try:
        with time_limit(TEMPLATE_SECONDS):
            yield
    except OutOfTime:
        raise InputError(
            f"The chat template has not finished after {TEMPLATE_SECONDS} s. Set data.chat_template to another."
        ) from None


class Template:
    def __init__(self, source: str, settings: Mapping[str, Any]) -> None:
        """`settings` are the tokenizer's."""
        self.source = source
        jinja = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        jinja.filters["sum"] = _sum
        jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        tokens = {role: token for role, token in settings.items() if role.endswith("_token")}
        given = tokens | {"raise_exception": _refuse, "strftime_now": _DATE.strftime}
        # Transformers' marks around the assistant's text say nothing that we don't work out.
        source = re.sub(r"(\{%-?\s*)generation(\s*-?%})", r"\1if true\2", source)
        source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%})", r"\1endif\2", source)
        try:
            with _in_time():  # Jinja works out constants as it compiles.
                self._compiled = jinja.from_string(source, given | {"tools": None, "documents": None})
                tree = jinja.parse(source)
                free = meta.find_undeclared_variables(tree)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise InputError(
                f"The chat template is not valid Jinja ({error}). Set data.chat_template."
            ) from None
        self.tokens = {role: tokens[role] for role in sorted(free & tokens.keys())}
        self.variables = free - {*given, "messages", "tools", "add_generation_prompt"}
        """The names that a caller can set."""
        self.reads_tools = "tools" in free
        self.options = self.variables - _scratch(tree)
        """Those among them that the template's author meant to be set."""
        self._words = {each.attr for each in tree.find_all(nodes.Getattr)} | {
            each.value for each in tree.find_all(nodes.Const) if isinstance(each.value, str)
        }

    def mentions(self, word: str) -> bool:
        """As a key or a whole string, such as a message's field or a role."""
        return word in self._words

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], reply: bool = False) -> str:
        with _in_time():
            try:
                return self._compiled.render(variables, messages=messages, add_generation_prompt=reply)
            except Refused:
                raise
            except Exception as error:  # A template can raise anything.
                raise ValueError(f"the chat template fails on it ({error!s:.200}). Change either.") from None

    def attempt(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """For messages of our own making, which the template is free to refuse: the text is then empty."""
        try:
            return self.render(messages, variables)
        except InputError:
            raise
        except ValueError:
            return ""


def _scratch(tree: nodes.Template) -> set[str]:
    """The names that it assigns without asking whether they were given."""
    tested = {
        test.node.name
        for test in tree.find_all(nodes.Test)
        if test.name in ("defined", "undefined") and isinstance(test.node, nodes.Name)
    }
    defaulted = {
        each.node.name
        for each in tree.find_all(nodes.Filter)
        if each.name == "default" and isinstance(each.node, nodes.Name)
    }
    return {name.name for name in tree.find_all(nodes.Name) if name.ctx == "store"} - tested - defaulted


def _refuse(message: str) -> NoReturn:
    raise Refused(f"the chat template's objection {str(message)!r:.120}")
