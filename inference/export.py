"""A folder that Transformers loads, or an adapter that PEFT does."""

import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from ..checkpointing.info import CheckpointInfo
from ..checkpointing.weights import saved_params, whole_model
from ..common.errors import InputError
from ..common.paths import Path
from ..common.storage import write_atomically, write_json
from ..configs import RunConfig
from ..configs.hub.weight_files import INDEX, SINGLE
from ..corpus import Tokenizer
from ..corpus.chat import stop_ids
from ..corpus.tokenizer.classes import splits_as_qwen
from ..models.definition import ModelDef
from ..models.hub.write import Tensors, adapter_config, adapter_tensors, model_tensors
from ..models.sharded import ShardedModel
from ..runtime.console import say
from .weights import model_here, published

SHARD_BYTES = 2 << 30
_METADATA = {"format": "pt"}
_TYPES = {"bfloat16": jnp.bfloat16, "float16": np.float16, "float32": np.float32}


def export_model(
    info: CheckpointInfo | None,
    config: RunConfig,
    hf_config: dict[str, Any],
    tokenizer: Tokenizer | None,
    folder: Path,
    dtype: str,
) -> None:
    """`hf_config` is the model's `config.json`. It is written last, so half an export loads nowhere."""
    sharded, model = _exportable(config), config.model.as_family()
    weights = whole_model(info, sharded) if info else published(sharded)
    definition = ModelDef(model.model_copy(update={"lora": None}))
    dtype = _write_shards(folder, lambda: model_tensors(definition, weights), dtype)
    ids: dict[str, Any] = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    if model.fixed_length:
        write_json(folder / "preprocessor_config.json", _image_processor(model))
    elif tokenizer:
        stops, generation = stop_ids(tokenizer), tokenizer.settings.pop("generation", {})
        ids = {key: tokenizer.id_of(key.removesuffix("_id")) for key in ids}
        ids["eos_token_id"] = stops if stops[1:] else stops[0]
        if model.causal:
            write_json(
                folder / "generation_config.json", ids | generation | {"eos_token_id": ids["eos_token_id"]}
            )
        _write_tokenizer(folder, tokenizer)
        if hf_config["model_type"] == "qwen2" and not splits_as_qwen(tokenizer.spec):
            say(
                "Transformers 5's AutoTokenizer splits text as Qwen does for any qwen2, and this tokenizer does not. "
                "Load it with PreTrainedTokenizerFast."
            )
    write_json(folder / "config.json", hf_config | ids | {"dtype": dtype, "torch_dtype": dtype})


def export_adapter(
    info: CheckpointInfo, config: RunConfig, tokenizer: Tokenizer, folder: Path, dtype: str
) -> None:
    sharded = _exportable(config)
    params, kind = saved_params(info, sharded), _TYPES.get(dtype, np.float32)
    _write_tensors(folder / "adapter_model.safetensors", adapter_tensors(sharded.definition, params), kind)
    if not config.model.fixed_length:
        tokenizer.settings.pop("generation", None)
        _write_tokenizer(folder, tokenizer)
    write_json(folder / "adapter_config.json", adapter_config(sharded.definition, params))


def _exportable(config: RunConfig) -> ShardedModel:
    sharded, model = model_here(config), config.model
    if model.base:
        if differences := sharded.definition.differences_from_family():
            raise InputError(
                f"{model.family} cannot be exported, as its weights are not those of a {model.base}: they differ in "
                f"{differences[0]}. Open the checkpoint with Orbax."
            )
        say(
            f"Transformers will run these weights as a plain {model.base}. Whatever {model.family} computes "
            "differently is not exported: set it in config.json, or in your own modelling code."
        )
    return sharded


def _write_shards(folder: Path, tensors: Callable[[], Tensors], dtype: str) -> str:
    if dtype == "auto":
        dtype = next(
            name for name, kind in _TYPES.items() if all(_holds(kind, array) for _, array in tensors())
        )
    shard_of, total, filled, shards = {}, 0, 0, 1
    for name, array in tensors():
        size = array.size * np.dtype(_TYPES[dtype]).itemsize
        if filled and filled + size > SHARD_BYTES:
            shards, filled = shards + 1, 0
        shard_of[name], total, filled = shards, total + size, filled + size
    files = {
        name: f"model-{n:05}-of-{shards:05}.safetensors" if shards > 1 else SINGLE
        for name, n in shard_of.items()
    }
    for file, part in itertools.groupby(tensors(), key=lambda pair: files[pair[0]]):
        _write_tensors(folder / file, part, _TYPES[dtype])
    if shards > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": files})
    return dtype


def _holds(kind: Any, array: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return kind == np.float32 or np.array_equal(array.astype(kind).astype(np.float32), array)


def _write_tensors(file: Path, tensors: Tensors, kind: Any) -> None:
    arrays = {name: np.ascontiguousarray(array, kind) for name, array in tensors}
    write_atomically(file, [safetensors.numpy.save(arrays, _METADATA)])


def _write_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    tokenizer.save(folder)
    # This file would hide the named templates in tokenizer_config.json.
    if (template := tokenizer.settings.get("chat_template")) and not tokenizer.settings.get("chat_templates"):
        write_atomically(folder / "chat_template.jinja", [template.encode()])


def _image_processor(model: Any) -> dict[str, Any]:
    each_channel = {
        key: np.resize(getattr(model, key), model.channels).tolist() for key in ("image_mean", "image_std")
    }
    size = {"height": model.image_size, "width": model.image_size}
    return {"image_processor_type": "ViTImageProcessor", "size": size, **each_channel}
