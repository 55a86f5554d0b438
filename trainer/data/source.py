"""Where a step's batch comes from."""

from collections.abc import Callable, Generator

from ...models.trees import Params
from ..objective import Objective
from ..tasks import Batch
from .loader import Read, prefetch

# The trained and the frozen ones, as they are when a batch is asked for.
type Weights = Callable[[], tuple[Params, Params]]


class BatchSource:
    """This one gives the stored rows, which need no weights and so are read ahead."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.config = objective, objective.model.config

    def batches(
        self, read: Read, numbers: range, weights: Weights, training: bool, like: Batch
    ) -> Generator[Batch]:
        return prefetch(read, numbers, like, self.config.data)
