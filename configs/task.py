from typing import Annotated, Literal

from pydantic import Field, field_validator

from ..common.plugins import check_choice
from .section import DERIVED, Options, Positive, Section, Text

TASK_NAMES = ("pretrain", "sft", "dpo", "mlm", "classify")


class TaskConfig(Section):
    """What the model learns. [Fine-tuning](fine-tuning.md) has each task's records."""

    name: Text = DERIVED
    """`pretrain`, `sft`, `dpo`, `mlm`, `classify`, or `module:Class` for your own. Defaults to `pretrain` for a
    decoder, to `classify` for a model with labels or images, and else to `mlm`."""
    beta: Positive = 0.1
    """For `dpo`: how strongly the model is held to its reference."""
    mask_rate: Annotated[float, Field(gt=0, le=1)] = 0.15
    """For `mlm`: the share of tokens to predict."""
    augment: tuple[Literal["flip", "shift"], ...] = ()
    """For images: mirror half of them, and move each by up to an eighth of its side."""
    options: Options = Field(default={})
    """For your own task to read."""

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        return check_choice(name, TASK_NAMES)
