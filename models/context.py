"""What a block knows besides its input."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key, Shaped

from ..configs.pipeline import Pipeline
from ..sharding.axes import Axes
from ..sharding.context_parallel import balance, unbalance

# Per-row figures that a block reports, such as a router's loss. The stack sums them over layers.
type Auxiliary = dict[str, Float[Array, "batch ..."]]
# Two kinds of them are no metrics, and their names start with these. A tally is kept apart for each layer, and
# updates that layer's `State`. What is shared reaches later groups of layers, in `Context.shared`.
TALLY, SHARED = "tally/", "shared/"


@dataclass(frozen=True)
class ComputeOptions:
    """How to compute, as opposed to what: chosen from the config and the chip."""

    dtype: Any = jnp.float32
    quantise: str | None = None
    attention: str = "xla"
    remat: str = "none"
    scan: bool = True
    pipeline: Pipeline | None = None
    platform: str = "cpu"
    grouped_matmul: str = "xla"
    capability: float = 0
    """An NVIDIA GPU's compute capability."""
    reduce_in_f32: bool = False
    cast_once: bool = False
    """Whether all layers' matrices are cast before the first runs. Their gradients then take 16 bits too."""
    balanced: bool = False
    """Whether the tokens of a row lie in the order that evens attention's work along `context`."""

    dropless: bool = False
    """Whether experts take every token whatever their capacity, so that no text depends on its neighbours."""

    def wire_dtype(self, dtype: Any) -> Any:
        """The type in which a matrix for such activations is gathered, and its gradient summed across devices."""
        return jnp.float32 if self.reduce_in_f32 else dtype

    def for_decoding(self) -> Self:
        """A CPU would copy each layer's weights out of a loop's stack, for every token."""
        return dataclasses.replace(
            self, remat="none", scan=self.platform != "cpu", pipeline=None, cast_once=False, dropless=True
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    """What the layers keep of the tokens so far, in references that they write to. Indexing gives one layer's."""

    stacks: dict[
        str, dict[str, Any]
    ]  # By run of layers, then by a layer's own names: Ref["layers batch ..."].
    lengths: Int[Array, " batch"]
    """Of each row's text, with all of its prompt."""
    run: str = field(default="", metadata={"static": True})
    place: Int[Array, ""] | int = 0

    def at(self, run: str, place: Int[Array, ""] | int) -> Self:
        return dataclasses.replace(self, run=run, place=place)

    def __getitem__(self, name: str) -> Array:
        return self.stacks[self.run][name][self.place]

    def __setitem__(self, name: str, value: Array) -> None:
        self.stacks[self.run][name][self.place] = value

    def write(
        self,
        name: str,
        positions: Int[Array, "batch length"],
        values: Float[Array, "batch length heads width"],
    ) -> None:
        """Into an array of `[batch, heads, slots, width]`."""
        # With a slice for the heads, XLA would transpose the whole cache to scatter into it.
        rows, heads = jnp.arange(len(values))[:, None, None], jnp.arange(values.shape[2])
        self.stacks[self.run][name][self.place, rows, heads, positions[..., None]] = values

    def reader(
        self, name: str
    ) -> Callable[[Int[Array, ""] | int, int], Float[Array, "batch heads slots width"]]:
        """Of so many slots from a first one on. Unlike indexing, it never copies all of the layer's."""
        stack = self.stacks[self.run][name][...]
        _, batch, heads, _, width = stack.shape
        return lambda first, count: jax.lax.dynamic_slice(
            stack, (self.place, 0, 0, first, 0), (1, batch, heads, count, width)
        )[0]


class Cached(NamedTuple):
    """What a layer keeps for one row."""

    shape: tuple[int, ...]
    axes: Axes
    dtype: Any


def _also_known_as[T: type](**new_names: str) -> Callable[[T], T]:
    """Each released name reads its field, and sets it in the constructor and `dataclasses.replace`."""

    def decorate(cls: T) -> T:
        init = cls.__init__

        @functools.wraps(init)
        def __init__(self: Any, *args: Any, **fields: Any) -> None:
            renamed = {new: fields.pop(old) for old, new in new_names.items() if old in fields}
            init(self, *args, **fields | renamed)

        cls.__init__ = __init__
        for old, new in new_names.items():
            setattr(cls, old, property(operator.attrgetter(new)))
        return cls

    return decorate


@_also_known_as(segments="segment_ids", keys="rng_keys")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    positions: Int[Array, "batch length"]
    # Tokens attend within their own segment. 0 marks padding.
    segment_ids: Int[Array, "batch length"]
    # One key for each row, so that no mesh or microbatch changes a draw. None switches dropout off.
    rng_keys: Key[Array, " batch"] | None = None
    kv_cache: KVCache | None = None
    layer: Int[Array, ""] | int | None = None
    compute: ComputeOptions = field(default=ComputeOptions(), metadata={"static": True})
    shared: dict[str, Shaped[Array, "batch ..."]] = field(default_factory=dict)

    @property
    def document_lengths(self) -> Int[Array, "batch length"]:
        """Of each token's document."""
        if self.kv_cache is not None:
            return jnp.broadcast_to(self.kv_cache.lengths[:, None], self.positions.shape)

        def of_row(positions: Array, segment_ids: Array) -> Array:
            return 1 + jax.ops.segment_max(positions, segment_ids, len(positions) + 1)[segment_ids]

        return jax.vmap(of_row)(self.positions, self.segment_ids)

    def fork(self, site: Int[Array, ""] | int) -> Self:
        """The context with independent random keys for one place in the model."""
        if self.rng_keys is None:
            return self
        return dataclasses.replace(
            self, rng_keys=jax.vmap(jax.random.fold_in, (0, None))(self.rng_keys, site)
        )

    def balanced(self) -> Self:
        compute = dataclasses.replace(self.compute, balanced=True)
        positions, segment_ids = balance(self.positions), balance(self.segment_ids)
        return dataclasses.replace(self, positions=positions, segment_ids=segment_ids, compute=compute)

    def in_order(self, x: Shaped[Array, "batch length ..."]) -> Shaped[Array, "batch length ..."]:
        """For whatever depends on the tokens' order. `as_laid_out` undoes it."""
        return unbalance(x) if self.compute.balanced else x

    def as_laid_out(self, x: Shaped[Array, "batch length ..."]) -> Shaped[Array, "batch length ..."]:
        return balance(x) if self.compute.balanced else x

    def at_layer(self, layer: Int[Array, ""] | int, run: str = "", place: Int[Array, ""] | int = 0) -> Self:
        """`place` counts among the layers of the run."""
        kv_cache = self.kv_cache and self.kv_cache.at(run, place)
        return dataclasses.replace(self.fork(layer), layer=layer, kv_cache=kv_cache)
