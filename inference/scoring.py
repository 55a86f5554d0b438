"""The log-probabilities of given tokens. Texts are packed into rows, and only the scored tokens meet the head."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..models.context import Context
from ..models.trees import Params
from ..sharding.axes import constrain
from .requests import Text
from .served import ServedModel, power_of_two

# On a device, in one call; and of those, how many meet the head at once.
_TOKENS, _HEAD_TOKENS = {"cpu": 1024, "gpu": 16384, "tpu": 8192}, 128
_SHORTEST_ROW = 256


class Scorer:
    def __init__(self, served: ServedModel) -> None:
        self._served = served
        self._run = served.model.jit(self._score, out_shardings=served.model.layout.sharding())

    def score(self, weights: Params, texts: Sequence[Text]) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """In any order: a text's number, each scored token's log-probability, and whether it was the likeliest."""
        by_length = defaultdict(list)
        for number, text in enumerate(texts):
            length = power_of_two(max(len(text.tokens) - 1, _SHORTEST_ROW))
            # A user's own attention may know no longer rows than it was trained on.
            by_length[length if self._served.has_cache else min(length, self._served.reach)].append(number)
        for length, numbers in by_length.items():
            rows = (
                max(_TOKENS.get(self._served.model.compute.platform, 8192) // length, 1) * self._served.shards
            )
            for places in _packed([(n, len(texts[n].tokens) - 1) for n in numbers], rows, length):
                tokens, targets, positions, segment_ids = np.zeros((4, rows, length), np.int32)
                wanted = np.zeros((rows, length), bool)
                for number, row, span in places:
                    ids, scored = texts[number]
                    tokens[row, span], targets[row, span], positions[row, span] = (
                        ids[:-1],
                        ids[1:],
                        range(len(ids) - 1),
                    )
                    segment_ids[row, span], wanted[row, span.stop - scored : span.stop] = span.start + 1, True
                logprobs, greedy = jax.device_get(
                    self._run(weights, tokens, targets, positions, segment_ids, wanted)
                )
                for number, row, span in places:
                    yield number, logprobs[row, span][wanted[row, span]], greedy[row, span][wanted[row, span]]

    def _score(
        self,
        weights: Params,
        tokens: Int[Array, "rows length"],
        targets: Int[Array, "rows length"],
        positions: Int[Array, "rows length"],
        segment_ids: Int[Array, "rows length"],
        wanted: Bool[Array, "rows length"],
    ) -> tuple[Float[Array, "rows length"], Bool[Array, "rows length"]]:
        model, shards = self._served.bind(weights), self._served.shards
        hidden, _ = model(tokens, Context(positions, segment_ids, compute=self._served.model.compute))
        hidden, targets, wanted = (x.reshape(shards, -1, *x.shape[2:]) for x in (hidden, targets, wanted))
        order, each_shard = jnp.argsort(~wanted), jnp.arange(shards)[:, None]

        def chunk(number: Array, results: Any) -> Any:
            at = each_shard, jax.lax.dynamic_slice_in_dim(order, number * _HEAD_TOKENS, _HEAD_TOKENS, axis=1)
            logits = constrain(model.logits(hidden[at]), "batch", None, "vocab")
            picked = jnp.take_along_axis(logits, targets[at][..., None], -1)[..., 0]
            found = picked - jax.nn.logsumexp(logits, -1), picked == logits.max(-1)
            return tuple(result.at[at].set(new) for result, new in zip(results, found, strict=True))

        empty = jnp.zeros(wanted.shape), jnp.zeros_like(wanted)
        logprobs, greedy = jax.lax.fori_loop(0, -(-wanted.sum(1).max() // _HEAD_TOKENS), chunk, empty)
        return logprobs.reshape(tokens.shape), greedy.reshape(tokens.shape)


def _packed(sizes: list[tuple[int, int]], rows: int, length: int) -> Iterator[list[tuple[int, int, slice]]]:
    """Batches of each text's number, row and span. A row takes the longest that is left, then the shortest."""
    left = sorted(sizes, key=lambda each: each[1])
    low, high = 0, len(left)
    while low < high:
        places = []
        for row in range(rows):
            filled = 0
            while low < high and filled + left[low][1] <= length:
                if filled + left[high - 1][1] <= length:
                    (number, size), high = left[high - 1], high - 1
                else:
                    (number, size), low = left[low], low + 1
                places.append((number, row, slice(filled, filled := filled + size)))
        yield places
