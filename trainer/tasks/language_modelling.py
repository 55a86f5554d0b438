"""Tasks that predict tokens: pretraining, supervised fine-tuning, and masked language modelling."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key, Shaped

from ...corpus.examples.conversations import unpack
from ...corpus.tokens import Ids
from ...models.context import TALLY, Auxiliary, Context
from ...models.decoder import LanguageModel
from ...models.kernels.cross_entropy import cross_entropy_and_z_loss
from .task import Batch, ExampleInfo, HostBatch, Loss, Task

_MASKED, _RANDOM = 0.8, 0.1  # Of the tokens to predict. The rest stay as they are.


class Pretrain(Task):
    """Next-token prediction on packed documents."""

    def example(self, row: Ids, draw: ExampleInfo) -> HostBatch:
        return {
            name: rows[0]
            for name, rows in pack([row], self.config.data.seq_len, draw.tokenizer.eos_id).items()
        }

    def collate(self, rows: Sequence[Ids], draws: Sequence[ExampleInfo]) -> HostBatch:
        if type(self).example is not Pretrain.example:
            return super().collate(rows, draws)
        return pack(rows, self.config.data.seq_len, draws[0].tokenizer.eos_id)  # The same, all at once.

    def loss(self, model: LanguageModel, batch: Batch, keys: Key[Array, " batch"] | None) -> Loss:
        context = Context(batch["positions"], batch["segments"], keys, compute=self.compute)
        hidden, auxiliary = model(batch["tokens"], context)
        targets, weights = batch["targets"], batch["weights"]
        total, z_loss = cross_entropy_and_z_loss(
            hidden,
            model.head_weight,
            targets,
            weights,
            model.vocab_size,
            self.compute.platform,
            model.logit_cap,
            self.compute.wire_dtype(hidden.dtype),
            self.config.task.z_loss,
        )
        metrics = summed(auxiliary, weights) | ({"z_loss": z_loss} if self.config.task.z_loss else {})
        return Loss(total, weights.sum(), metrics)


class SFT(Pretrain):
    """Next-token prediction of what the assistant says."""

    reads = "sft"

    def example(self, row: Ids, draw: ExampleInfo) -> HostBatch:
        return unpack(row)


class MLM(Pretrain):
    """As BERT was trained."""

    def example(self, row: Ids, draw: ExampleInfo) -> HostBatch:
        packed, tokenizer = super().example(row, draw), draw.tokenizer
        tokens = packed["tokens"]
        chance, fate = draw.rng.random((2, len(tokens)))
        ordinary = (packed["segments"] > 0) & ~np.isin(tokens, [*tokenizer.special_ids])
        chosen = ordinary & (chance < self.config.task.mask_rate)
        others = draw.rng.integers(tokenizer.vocab_size, size=len(tokens), dtype=np.int32)
        masks = np.full_like(tokens, tokenizer.id_of("mask_token"))
        disguised = np.select([fate < _MASKED, fate < _MASKED + _RANDOM], [masks, others], tokens)
        shown = np.where(chosen, disguised, tokens).astype(np.int32)
        return packed | {"tokens": shown, "targets": tokens, "weights": chosen.astype(np.float32)}


def pack(
    windows: Sequence[Int[np.ndarray, " tokens"]], seq_len: int, eos_id: int
) -> dict[str, Shaped[np.ndarray, "batch length"]]:
    """Windows of a token stream as rows in which documents don't see each other.

    A full window has `seq_len + 1` tokens, since the last input needs its target. A shorter one is padded.
    """
    stream = np.zeros((len(windows), seq_len + 1), np.int32)
    for row, window in zip(stream, windows, strict=True):
        row[: len(window)] = window
    tokens, targets = stream[:, :-1], stream[:, 1:]
    index = np.arange(seq_len, dtype=np.int32)
    # Padding is known by its place, never by its id: any id may also be a real token.
    lengths = np.array([len(window) for window in windows])[:, None]

    ends = tokens == eos_id
    starts = np.ones_like(ends)
    starts[:, 1:] = ends[:, :-1]
    return {
        "tokens": tokens,
        "targets": targets,
        "weights": (~ends & (index + 1 < lengths)).astype(np.float32),
        "positions": index - np.maximum.accumulate(starts * index, axis=1),
        "segments": starts.cumsum(axis=1, dtype=np.int32) * (index < lengths),
    }


def summed(auxiliary: Auxiliary, weights: Float[Array, "batch length"]) -> dict[str, Array]:
    """A row's figures count once for each of its targets, as its loss does. A tally counts once."""
    return {
        name: rows.sum(0)
        if name.startswith(TALLY)
        else jnp.tensordot(weights.sum(1), rows, 1, precision="highest")
        for name, rows in auxiliary.items()
    }
