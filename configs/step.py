from typing import Literal

from .section import Section, Size


class StepConfig(Section):
    """How a step is computed. Only `precision` changes the result by more than rounding."""

    precision: Literal["auto", "f32", "bf16"] = "auto"
    """The type of activations and matrix products; weights stay float32. `auto` follows the chip."""
    microbatches: Size = 1
    """Parts of the global batch whose gradients are accumulated."""
    remat: Literal["none", "dots", "full"] = "none"
    """What each block computes again in the backward pass to save memory: nothing, all but its matrix
    products, or everything."""
    scan: bool | None = None
    """Whether the layers are one compiled loop, not unrolled. Defaults to true, but for shallow models on
    the CPU."""
    attention: Literal["auto", "xla", "reference"] = "auto"
    """The attention kernel. `auto` follows the chip and the shape."""
