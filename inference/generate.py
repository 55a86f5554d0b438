"""Generating text, a token at a time, with a KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from ..common.errors import InputError
from ..models.context import Context, KVCache
from ..models.sharded import ShardedModel
from ..models.trees import Params


@dataclass(frozen=True)
class Sampler:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __call__(self, key: Key[Array, ""], logits: Float[Array, " vocab"]) -> Int[Array, ""]:
        if self.temperature == 0:
            return logits.argmax()
        if self.top_k is None and self.top_p == 1:
            return jax.random.categorical(key, logits / self.temperature)
        best, vocab_ids = jax.lax.top_k(
            logits / self.temperature, min(self.top_k or len(logits), len(logits))
        )
        shares = jax.nn.softmax(best)
        likelier = shares.cumsum() - shares
        return vocab_ids[jax.random.categorical(key, jnp.where(likelier < self.top_p, best, -jnp.inf))]


def generate(
    sharded: ShardedModel,
    params: Params,
    prompt: Int[np.ndarray, " tokens"],
    most: int,
    sampler: Sampler,
    stop_ids: Sequence[int],
    seed: int = 0,
) -> list[int]:
    """At most `most` tokens that follow the prompt, up to but without one that stops it."""
    shape = sharded.config.model
    if sharded.compute.pipeline:
        raise InputError(
            "One text cannot fill a pipeline. Sample with mesh.stage=1; any checkpoint opens so."
        )
    if prompt.max() >= shape.vocab:
        raise InputError(
            f"The prompt has token {prompt.max()}, but the model knows {shape.vocab}. Change it."
        )
    # A model has learnt nothing about distances beyond its rows, so a long text restarts from its latter part.
    published = getattr(shape, "max_positions", None) if shape.init_from else None
    reach = min(max(published or 0, sharded.config.data.seq_len), len(prompt) + most)
    extend = sharded.jit(lambda *args: _extend(sharded, sampler, stop_ids, *args))
    text, end = prompt.tolist(), len(prompt) + most
    while len(text) < end:
        known = text if len(text) <= reach else text[-(reach // 2 + 1) :]
        window = np.pad(known, (0, reach + 1 - len(known)))
        key = jax.random.fold_in(jax.random.key(seed), len(text))
        stop = min(reach + 1, len(known) + end - len(text))
        if shape.short_text and len(known) <= shape.short_text:
            stop = min(stop, shape.short_text + 1)
        window, filled = jax.device_get(extend(params, window, len(known), stop, key))
        text += window[len(known) : filled].tolist()
        if text[-1] in stop_ids:
            return text[len(prompt) : -1]
    return text[len(prompt) :]


def _extend(
    sharded: ShardedModel,
    sampler: Sampler,
    stop_ids: Sequence[int],
    params: Params,
    window: Int[Array, " slots"],
    known: Array,
    stop: Array,
    key: Array,
) -> tuple[Int[Array, " slots"], Array]:
    """Fills the window from `known` to `stop`, or to the end of the document."""
    model, compute = sharded.definition.bind(params), sharded.compute.for_decoding()
    cached = model.has_stock_attention
    stacks = jax.tree.map(jax.new_ref, model.empty_cache(1, len(window) - 1, compute.dtype) if cached else {})

    def read(tokens: Int[Array, " new"], start: Array, filled: Array) -> Float[Array, "new embed"]:
        positions = start + jnp.arange(len(tokens))[None]
        kv_cache = KVCache(stacks, filled[None]) if cached else None
        context = Context(positions, jnp.int32(positions < filled), kv_cache=kv_cache, compute=compute)
        return model(tokens[None], context)[0][0]

    def choose(window: Array, filled: Array, hidden: Array) -> tuple[Array, Array]:
        token = sampler(jax.random.fold_in(key, filled), model.logits(hidden))
        return window.at[filled].set(token), filled + 1

    def prefill(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """It reads the padding after the text too. No query sees those slots before they are overwritten."""
        window, filled = state
        return choose(window, filled, read(window[:-1], jnp.int32(0), filled)[filled - 1])

    def decode(state: tuple[Array, Array]) -> tuple[Array, Array]:
        window, filled = state
        return choose(window, filled, read(window[filled - 1][None], filled - 1, filled)[0])

    def unfinished(state: tuple[Array, Array]) -> Array:
        window, filled = state
        return (filled < stop) & (window[filled - 1] != jnp.array(stop_ids)).all()

    return jax.lax.while_loop(unfinished, decode if cached else prefill, prefill((window, known)))
