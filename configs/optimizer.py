import contextlib
import math
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from ..common.plugins import check_choice, is_plugin_name
from .section import DERIVED, Count, Fraction, NonNegative, Positive, Section, Size, Text


def _steps_or_share(value: Any) -> int | float | None:
    text = str(value)
    with contextlib.suppress(ArithmeticError):
        number = Decimal(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 < number < 1:
            return float(number)
        if 0 <= number < (1 if text.endswith("%") else 2**31) and number == int(number):
            return int(number)
    return None


class WeightGroup(Section):
    """An item of `optimizer.groups`."""

    match: Text = "*"
    """A glob over the [names of weights](optimising.md#groups-of-weights), such as `*embedding*`."""
    layers: tuple[Count, ...] = ()
    """Only the weights of these layers, counted from 0."""
    lr_scale: NonNegative = 1.0
    """Its learning rate, as a multiple of the schedule's."""
    weight_decay: NonNegative | None = None
    """In place of `optimizer.weight_decay`, and for vectors too."""
    frozen: bool = False
    """Its weights stay as they are, and their gradients don't count for `clip_norm`."""

    @model_validator(mode="after")
    def _frozen_or_trained(self) -> Self:
        if self.frozen and (self.lr_scale != 1 or self.weight_decay):
            raise ValueError(f"the group {self.match} is frozen, so it has no rate or decay. Leave those out")
        return self


class OptimizerConfig(Section):
    """The update rule and its learning rate."""

    name: Text = "adamw"
    """`adamw`, `adafactor`, `muon`, `sgd`, or `module:name` for [your own](extending.md#an-optimiser).
    `muon` leaves embeddings, the head and vectors to AdamW, and scales its updates to suit the same
    `lr`. `adafactor`'s rate is relative to each weight's size, so it wants about ten times more."""
    lr: NonNegative = 1e-3
    """Peak learning rate."""
    min_lr: NonNegative = DERIVED
    """Where the decay ends; a value above `lr` counts as `lr`. Defaults to a tenth of `lr`."""
    schedule: Text = "cosine"
    """What follows the warm-up: `cosine`, `linear`, `constant` or `wsd`; or `module:name` for a whole schedule of
    [your own](extending.md#a-schedule). `wsd` (warm-up, stable, decay) holds `lr`, then falls in a straight line."""
    warmup_steps: int | float = 100
    """Steps over which the rate climbs from 0; or a share of `decay_steps`, such as `0.05` or `5%`, which becomes
    steps at the first start. A share may also be given as `warmup`."""
    decay_steps: Size | None = None
    """The step at which the rate reaches `min_lr` and stays. Defaults to `run.steps` at the first start,
    so extending a run doesn't rewrite its schedule."""
    cooldown: Fraction = 0.2
    """For `wsd`: the share of `decay_steps` spent falling."""
    weight_decay: NonNegative = 0.1
    """Decoupled, multiplied by the learning rate, on matrices only."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """Adam's decay rates. `sgd` takes the first as its momentum."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    clip_norm: NonNegative | None = 1.0
    """Largest global norm of the gradient; null or 0 for no clipping."""
    groups: tuple[WeightGroup, ...] = ()
    """Weights with a rate or decay of their own, or frozen. The first group that matches a weight has it."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The decay of a [moving average](optimising.md#an-average-of-the-weights) of the weights, such as 0.999."""

    @field_validator("name")
    @classmethod
    def _known_optimizer(cls, name: str) -> str:
        return check_choice(name, ("adamw", "adafactor", "muon", "sgd"))

    @field_validator("schedule")
    @classmethod
    def _known_schedule(cls, name: str) -> str:
        return check_choice(name, ("cosine", "linear", "constant", "wsd"))

    @model_validator(mode="before")
    @classmethod
    def _warmup_is_a_share(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or "warmup" not in keys:
            return keys
        keys = dict(keys)
        if (given := keys.pop("warmup")) is None:
            return keys
        if (share := _steps_or_share(given)) is None or share >= 1:
            raise ValueError(
                f"optimizer.warmup={given} is not a share below 1, such as 0.05 or 5%. "
                "Did you mean optimizer.warmup_steps?"
            )
        return keys | {"warmup_steps": share}

    @field_validator("warmup_steps", mode="before")
    @classmethod
    def _warmup(cls, value: Any) -> int | float:
        if (warmup := _steps_or_share(value)) is None:
            raise ValueError(
                f"{value!r} is neither a number of steps, such as 100, nor a share below 1, such as 0.05 or 5%"
            )
        return warmup

    @model_validator(mode="after")
    def _derive(self) -> Self:
        self._default("min_lr", lambda: self.lr / 10)
        if is_plugin_name(self.name) and any(group.weight_decay is not None for group in self.groups):
            raise ValueError(
                f"optimizer.name={self.name} decides the weight decay itself. Leave it out of optimizer.groups"
            )
        return self

    def over(self, steps: int) -> Self:
        """With its lengths in steps, for a run that is so long at its first start."""
        end, warmup = self.decay_steps or steps, self.warmup_steps
        # As floats, 7% of 100 steps would round up to 8.
        warmup = math.ceil(Decimal(str(warmup)) * end) if warmup < 1 else warmup
        return self.model_copy(update={"decay_steps": end, "warmup_steps": warmup})
