"""QK norm and the caps on logits, which any decoder takes."""

import jax
import numpy as np
import pytest

from meshrun.common.errors import InputError
from meshrun.configs.families import FAMILIES
from meshrun.configs.hub.config_json import config_for_hub
from meshrun.models.trees import dotted, flat
from meshrun.planner.counts import parameters
from tests.support import generated, logits_of, random_weights, scalar, step_of, tiny

DECODERS = [name for name, family in FAMILIES.items() if family.causal]
QUICK = ("gpt2", "llama", "deepseek_v3")
EACH = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in DECODERS]
TOKENS = np.random.default_rng(0).integers(250, size=(1, 12))


def model_of(family, *keys):
    if family.startswith("qwen3_5"):  # A delta net has no scores.
        keys += ("model.full_attention_layers=[0, 1, 2, 3]",)
    step = step_of(f"model={{family: {family}, layers: 4, d_model: 32, heads: 2, vocab_size: 250}}", *keys)
    return step.model, random_weights(step)[0]


def with_scores_scaled(family, weights, factor):
    # Qwen 3.5's matrix for the queries gives its gates too.
    side = "key" if family.startswith("qwen3_5") else "query"
    names = f"attention.{side}.weight", f"attention.{side}.bias"

    def scale(path, x):
        return x * factor if dotted([key.key for key in path]).endswith(names) else x

    return jax.tree.map_with_path(scale, weights)


@pytest.mark.parametrize("family", EACH)
def test_with_qk_norm_the_size_of_queries_does_not_matter(family):
    model, weights = model_of(family, "model.qk_norm=true", "model.norm_eps=1e-9")
    larger = with_scores_scaled(family, weights, 8)
    assert any((flat(larger)[path] != x).any() for path, x in flat(weights).items())
    np.testing.assert_allclose(logits_of(model, larger, TOKENS), logits_of(model, weights, TOKENS), atol=1e-4)


@pytest.mark.parametrize("family", EACH)
def test_caps_bound_the_logits_and_flatten_attention(family):
    """Scores within a tiny cap are all but equal, as they are with no queries at all."""
    model, weights = model_of(family, "model.attention_cap=1e-5", "model.logit_cap=0.5")
    uncapped, _ = model_of(family, "model.attention_cap=null", "model.logit_cap=null")
    blind = with_scores_scaled(family, weights, 0)
    expected = 0.5 * np.tanh(logits_of(uncapped, blind, TOKENS) / 0.5)
    np.testing.assert_allclose(logits_of(model, weights, TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize("family", [pytest.param(name, marks=pytest.mark.integration) for name in QUICK])
def test_the_cache_gives_the_same_text(family):
    model, weights = model_of(family, "model.qk_norm=true", "model.attention_cap=0.5", "model.logit_cap=2")
    text = [*TOKENS[0, :4], *generated(model, weights, TOKENS[0, :4], 8)]
    assert logits_of(model, weights, np.array([text]))[0, 3:-1].argmax(-1).tolist() == text[4:]


@pytest.mark.parametrize("family", sorted({*DECODERS} - {"gemma4"}))
def test_the_planner_counts_the_norms(family):
    def both(on):
        model = step_of(f"model={{family: {family}, d_model: 32, vocab_size: 256, qk_norm: {on}}}").model
        return sum(x.size for x in jax.tree.leaves(model.definition.shapes)), parameters(model.config.model)

    held, counted = np.subtract(both("true"), both("false"))
    assert held == counted > 0


@pytest.mark.parametrize(
    "keys", [["model.logit_cap=15"], ["model.family=qwen3", "model.qk_norm=false"], ["model.attention_cap=9"]]
)
def test_an_export_refuses_what_transformers_would_ignore(keys):
    with pytest.raises(InputError, match=f"no setting for {keys[-1].partition('=')[0]}"):
        config_for_hub(tiny("model.vocab_size=256", *keys).model, 16)


def test_an_encoder_refuses_them():
    with pytest.raises(InputError, match="qk_norm is for decoders"):
        tiny("model.family=bert", "model.qk_norm=true")


def test_a_users_own_model_may_read_them():
    assert scalar("model.logit_cap=5").model.logit_cap == 5
