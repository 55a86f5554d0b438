"""Keeps a released name working beside its better one."""

import functools
import operator
from collections.abc import Callable
from typing import Any


def renamed_fields[T: type](**new_names: str) -> Callable[[T], T]:
    """For a dataclass: each old name reads its field, and sets it in the constructor and `dataclasses.replace`."""

    def decorate(cls: T) -> T:
        init = cls.__init__

        @functools.wraps(init)
        def __init__(self: Any, *args: Any, **fields: Any) -> None:
            renamed = {new: fields.pop(old) for old, new in new_names.items() if old in fields}
            init(self, *args, **fields | renamed)

        cls.__init__ = __init__
        for old, new in new_names.items():
            setattr(cls, old, property(operator.attrgetter(new)))
        return cls

    return decorate
