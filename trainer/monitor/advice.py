"""Which key to try, for each thing that may bound a step."""

from ...common.paths import is_remote
from ...models.sharded import ShardedModel
from ...planner.chips import find_chip

_LIGHTER_REMAT = {"offload": "full", "full": "dots", "attention": "dots", "dots": "none"}


def for_input(model: ShardedModel, reading: bool) -> str:
    config = model.config
    if not reading:
        key = "log.every" if config.log.every < 10 else "data.batch_size"
        return f"The devices wait for the host between steps. Raise {key}."
    if is_remote(config.data.cache or ""):
        return "The devices wait for the bucket. Set data.cache to a disk of the hosts, or a bucket in their region."
    if ":" in config.task.name:
        return f"The devices wait for batches. Make `example` of task.name={config.task.name} cheaper."
    return "The devices wait for batches. Set data.cache to a faster disk, such as /dev/shm."


def for_communication(model: ShardedModel) -> str:
    sizes, step = model.layout.sizes, model.config.step
    if axis := model.layout.starved_axis:
        return f"mesh.{axis} crosses the slow network. Move a factor of it to mesh.data."
    if axis := next((axis for axis in ("tensor", "context", "expert") if getattr(sizes, axis) > 1), None):
        return f"mesh.{axis} moves activations in every layer. Move a factor of it to mesh.fsdp."
    if sizes.fsdp > 1 and step.microbatches > 1 and sizes.stage == 1:
        return "Each microbatch gathers all the weights. Lower step.microbatches."
    instead = ", or move a factor of mesh.fsdp to mesh.data if the state fits" if sizes.fsdp > 1 else ""
    return f"A device has too few tokens to hide the traffic. Raise data.batch_size{instead}."


def for_memory(model: ShardedModel, scope: str) -> str:
    step, compute = model.config.step, model.compute
    if step.offload_optimizer:
        return "The optimiser's state crosses to the host and back. Try step.offload_optimizer=false."
    if scope == "attention/mix" and compute.platform != "cpu" and compute.attention in ("xla", "reference"):
        return "Attention's scores pass through memory. Use a fused kernel: see step.attention."
    if scope == "optimizer":
        return "The update takes longer than the tokens that it serves. Raise data.batch_size."
    if step.microbatches > 1:
        return "The matmuls are too small to hide the rest. Lower step.microbatches."
    return (
        _less_work(model)
        or "The matmuls are too small to hide the rest. Raise data.batch_size or model.d_model."
    )


def for_compute(model: ShardedModel) -> str:
    if advice := _less_work(model):
        return advice
    chip = find_chip(model.layout.device.device_kind)
    narrow = next((each for each in ("fp8", "int8") if chip and each in chip.tflops), None)
    if narrow and not model.compute.quantise:
        return f"The time goes to matmuls, as it should. step.precision={narrow} is faster, and coarser."
    return "The time goes to matmuls, as it should. Only more devices along mesh.fsdp, or faster ones, help."


def _less_work(model: ShardedModel) -> str | None:
    step, pipeline = model.config.step, model.compute.pipeline
    if pipeline and pipeline.idle > 0.1:
        return f"The pipeline spends {pipeline.idle:.0%} of the step on padding. Raise step.microbatches."
    if step.precision == "f32" and model.compute.platform != "cpu":
        return "16 bits halve the traffic and double the matmuls' rate. Try step.precision=auto."
    if lighter := _LIGHTER_REMAT.get(step.remat):
        return f"The backward pass repeats work to save memory. Try step.remat={lighter}, if it fits."
    return None
