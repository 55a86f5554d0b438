"""Our weights as the tensors that Transformers and PEFT name, one at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict
from jax.scipy.linalg import block_diag

from ..definition import ModelDef
from ..trees import Params
from .tensors import HubTensor, hub_tensors

type Tensors = Iterator[tuple[str, np.ndarray]]

_PEFT = "base_model.model."


def model_tensors(definition: ModelDef, weights: Params) -> Tensors:
    flat = flatten_dict(weights)
    for tensor in hub_tensors(definition, flat):
        rows = (shape[0] for shape in tensor.part_shapes)
        parts = [np.asarray(flat[path])[tensor.place][:n] for path, n in zip(tensor.paths, rows, strict=True)]
        yield tensor.name, tensor.join(parts)


def adapter_tensors(definition: ModelDef, params: Params) -> Tensors:
    """Adapters of weights that share a tensor become one, of their ranks together."""
    flat = flatten_dict(params)
    for tensor in _adapted(definition, params):
        down, up = (
            [np.asarray(flat[*path[:-1], "adapter", half])[tensor.place] for path in tensor.paths]
            for half in ("down", "up")
        )
        module = _PEFT + tensor.name.removesuffix(".weight")
        yield f"{module}.lora_A.weight", np.concatenate(down)
        yield f"{module}.lora_B.weight", np.asarray(block_diag(*up))
    head = {"classifier": params["classifier"]} if "classifier" in params else {}
    yield from ((_PEFT + name, array) for name, array in model_tensors(definition, head))


def adapter_config(definition: ModelDef, params: Params) -> dict[str, Any]:
    lora, adapted = definition.config.lora, _adapted(definition, params)
    assert lora
    modules = {tensor.layout.name.partition("{}.")[2].removesuffix(".weight"): tensor for tensor in adapted}
    fused = {name: len(tensor.paths) for name, tensor in modules.items() if tensor.paths[1:]}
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
        "fan_in_fan_out": any(tensor.layout.transposed for tensor in modules.values()),
        "modules_to_save": ["classifier"] if "classifier" in params else None,
        "inference_mode": True,
    }


def _adapted(definition: ModelDef, params: Params) -> list[HubTensor]:
    paths = [(*path[:-2], "weight") for path in flatten_dict(params) if path[-2:] == ("adapter", "up")]
    return [*hub_tensors(definition, paths)]
