"""What a model is trained to do."""

from ...configs import RunConfig
from ...configs.imports import import_class
from ...models.context import Compute
from .classify import Classify
from .dpo import DPO
from .mlm import MLM
from .pretrain import Pretrain
from .sft import SFT
from .task import Batch, Draw, Loss, Rows, Task

__all__ = ["DPO", "MLM", "SFT", "Batch", "Classify", "Draw", "Loss", "Pretrain", "Rows", "Task", "make_task"]

_TASKS: dict[str, type[Task]] = {
    "pretrain": Pretrain,
    "sft": SFT,
    "dpo": DPO,
    "mlm": MLM,
    "classify": Classify,
}


def make_task(config: RunConfig, compute: Compute | None = None) -> Task:
    name = config.task.name
    return (_TASKS.get(name) or import_class(name, "task.name"))(config, compute or Compute())
