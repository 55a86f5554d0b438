from collections.abc import Callable

from flax import nnx
from jaxtyping import Array, Float

from ...sharding.axes import STREAM, constrain
from ..context import Auxiliary, Context
from .attention import Attention
from .dropout import dropout
from .norms import Norm

type Stream = Float[Array, "batch length embed"]
type Layer = Callable[[Stream, Context], tuple[Stream, Auxiliary]]


class Block(nnx.Module):
    """A pre-norm transformer block. As a `sandwich` it also norms what attention and the MLP give back."""

    def __init__(
        self,
        attention: Attention,
        mlp: Layer,
        norm: Callable[[], Norm],
        dropout_rate: float,
        sandwich: bool = False,
    ) -> None:
        self.attention_norm, self.attention = norm(), attention
        self.mlp_norm, self.mlp = norm(), mlp
        self.attention_out_norm, self.mlp_out_norm = (norm(), norm()) if sandwich else (None, None)
        self.dropout_rate = dropout_rate

    def __call__(self, x: Stream, context: Context) -> tuple[Stream, Auxiliary]:
        update = self.attention(_leave_stream(self.attention_norm(x)), context)
        x = x + self._finish(update, self.attention_out_norm, context.fork(0))
        update, auxiliary = self.mlp(_leave_stream(self.mlp_norm(x)), context)
        return x + self._finish(update, self.mlp_out_norm, context.fork(1)), auxiliary

    def _finish(self, update: Stream, norm: Norm | None, context: Context) -> Stream:
        return dropout(norm(update) if norm else update, self.dropout_rate, context)


class PostNormBlock(Block):
    def __call__(self, x: Stream, context: Context) -> tuple[Stream, Auxiliary]:
        update = self.attention(_leave_stream(x), context)
        x = self.attention_norm(x + self._finish(update, None, context.fork(0)))
        update, auxiliary = self.mlp(_leave_stream(x), context)
        return self.mlp_norm(x + self._finish(update, None, context.fork(1))), auxiliary


def _leave_stream(x: Stream) -> Stream:
    return constrain(constrain(x, *STREAM), "batch", "length", None)
