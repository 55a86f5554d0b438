"""What all sections of the schema share."""

import contextlib
import json
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    """The string under a field is its documentation; docs/config.md is generated from it."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    def _default(self, key: str, derive: Callable[[], Any]) -> None:
        """Fills a key left null from other keys. For validators, before anyone sees the frozen section."""
        if getattr(self, key) is None:
            object.__setattr__(self, key, derive())


def _exponent_notation(value: Any) -> Any:
    if isinstance(value, str) and "e" in value.lower():
        with contextlib.suppress(ValueError):
            return float(value)
    return value


Count = Annotated[int, Field(ge=0), BeforeValidator(_exponent_notation)]
Size = Annotated[int, Field(ge=1), BeforeValidator(_exponent_notation)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]


def typed(value: Any) -> Any:
    """A config's scalars are text until a schema types them, and a user's options have none."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [typed(item) for item in value]
    with contextlib.suppress(ValueError, TypeError):
        return json.loads(value)
    return value


Options = Annotated[dict[str, Any], BeforeValidator(typed)]

# The default of a key that a validator fills in, so that its type need not admit None.
DERIVED: Any = None
