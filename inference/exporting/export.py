"""A folder that Transformers loads, or an adapter that PEFT does. Weights pass through a tensor at a time."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...checkpointing.adapters import why_merged
from ...checkpointing.info import CheckpointInfo
from ...checkpointing.streamed import StreamedRun
from ...checkpointing.weights import without_adapters
from ...common.errors import InputError
from ...common.paths import Path
from ...common.storage import write_atomically, write_json
from ...configs import RunConfig
from ...configs.hub.files import fetch, read_json
from ...configs.hub.init_from import KEY, describe
from ...configs.hub.peft import SETTINGS, WEIGHTS
from ...corpus import Tokenizer
from ...corpus.chat import stop_ids
from ...corpus.tokenizer.classes import splits_as_qwen
from ...models.definition import ModelDef
from ...models.hub.peft import PREFIX, Adapters, AdapterWeights, peft_files
from ...models.hub.pieces import Streamed
from ...models.hub.read import HubWeights
from ...models.hub.tensors import HubTensor, hub_tensors
from ...models.hub.write import assembled, values
from ...models.lora import is_trained
from ...models.trees import TreePath, dotted, flat
from ...runtime.console import say
from .lineage import Lineage, no_base
from .safetensors_files import Entry, write_file, write_shards

SHARD_BYTES = 2 << 30
_HALVES, _FLOAT32 = [np.dtype(jnp.bfloat16), np.dtype(np.float16)], np.dtype(np.float32)
# The most that narrowing moves a weight, as a share of the largest one near it.
_ROUNDING = {"f32": 1e-6, "bf16": 2**-8, "int8": 1 / 250, "nf4": 0.16}


def export_model(
    info: CheckpointInfo | None,
    config: RunConfig,
    hf_config: dict[str, Any],
    tokenizer: Tokenizer | None,
    folder: Path,
    dtype: str,
) -> None:
    """`hf_config` is the model's `config.json`. It is written last, so half an export loads nowhere."""
    _check_variant(config)
    model, definition = config.model.as_family(), without_adapters(config.model)
    weights = StreamedRun(info) if info else _published(definition)
    tensors = [*hub_tensors(definition, flat(definition.shapes))]
    main, others = _narrowest(tensors, weights) if dtype == "auto" else (jnp.dtype(dtype), {})
    write_shards(
        folder, [_entry(each, weights, others.get(each.name, main)) for each in tensors], SHARD_BYTES
    )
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
        kind = hf_config["model_type"]
        if (kind == "qwen2" and not splits_as_qwen(tokenizer.spec)) or (
            kind.startswith("qwen3_5") and "<|im_start|>" not in tokenizer.vocab
        ):
            say(
                f"Transformers 5's AutoTokenizer may split text as Qwen does for any {kind}, and this tokenizer "
                "does not. Load it with PreTrainedTokenizerFast."
            )
    write_json(folder / "config.json", hf_config | ids | {"dtype": main.name, "torch_dtype": main.name})


def export_adapter(lineage: Lineage, tokenizer: Tokenizer, folder: Path, dtype: str) -> None:
    """One adapter for all that lies between the base and the run."""
    runs, model = [StreamedRun(info) for info in lineage.runs], lineage.runs[0].config.model
    assert model.lora
    definition, kind = without_adapters(model), _FLOAT32 if dtype == "auto" else jnp.dtype(dtype)
    earlier = [*(run.factors for run in runs[1:]), *_merged_at_the_start(lineage, runs[-1], definition)]
    _check_base(lineage.base, runs, earlier, definition)

    hf_config = read_json(fetch(lineage.base, ["config.json"], key=KEY) / "config.json", KEY)
    scale = model.lora.alpha / model.lora.rank
    arrays, settings = peft_files(definition, [runs[0].factors, *earlier], scale, hf_config["model_type"])
    head = [*hub_tensors(definition, filter(is_trained, flat(definition.shapes)))]
    arrays |= {PREFIX + tensor.name: assembled(tensor, runs[0], kind) for tensor in head}
    write_file(folder / WEIGHTS, [Entry(name, each.shape, kind, each.view) for name, each in arrays.items()])
    if not model.fixed_length:
        tokenizer.settings.pop("generation", None)
        _write_tokenizer(folder, tokenizer)
    settings |= {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if model.causal else None,
        "base_model_name_or_path": lineage.base,
        "modules_to_save": ["classifier"] if head else None,
        "inference_mode": True,
    }
    write_json(folder / SETTINGS, settings)

    if earlier:
        say(f"The adapter is for {lineage.base}, and includes those that this run began from.")
    if narrow := sorted({run.definition.storage for run in runs} - {"f32"}):
        say(
            f"It was trained on weights rounded to {' and '.join(narrow)}, so on {lineage.base} the logits differ "
            "by that rounding. Without --adapter, an export gives the run's own."
        )
    if head and len(describe(lineage.base)[0].get("labels", ())) != (classes := head[0].shape[0]):
        say(
            f"Load {lineage.base} as a classifier, with num_labels={classes} and ignore_mismatched_sizes=True."
        )


