"""What a checkpoint says about itself in `meshrun.json`. Reading it needs no JAX."""

from dataclasses import dataclass
from typing import Any

from ...configs import InputError, RunConfig
from ...configs.data import DataConfig
from ...configs.loading import config_from
from ...configs.paths import Path
from ...corpus import Corpus
from ...journal import RunFolder, find_checkpoint

FORMAT = 1


@dataclass(frozen=True)
class Saved:
    folder: RunFolder
    step: int
    config: RunConfig
    past_data: dict[str, Any]
    checksums: dict[str, int]
    useful_seconds: float
    """What the steps that led here took."""

    @property
    def path(self) -> Path:
        return self.folder.checkpoint_path(self.step)


def make_record(config: RunConfig, corpus: Corpus, step: int) -> dict[str, Any]:
    return {"format": FORMAT, "config": config.to_dict(), "past_data": past_data(config.data, corpus, step)}


def load_saved(folder: RunFolder, step: int) -> Saved:
    record = folder.checkpoint_record(step)
    if record.get("format") != FORMAT:
        raise InputError(
            f"{folder.checkpoint_path(step)} has format {record.get('format')}, but this meshrun reads "
            f"{FORMAT}. Upgrade meshrun."
        )
    return Saved(
        folder,
        step,
        config_from(record["config"]),
        record["past_data"],
        record["checksums"],
        record["useful_seconds"],
    )


def find_saved(name: str) -> Saved:
    return load_saved(*find_checkpoint(name))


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
