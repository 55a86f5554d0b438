"""Direct preference optimisation (arXiv:2305.18290)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from ...corpus.examples.conversations import unpack
from ...corpus.tokens import Ids
from ...models.context import Context
from ...models.decoder import LanguageModel
from ...models.kernels.cross_entropy import token_losses
from .task import Batch, ExampleInfo, HostBatch, Loss, Task


class DPO(Task):
    """Each array is `[batch, 2, length]`: chosen, then rejected."""

    reads = "dpo"
    needs_reference = True

    def example(self, row: Ids, draw: ExampleInfo) -> HostBatch:
        return unpack(row.reshape(2, -1))

    def with_reference(self, reference: LanguageModel, batch: Batch) -> Batch:
        return batch | {"reference": self._log_likelihoods(reference, batch)}

    def loss(self, model: LanguageModel, batch: Batch, keys: Key[Array, " batch"] | None) -> Loss:
        rewards = self.config.task.beta * (self._log_likelihoods(model, batch) - batch["reference"])
        margins, real = rewards[:, 0] - rewards[:, 1], batch["weights"].max((1, 2))
        metrics = {"accuracy": margins > 0, "reward_margin": margins, "chosen_reward": rewards[:, 0]}
        total = -(real * jax.nn.log_sigmoid(margins)).sum()
        return Loss(total, real.sum(), {name: (real * each).sum() for name, each in metrics.items()})

    def _log_likelihoods(self, model: LanguageModel, batch: Batch) -> Float[Array, "batch 2"]:
        """Without dropout, which would part the model from its reference before it had learnt anything."""
        rows = {name: jnp.reshape(array, (-1, array.shape[-1])) for name, array in batch.items()}
        hidden, _ = model(rows["tokens"], Context(rows["positions"], rows["segments"], compute=self.compute))
        losses = token_losses(
            hidden,
            model.head_weight,
            rows["targets"],
            model.vocab_size,
            self.compute.platform,
            model.logit_cap,
            self.compute.wire_dtype(hidden.dtype),
        )
        return -(rows["weights"] * losses).sum(-1).reshape(-1, 2)