def _merged_at_the_start(lineage: Lineage, first: StreamedRun, definition: ModelDef) -> list[Adapters]:
    if not lineage.adapter:
        return []
    adapter = AdapterWeights(lineage.adapter, definition)
    odd = [dotted(path) for path in adapter.paths if not definition.layers_of(path) or "router" in path]
    if odd := odd + [name for name in adapter.replaced if not name.startswith("classifier.")]:
        raise no_base(f"it stems from {lineage.adapter.name}, which also changes {min(odd)}")
    return [adapter.factors] if why_merged(adapter, first.info.config, first.definition) else []


def _check_base(name: str, runs: list[StreamedRun], earlier: list[Adapters], definition: ModelDef) -> None:
    """The run's frozen weights must be the base's, with the earlier adapters. A digest knows only a sample."""
    base = HubWeights(name, definition, lambda path: not is_trained(path), merged=False)
    for path in (path for path in flat(definition.shapes) if not is_trained(path)):
        if path not in base.stacked:
            raise no_base(f"{name} has no {dotted(path)}, which began at random")
        rounding = sum(_ROUNDING[run.definition.narrow.get(path, "f32")] for run in runs)
        for held, expected in _side_by_side(path, runs[0], base, earlier):
            if not np.abs(held - expected).max() <= rounding * np.abs(expected).max():
                raise no_base(f"the run's {dotted(path)} is not that of {name}, which may have changed")


def _side_by_side(
    path: TreePath, run: StreamedRun, base: HubWeights, earlier: list[Adapters]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    shape = run.definition.unpadded_shape(path)
    for place in np.ndindex(shape[: max(len(shape) - 2, base.stacked[path])]):
        adapters = [factors for of in earlier if (factors := of(path, place))]
        for index, piece in run.base_pieces(path, place):
            if len(expected := base.part(path, place, index).astype(np.float32)):
                yield piece[: len(expected)], expected + sum(each.change(path, index) for each in adapters)


def _check_variant(config: RunConfig) -> None:
    if (model := config.model).base:
        if differences := ModelDef(model).differences_from_family():
            raise InputError(
                f"{model.family} cannot be exported, as its weights are not those of a {model.base}: they differ in "
                f"{differences[0]}. Open the checkpoint with Orbax."
            )
        say(
            f"Transformers will run these weights as a plain {model.base}. Whatever {model.family} computes "
            "differently is not exported: set it in config.json, or in your own modelling code."
        )


def _published(definition: ModelDef) -> HubWeights:
    files = HubWeights(name := definition.config.init_from or "", definition, lambda _: True)
    if flat(definition.shapes).keys() - files.stacked.keys():
        raise InputError(f"{name} has no head for this task. Fine-tune it first.")
    if files.left_out:
        say(f"These tensors of {name} are left out: {', '.join(files.left_out)}.")
    return files


def _entry(tensor: HubTensor, weights: Streamed, dtype: np.dtype) -> Entry:
    return Entry(tensor.name, tensor.shape, dtype, functools.partial(assembled, tensor, weights, dtype))


def _narrowest(tensors: list[HubTensor], weights: Streamed) -> tuple[np.dtype, dict[str, np.dtype]]:
    """The type of the matrices, and of the tensors that have another.

    Those are vectors that it would round, and whatever a published model stores unlike most of its weights.
    """
    files = weights if isinstance(weights, HubWeights) else None
    stored = {t.name: files.stored_type(t.paths[0], t.place) if files else None for t in tensors}
    shares = Counter[str]()
    for tensor in tensors:
        shares[str(stored[tensor.name])] += math.prod(tensor.shape)
    usual = next(kind for kind in stored.values() if str(kind) == max(shares, key=shares.__getitem__))
    others = {}
    if any(kind is None for kind in stored.values()):  # Computed weights set one type for all.
        usual = None
    elif usual is not None:
        others = {name: kind for name, kind in stored.items() if kind is not None and kind != usual}
        if usual in _HALVES:
            return usual, others
    rest = [tensor for tensor in tensors if tensor.name not in others]
    main = _holding(_HALVES, (t for t in rest if len(t.part_shapes[0]) > 1), weights)
    vectors = (t for t in rest if len(t.part_shapes[0]) == 1 and main != _FLOAT32)
    return main, others | {tensor.name: _holding([main], [tensor], weights) for tensor in vectors}


def _holding(kinds: list[np.dtype], tensors: Iterable[HubTensor], weights: Streamed) -> np.dtype:
    """The first that changes none of them, or else float32, which the first piece of a trained matrix shows."""
    for piece in (piece for tensor in tensors for piece in values(tensor, weights)):
        with np.errstate(over="ignore"):
            kinds = [
                k for k in kinds if k == piece.dtype or (piece.astype(k).astype(np.float32) == piece).all()
            ]
        if not kinds:
            return _FLOAT32
    return kinds[0]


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
