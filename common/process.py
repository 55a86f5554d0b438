"""Changes to the whole process. A library call undoes them as it returns, and the command line keeps them."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

_undo: ContextVar[ExitStack | None] = ContextVar("undo", default=None)


@contextmanager
def library_call() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_undo.reset, _undo.set(stack))
        yield


def in_library_call() -> bool:
    return _undo.get() is not None


def on_return(undo: Callable[..., object], *args: Any) -> None:
    if stack := _undo.get():
        stack.callback(undo, *args)


def set_environment(values: Mapping[str, str]) -> None:
    for name, value in values.items():
        if name in os.environ:
            on_return(os.environ.update, {name: os.environ[name]})
        else:
            on_return(os.environ.pop, name, None)
        os.environ[name] = value


def default_environment(values: Mapping[str, str]) -> None:
    set_environment({name: value for name, value in values.items() if name not in os.environ})
