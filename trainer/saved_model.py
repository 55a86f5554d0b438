"""What `eval`, `sample` and `export` take for a model. Opening it needs no JAX."""

from collections.abc import Sequence

from ..configs import InputError, RunConfig
from ..configs.init_from import KEY, run_behind
from ..configs.loading import config_from
from ..configs.weight_files import stored_tensors
from ..corpus import Tokenizer, load_saved_tokenizer, load_tokenizer
from .checkpoint.record import Saved, find_saved


def open_model(name: str, overrides: Sequence[str] = ()) -> tuple[Saved | None, RunConfig, Tokenizer]:
    """A Hugging Face model has no checkpoint: it is the config's `model.init_from`."""
    if not run_behind(name):
        try:
            config = config_from({"model": {"init_from": name}}, overrides)
        except InputError as error:  # The user wrote no such key.
            raise InputError(str(error).removeprefix(f"{KEY}: ")) from None
        if config.model.lora:
            raise InputError("Adapters come from training. Drop model.lora.")
        stored_tensors(name)
        return None, config, load_tokenizer(config.data)
    saved = find_saved(name)
    # The mesh and the step were chosen for the devices that trained the model, which may not be these.
    values = {
        name: keys for name, keys in saved.config.to_dict().items() if name not in ("mesh", "step", "eval")
    }
    config = config_from(values, overrides)
    if config.model != saved.config.model or config.data.tokenizer != saved.config.data.tokenizer:
        raise InputError("The model and its tokenizer come with the checkpoint. Drop their overrides.")
    return saved, config, load_saved_tokenizer(saved.folder.path)
