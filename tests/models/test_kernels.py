import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

from meshrun.models.kernels import cross_entropy
from meshrun.models.kernels.attention import KERNELS
from meshrun.models.kernels.cross_entropy import cross_entropy_sum
from tests.support import assert_trees_close


@pytest.mark.parametrize("kernel", ["reference", "xla"])
@pytest.mark.parametrize("length", [7, 300])
def test_attention_matches_jax(kernel, length):
    rng = np.random.default_rng(length)
    q, k, v, cotangent = (rng.normal(size=(2, length, heads, 8)).astype(np.float32) for heads in (4, 2, 2, 4))
    segments = 1 + (rng.random((2, length)) < 3 / length).cumsum(1)
    same = (segments[:, :, None] == segments[:, None, :])[:, None]

    def with_gradients(attend):
        out, backward = jax.vjp(attend, q, k, v)
        return out, backward(cotangent)

    ours = jax.jit(lambda: with_gradients(lambda *qkv: KERNELS[kernel](*qkv, segments)))()
    theirs = jax.jit(
        lambda: with_gradients(
            lambda *qkv: jax.nn.dot_product_attention(*qkv, mask=same, scale=1, is_causal=True)
        )
    )()
    assert_trees_close(ours, theirs, atol=5e-5)


@pytest.fixture
def head_inputs():
    rng = np.random.default_rng(0)
    hidden, head = (
        rng.normal(size=(3, 7, 16)).astype(np.float32),
        rng.normal(size=(256, 16)).astype(np.float32),
    )
    return hidden, head, rng.integers(250, size=(3, 7)), rng.integers(2, size=(3, 7)).astype(np.float32)


@pytest.mark.parametrize("chunk", [256 * 5, 2**20])
def test_cross_entropy_gradients_match_optax(head_inputs, chunk, monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_LOGITS", chunk)
    hidden, head, targets, weights = head_inputs

    def plain(hidden, head):
        return (
            3
            * (
                optax.softmax_cross_entropy_with_integer_labels(hidden @ head[:250].T, targets) * weights
            ).sum()
        )

    def ours(hidden, head):
        return 3 * cross_entropy_sum(hidden, head, targets, weights, 250)

    results = (jax.jit(jax.value_and_grad(f, (0, 1)))(hidden, head) for f in (ours, plain))
    assert_trees_close(*results, rtol=1e-5, atol=1e-4)


def test_cross_entropy_of_bfloat16_inputs_keeps_float32_accuracy(head_inputs):
    hidden, head = (jnp.asarray(x, jnp.bfloat16) for x in head_inputs[:2])
    targets, weights = head_inputs[2:]
    logits = np.asarray(hidden, np.float64) @ np.asarray(head, np.float64)[:250].T
    picked = np.take_along_axis(scipy.special.log_softmax(logits, -1), targets[..., None], -1)[..., 0]
    np.testing.assert_allclose(
        cross_entropy_sum(hidden, head, targets, weights, 250), -(picked * weights).sum(), 1e-5
    )


def test_padding_rows_of_the_vocabulary_get_no_probability():
    loss = cross_entropy_sum(
        jnp.zeros((1, 1, 4)), jnp.zeros((256, 4)), jnp.array([[3]]), jnp.ones((1, 1)), 250
    )
    np.testing.assert_allclose(loss, 5.5215, atol=1e-4)


def test_cross_entropy_never_holds_all_logits():
    tokens, vocab = (8, 2048), 32768
    shapes = [((*tokens, 16), "float32"), ((vocab, 16), "float32"), (tokens, "int32"), (tokens, "float32")]
    gradient = jax.jit(jax.grad(lambda *args: cross_entropy_sum(*args, vocab), (0, 1)))
    memory = gradient.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 8 * 2048 * vocab / 10
