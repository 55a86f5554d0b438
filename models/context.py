"""What a block knows besides its input."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key, Shaped

from ..configs.pipeline import Pipeline
from ..sharding.context_parallel import balance, unbalance

# Per-row figures that a block reports, such as a router's loss. The stack sums them over layers.
type Auxiliary = dict[str, Float[Array, "batch ..."]]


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

    def wire_dtype(self, dtype: Any) -> Any:
        """The type in which a matrix for such activations is gathered, and its gradient summed across devices."""
        return jnp.float32 if self.reduce_in_f32 else dtype

    def for_decoding(self) -> Self:
        return dataclasses.replace(self, remat="none", scan=True, cast_once=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    """The keys and values of the tokens so far, in references that attention writes to."""

    keys: Any  # Ref["layers batch slots kv_heads head_dim"]
    values: Any
    filled: Int[Array, ""]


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

    def at_layer(self, layer: Int[Array, ""] | int) -> Self:
        return dataclasses.replace(self.fork(layer), layer=layer)
