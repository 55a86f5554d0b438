from typing import Self

from pydantic import field_validator, model_validator

from ..common.plugins import check_choice
from .section import DERIVED, Count, Fraction, NonNegative, Positive, Section, Size, Text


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
    warmup_steps: Count = 100
    """Steps over which the rate climbs from 0."""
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

    @field_validator("name")
    @classmethod
    def _known_optimizer(cls, name: str) -> str:
        return check_choice(name, ("adamw", "adafactor", "muon", "sgd"))

    @field_validator("schedule")
    @classmethod
    def _known_schedule(cls, name: str) -> str:
        return check_choice(name, ("cosine", "linear", "constant", "wsd"))

    @model_validator(mode="after")
    def _derive(self) -> Self:
        self._default("min_lr", lambda: self.lr / 10)
        return self
