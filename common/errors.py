"""The two ways in which meshrun fails on purpose, and the exit statuses that go with them."""

import contextlib
from collections.abc import Iterator
from enum import IntEnum


class Exit(IntEnum):
    FINISHED = 0
    FAILED = 1
    BAD_INPUT = 2
    START_AGAIN = 75


class Explained(Exception):
    def _render_traceback_(self) -> list[str]:
        """A notebook shows this in place of the traceback."""
        return [f"{type(self).__name__}: {self}"]


class InputError(Explained, ValueError):
    """The user's input is at fault. The message names the cause and the way out; retrying is useless."""


class RunError(Explained, RuntimeError):
    """The run cannot go on, for a reason that the message explains better than a traceback would."""


class Diverged(RunError):
    """Another start would only do the same again."""


class OutOfMemory(InputError):
    """The config does not fit on the devices."""


def reason_of(error: Exception) -> str:
    """On one line, and without the number and path that an OSError adds."""
    return getattr(error, "strerror", None) or " ".join(str(error).split())


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The errors of gcsfs and google-auth share no narrower base.
        raise InputError(
            f"Cannot read {path} ({reason_of(error)}). Check its files, and that you may read them."
        ) from error
