"""Which quantised checkpoints open. `models/hub/quantized.py` decodes them."""

from typing import Any, NamedTuple

from ...common.errors import InputError

KEY = "quantization_config"


class Quantization(NamedTuple):
    """The files themselves say which tensors were converted."""

    format: str
    """`fp8` or `mxfp4`."""
    block: tuple[int, ...] = ()
    """The rows and columns that share a scale in FP8, unless a whole row or tensor does."""


def quantization_of(hf_config: dict[str, Any], where: str) -> Quantization | None:
    text = hf_config.get("text_config")
    if not (stated := hf_config.get(KEY) or (isinstance(text, dict) and text.get(KEY))):
        return None
    try:
        return _read(stated)
    except ValueError as error:
        what = f"quantisation by {error} ({KEY})"
    except (LookupError, TypeError, AttributeError):
        what = f"{KEY}={stated!r:.80}"
    raise InputError(
        f"{where}: {what} is not implemented. Choose the model's unquantised, FP8 or MXFP4 release."
    )


def _read(stated: dict[str, Any]) -> Quantization:
    match "bitsandbytes" if "load_in_4bit" in stated else stated["quant_method"].lower():
        case "mxfp4":
            return Quantization("mxfp4")
        case "fp8" if (experts := stated.get("expert_dtype") or "fp8") != "fp8":
            raise ValueError(f"fp8 with {experts} experts")
        case "fp8":
            return _fp8(stated.get("weight_block_size", (128, 128)))
        case "compressed-tensors":
            return _compressed(stated)
        case method:
            raise ValueError(method)


def _compressed(stated: dict[str, Any]) -> Quantization:
    schemes = [group["weights"] for group in stated["config_groups"].values()]
    for scheme in schemes:
        if (kind := f"{scheme['type']}{scheme['num_bits']}") != "float8":
            raise ValueError(f"compressed-tensors to {kind}")
        if scheme.get("strategy") not in ("tensor", "channel", "block"):
            raise ValueError(f"compressed-tensors with strategy={scheme.get('strategy')}")
    if stated.get("transform_config"):  # Its weights are rotated, and expect rotated inputs.
        raise ValueError("compressed-tensors with a transform_config")
    blocks = {tuple(scheme["block_structure"]) for scheme in schemes if scheme["strategy"] == "block"}
    if len(blocks) > 1:
        raise ValueError("compressed-tensors with blocks of several sizes")
    return _fp8(min(blocks, default=None))


def _fp8(block: Any) -> Quantization:
    if block and (len(block) != 2 or not all(isinstance(side, int) and side > 0 for side in block)):
        raise ValueError(f"fp8 in blocks of {block}")
    return Quantization("fp8", tuple(block or ()))
