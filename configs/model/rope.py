"""How rotary positions are stretched for longer rows, and how `config.json` spells that."""

import math
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ..section import NonNegative, Positive, Section, Size

_ORIGINAL = "original_max_position_embeddings"
_KEYS_OF = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": (
        *("factor", _ORIGINAL, "attention_factor"),
        *("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
    ),
    "longrope": ("factor", _ORIGINAL, "attention_factor", "short_factor", "long_factor"),
}
# With text alone the three axes of a multimodal rotation have the same position. The last is a note on training.
_IDLE = ("mrope_section", "mrope_interleaved", "finetuned")


def _optional() -> Any:
    return Field(default=None, exclude_if=lambda value: value is None)


class RopeScaling(Section):
    """Slows the rotation, for longer rows. The names are those of Transformers."""

    rope_type: Literal["linear", "llama3", "yarn", "longrope"]
    """`linear` slows every frequency, `llama3` and `yarn` (arXiv:2309.00071) the low ones, and `longrope`
    (arXiv:2402.13753) each by its own factor."""
    factor: Positive
    """By how much."""
    low_freq_factor: Positive = 1.0
    """`llama3`: a frequency that turns fewer times within the original length is slowed in full."""
    high_freq_factor: Positive = 4.0
    """`llama3`: one that turns more often is left alone."""
    original_max_position_embeddings: Size = 8192
    """The original length. `yarn` and `longrope` need it stated."""
    beta_slow: Positive | None = _optional()
    """`yarn`'s `low_freq_factor`. Defaults to 1."""
    beta_fast: Positive | None = _optional()
    """`yarn`'s `high_freq_factor`. Defaults to 32."""
    truncate: bool | None = _optional()
    """`yarn`: whether those two bounds are rounded outwards to whole frequencies. Defaults to true."""
    attention_factor: Positive | None = _optional()
    """`yarn` and `longrope`: multiplies what is rotated. Defaults to the paper's."""
    mscale: NonNegative | None = _optional()
    """`yarn`: with `mscale_all_dim`, DeepSeek's way to state that factor."""
    mscale_all_dim: NonNegative | None = _optional()
    """`yarn`: in latent attention it also scales the scores."""
    short_factor: tuple[Positive, ...] | None = _optional()
    """`longrope`: a factor for each frequency, in a document within the original length."""
    long_factor: tuple[Positive, ...] | None = _optional()
    """`longrope`: in a longer one."""

    @model_validator(mode="after")
    def _suits_its_type(self) -> Self:
        kind = self.rope_type
        # A stored config states the keys of `llama3` for every type.
        if idle := self.model_dump().keys() - {"rope_type", *_KEYS_OF[kind], *_KEYS_OF["llama3"]}:
            raise ValueError(f"RoPE scaling of type {kind} has no {min(idle)}. Leave it out")
        needed = {"yarn": [_ORIGINAL], "longrope": [_ORIGINAL, "short_factor", "long_factor"]}.get(kind, [])
        if absent := [key for key in needed if key not in self.model_fields_set or not getattr(self, key)]:
            raise ValueError(f"RoPE scaling of type {kind} needs {absent[0]}. Add it")
        return self

    @property
    def magnitude(self) -> float:
        """Of a rotated pair, against an unrotated one."""
        if self.attention_factor or self.rope_type in ("linear", "llama3"):
            return self.attention_factor or 1.0
        if self.rope_type == "longrope":
            return math.sqrt(1 + math.log(max(self.factor, 1), max(self.original_max_position_embeddings, 2)))
        if self.mscale and self.mscale_all_dim:
            return self.temperature(self.mscale) / self.temperature(self.mscale_all_dim)
        return self.temperature(1)

    def temperature(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))

    def to_hub(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include={"rope_type", *_KEYS_OF[self.rope_type]})


def rope_from_hub(hf_config: dict[str, Any], default_theta: float) -> dict[str, Any]:
    """Takes the rotation's keys out of `hf_config`, but for `partial_rotary_factor`, which it puts there."""
    # Transformers 4 has two keys for the rotation, and 5 has one. Users add `rope_scaling` to either.
    older, newer = (
        {k: v for k, v in (hf_config.pop(name, None) or {}).items() if v is not None and k not in _IDLE}
        for name in ("rope_scaling", "rope_parameters")
    )
    theta = hf_config.pop("rope_theta", None) or default_theta
    kept = {key: newer[key] for key in ("rope_theta", "partial_rotary_factor") if key in newer}
    rope: dict[str, Any] = {"rope_theta": theta} | kept | (older or newer)
    old_name = rope.pop("type", "default")
    kind, theta = rope.pop("rope_type", old_name), rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        hf_config["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    if kind != "default" and kind not in _KEYS_OF:
        raise ValueError(f"RoPE scaling of type {kind}")
    if unknown := rope.keys() - {*_KEYS_OF.get(kind, ()), *_KEYS_OF["llama3"]}:
        raise ValueError(f"RoPE with {min(unknown)}")
    original, longest = hf_config.pop(_ORIGINAL, None), hf_config.get("max_position_embeddings")
    if _ORIGINAL in _KEYS_OF.get(kind, ()) and (original := original or rope.get(_ORIGINAL) or longest):
        rope[_ORIGINAL] = original
        if kind != "llama3" and longest:
            rope.setdefault("factor", longest / original)
    return {"rope_theta": theta, "rope_scaling": None if kind == "default" else {"rope_type": kind, **rope}}


def local_theta_from_hub(hf_config: dict[str, Any]) -> float | None:
    """Where the rotation goes by layer type: leaves that of full attention, and gives the other's base."""
    by_layer_type = dict(hf_config.pop("rope_parameters", None) or {})
    if kind := by_layer_type.get("rope_type"):
        # The first releases of Transformers 5 wrote one for all layers, and later ones ignore it.
        if kind != "default":
            raise ValueError(f"one rope_parameters of type {kind} for full_attention and sliding_attention")
        by_layer_type = {"full_attention": by_layer_type, "sliding_attention": by_layer_type}
    hf_config["rope_parameters"] = by_layer_type.pop("full_attention", None)
    local = dict(by_layer_type.pop("sliding_attention", None) or {})
    theta, plain = local.pop("rope_theta", None), {"rope_type": "default", "type": "default"}
    if by_layer_type or local.items() - (plain | {"partial_rotary_factor": 1}).items():
        raise ValueError(f"RoPE with {by_layer_type or local}")
    return theta


def by_layer_type(full: dict[str, Any], local_theta: float) -> dict[str, Any]:
    local = {"rope_type": "default", "rope_theta": local_theta}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}
