"""The two programs that generate: one reads prompts into rows of a batch, and one extends all its rows."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..models.context import Cached, Context, KVCache
from ..models.trees import Params
from ..sharding.axes import constrain
from ..sharding.placement import shardings
from .sampler import Sampler
from .served import ServedModel

# The host looks for stop strings and shows its progress after so many tokens at most.
STEPS_AT_ONCE = 16


class Memory(NamedTuple):
    """What stays on the devices. Both have the rows second."""

    cache: dict[str, dict[str, Array]]
    hidden: Float[Array, "1 rows embed"]
    """Of each row's last token."""


class Rows(NamedTuple):
    """What the host says of each row. One is idle if it is filled up to its stop."""

    tokens: Int[Array, "rows slots"]
    filled: Int[Array, " rows"]
    stop: Int[Array, " rows"]
    number: Int[Array, " rows"]
    """Of the request, and `drawn` of its tokens so far. They and the seed decide each random key."""
    drawn: Int[Array, " rows"]


class Decoding:
    """Compiled for one number of rows and of slots."""

    def __init__(self, served: ServedModel, rows: int, slots: int) -> None:
        self._served, self.rows, self.slots, model = served, rows, slots, served.model
        place = functools.partial(jax.tree.map, is_leaf=lambda each: isinstance(each, Cached))
        self.shapes = place(lambda each: model.layout.place(each, each.axes), self._memory(rows))
        memory, whole = shardings(self.shapes), model.layout.sharding()
        self.empty = model.jit(lambda: self._empty(rows), out_shardings=memory)
        self.prefill = model.jit(self._prefill, out_shardings=memory, donate_argnums=1, static_argnums=2)
        self.decode = model.jit(
            self._decode, out_shardings=(memory, whole, whole), donate_argnums=1, static_argnums=2
        )

    def _prefill(
        self,
        weights: Params,
        memory: Memory,
        chunk: int,
        prompts: Int[Array, "prompts slots"],
        lengths: Int[Array, " prompts"],
        moves: Int[Array, "rows 2"],
    ) -> Memory:
        """Each of the first `moves` is from a prompt to a row, so several rows may share one. The rest are -1."""
        model = self._served.bind(weights)

        def read_chunk(number: Array, fresh: Memory) -> Memory:
            positions = jnp.broadcast_to(number * chunk + jnp.arange(chunk), (len(prompts), chunk))
            tokens = jax.lax.dynamic_slice_in_dim(prompts, number * chunk, chunk, axis=1)
            return self._read(model, fresh, tokens, positions, positions < lengths[:, None], lengths)

        def move(number: Array, memory: Memory) -> Memory:
            def one(into: Array, new: Array) -> Array:
                row = jax.lax.dynamic_index_in_dim(new, moves[number, 0], axis=1)
                return jax.lax.dynamic_update_index_in_dim(into, row, moves[number, 1], axis=1)

            return jax.tree.map(one, memory, fresh)

        fresh = jax.lax.fori_loop(0, -(-lengths.max() // chunk), read_chunk, self._empty(len(prompts)))
        return jax.lax.fori_loop(0, (moves[:, 0] >= 0).sum(), move, memory)

    def _decode(
        self,
        weights: Params,
        memory: Memory,
        sampler: Sampler,
        rows: Rows,
        seed: Int[Array, " words"],
        stop_ids: Int[Array, " stops"],
        fewest_busy: Int[Array, ""],
    ) -> tuple[Memory, Int[Array, "rows steps"], Float[Array, "rows steps"]]:
        """The new tokens, then -1, and their log-probabilities. It ends early once fewer rows are busy."""
        model, key = self._served.bind(weights), functools.reduce(jax.random.fold_in, seed, jax.random.key(0))
        keys, every_row = jax.vmap(jax.random.fold_in, (None, 0))(key, rows.number), jnp.arange(self.rows)

        def step(state: Any) -> Any:
            turn, memory, rows, new, logprobs = state
            busy = rows.filled < rows.stop
            logits = model.logits(memory.hidden[0], self._served.model.compute.platform)
            # In two steps, or XLA would gather the head and not its result.
            logits = constrain(constrain(logits, "batch", "vocab"), "batch", None)
            token, logprob = jax.vmap(sampler)(jax.vmap(jax.random.fold_in)(keys, rows.drawn + turn), logits)
            filled, ended = rows.filled + busy, busy & jnp.isin(token, stop_ids)
            tokens = rows.tokens.at[every_row, rows.filled].set(token, mode="drop")
            rows = rows._replace(tokens=tokens, filled=filled, stop=jnp.where(ended, filled, rows.stop))
            going = filled < rows.stop
            if self._served.has_cache:
                positions = jnp.where(going, filled - 1, 0)[:, None]
                memory = self._read(model, memory, token[:, None], positions, going[:, None], filled)
            else:
                positions = jnp.broadcast_to(jnp.arange(self.slots), tokens.shape)
                memory = self._read(model, memory, tokens, positions, positions < filled[:, None], filled)
            return (
                turn + 1,
                memory,
                rows,
                new.at[:, turn].set(jnp.where(busy, token, -1)),
                logprobs.at[:, turn].set(logprob),
            )

        def goes_on(state: Any) -> Array:
            turn, _, rows, *_ = state
            return (turn < STEPS_AT_ONCE) & ((rows.filled < rows.stop).sum() >= fewest_busy)

        shape = (self.rows, STEPS_AT_ONCE)
        state = jax.lax.while_loop(goes_on, step, (0, memory, rows, jnp.full(shape, -1), jnp.zeros(shape)))
        return state[1], state[3], state[4]

    def _read(
        self,
        model: Any,
        memory: Memory,
        tokens: Int[Array, "rows length"],
        positions: Int[Array, "rows length"],
        real: Bool[Array, "rows length"],
        lengths: Int[Array, " rows"],
    ) -> Memory:
        """Padding writes to the cache too, but no query sees those slots before they are written again."""
        stacks = jax.tree.map(jax.new_ref, memory.cache)
        kv_cache = KVCache(stacks, lengths) if self._served.has_cache else None
        context = Context(positions, jnp.int32(real), kv_cache=kv_cache, compute=self._served.model.compute)
        hidden, last = model(tokens, context)[0], real & (positions == lengths[:, None] - 1)
        picked = jnp.take_along_axis(hidden, last.argmax(1)[:, None, None], axis=1)[:, 0]
        return Memory(
            jax.tree.map(jax.freeze, stacks), jnp.where(last.any(1)[:, None], picked, memory.hidden)
        )

    def _memory(self, rows: int) -> Any:
        model = self._served.model
        hidden = Cached((1, rows, model.config.model.d_model), (None, "batch", None), model.compute.dtype)
        return Memory(self._served.cached(rows, self.slots), hidden)  # pyright: ignore[reportArgumentType]

    def _empty(self, rows: int) -> Memory:
        return jax.tree.map(
            lambda each: constrain(jnp.zeros(each.shape, each.dtype), *each.axes),
            self._memory(rows),
            is_leaf=lambda each: isinstance(each, Cached),
        )
