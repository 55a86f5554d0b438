"""Next-token prediction on packed documents."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Key

from ...corpus.tokens import Ids
from ...models.context import Context
from ...models.decoder import LanguageModel
from ...models.kernels.cross_entropy import cross_entropy_sum
from ..data.packing import pack
from .task import Batch, Draw, Loss, Rows, Task


class Pretrain(Task):
    def example(self, row: Ids, draw: Draw) -> Rows:
        return {
            name: rows[0]
            for name, rows in pack([row], self.config.data.seq_len, draw.tokenizer.eos_id).items()
        }

    def collate(self, rows: Sequence[Ids], draws: Sequence[Draw]) -> Rows:
        if type(self).example is not Pretrain.example:
            return super().collate(rows, draws)
        return pack(rows, self.config.data.seq_len, draws[0].tokenizer.eos_id)  # The same, all at once.

    def loss(self, model: LanguageModel, batch: Batch, keys: Key[Array, " batch"] | None) -> Loss:
        context = Context(batch["positions"], batch["segments"], keys, compute=self.compute)
        hidden, auxiliary = model(batch["tokens"], context)
        targets, weights = batch["targets"], batch["weights"]
        total = cross_entropy_sum(
            hidden,
            model.head_weight,
            targets,
            weights,
            model.vocab_size,
            self.compute.platform,
            model.logit_cap,
            self.compute.travelling(hidden.dtype),
        )
        # A row's figures count once for each of its targets, as its loss does.
        metrics = {
            name: jnp.tensordot(weights.sum(1), rows, 1, precision="highest")
            for name, rows in auxiliary.items()
        }
        return Loss(total, weights.sum(), metrics)
