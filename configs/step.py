from typing import Literal

from .section import Section, Size

# The kernels and the planner share these.
CHUNK_LOGITS = {"cpu": 2**23, "tpu": 2**26, "gpu": 2**28}
_FEWEST_CHUNK_TOKENS = {"cpu": 1, "tpu": 1024, "gpu": 2048}
EXPERT_BUFFER_SLACK = 1.5  # One round of the all-to-all carries so many times an even share.


def chunk_logits(platform: str, vocab: float) -> int:
    """A CPU wants a chunk in its cache, and an accelerator enough tokens to hide adding to the head's gradient."""
    return int(max(CHUNK_LOGITS[platform], _FEWEST_CHUNK_TOKENS[platform] * vocab))


def most_gathered_weights(device_gib: float | None) -> int:
    """A larger table is gathered a chunk of the vocabulary at a time. Whole, it takes six bytes for each weight."""
    return 2**30 if (device_gib or 0) >= 80 else 2**27


class StepConfig(Section):
    """How a step is computed. Only `precision` changes the result by more than rounding."""

    precision: Literal["auto", "f32", "bf16", "fp16", "fp8", "int8", "fp4"] = "auto"
    """Mixed precision: the type of activations and matmuls; weights stay float32. `auto` is `bf16` where the chip
    has it, `fp16` on older GPUs and `f32` on the CPU. `fp16` scales the loss dynamically. The last three quantise
    the blocks' matmuls, keep the rest in 16 bits, and need the `quantise` extra."""
    reduce_in_f32: bool = False
    """Sums the matrices' gradients across devices in float32, not in the activations' type. It doubles the traffic
    of weights and gradients, and does not work with the quantised precisions."""
    microbatches: Size = 1
    """Parts of the global batch, for gradient accumulation or to fill the pipeline.
    A pipeline takes 1 to mean as many as the batch allows, up to four for each stage."""
    interleave: Size | None = None
    """Virtual stages on each device: how many times a microbatch goes round the pipeline. Above 1,
    `microbatches` must be a multiple of `mesh.stage`. Defaults to whichever of 1 to 4 idles least."""
    remat: Literal["none", "dots", "attention", "full", "offload"] = "none"
    """Gradient checkpointing. Besides its input, a block keeps for the backward pass: everything (`none`), the
    results of its matmuls and of attention (`dots`), that of attention alone, or nothing (`full`). `offload` is
    `full` with each block's input kept in host memory."""
    gather_once: bool | None = None
    """Whether a pipeline gathers each stage's weights along `mesh.fsdp` once a step, not at every tick. Defaults
    to true where the planner finds room for that."""
    shard_optimizer: bool = False
    """Splits the optimiser's state over `mesh.data` too, while the weights stay whole along it (ZeRO-1)."""
    offload_optimizer: bool = False
    """Keeps the optimiser's state in host memory, and fetches it one weight at a time."""
    scan: bool | None = None
    """Whether the layers are one compiled loop, not unrolled. Defaults to true, but on the CPU for up
    to 12 layers, or 48 wide ones."""
    attention: Literal["auto", "splash", "pallas", "cudnn", "xla", "reference"] = "auto"
    """The attention [kernel](parallelism.md#kernels). `auto` is `splash` on TPUs, `pallas` on NVIDIA GPUs from
    Ampere on, and `xla` elsewhere or where the shape doesn't suit them."""
    grouped_matmul: Literal["auto", "megablox", "pallas", "xla"] = "auto"
    """The experts' kernel. `auto` is `megablox` on TPUs, `pallas` on NVIDIA GPUs from Ampere on, and `xla`
    elsewhere."""
