"""A sweep's configs and folders, and the ladder of sizes."""

import re

import pytest
import yaml

from meshrun.common.errors import InputError
from meshrun.configs import load_config
from meshrun.configs.loading import read_tree
from meshrun.configs.sweeps import make_grid
from meshrun.configs.sweeps.grid import program_keys
from tests.support import TINY


def grid(*over, overrides=(), ladder=None):
    return make_grid(read_tree("quickstart"), [*TINY, "run.dir=sweep", *overrides], over, ladder)


def names(*over):
    return [point.name for point in grid(*over).points]


def test_each_run_has_the_config_that_its_overrides_give(tmp_path):
    points = grid("optimizer.lr=[1e-3, 3e-3]", "run.tokens=[1k, 2k]").points
    assert [point.overrides for point in points] == [
        {"optimizer.lr": lr, "run.tokens": tokens} for lr in (1e-3, 3e-3) for tokens in (1000, 2000)
    ]
    last = points[-1].config
    assert last.run.dir.endswith("/sweep/optimizer.lr-0.003_run.tokens-2000")
    others = [each for each in TINY if not each.startswith("run.steps")]
    assert last == load_config(
        "quickstart", [*others, "optimizer.lr=3e-3", "run.tokens=2k", f"run.dir={last.run.dir}"]
    )


def test_a_name_depends_on_the_values_alone():
    assert (
        names("optimizer.lr=[1e-3]", "run.seed=[1]") == names("run.seed=[1, 2]", "optimizer.lr=[0.001]")[:1]
    )


@pytest.mark.parametrize(
    "over",
    [
        f"data.train=[../a/b, ../a_b, ../A/b, /a/b, 'a b', '$(x)', é, '..', {'x' * 300}, {'x' * 301}]",
        "optimizer.betas=[[0.9, 0.95], [0.95, 0.9]]",
        "optimizer.groups=[[], [{match: '*q*'}], [{match: '*q'}]]",
        "optimizer.clip_norm=[null, 0, 1e30]",
        "data.batch_size=[8, {0: 8, 2: 16}]",
        "model.tie_embeddings=[true, false]",
    ],
)
def test_any_values_make_safe_and_distinct_names(over):
    found = names(over)
    assert len({name.lower() for name in found}) == len(yaml.safe_load(over.partition("=")[2]))
    assert all(re.fullmatch(r"[a-z][a-z0-9._-]{1,130}", name) for name in found)


def test_only_runs_that_differ_in_rates_share_their_programs():
    def shared(over, *overrides):
        first, second = grid(over, overrides=overrides).points
        return program_keys(first.config) == program_keys(second.config)

    assert shared("optimizer.lr=[1, 2]")
    assert shared("optimizer.groups.0.lr_scale=[1, 2]", "optimizer.groups=[{match: '*'}]")
    assert not shared("optimizer.weight_decay=[0, 1]")
    assert not shared("run.seed=[0, 1]")
    assert not shared("optimizer.lr=[1, 2]", "optimizer.name=optax:lion")


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ([], "A sweep needs values"),
        (["optimizer.lr=1e-3"], "does not list values"),
        (["optimizer.lr=[]"], "does not list values"),
        (["optimizer.lr=[1e-3, 0.001]"], "has optimizer.lr=0.001 twice"),
        (["optimizer.lr=[1]", "optimizer.lr=[2]"], "sets optimizer.lr twice"),
        (["optimizer.lr=[1]", "optimizer=[{}]"], "put optimizer first"),
        (["optimizer.lrr=[1]"], "Did you mean optimizer.lr?"),
        (["model.heads=[4, 5]"], "With model.heads=5: model.heads=5 does not divide"),
        (["run.dir=[a, b]"], "names its runs' folders itself"),
        ([f"run.seed={[*range(40)]}", f"run.steps={[*range(1, 40)]}"], "1,560 runs"),
    ],
)
def test_a_bad_grid_is_refused(over, message):
    with pytest.raises(InputError) as error:
        grid(*over)
    assert message in str(error.value)


LADDER = ["data.eval=synthetic", "eval.batches=3", "run.steps=400", "optimizer.warmup_steps=40"]


def test_a_ladder_scales_the_config_and_evaluates_the_same_tokens():
    configs = {tuple(p.overrides.values()): p.config for p in grid(overrides=LADDER, ladder="[2, 4]").points}
    assert [*configs] == [(layers, budget) for layers in (2, 4) for budget in (0.5, 1, 2)]
    plain, same, large = grid("run.seed=[0]", overrides=LADDER).points[0].config, configs[2, 1], configs[4, 1]
    assert (same.model, same.data, same.run.steps) == (plain.model, plain.data, 400)
    assert same.optimizer.over(400) == plain.optimizer.over(400)
    assert (large.model.d_model, large.model.heads, large.model.kv_heads, large.model.mlp_dim) == (
        64,
        8,
        4,
        96,
    )
    assert (large.run.tokens, large.data.batch_size) == (8 * 400 * 8 * 16, 16)
    assert large.optimizer.lr == pytest.approx(1e-2 * 2**0.5 * 8**-0.3, rel=0.01)
    assert {config.eval_tokens for config in configs.values()} == {3 * 8 * 16}
    finer = grid(overrides=[*LADDER, "scaling.batch_multiple=2"], ladder="[4]").points[1].config
    assert finer.data.batch_size == 18


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.eval=null"], "Set data.eval"),
        (["optimizer.decay_steps=9"], "decay to their own end"),
        (["optimizer.warmup_steps=400"], "takes all of the run's 400"),
        (["data.batch_size={0: 8, 9: 16}"], "one batch size"),
        (["scaling={layers: 2, d_model: 32, head_dim: 8, tokens: 1M, batch_size: 8, lr: 1}"], "one length"),
    ],
)
def test_a_config_that_makes_no_ladder_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        grid(overrides=[*LADDER, *overrides], ladder="[2, 4]")
