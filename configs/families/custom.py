from pydantic import Field

from ..section import Options
from .classifier import ImageConfig


class CustomConfig(ImageConfig):
    """A user's own model that subclasses no family. It may read any of the common keys;
    with an `image_size` it classifies images."""

    options: Options = Field(default={})
    """Keyword arguments for the class."""

    @property
    def fixed_length(self) -> int | None:
        return 1 if self.image_size else None

    @property
    def tasks(self) -> tuple[str, ...]:
        return (
            ("classify",)
            if self.image_size
            else ("pretrain", "sft", "dpo", "grpo", "distill", "mlm", "classify")
        )

    @property
    def outer_vectors(self) -> int:
        return 0
