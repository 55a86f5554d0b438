"""What a user might write."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from meshrun.models import Llama


class FlaxMLP(nnx.Module):
    def __init__(self, width, hidden, rngs):
        self.first, self.second = nnx.Linear(width, hidden, rngs=rngs), nnx.Linear(hidden, width, rngs=rngs)

    def __call__(self, x, context):
        return self.second(jax.nn.relu(self.first(x))), {}


class FlaxLlama(Llama):
    def make_mlp(self, config, rngs):
        return FlaxMLP(config.d_model, config.options.get("hidden", 64), rngs)


class FlaxAttention(nnx.Module):
    def __init__(self, config, rngs):
        self.inner = nnx.MultiHeadAttention(config.heads, config.d_model, decode=False, rngs=rngs)

    def __call__(self, x, context):
        return self.inner(x, mask=jnp.tri(x.shape[1], dtype=bool))


class OwnAttention(Llama):
    def make_attention(self, config, rngs):
        return FlaxAttention(config, rngs)

    def make_norm(self, config, width, rngs):
        return nnx.LayerNorm(width, rngs=rngs)


class Unchanged(Llama):
    def __init__(self, config, *, rngs, label="none"):
        super().__init__(config, rngs=rngs)
        self.label = label


def adamw(learning_rate):
    def matrices(params):
        return jax.tree.map_with_path(lambda path, _: path[-1].key == "weight", params)

    return optax.adamw(learning_rate, b2=0.95, weight_decay=0.1, mask=matrices)


def sgd(learning_rate):
    return optax.sgd(learning_rate)


def awkward(learning_rate):
    """Its state has a random key, booleans, an infinity, bfloat16, and vectors as long as each of a weight's sides."""
    inner = optax.chain(
        optax.add_noise(1e-6, 0.5, key=0),
        optax.scale_by_sm3(),
        optax.trace(0.5, accumulator_dtype=jnp.bfloat16),
        optax.scale_by_learning_rate(learning_rate),
        optax.contrib.reduce_on_plateau(accumulation_size=100),
    )
    return optax.apply_if_finite(inner, 3)


def whole_stack(learning_rate):
    """Filler layers, or layers out of order, would change its statistics."""
    return optax.chain(
        optax.scale_by_factored_rms(min_dim_size_to_factor=2),
        optax.clip_by_block_rms(0.1),
        optax.scale_by_learning_rate(learning_rate),
    )


def accumulating(learning_rate):
    return optax.MultiSteps(optax.lion(learning_rate), 2)


def line_search(learning_rate):
    return optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(8))


def nothing(_):
    return None


def inverse(config):
    return lambda step: config.lr * (config.decay_steps - step) / (1 + step)
