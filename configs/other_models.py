"""The shapes of a run's frozen models, such as a teacher."""

from typing import Any

from ..common.errors import InputError
from .families import family_of
from .hub.files import read_json
from .hub.init_from import KEY, run_behind
from .loading import config_from
from .model import ModelConfig
from .schema import RunConfig


def source_shape(name: str, source: str) -> ModelConfig:
    try:
        return config_from({"model": {"init_from": source}}).model.model_copy(update={"init_from": source})
    except InputError as error:  # The user wrote no such key.
        raise InputError(f"The {name}: {str(error).removeprefix(f'{KEY}: ')}") from None


def recorded_shape(keys: dict[str, Any]) -> ModelConfig:
    return family_of(keys).model_validate(keys)


def teacher_shape(config: RunConfig) -> ModelConfig | None:
    """For estimates. It is on record in a run that has begun, which needs the source no more."""
    if not (source := config.task.teacher):
        return None
    for run in (run_behind(name) for name in (config.run.dir, config.run.branch_from) if name):
        record = read_json(run / "frozen/meshrun.json", "run.dir") if run else {}
        if (keys := record.get("models", {}).get("teacher", {}).get("model", {})).get("init_from") == source:
            return recorded_shape(keys)
    return source_shape("teacher", source)
