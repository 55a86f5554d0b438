"""What a model is trained to do."""

from .pretrain import Pretrain
from .task import Batch, Loss, Task

__all__ = ["TASKS", "Batch", "Loss", "Task"]

TASKS: dict[str, type[Task]] = {"pretrain": Pretrain}
