"""What `eval`, `sample` and `export` take for a model. Opening it needs no JAX."""

import dataclasses
from collections.abc import Sequence

from ..checkpointing.info import CheckpointInfo, find_info
from ..common.errors import InputError
from ..common.plugins import refuse_code_in
from ..configs import RunConfig
from ..configs.data import SYNTHETIC
from ..configs.hub.init_from import KEY, run_behind
from ..configs.hub.source_files import source_tensors
from ..configs.loading import config_from
from ..corpus import Tokenizer, load_saved_tokenizer, load_tokenizer
from ..corpus.tokenizer.vocabulary import require_tokenizer


def open_model(
    name: str, overrides: Sequence[str] = (), ema: bool = False
) -> tuple[CheckpointInfo | None, RunConfig, Tokenizer]:
    """A Hugging Face model has no checkpoint: it is the config's `model.init_from`."""
    if not run_behind(name):
        if ema:
            raise InputError(f"{name} is no run, so it has no average of its weights. Leave out --ema.")
        try:
            config = config_from({"model": {"init_from": name}}, overrides)
        except InputError as error:  # The user wrote no such key.
            raise InputError(str(error).removeprefix(f"{KEY}: ")) from None
        if config.model.lora:
            raise InputError("Adapters come from training. Drop model.lora.")
        source_tensors(name)
        data = config.data
        if any(
            each.path != SYNTHETIC for each in (data.train_sources if data.held_out else data.eval_sources)
        ):
            require_tokenizer(config)
        return None, config, load_tokenizer(config.data)
    info = _averaged(find_info(name)) if ema else find_info(name)
    refuse_code_in(info.folder.path, info.config.to_dict())
    # The mesh and the step were chosen for the devices that trained the model, which may not be these.
    values = {
        name: keys for name, keys in info.config.to_dict().items() if name not in ("mesh", "step", "eval")
    }
    values["run"]["dir"] = str(info.folder.path)  # It may have moved, and a teacher's shape is read from it.
    config = config_from(values, overrides)
    if config.model != info.config.model or config.data.tokenizer != info.config.data.tokenizer:
        raise InputError("The model and its tokenizer come with the checkpoint. Drop their overrides.")
    return info, config, load_saved_tokenizer(info.folder.path)


def _averaged(info: CheckpointInfo) -> CheckpointInfo:
    if not info.config.optimizer.ema:
        raise InputError(
            f"{info.path} has no average of its weights. Leave out --ema, or train with optimizer.ema=0.999."
        )
    return dataclasses.replace(info, weights="ema")
