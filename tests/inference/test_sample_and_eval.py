import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from meshrun.corpus import Corpus
from meshrun.corpus.tokenizer import ByteTokenizer
from meshrun.models.context import Context
from meshrun.trainer.evaluate import evaluate
from tests.support import random_weights, step_of


def logits_function(ours, params):
    """Logits of one unpacked row, with no cache and no chunks."""

    @jax.jit
    def padded(params, tokens):
        model, positions = ours.model.definition.bind(params), jnp.arange(16)[None]
        return model.logits(model(tokens[None], Context(positions, jnp.ones_like(positions)))[0])[0]

    return lambda tokens: np.asarray(padded(params, np.pad(tokens, (0, 16 - len(tokens)))))[: len(tokens)]


class InMemory(list):
    digest = ""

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
    ours.objective.task.config = ours.config.with_keys("eval", batches=1)
    assert evaluate(ours.objective, params, {}, corpus)["tokens"] == 70
