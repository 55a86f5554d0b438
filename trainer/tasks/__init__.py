"""What a model is trained to do."""

from ...common.plugins import import_plugin
from ...configs import RunConfig
from ...models.context import ComputeOptions
from .classify import Classify
from .distill import Distill
from .dpo import DPO
from .grpo import GRPO
from .language_modelling import MLM, SFT, Pretrain
from .metrics import Max, Mean, Sum
from .task import Batch, BoundModel, ExampleInfo, FrozenModel, HostBatch, Loss, Task

__all__ = [
    "DPO",
    "GRPO",
    "MLM",
    "SFT",
    "Batch",
    "BoundModel",
    "Classify",
    "Distill",
    "Draw",
    "ExampleInfo",
    "FrozenModel",
    "HostBatch",
    "Loss",
    "Max",
    "Mean",
    "Pretrain",
    "Rows",
    "Sum",
    "Task",
    "make_task",
]

Draw, Rows = ExampleInfo, HostBatch  # As released.

_TASKS: dict[str, type[Task]] = {
    "pretrain": Pretrain,
    "sft": SFT,
    "dpo": DPO,
    "grpo": GRPO,
    "distill": Distill,
    "mlm": MLM,
    "classify": Classify,
}


def make_task(config: RunConfig, compute: ComputeOptions | None = None) -> Task:
    name = config.task.name
    return (_TASKS.get(name) or import_plugin(name, "task.name"))(config, compute or ComputeOptions())
