"""A config that scales from its depth."""

import pytest

from meshrun.common.errors import InputError
from meshrun.configs import load_config
from meshrun.trainer import train
from tests.support import SCALAR, losses

RULE = """
scaling: {layers: 4, d_model: 128, head_dim: 32, tokens: 1048576, batch_size: 16, lr: 4e-3}
data: {train: synthetic, seq_len: 64}
"""


@pytest.fixture
def scaled(tmp_path):
    (tmp_path / "rule.yaml").write_text(RULE)
    return lambda *overrides: load_config(tmp_path / "rule.yaml", overrides)


def figures(config):
    model = config.model
    return model.d_model, model.heads, config.run.steps, config.data.batch_size, config.optimizer.lr


def test_at_its_own_depth_it_is_the_reference(scaled):
    assert figures(scaled()) == (128, 4, 1024, 16, 4e-3)
    assert "scaling:" not in scaled().to_yaml().replace("rope_scaling:", "")


def test_twice_the_depth_follows_the_rule(scaled):
    # 8 times the tokens; 8^0.383 = 2.2 times the batch, which rounds to 2; 4e-3 x 2^0.5 x 8^-0.3.
    assert figures(scaled("model.layers=8")) == (256, 8, 4096, 32, 3.03e-3)
    assert scaled("model.layers=8", "scaling.batch_multiple=1").data.batch_size == 35


def test_a_stated_length_moves_the_batch_and_the_rate(scaled):
    expected = (128, 4, 4096, 32, 3.03e-3)
    assert figures(scaled("run.tokens=8388608")) == expected
    assert figures(scaled("run.steps=4096")) == expected
    assert figures(scaled("scaling.budget=8")) == expected
    assert scaled("run.steps=3").data.batch_size == 8


def test_stated_keys_win_and_the_rest_follow_them(scaled):
    assert figures(scaled("data.batch_size=64")) == (128, 4, 256, 64, 8e-3)
    assert figures(scaled("model.d_model=256", "optimizer.lr=1")) == (256, 8, 2048, 32, 1)
    assert scaled("model.head_dim=16").model.heads == 8
    assert figures(scaled("scaling.seq_len=64", "data.seq_len=32")) == (128, 4, 1024, 32, 4e-3)


def test_shares_are_kept(scaled):
    keys = ["scaling.kv_heads=2", "scaling.mlp_dim=100", "scaling.min_lr=2e-3"]
    config = scaled(*keys, "model.layers=8")
    assert (config.model.kv_heads, config.model.mlp_dim) == (4, 200)
    assert config.optimizer.min_lr == pytest.approx(config.optimizer.lr / 2, rel=0.01)
    assert scaled(*keys, "model.layers=3").model.kv_heads == 1


def test_it_replaces_what_an_extended_config_states(tmp_path):
    (tmp_path / "child.yaml").write_text("extends: quickstart" + RULE)
    assert figures(load_config(tmp_path / "child.yaml", ["model.layers=8"])) == (256, 8, 4096, 32, 3.03e-3)


def test_an_extended_run_keeps_its_batch_and_rate(scaled, tmp_path):
    keys = [*SCALAR, "scaling.tokens=4096", "log.every=1", f"run.dir={tmp_path}/run"]
    train(first := scaled(*keys))
    longer = scaled(*keys, "run.steps=40")
    assert figures(longer)[3:] == figures(scaled(*keys))[3:] == figures(first)[3:]
    assert figures(scaled(*keys, "model.layers=8")) == figures(scaled(*keys, "model.layers=8", "run.dir=new"))
    assert scaled(*keys, "scaling.batch_size=32").data.batch_size != first.data.batch_size
    train(longer)
    assert len(losses(tmp_path / "run")) == 40


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["scaling.lrr=1"], "scaling.lrr is not a config key. Did you mean scaling.lr?"),
        (["scalling.lr=1"], "Did you mean scaling?"),
        (["scaling.tokens=many"], "scaling.tokens: 'many' is not a number of tokens"),
        (["scaling={layers: 2}"], "is missing"),
        (["scaling=3"], "scaling takes keys and values"),
        (["scaling.d_model=100"], "no whole number of heads"),
        (["scaling.budget=2", "run.steps=5"], "set the same length"),
        (["model.layers=deep"], "model.layers=deep is not valid"),
        (["data.batch_size=0"], "data.batch_size"),
        (["run.tokens=x"], "run.tokens"),
    ],
)
def test_bad_input_is_named(scaled, overrides, message):
    with pytest.raises(InputError) as error:
        scaled(*overrides)
    assert message in str(error.value)
