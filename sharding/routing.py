"""Moves tokens to the rows of a buffer and back. Both ways are gathers, in the backward pass too: a scatter
would add in 16 bits and, on a GPU, in no fixed order.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped


class Routing(NamedTuple):
    """An index past the end stands for none."""

    row_of: Int[Array, "tokens k"]
    choice_in: Int[Array, " rows"]
    """Counted over all tokens' choices."""

    @classmethod
    def to(cls, row_of: Int[Array, "tokens k"], rows: int) -> Self:
        return cls(row_of, _inverse(row_of.ravel(), rows))

    def dispatch(self, x: Float[Array, "tokens embed"]) -> Float[Array, "rows embed"]:
        return _gather_sum(x, self._token_in, self.row_of)

    def dispatch_each(self, values: Shaped[Array, "tokens k"]) -> Shaped[Array, "rows 1"]:
        return _gather_sum(values.reshape(-1, 1), self.choice_in[:, None], self.row_of.reshape(-1, 1))

    def combine(self, rows: Float[Array, "rows embed"]) -> Float[Array, "tokens embed"]:
        """Reads only the rows that were filled."""
        return _gather_sum(rows, self.row_of, self._token_in)

    @property
    def _token_in(self) -> Int[Array, "rows 1"]:
        return self.choice_in[:, None] // self.row_of.shape[1]


def queue_up(bins: Int[Array, "tokens k"], count: int) -> tuple[Int[Array, "tokens k"], Int[Array, " count"]]:
    """How many choices come before each in its bin, and the sizes of the bins. Any from `count` on is no bin."""

    def at_once() -> tuple[Array, Array]:
        inside = bins.reshape(-1, 1) == jnp.arange(count)
        so_far = inside.cumsum(0)
        return so_far[-1], jnp.where(inside, so_far - 1, 0).sum(1)

    def join(sizes: Array, chosen: Array) -> tuple[Array, Array]:
        return sizes.at[chosen].add(1, mode="drop"), sizes.at[chosen].get(mode="fill", fill_value=0)

    def one_by_one() -> tuple[Array, Array]:
        """A CPU counts faster than it sums a table of all choices and bins."""
        return jax.lax.scan(join, jnp.zeros_like(bins, shape=count), bins.ravel())

    sizes, turns = jax.lax.platform_dependent(cpu=one_by_one, default=at_once)
    return turns.reshape(bins.shape), sizes


def _inverse(places: Int[Array, " items"], size: int) -> Int[Array, " size"]:
    items = jnp.arange(len(places))
    # Distinct even where they are out of bounds, so that the scatter needs no order.
    places = jnp.where(places < size, places, size + items)
    return jnp.full(size, len(items)).at[places].set(items, mode="drop", unique_indices=True)


@jax.custom_vjp
def _gather_sum(x: Array, sources: Int[Array, "outputs m"], users: Int[Array, "inputs n"]) -> Array:
    """Each output is the sum of its `sources`. `users` is the same relation, seen from the inputs."""

    def take(indices: Array) -> Array:
        return x.at[indices].get(mode="fill", fill_value=0)

    def one_by_one() -> Array:
        """XLA's CPU back end fuses gathers with additions, but would write them all out for a reduction."""
        wide = jnp.promote_types(x.dtype, jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
        return functools.reduce(jnp.add, (take(each).astype(wide) for each in sources.T)).astype(x.dtype)

    return jax.lax.platform_dependent(cpu=one_by_one, default=lambda: take(sources).sum(1).astype(x.dtype))


_gather_sum.defvjp(
    lambda x, sources, users: (_gather_sum.fun(x, sources, users), (users, sources)),
    lambda reverse, gradient: (_gather_sum(gradient, *reverse), None, None),
)
