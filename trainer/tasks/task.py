"""What every task implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import canonicalize_dtype
from jaxtyping import Array, Float, Key

from ...configs import RunConfig
from ...configs.model.lora import Storage
from ...corpus import Tokenizer
from ...corpus.examples import Examples, examples_class
from ...corpus.tokenizer import ByteTokenizer
from ...corpus.tokens import Ids
from ...models.context import ComputeOptions
from .metrics import is_metric
from .samples import Sample

type Batch = dict[str, Any]
type HostBatch = dict[str, np.ndarray]


class Loss(NamedTuple):
    """Sums, which the step divides by `weight` once, after adding up all microbatches and shards."""

    total: Float[Array, ""]
    weight: Float[Array, ""]
    metrics: dict[str, Any]
    """Arrays, which are sums like `total`; or each a `Sum`, `Mean` or `Max`, which `weight` leaves alone."""

    @property
    def objective(self) -> Float[Array, ""]:
        """What training lowers: plain metrics named `*_loss` count too, though they are logged apart."""
        terms = (x for name, x in self.metrics.items() if name.endswith("_loss") and not is_metric(x))
        return sum(terms, self.total)

    @property
    def divisor(self) -> Float[Array, ""]:
        return jnp.where(self.weight > 0, self.weight, 1)


@dataclass(frozen=True)
class ExampleInfo:
    """What a task knows of a row besides its content. `number` counts the rows of the run."""

    tokenizer: Tokenizer
    number: int = 0
    seed: int | None = None
    """None in evaluation."""

    @property
    def training(self) -> bool:
        return self.seed is not None

    @cached_property
    def rng(self) -> np.random.Generator:
        """The same whichever host reads the row."""
        return np.random.default_rng([self.training, self.seed or 0, self.number])


class FrozenModel(NamedTuple):
    """A further model of a run. It is stored with the run, which then needs its source no more."""

    source: str
    """A Hugging Face name or folder, a run, or `RUN/checkpoints/STEP`."""
    storage: Storage = "bf16"


class BoundModel(NamedTuple):
    model: Any
    compute: ComputeOptions
    """For its `Context`: kernels and the pipeline follow its own shape."""


class Task(ABC):
    reads: ClassVar[str | type[Examples]] = "pretrain"
    """Whose kind of data: a built-in task's name, or a class that stores records in its own way."""
    needs_reference: bool = False
    """Of the class, or set by the constructor where the config decides it."""
    loss_tells_health: ClassVar[bool] = True
    """Whether a rise of the loss means that something is wrong, and so calls for a rollback."""

    def __init__(self, config: RunConfig, compute: ComputeOptions) -> None:
        self.config, self.compute = config, compute

    @abstractmethod
    def example(self, row: Ids, draw: ExampleInfo) -> HostBatch:
        """On the host: a stored row, or a window of a stream, as one row of each of a batch's arrays."""

    @abstractmethod
    def loss(self, model: Any, batch: Batch, keys: Key[Array, " batch"] | None) -> Loss:
        """`keys` has one random key for each row in training, and is None in evaluation."""

    def with_reference(self, reference: Any, batch: Batch) -> Batch:
        """If `needs_reference`: adds the outputs of `reference`, the model with its initial weights, to the batch."""
        return batch

    def frozen_models(self) -> dict[str, FrozenModel]:
        return {}

    def with_models(self, models: Mapping[str, BoundModel], batch: Batch) -> Batch:
        """Adds what `loss` needs of the `frozen_models` to a microbatch. By default they themselves, by name."""
        return batch | dict(models)

    def collate(self, rows: Sequence[Ids], draws: Sequence[ExampleInfo]) -> HostBatch:
        examples = [*map(self.example, rows, draws)]
        return {name: np.stack([each[name] for each in examples]) for name in examples[0]}

    def from_samples(self, samples: Sequence[Sample], rows: int) -> HostBatch:
        """If `task.on_policy`: the whole batch, of so many rows. `example` then only passes on its row, as `prompt`."""
        raise NotImplementedError

    def batch_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """A global batch, rows first."""
        if self.config.task.on_policy:
            empty = self.from_samples([], self.config.data.largest_batch)
            return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in empty.items()}
        tokenizer, kind = ByteTokenizer(), examples_class(self.config)
        padding = np.zeros(kind(self.config, tokenizer).width if kind else 0, np.int32)
        return {
            name: jax.ShapeDtypeStruct(
                (self.config.data.largest_batch, *row.shape[1:]), canonicalize_dtype(row.dtype)
            )
            for name, row in self.collate([padding], [ExampleInfo(tokenizer)]).items()
        }
