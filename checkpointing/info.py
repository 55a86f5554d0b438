"""What a checkpoint says about itself in `meshrun.json`. Reading it needs no JAX."""

from dataclasses import dataclass
from typing import Any, Literal

from ..common.errors import InputError
from ..common.paths import Path
from ..configs import RunConfig
from ..configs.data import DataConfig
from ..configs.loading import stored_config
from ..corpus import Corpus
from ..journal import RunFolder, find_checkpoint

FORMAT = 1
# What the saved arrays and the data position depend on, besides the model.
_FIXED_KEYS = ("optimizer.name", "task.name", "run.seed", "data.seq_len", "task.samples", "task.learns_from")
_LENGTH_KEYS = ("data.seq_len", "model.rope_theta", "model.local_rope_theta", "model.rope_scaling")


@dataclass(frozen=True)
class CheckpointInfo:
    folder: RunFolder
    step: int
    config: RunConfig
    past_data: dict[str, Any]
    checksums: dict[str, int]
    useful_seconds: float
    """What the steps that led here took."""
    provenance: dict[str, str]
    """Digests of the weights that the run began with, and of the user's code. Older checkpoints have none."""
    weights: Literal["params", "ema"] = "params"
    """The part of the state that is opened as the model. It is the reader's choice, and is not stored."""

    @property
    def path(self) -> Path:
        return self.folder.checkpoint_path(self.step)

    def to_record(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "config": self.config.to_dict(),
            "past_data": self.past_data,
            "checksums": self.checksums,
            "useful_seconds": self.useful_seconds,
            "provenance": self.provenance,
        }


def load_info(folder: RunFolder, step: int) -> CheckpointInfo:
    record = folder.checkpoint_record(step)
    if record.get("format") != FORMAT:
        raise InputError(
            f"{folder.checkpoint_path(step)} has format {record.get('format')}, but this meshrun reads "
            f"{FORMAT}. Upgrade meshrun."
        )
    return CheckpointInfo(
        folder,
        step,
        stored_config(record["config"]),
        record["past_data"],
        record["checksums"],
        record["useful_seconds"],
        record.get("provenance", {}),
    )


def find_info(name: str) -> CheckpointInfo:
    return load_info(*find_checkpoint(name))


def past_data(data: DataConfig, corpus: Corpus, steps: int) -> dict[str, Any]:
    """What decided the first `steps` batches, and nothing else: no path, and no source that is yet to start."""
    weights = {
        str(start): {str(i): round(weight / sum(phase), 12) for i, weight in enumerate(phase) if weight}
        for start, phase in data.phases()
        if start < steps
    }
    used = set().union(*weights.values())
    digests = {str(i): tokens.digest for i, tokens in enumerate(corpus.train.values()) if str(i) in used}
    return {"weights": weights, "digests": digests, "skips": [*map(list, data.skipped_until(steps))]}


def candidate_steps(folder: RunFolder) -> list[int]:
    """The checkpoints that are there, newest first, and before them those that should be."""
    kept = folder.checkpoint_steps()
    lost = [save["step"] for save in folder.standing_saves()[-1:] if save["step"] > max(kept, default=-1)]
    return lost + kept[::-1]


def none_is_intact(folder: RunFolder, damage: dict[int, str]) -> InputError:
    causes = "; ".join(f"step {step}: {cause}" for step, cause in list(damage.items())[:3])
    return InputError(
        f"No checkpoint in {folder.path} is intact ({causes}). Restore one from a copy, "
        "or start a new run with another run.dir."
    )


def branch_keys(config: RunConfig) -> tuple[str, ...]:
    """Those of the fixed keys that a branch may change, as no array's shape depends on them."""
    return _LENGTH_KEYS if config.model.longest_row else (*_LENGTH_KEYS, "model.max_positions")


def fixed_keys(config: RunConfig) -> dict[str, Any]:
    """Those that cannot change at a resume."""
    keys = config.to_keys()
    del keys["model.init_from"]  # It may move, or go: its digest is compared instead.
    fixed = {key: value for key, value in keys.items() if key.startswith("model.") or key in _FIXED_KEYS}
    # Without adapters, a reference is a copy that is stored as the run begins.
    return fixed | (
        {"task.beta > 0": config.task.beta > 0} if config.task.rewards and not config.model.lora else {}
    )
