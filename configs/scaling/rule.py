"""From a reference run and a depth to the keys that a config leaves out."""

import contextlib
import math
from typing import Any

import yaml

from ...common.errors import InputError
from ...common.paths import as_path, is_remote
from ...common.run_files import CONFIG
from ..data import DataConfig
from ..run import AMOUNTS, LENGTHS, RunSection, quantity_in
from .reference import Scaling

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


def scaled(reference: Scaling, tree: Tree) -> Tree:
    """With the keys that the tree does not state. What it states wrongly is left for the schema to explain."""
    sections = [tree.get(name) or {} for name in ("model", "run", "data", "optimizer")]
    if not all(isinstance(section, dict) for section in sections):
        return tree
    model, run, data, optimizer = sections
    model = _filled(model, _shape(reference, model))
    deeper = (_number(model["layers"]) or 1) / reference.layers
    wider = (_number(model["d_model"]) or 1) / reference.d_model
    tokens = max(round(reference.budget * reference.tokens * deeper * wider**2), 1)
    if not (lengths := [f"run.{name}" for name in LENGTHS if run.get(name) is not None]):
        run = run | {"tokens": tokens}
    elif reference.budget != 1:
        raise InputError(f"scaling.budget and {lengths[0]} set the same length. Keep one.")
    tokens = round(quantity_in(str(run.get("tokens")), AMOUNTS) or tokens)

    seq_len = _number(data.get("seq_len")) or DataConfig.model_fields["seq_len"].default
    steps = _number(optimizer.get("decay_steps")) or (
        None if run.get("tokens") else _number(run.get("steps"))
    )
    rows = _rows(reference, tokens, steps, seq_len)
    if begun := _begun(
        run, model
    ):  # An extended run keeps the schedule of its first start, and so its batch.
        first_steps, first_rows = begun
        rows = _rows_of_begun(reference, first_steps, first_rows, seq_len)
        steps = _number(optimizer.get("decay_steps")) or first_steps
    data = _filled(data, {"batch_size": rows})

    step_tokens = _largest(data["batch_size"]) * seq_len
    longer = (steps or math.ceil(tokens / step_tokens)) * step_tokens / reference.tokens
    lr = (
        reference.lr
        * math.sqrt(step_tokens / _step_tokens(reference, seq_len))
        * longer**reference.lr_exponent
    )
    optimizer = _filled(optimizer, {"lr": float(f"{lr:.3g}")})
    if reference.min_lr is not None:
        floor = (_number(optimizer["lr"]) or 0) * reference.min_lr / reference.lr
        optimizer = _filled(optimizer, {"min_lr": float(f"{floor:.3g}")})
    return tree | {"model": model, "run": run, "data": data, "optimizer": optimizer}


def _shape(reference: Scaling, model: Tree) -> Tree:
    deeper = (_number(model.get("layers")) or reference.layers) / reference.layers
    head_dim = _number(model.get("head_dim")) or reference.head_dim
    per_head = _nearest(reference.d_model / reference.heads * head_dim / reference.head_dim)
    width = _number(model.get("d_model")) or per_head * _nearest(reference.d_model * deeper / per_head)
    heads = int(_number(model.get("heads")) or _nearest(width / per_head))
    shape = {"layers": reference.layers, "d_model": int(width), "heads": heads}
    if per_head != head_dim or (width % per_head and not model.get("heads")):
        shape["head_dim"] = reference.head_dim
    if reference.kv_heads:
        wanted = heads * reference.kv_heads / reference.heads
        divisors = (n for n in range(1, min(heads, 1024) + 1) if heads % n == 0)
        shape["kv_heads"] = min(divisors, key=lambda n: abs(math.log(n / wanted)))
    if reference.mlp_dim:
        shape["mlp_dim"] = _nearest(reference.mlp_dim * width / reference.d_model)
    return shape


def _step_tokens(reference: Scaling, seq_len: float) -> float:
    return reference.batch_size * (reference.seq_len or seq_len)


def _rows(reference: Scaling, tokens: float, steps: float | None, seq_len: float) -> int:
    step_tokens, power = _step_tokens(reference, seq_len), reference.batch_exponent
    if steps:  # The tokens then depend on the batch in turn.
        tokens = reference.tokens * (steps * step_tokens / reference.tokens) ** (1 / (1 - power))
    wanted = step_tokens * (tokens / reference.tokens) ** power / seq_len
    if reference.batch_multiple:
        return reference.batch_multiple * _nearest(wanted / reference.batch_multiple)
    # Every mesh that splits the reference's batch splits a doubled one.
    rows = reference.batch_size
    while rows * math.sqrt(2) < wanted:
        rows *= 2
    while rows > wanted * math.sqrt(2) and rows % 2 == 0 and rows >= 2 * _FEWEST_ROWS:
        rows //= 2
    return rows


def _rows_of_begun(reference: Scaling, steps: int, rows: int, seq_len: float) -> int:
    """Its own, if the rule gives that for a length that comes to those steps."""
    given = [_rows(reference, n * rows * seq_len, None, seq_len) for n in (steps - 1, steps)]
    given.append(_rows(reference, 0, steps, seq_len))
    return rows if min(given) <= rows <= max(given) else given[-1]


def _begun(run: Tree, model: Tree) -> tuple[int, int] | None:
    """The schedule's length and the batch of a local run that will resume. Loading a config opens no bucket."""
    folder = str(run.get("dir") or RunSection.model_fields["dir"].default)
    with contextlib.suppress(OSError, ValueError, yaml.YAMLError, LookupError, TypeError):
        if not is_remote(folder) and any(as_path(folder).glob("checkpoints/*/meshrun.json")):
            stored = yaml.safe_load((as_path(folder) / CONFIG).read_bytes())
            if all(stored["model"][key] == _number(model[key]) for key in ("layers", "d_model")):
                return int(stored["optimizer"]["decay_steps"]), int(_largest(stored["data"]["batch_size"]))
    return None


def _filled(section: Tree, derived: Tree) -> Tree:
    return section | {key: value for key, value in derived.items() if section.get(key) is None}


def _largest(batch_size: Any) -> float:
    """Of a batch that may rise on a schedule."""
    sizes = batch_size.values() if isinstance(batch_size, dict) else [batch_size]
    return max((_number(size) or 1 for size in sizes), default=1)


def _number(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError):
        return float(value) if 0 < float(value) < 1e20 else None
    return None


def _nearest(count: float) -> int:
    return max(math.floor(count + 0.5), 1)
