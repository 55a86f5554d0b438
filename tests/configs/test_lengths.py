"""Steps, epochs and tokens, and a warm-up as a share, before any data is opened."""

import pytest

from meshrun.configs import InputError, load_config
from tests.corpus.samples import write

pytestmark = pytest.mark.filterwarnings("error")
BATCH = "data={train: a.txt, seq_len: 100, batch_size: 10}"


def lengths(*arguments):
    run = load_config(*arguments).run
    return run.steps, run.epochs, run.tokens


@pytest.mark.parametrize(
    ("given", "tokens", "steps"),
    [
        ("10B", 10**10, 10**7),
        ("1.5T", 15 * 10**11, 15 * 10**8),
        ("300m", 3 * 10**8, 300_000),
        ("4.1M", 4_100_000, 4100),
        ("1e9", 10**9, 10**6),
        (1e9, 10**9, 10**6),
        ("1_001", 1001, 2),
    ],
)
def test_tokens_become_steps_at_once(given, tokens, steps):
    keys = {"data": {"seq_len": 100, "batch_size": 10}, "run.tokens": given}
    assert lengths("quickstart", keys) == (steps, None, tokens)


def test_a_later_length_replaces_an_earlier_one():
    write("a.yaml", "extends: quickstart\nrun: {epochs: 2.5}")
    write("b.yaml", "extends: a.yaml\nrun: {tokens: 5k}")
    assert lengths("a.yaml") == (None, 2.5, None)
    assert lengths("b.yaml", [BATCH]) == (5, None, 5000)
    assert lengths("b.yaml", ["run.steps=7"]) == (7, None, None)
    assert lengths("b.yaml", ["run.epochs=1"]) == (None, 1, None)


@pytest.mark.parametrize("key", ["run.epochs=3", "run.tokens=1M", "optimizer.warmup=5%"])
def test_a_printed_config_reads_back(key):
    config = load_config("quickstart", [key])
    assert load_config(write("a.yaml", config.to_yaml())) == config


def test_stored_steps_stand_until_a_later_layer_makes_them_stale():
    write("a.yaml", load_config("quickstart", [BATCH, "run.epochs=3"]).with_keys("run", steps=57).to_yaml())
    assert lengths("a.yaml", ["optimizer.lr=1"]) == (57, 3, None)
    assert lengths("a.yaml", ["data.batch_size=5"]) == (None, 3, None)
    assert lengths("a.yaml", ["data.batch_size=5", "run.epochs=null"]) == (57, None, None)
    write("b.yaml", load_config("quickstart", [BATCH, "run.tokens=8k"]).to_yaml())
    assert lengths(write("c.yaml", "extends: b.yaml\ndata: {batch_size: 5}")) == (16, None, 8000)


@pytest.mark.parametrize(
    ("key", "steps"),
    [
        ("warmup_steps=0.07", 7),
        ("warmup_steps=7%", 7),
        ("warmup=0.071", 8),
        ("warmup=0", 0),
        ("warmup_steps=1", 1),
        ("warmup_steps=1e3", 1000),
    ],
)
def test_a_warm_up_is_steps_or_a_share(key, steps):
    assert load_config("quickstart", [f"optimizer.{key}"]).optimizer.over(100).warmup_steps == steps


def test_a_later_warm_up_replaces_an_earlier_one():
    write("a.yaml", "extends: quickstart\noptimizer: {warmup: 0.1}")
    assert load_config("a.yaml").optimizer.warmup_steps == 0.1
    assert load_config("a.yaml", ["optimizer.warmup_steps=3"]).optimizer.warmup_steps == 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["run.steps=5", "run.epochs=2"], "run.steps=5 and run.epochs=2 set the same length"),
        (["run={steps: 5, epochs: 2, tokens: 1M}"], "Keep one"),
        (["optimizer={warmup: 0.1, warmup_steps: 3}"], "Keep one"),
        (["run.steps=null"], "Set run.steps, run.epochs or run.tokens"),
        (["run.epochs=0"], "run.epochs=0 is not valid"),
        (["run.steps=0"], "run.steps=0 is not valid"),
        (["run.epochs=1", "data.train=[a.txt, synthetic]"], "`synthetic` in data.train has no end"),
        *(([f"run.tokens={text}"], "Write it as 300M") for text in ("10X", "0", "-5", "inf")),
        *(
            ([f"optimizer.warmup_steps={text}"], "neither a number of steps")
            for text in ("1.5", "200%", "-1", "nan", "inf", "soon")
        ),
    ],
)
def test_a_bad_length_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        load_config("quickstart", keys)


def test_two_lengths_in_a_file_are_refused():
    with pytest.raises(InputError, match=r"a\.yaml: run\.steps=5 and run\.tokens=1M"):
        load_config(write("a.yaml", "run: {steps: 5, tokens: 1M}"), ["run.epochs=1"])
