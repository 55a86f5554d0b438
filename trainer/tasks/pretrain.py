"""Next-token prediction on packed documents."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key

from ...models.context import Context
from ...models.decoder import Decoder
from ...models.kernels.cross_entropy import cross_entropy_sum
from ..data.packing import pack
from .task import Batch, Loss, Task


class Pretrain(Task):
    def batch_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        shape = (self.config.data.batch_size, self.config.data.seq_len)
        example = pack([np.zeros(2, np.int32)], 1, eos_id=0)
        return {name: jax.ShapeDtypeStruct(shape, array.dtype) for name, array in example.items()}

    def loss(self, model: Decoder, batch: Batch, keys: Key[Array, " batch"] | None) -> Loss:
        context = Context(batch["positions"], batch["segments"], keys, compute=self.compute)
        hidden, auxiliary = model(batch["tokens"], context)
        targets, weights = batch["targets"], batch["weights"]
        total = cross_entropy_sum(
            hidden, model.head_weight, targets, weights, model.vocab_size, self.compute.platform
        )
        # A row's figures count once for each of its targets, as its loss does.
        metrics = {
            name: jnp.tensordot(weights.sum(1), rows, 1, precision="highest")
            for name, rows in auxiliary.items()
        }
        return Loss(total, weights.sum(), metrics)
