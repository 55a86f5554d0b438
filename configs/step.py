from typing import Literal

from .section import Section, Size

# The kernels and the planner share these.
# A CPU wants a chunk in its cache, and an accelerator wants enough rows to hide reading the head.
CHUNK_LOGITS = {"cpu": 2**23, "tpu": 2**26, "gpu": 2**28}
MOST_GATHERED_WEIGHTS = 2**27  # A larger table is gathered a chunk of the vocabulary at a time.


class StepConfig(Section):
    """How a step is computed. Only `precision` changes the result by more than rounding."""

    precision: Literal["auto", "f32", "bf16", "fp16", "fp8", "int8", "fp4"] = "auto"
    """The type of activations and matrix products; weights stay float32. `auto` is `bf16` where the chip has
    it, `fp16` on older GPUs and `f32` on the CPU. `fp16` scales the loss dynamically. The last three quantise
    the blocks' products, keep the rest in 16 bits, and need the `quantise` extra."""
    microbatches: Size = 1
    """Parts of the global batch, whose gradients are accumulated or which fill the pipeline. A pipeline takes
    1 to mean as many as the batch allows, up to four for each stage."""
    interleave: Size | None = None
    """How many times a microbatch goes round the pipeline. Above 1, `microbatches` must be a multiple of
    `mesh.stage`. Defaults to whichever of 1 to 4 idles least."""
    remat: Literal["none", "dots", "full", "offload"] = "none"
    """What each block computes again in the backward pass to save memory: nothing, all but its matrix
    products, or everything. `offload` is `full` with each block's input kept in host memory."""
    shard_optimizer: bool = False
    """Splits the optimiser's state over `mesh.data` too, while the weights stay whole along it (ZeRO-1)."""
    offload_optimizer: bool = False
    """Keeps the optimiser's state in host memory, and fetches it one weight at a time."""
    scan: bool | None = None
    """Whether the layers are one compiled loop, not unrolled. Defaults to true, but on the CPU for up
    to 12 layers, or 48 wide ones."""
    attention: Literal["auto", "splash", "cudnn", "xla", "reference"] = "auto"
    """The attention kernel. `auto` is `splash` on TPUs, `cudnn` on NVIDIA GPUs from Ampere on, and `xla`
    elsewhere or where the shape doesn't suit them."""
