"""Our weights as the tensors that Transformers and PEFT name, one at a time."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict
from jax.scipy.linalg import block_diag

from ..definition import ModelDef
from ..families import MODELS
from ..families.hub_names import Tensor
from ..trees import Params, TreePath, dotted
from .read import hf_names

type Tensors = Iterator[tuple[str, np.ndarray]]

_PEFT = "base_model.model."


def model_tensors(definition: ModelDef, weights: Params) -> Tensors:
    flat = flatten_dict(weights)
    for tensor, paths in _grouped(definition, list(flat)):
        shape = definition.unpadded_shape(paths[0])
        for index, name in hf_names(tensor, shape).items():
            parts = [np.asarray(flat[path])[index][: shape[len(index)]] for path in paths]
            yield name, tensor.to_hf(definition.config, parts)


def adapter_tensors(definition: ModelDef, params: Params) -> Tensors:
    """Adapters of weights that share a tensor become one, of their ranks together."""
    flat = flatten_dict(params)
    for tensor, paths in _adapted(definition, params):
        for index, name in hf_names(tensor, definition.unpadded_shape(paths[0])).items():
            down, up = (
                [np.asarray(flat[*p[:-1], "adapter", half])[index] for p in paths] for half in ("down", "up")
            )
            module = _PEFT + name.removesuffix(".weight")
            yield f"{module}.lora_A.weight", np.concatenate(down)
            yield f"{module}.lora_B.weight", np.asarray(block_diag(*up))
    head = {"classifier": params["classifier"]} if "classifier" in params else {}
    yield from ((_PEFT + name, array) for name, array in model_tensors(definition, head))


def adapter_config(definition: ModelDef, params: Params) -> dict[str, Any]:
    lora, adapted = definition.config.lora, _adapted(definition, params)
    assert lora
    modules = {tensor.name.partition("{}.")[2].removesuffix(".weight"): tensor for tensor, _ in adapted}
    fused = {name: tensor.parts for name, tensor in modules.items() if tensor.parts > 1}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if definition.config.causal else None,
        "base_model_name_or_path": definition.config.init_from,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "rank_pattern": {name: parts * lora.rank for name, parts in fused.items()},
        "alpha_pattern": {name: parts * lora.alpha for name, parts in fused.items()},
        # A pattern, since BERT's `output.dense` is also the end of `attention.output.dense`.
        "target_modules": rf".*\.\d+\.({'|'.join(sorted(modules))})",
        "fan_in_fan_out": any(tensor.transposed for tensor in modules.values()),
        "modules_to_save": ["classifier"] if "classifier" in params else None,
        "inference_mode": True,
    }


def _adapted(definition: ModelDef, params: Params) -> list[tuple[Tensor, list[TreePath]]]:
    return _grouped(
        definition, [(*p[:-2], "weight") for p in flatten_dict(params) if p[-2:] == ("adapter", "up")]
    )


def _grouped(definition: ModelDef, paths: list[TreePath]) -> list[tuple[Tensor, list[TreePath]]]:
    """Each of Hugging Face's tensors, with our weights in the order that it holds them."""
    tensors = {path: MODELS[definition.config.as_family().family].names.find(dotted(path)) for path in paths}
    groups = defaultdict(list)
    for path in sorted(paths, key=lambda path: tensors[path].part):
        groups[tensors[path].name].append(path)
    return [(tensors[group[0]], group) for group in groups.values()]
