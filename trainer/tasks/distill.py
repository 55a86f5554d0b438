"""Knowledge distillation (arXiv:1503.02531), on stored text or on the student's own samples (arXiv:2306.13649)."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jaxtyping import Array, Key

from ...corpus.examples.conversations import unpack
from ...corpus.tokens import Ids
from ...models.context import Auxiliary, ComputeOptions, Context
from ...models.decoder import LanguageModel
from ...models.kernels.divergence import LazyLogits, divergence_and_cross_entropy
from .language_modelling import Pretrain, summed
from .samples import Sample, completion_states, sample_arrays
from .task import Batch, BoundModel, ExampleInfo, FrozenModel, HostBatch, Loss


class Distill(Pretrain):
    """In evaluation on stored text the loss is the plain cross-entropy, and so compares with any other run's."""

    def frozen_models(self) -> dict[str, FrozenModel]:
        assert self.config.task.teacher
        return {"teacher": FrozenModel(self.config.task.teacher)}

    def example(self, row: Ids, draw: ExampleInfo) -> HostBatch:
        if self.config.task.on_policy:
            return {"prompt": row}
        return unpack(row) if self.config.task.learns_from == "chats" else super().example(row, draw)

    def from_samples(self, samples: Sequence[Sample], rows: int) -> HostBatch:
        batch = sample_arrays(samples, rows, self.config.data.seq_len, self.config.completion_tokens)
        batch["weights"] = batch.pop("mask")
        return batch

    def with_models(self, models: Mapping[str, BoundModel], batch: Batch) -> Batch:
        teacher, compute = models["teacher"]
        # A student with more rows may sample one of them.
        known = batch | {"tokens": jnp.minimum(batch["tokens"], teacher.vocab_size - 1)}
        return batch | {"teacher": self._logits(teacher, known, None, compute)[0]}

    def loss(self, model: LanguageModel, batch: Batch, keys: Key[Array, " batch"] | None) -> Loss:
        task, weights = self.config.task, batch["weights"]
        student, auxiliary = self._logits(model, batch, keys, self.compute)
        by_token = divergence_and_cross_entropy(
            student,
            batch["teacher"],
            batch["targets"],
            self.compute.platform,
            task.temperature,
            task.divergence == "reverse",
            self.compute.wire_dtype(student.hidden.dtype),
        )
        divergence, cross_entropy = ((weights * each).sum() for each in by_token)
        metrics = {"divergence": divergence} | summed(auxiliary, weights)
        if keys is None and not task.on_policy:
            return Loss(cross_entropy, weights.sum(), metrics)
        # The divergence's gradient shrinks with the square of the temperature.
        total = task.temperature**2 * divergence
        if task.text_weight:
            total = (1 - task.text_weight) * total + task.text_weight * cross_entropy
        if task.on_policy:  # The mean surprise of what was drawn estimates it without bias.
            metrics["entropy"] = -(weights * batch["sampler_logprobs"]).sum()
        else:
            metrics["cross_entropy"] = cross_entropy
        return Loss(total, weights.sum(), metrics)

    def _logits(
        self, model: LanguageModel, batch: Batch, keys: Key[Array, " batch"] | None, compute: ComputeOptions
    ) -> tuple[LazyLogits, Auxiliary]:
        """Those that predict the batch's `targets`."""
        if self.config.task.on_policy:
            hidden, auxiliary = completion_states(model, batch, compute), {}
        else:
            context = Context(batch["positions"], batch["segments"], keys, compute=compute)
            hidden, auxiliary = model(batch["tokens"], context)
        return LazyLogits(hidden, model.head_weight, model.vocab_size, model.logit_cap), auxiliary
