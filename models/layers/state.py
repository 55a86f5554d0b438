"""Model state: arrays that lie among the weights, and are sharded and saved like them, but take no gradient."""

from typing import ClassVar

import jax
from flax import nnx
from jaxtyping import Array


class State(nnx.Variable):
    """It stays as it is, unless a subclass names a `tally`."""

    tally: ClassVar[str | None] = None
    """What its layer reports under this name is summed over the step's rows, and given to `after`."""

    def read(self) -> Array:
        return jax.lax.stop_gradient(self[...])

    def after(self, value: Array, tally: Array) -> Array:
        """Both have the stacked layers first. Layers that fill up a pipeline have a tally of zero."""
        raise NotImplementedError
