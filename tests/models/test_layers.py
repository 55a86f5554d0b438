import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshrun.models.context import Context
from meshrun.models.layers.block import dropout
from meshrun.models.layers.norms import RMSNorm
from meshrun.models.layers.rotary import Rotary
from meshrun.trainer.tasks.language_modelling import pack
from tests.support import random_weights, step_of


def test_rotary_uses_hugging_faces_layout():
    turned = Rotary(10_000)(jnp.array([1.0, 0, 0, 0]).reshape(1, 1, 1, 4), jnp.array([[1]]))
    np.testing.assert_allclose(turned.ravel(), [0.5403, 0, 0.8415, 0], atol=1e-4)


def test_rms_norm_uses_its_epsilon():
    np.testing.assert_allclose(RMSNorm(8, eps=1e-5)(jnp.full(8, 0.001)), 0.3015, atol=1e-4)


def test_dropout_keeps_the_mean_and_draws_anew_for_each_row_layer_and_site():
    context = Context(None, None, keys=jax.random.split(jax.random.key(0), 2))
    sites = [context.at_layer(0).fork(0), context.at_layer(0).fork(1), context.at_layer(1).fork(0)]
    draws = np.concatenate([dropout(jnp.ones((2, 100, 100)), 0.25, site) for site in sites]).reshape(6, -1)
    np.testing.assert_allclose(draws.mean(1), 1, atol=0.03)
    np.testing.assert_allclose((draws == 0).mean(1), 0.25, atol=0.02)
    assert np.abs(np.corrcoef(draws) - np.eye(6)).max() < 0.05


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_packed_document_has_the_logits_that_it_has_alone(family):
    ours = step_of(f"model.family={family}")
    model = ours.model.definition.bind(jax.tree.map(jnp.asarray, random_weights(ours)[0]))
    batch = pack([np.array(row) for row in ([5, 6, 2, 7, 2], [9, 8, 2, 7, 2], [7, 2])], 5, eos_id=2)
    context = Context(batch["positions"], batch["segments"])
    logits = jax.jit(lambda model: model.logits(model(batch["tokens"], context)[0]))(model)
    np.testing.assert_array_equal(logits[0, 3:], logits[1, 3:])
    np.testing.assert_allclose(logits[0, 3:], logits[2, :2], atol=1e-5)
    assert np.abs(logits[0, 2] - logits[1, 2]).max() > 0.01
