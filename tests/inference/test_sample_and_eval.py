import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from meshrun.corpus import Corpus
from meshrun.corpus.tokenizer import ByteTokenizer
from meshrun.inference.generate import Sampler, generate
from meshrun.models.context import Context
from meshrun.sharding.placement import shardings
from meshrun.trainer.evaluate import evaluate
from tests.support import random_weights, step_of


def logits_function(ours, params):
    """Logits of one unpacked row, with no cache and no chunks."""

    @jax.jit
    def padded(params, tokens):
        model, positions = ours.model.definition.bind(params), jnp.arange(16)[None]
        return model.logits(model(tokens[None], Context(positions, jnp.ones_like(positions)))[0])[0]

    return lambda tokens: np.asarray(padded(params, np.pad(tokens, (0, 16 - len(tokens)))))[: len(tokens)]


@pytest.mark.parametrize(("family", "devices"), [("mixtral", 4), ("gpt2", 1), ("gemma2", 1)])
def test_greedy_text_with_the_cache_is_that_without(family, devices):
    ours = step_of(
        f"model.family={family}",
        "model.sliding_window=7",
        f"model.tie_embeddings={family == 'gpt2'}",
        f"mesh={{tensor: {min(devices, 2)}}}",
        devices=devices,
    )
    params = jax.tree.map(lambda w: 3 * w, random_weights(ours)[0])
    logits, text = logits_function(ours, params), [5, 9, 200]
    params = jax.device_put(params, shardings(ours.state_shapes.params))
    while len(text) < 17:
        text.append(int(logits(text)[-1].argmax()))
    assert len(set(text)) > 6

    longer = generate(ours.model, params, np.array(text[:3]), 30, Sampler(temperature=0), stop_ids=[-1])
    assert (longer[:14], len(longer)) == (text[3:], 30)
    assert longer[14] == logits(text[-9:])[-1].argmax()
    stopped = generate(
        ours.model, params, np.array(text[:3]), 30, Sampler(temperature=0), stop_ids=[-1, text[8]]
    )
    assert stopped == text[3 : text.index(text[8], 3)]


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (Sampler(), [1, 4, 2, 3]),
        (Sampler(temperature=0.5), [1, 16, 4, 9]),
        (Sampler(temperature=0), [0, 1, 0, 0]),
        (Sampler(top_k=2), [0, 4, 0, 3]),
        (Sampler(top_k=50), [1, 4, 2, 3]),
        (Sampler(top_p=0.75), [0, 4, 2, 3]),
        (Sampler(top_p=0.01), [0, 1, 0, 0]),
    ],
)
def test_samplers_draw_from_the_right_distribution(sampler, weights):
    logits = jnp.log(jnp.array([0.1, 0.4, 0.2, 0.3]))
    draws = jax.jit(jax.vmap(sampler, (0, None)))(jax.random.split(jax.random.key(0), 10_000), logits)
    np.testing.assert_allclose(
        np.bincount(draws, minlength=4) / 10_000, np.divide(weights, sum(weights)), atol=0.015
    )


class InMemory(list):
    def request(self, start, stop):
        return lambda: np.array(self[start:stop])


def test_evaluation_weighs_a_ragged_last_batch_by_its_tokens():
    ours = step_of("data.batch_size=4", "model.dropout=0.5", "step.microbatches=2", devices=2)
    params = random_weights(ours)[0]
    logits, rng = logits_function(ours, params), np.random.default_rng(0)
    sets = {
        "five rows": InMemory(rng.integers(250, size=81)),
        "a part of one": InMemory(rng.integers(250, size=7)),
    }
    expected = {}
    for name, tokens in sets.items():
        windows = [tokens[start : start + 17] for start in range(0, len(tokens) - 1, 16)]
        picked = [scipy.special.log_softmax(logits(w[:-1]), -1)[range(len(w) - 1), w[1:]] for w in windows]
        expected[name] = -np.concatenate(picked)

    corpus = Corpus(ByteTokenizer(), 250, {}, sets)
    result = evaluate(ours.objective, params, {}, corpus)
    assert result["tokens"] == 86
    assert result["loss"] == pytest.approx(np.concatenate(list(expected.values())).mean(), rel=1e-5)
    assert result["sets"]["five rows"] == {
        "loss": pytest.approx(expected["five rows"].mean(), rel=1e-5),
        "tokens": 80,
    }
    ours.model.config = ours.config.with_keys("eval", batches=1)
    assert evaluate(ours.objective, params, {}, corpus)["tokens"] == 70
