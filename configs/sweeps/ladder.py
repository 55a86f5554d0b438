"""Sizes of one config, each trained for several lengths: the points that a scaling law is fitted to."""

from typing import Any

from ...common.errors import InputError
from ..data import SYNTHETIC
from ..loading import config_from, overridden
from ..run import LENGTHS
from ..scaling import Tree

# With one length for each size, a fit could not tell what the parameters do from what the tokens do.
BUDGETS = [0.5, 1, 2]

type Axes = dict[str, list[Any]]


def as_ladder(tree: Tree, axes: Axes) -> tuple[Tree, Axes, list[str]]:
    """The config with a `scaling` section, the axes with one of lengths, and notes of what has changed."""
    if _stated(tree, "model", "init_from") or _stated(tree, "run", "branch_from"):
        raise InputError(
            "A ladder's runs start from random weights. Leave out model.init_from and run.branch_from."
        )
    if not _stated(tree, "data", "eval"):
        raise InputError("A ladder compares held-out losses. Set data.eval, such as data.eval=0.01.")
    if _stated(tree, "optimizer", "decay_steps"):
        raise InputError("A ladder's runs each decay to their own end. Set optimizer.decay_steps=null.")
    notes = []
    rule = tree.get("scaling") or {}
    if isinstance(rule, dict) and "layers" not in rule:  # It may still set the rule's exponents or rounding.
        tree = overridden(
            as_reference(tree | {"scaling": None}), {f"scaling.{k}": v for k, v in rule.items()}
        )
        notes.append(f"The config is the ladder's reference, at model.layers={tree['scaling']['layers']}.")
    if not axes.keys() & {"scaling.budget", *(f"run.{name}" for name in LENGTHS)}:
        if length := next((name for name in LENGTHS if _stated(tree, "run", name)), None):
            raise InputError(
                f"run.{length} would give all the ladder's runs one length. Set scaling.tokens in its place, "
                "or list several: --over 'run.tokens=[10M, 20M, 40M]'."
            )
        axes = axes | {"scaling.budget": BUDGETS}
    if _stated(tree, "eval", "batches") or tree["data"]["eval"] == SYNTHETIC:
        config = config_from(tree)  # Both count batches, which differ between the rungs.
        tokens = config.eval_tokens or config.data.tokens_per_step
        tree = overridden(tree, {"eval.batches": None, "eval.tokens": tokens})
        notes.append(f"Every run is evaluated on eval.tokens={tokens}, whatever its batch.")
    return tree, axes, notes


def as_reference(tree: Tree) -> Tree:
    config = config_from(tree)
    model, data, optimizer, steps = config.model, config.data, config.optimizer, config.run.steps
    if config.run.epochs or not isinstance(data.batch_size, int):
        raise InputError(
            "A ladder scales a number of tokens and one batch size. Set run.tokens or run.steps, and "
            "data.batch_size to a number."
        )
    reference = {
        **{key: getattr(model, key) for key in ("layers", "d_model", "head_dim", "heads")},
        **{key: getattr(model, key) for key in ("kv_heads", "mlp_dim") if _stated(tree, "model", key)},
        "tokens": steps * data.batch_size * data.seq_len,
        "batch_size": data.batch_size,
        "seq_len": data.seq_len,
        "lr": optimizer.lr,
        **({"min_lr": optimizer.min_lr} if _stated(tree, "optimizer", "min_lr") else {}),
    }
    warmup = optimizer.warmup_steps
    if warmup >= steps:
        raise InputError(
            f"The warm-up of {warmup:,} steps takes all of the run's {steps:,}. Set optimizer.warmup_steps=5%."
        )
    # As a later layer, the section replaces the keys that it decides.
    return overridden(
        tree, {"scaling": reference, "optimizer.warmup_steps": warmup / steps if warmup >= 1 else warmup}
    )


def _stated(tree: Tree, section: str, key: str) -> bool:
    return isinstance(keys := tree.get(section), dict) and keys.get(key) is not None
