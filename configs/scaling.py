"""The `scaling` section: a rule that derives a run's width, length, batch and rate from its depth."""

import contextlib
import math
from typing import Annotated, Any, Self

import yaml
from pydantic import Field, field_validator, model_validator

from ..common.errors import InputError
from ..common.paths import as_path, is_remote
from ..common.run_files import CONFIG
from .data import DataConfig
from .run import AMOUNTS, LENGTHS, RunSection, quantity_in
from .section import DERIVED, NonNegative, Positive, Section, Size

type Tree = dict[str, Any]

# Each key of the section, and those that it decides.
DECIDES = {
    "d_model": ("model", ("d_model", "heads", "kv_heads", "head_dim", "mlp_dim")),
    "tokens": ("run", LENGTHS),
    "budget": ("run", LENGTHS),
    "batch_size": ("data", ("batch_size",)),
    "lr": ("optimizer", ("lr",)),
    "min_lr": ("optimizer", ("min_lr",)),
}
_FEWEST_ROWS = 8  # One for each chip of a usual host.


class Scaling(Section):
    """Optional: a tuned run, from which the keys that a config leaves out [follow](sweeps.md#scaling-from-the-depth)
    `model.layers`. Loading consumes it, so a run's own `config.yaml` has the derived keys in its place."""

    layers: Size
    """Its depth, and the default of `model.layers`."""
    d_model: Size
    """Its width, which grows with the depth, in whole heads."""
    head_dim: Size
    """The width of a head, at every size."""
    heads: Size = DERIVED
    """Defaults to `d_model / head_dim`."""
    kv_heads: Size | None = None
    """They keep their share of the heads; null leaves them to the family."""
    mlp_dim: Size | None = None
    """It grows with the width; null leaves it to the family."""
    tokens: int
    """Its length, such as `300M`, which grows as layers x width²."""
    budget: Positive = 1.0
    """Trains for this multiple of the rule's tokens."""
    batch_size: Size
    """Its rows in a step."""
    seq_len: Size | None = None
    """Its tokens in a row. Defaults to `data.seq_len`."""
    batch_exponent: Annotated[float, Field(ge=0, lt=1)] = 0.383
    """The tokens in a step grow as the run's tokens to this power."""
    batch_multiple: Size | None = None
    """Rounds the batch to a multiple of this. With null it doubles or halves, but not to under 8 rows."""
    lr: Positive
    """Its peak learning rate."""
    min_lr: NonNegative | None = None
    """It keeps its share of `lr`; null leaves it to `optimizer`."""
    lr_exponent: Annotated[float, Field(ge=-1, le=1)] = -0.3
    """The rate goes as the square root of the tokens in a step, times the run's tokens to this power."""

    @field_validator("tokens", mode="before")
    @classmethod
    def _amount(cls, value: Any) -> int:
        if not (amount := quantity_in(str(value), AMOUNTS)):
            raise ValueError(f"{value!r} is not a number of tokens, such as 300M")
        return round(amount)

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        self._default("heads", lambda: max(self.d_model // self.head_dim, 1))
        if self.d_model % self.heads or (
            "heads" not in self.model_fields_set and self.d_model % self.head_dim
        ):
            raise ValueError(
                f"scaling.d_model={self.d_model} is no whole number of heads. Change it, or scaling.head_dim"
            )
        return self

    def applied(self, tree: Tree) -> Tree:
        """With the keys that the tree does not state. What it states wrongly is left for the schema to explain."""
        sections = [tree.get(name) or {} for name in ("model", "run", "data", "optimizer")]
        if not all(isinstance(section, dict) for section in sections):
            return tree
        model, run, data, optimizer = sections
        model = _filled(model, self._shape(model))
        layers, width = _number(model["layers"]) or 1, _number(model["d_model"]) or 1
        tokens = self.budget * self.tokens * (layers / self.layers) * (width / self.d_model) ** 2
        if not (lengths := [f"run.{name}" for name in LENGTHS if run.get(name) is not None]):
            run = run | {"tokens": max(round(tokens), 1)}
        elif self.budget != 1:
            raise InputError(f"scaling.budget and {lengths[0]} set the same length. Keep one.")
        tokens = round(quantity_in(str(run.get("tokens")), AMOUNTS) or tokens) or 1

        # An extended run keeps its batch and its schedule, so the length that counts is that of its first start.
        begun = _begun(run)
        steps = _number(optimizer.get("decay_steps") or begun.get("decay_steps"))
        steps = steps or (None if run.get("tokens") else _number(run.get("steps")))
        seq_len = _number(data.get("seq_len")) or DataConfig.model_fields["seq_len"].default
        data = _filled(data, {"batch_size": begun.get("batch_size") or self._rows(tokens, steps, seq_len)})
        step_tokens = _last_size(data["batch_size"]) * seq_len
        tokens = (steps or math.ceil(tokens / step_tokens)) * step_tokens
        growth = (
            math.sqrt(step_tokens / self._step_tokens(seq_len)) * (tokens / self.tokens) ** self.lr_exponent
        )
        optimizer = _filled(optimizer, {"lr": float(f"{self.lr * growth:.3g}")})
        if self.min_lr is not None:
            floor = (_number(optimizer["lr"]) or 0) * self.min_lr / self.lr
            optimizer = _filled(optimizer, {"min_lr": float(f"{floor:.3g}")})
        return tree | {"model": model, "run": run, "data": data, "optimizer": optimizer}

    def _shape(self, model: Tree) -> Tree:
        layers, head_dim = _number(model.get("layers")) or self.layers, _number(model.get("head_dim"))
        per_head = max(self.d_model // self.heads * int(head_dim or self.head_dim) // self.head_dim, 1)
        width = _number(model.get("d_model")) or per_head * _nearest(
            self.d_model * layers / self.layers / per_head
        )
        heads = int(_number(model.get("heads")) or _nearest(width / per_head))
        shape = {"layers": self.layers, "d_model": int(width), "heads": heads}
        if self.heads * self.head_dim != self.d_model or (width % per_head and not model.get("heads")):
            shape["head_dim"] = self.head_dim
        if self.kv_heads:
            wanted = heads * self.kv_heads / self.heads
            divisors = (n for n in range(1, min(heads, 1024) + 1) if heads % n == 0)
            shape["kv_heads"] = min(divisors, key=lambda n: abs(math.log(n / wanted)))
        if self.mlp_dim:
            shape["mlp_dim"] = _nearest(self.mlp_dim * width / self.d_model)
        return shape

    def _step_tokens(self, seq_len: float) -> float:
        return self.batch_size * (self.seq_len or seq_len)

    def _rows(self, tokens: float, steps: float | None, seq_len: float) -> int:
        step_tokens, power = self._step_tokens(seq_len), self.batch_exponent
        if steps:  # The tokens then depend on the batch in turn.
            tokens = self.tokens * (steps * step_tokens / self.tokens) ** (1 / (1 - power))
        wanted = step_tokens * (tokens / self.tokens) ** power / seq_len
        if self.batch_multiple:
            return self.batch_multiple * _nearest(wanted / self.batch_multiple)
        # Every mesh that splits the reference's batch splits a doubled one.
        rows = self.batch_size
        while rows * math.sqrt(2) < wanted:
            rows *= 2
        while rows > wanted * math.sqrt(2) and rows % 2 == 0 and rows >= 2 * _FEWEST_ROWS:
            rows //= 2
        return rows


def _begun(run: Tree) -> Tree:
    """The batch and the schedule's length of a local run that will resume. Loading a config opens no bucket."""
    folder = str(run.get("dir") or RunSection.model_fields["dir"].default)
    with contextlib.suppress(OSError, ValueError, yaml.YAMLError, LookupError, TypeError):
        if not is_remote(folder) and any(as_path(folder).glob("checkpoints/*/meshrun.json")):
            stored = yaml.safe_load((as_path(folder) / CONFIG).read_bytes())
            return {
                "batch_size": stored["data"]["batch_size"],
                "decay_steps": stored["optimizer"]["decay_steps"],
            }
    return {}


def _filled(section: Tree, derived: Tree) -> Tree:
    return section | {key: value for key, value in derived.items() if section.get(key) is None}


def _last_size(batch_size: Any) -> float:
    """Of a batch that may rise on a schedule."""
    sizes = batch_size.values() if isinstance(batch_size, dict) else [batch_size]
    return max((_number(size) or 1 for size in sizes), default=1)


def _number(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError):
        return float(value) if 0 < float(value) < 1e20 else None
    return None


def _nearest(count: float) -> int:
    return max(math.floor(count + 0.5), 1)
