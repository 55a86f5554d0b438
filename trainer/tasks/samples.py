"""A model's own completions, as the arrays of a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...inference.requests import Completion
from ...models.context import ComputeOptions, Context
from ...models.decoder import LanguageModel

type Arrays = dict[str, np.ndarray]


class Sample(NamedTuple):
    """Those of one prompt follow each other."""

    tokens: list[int]
    """Of the prompt."""
    prompt: Any
    """Text or messages, if there are rewards."""
    completion: Completion
    rewards: dict[str, float | None]
    """By function, without their weights."""


def sample_arrays(samples: Sequence[Sample], rows: int, seq_len: int, max_tokens: int) -> Arrays:
    """The sampled ids themselves, never their text tokenised again. Rows beyond the samples are padding.

    `targets`, `mask` and `sampler_logprobs` cover only the completion, with the token that ends it.
    """
    tokens, segments = np.zeros((2, rows, seq_len), np.int32)
    targets, first = np.zeros((rows, max_tokens), np.int32), np.zeros(rows, np.int32)
    mask, logprobs = np.zeros((2, rows, max_tokens), np.float32)
    for row, (prompt, _, completion, _) in enumerate(samples):
        inputs, length = prompt + completion.tokens[:-1], len(completion.tokens)
        tokens[row, : len(inputs)], segments[row, : len(inputs)], first[row] = inputs, 1, len(prompt) - 1
        targets[row, :length], mask[row, :length], logprobs[row, :length] = (
            completion.tokens,
            1,
            completion.logprobs,
        )
    positions = segments * np.arange(seq_len, dtype=np.int32)
    inputs = {"tokens": tokens, "positions": positions, "segments": segments}
    return inputs | {"first": first, "targets": targets, "mask": mask, "sampler_logprobs": logprobs}


def completion_states(
    model: LanguageModel, batch: dict[str, Any], compute: ComputeOptions
) -> Float[Array, "batch max_tokens embed"]:
    """Those that predict `targets`. Without dropout, which would part the model from the one that sampled."""
    hidden, _ = model(batch["tokens"], Context(batch["positions"], batch["segments"], compute=compute))
    places = batch["first"][:, None] + jnp.arange(batch["targets"].shape[1])
    return jnp.take_along_axis(hidden, places[..., None], axis=1, mode="clip")
