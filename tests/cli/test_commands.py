import json

import pytest
import yaml

from meshrun.cli.main import run
from tests.support import TINY, meshrun, rows, write_documents


@pytest.fixture
def call(capsys):
    def call(*args):
        assert run(list(map(str, args))) == 0
        return capsys.readouterr().out

    return call


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that has learnt the alphabet by heart, started with relative paths."""
    root = tmp_path_factory.mktemp("cli")
    (root / "alphabet.txt").write_text("abcdefghij" * 300)
    write_documents(root / "other.jsonl")
    keys = ["data.train=alphabet.txt", "data.eval=0.1", "data.tokenizer=chars", "run.dir=run", "run.steps=40"]
    done = meshrun("train", *TINY, "--cpu-devices", 2, *keys, "checkpoint.every=20", cwd=root)
    assert "step 40/40" in done.stderr
    return root


@pytest.mark.integration
def test_eval_agrees_with_training_on_other_devices(trained, call):
    result = json.loads(call("eval", trained / "run", "--json"))
    assert result["loss"] == pytest.approx(rows(trained / "run/metrics.jsonl")[-1]["eval_loss"], rel=1e-4)
    assert result["tokens"] == 299


@pytest.mark.integration
def test_eval_takes_named_sets_and_a_step(trained, call):
    sets = f"data.eval={{known: {trained}/alphabet.txt, new: {trained}/other.jsonl}}"
    result = json.loads(call("eval", trained / "run/checkpoints/20", "--json", sets))
    assert (result["step"], result["sets"]["known"]["tokens"]) == (20, 3000)
    assert result["sets"]["known"]["loss"] < result["loss"] < result["sets"]["new"]["loss"]


@pytest.mark.integration
def test_sample_prints_the_continuation_alone(trained, call):
    text = call("sample", trained / "run", "--prompt", "abc", "--max-tokens", 25, "--temperature", 0)
    assert text == ("abcdefghij" * 3)[3:28] + "\n"


def test_config_prints_what_it_resolved(call):
    assert json.loads(call("config", "--json", "model.heads=2"))["model"]["head_dim"] == 64
    assert yaml.safe_load(call("config", "gpt2-124m"))["model"]["max_positions"] == 1024


def test_data_show_prints_the_rows_of_a_step(tmp_path, call):
    (tmp_path / "a.jsonl").write_text('{"text": "ab"}\n{"text": "cdé"}\n')
    keys = [f"data={{train: {tmp_path}/a.jsonl, seq_len: 7, batch_size: 1}}", f"run.dir={tmp_path}/run"]
    assert call("data", "show", *keys).splitlines()[1:] == ["  'ab' <end>", "  'cdé'"]
    assert json.loads(call("data", "show", *keys, "--step", 9, "--json"))["positions"] == [
        [0, 1, 2, 0, 1, 2, 3]
    ]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("train model.layer=2", "model.layers"),
        ("train --model.layers=2", "no dashes"),
        ("train --cpu-devices 3", "data.batch_size=16"),
        ("train model.vocab_size=100", "256"),
        ("train data.train=none/*.txt", "none/*.txt"),
        ("train data.train=short.txt", "short.txt"),
        ("train data.train=broken.jsonl", "line 2"),
        ("train data.train=untitled.jsonl", "text"),
        ("train data.train=synthetic run.dir=short.txt/run", "run.dir"),
        ("train shakespeare-char", "data.train"),
        ("launch local --processes 3 --cpu-devices 1", "data.batch_size=16"),
        ("eval ./nowhere", "holds no run"),
        ("sample nowhere --top-p 2", "--top-p"),
        ("data prepare --shard 2/2", "0/4"),
    ],
)
def test_bad_input_exits_2_with_one_line_before_jax_is_imported(tmp_path, args, message):
    (tmp_path / "short.txt").write_text("too short")
    (tmp_path / "broken.jsonl").write_text('{"text": "a"}\n{"text": \n')
    (tmp_path / "untitled.jsonl").write_text('{"body": "a"}\n')
    (tmp_path / "shadow").mkdir()
    (tmp_path / "shadow/jax.py").write_text("raise SystemExit('JAX was imported')")
    done = meshrun(*args.split(), status=2, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "shadow")})
    (line,) = done.stderr.splitlines()
    assert message in line
    assert not (tmp_path / "runs").exists()
