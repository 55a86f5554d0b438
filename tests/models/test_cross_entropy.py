import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

from meshrun.models.kernels import cross_entropy
from meshrun.models.kernels.cross_entropy import cross_entropy_and_z_loss
from tests.support import assert_trees_close


def cross_entropy_sum(*arguments):
    return cross_entropy_and_z_loss(*arguments)[0]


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
    monkeypatch.setitem(cross_entropy.CHUNK_LOGITS, "cpu", chunk)
    hidden, head, targets, weights = head_inputs

    def plain(hidden, head):
        return (
            3
            * (
                optax.softmax_cross_entropy_with_integer_labels(hidden @ head[:250].T, targets) * weights
            ).sum()
        )

    def ours(hidden, head):
        return 3 * cross_entropy_sum(hidden, head, targets, weights, 250, "cpu")

    results = (jax.jit(jax.value_and_grad(f, (0, 1)))(hidden, head) for f in (ours, plain))
    assert_trees_close(*results, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("by_vocabulary", [False, True])
def test_z_loss_is_that_of_the_whole_capped_logits(head_inputs, by_vocabulary, monkeypatch):
    monkeypatch.setitem(cross_entropy.CHUNK_LOGITS, "cpu", 256 * 5)
    monkeypatch.setattr(cross_entropy, "too_large", lambda _: by_vocabulary)
    hidden, head, targets, weights = head_inputs

    def plain(hidden, head):
        logits = 6 * jnp.tanh(hidden @ head[:250].T / 6)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, targets) * weights
        z_loss = 0.1 * jax.scipy.special.logsumexp(logits, -1) ** 2 * weights
        return 3 * (loss + z_loss).sum(), (loss.sum(), z_loss.sum())

    def ours(hidden, head):
        both = cross_entropy_and_z_loss(hidden, head, targets, weights, 250, "cpu", 6.0, z_weight=0.1)
        return 3 * sum(both), both

    results = (jax.jit(jax.grad(f, (0, 1), has_aux=True))(hidden, head) for f in (ours, plain))
    assert_trees_close(*results, rtol=1e-5, atol=1e-4)


def test_cross_entropy_of_bfloat16_inputs_keeps_float32_accuracy(head_inputs):
    hidden, head = (jnp.asarray(x, jnp.bfloat16) for x in head_inputs[:2])
    targets, weights = head_inputs[2:]
    logits = np.asarray(hidden, np.float64) @ np.asarray(head, np.float64)[:250].T
    picked = np.take_along_axis(scipy.special.log_softmax(logits, -1), targets[..., None], -1)[..., 0]
    np.testing.assert_allclose(
        cross_entropy_sum(hidden, head, targets, weights, 250, "cpu"), -(picked * weights).sum(), 1e-5
    )


def test_padding_rows_of_the_vocabulary_get_no_probability():
    loss = cross_entropy_sum(
        jnp.zeros((1, 1, 4)), jnp.zeros((256, 4)), jnp.array([[3]]), jnp.ones((1, 1)), 250, "cpu"
    )
    np.testing.assert_allclose(loss, 5.5215, atol=1e-4)


def test_cross_entropy_never_holds_all_logits():
    tokens, vocab = (8, 2048), 32768
    shapes = [((*tokens, 16), "float32"), ((vocab, 16), "float32"), (tokens, "int32"), (tokens, "float32")]
    gradient = jax.jit(
        jax.grad(lambda *args: sum(cross_entropy_and_z_loss(*args, vocab, "cpu", z_weight=1e-4)), (0, 1))
    )
    memory = gradient.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 8 * 2048 * vocab / 10
