"""`meshrun debug` on runs whose faulty line is known."""

import contextlib
import inspect
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from safetensors.numpy import save_file

from meshrun.cli.main import run as cli
from meshrun.configs import RunError
from meshrun.configs.loading import config_from
from meshrun.diagnostics.debug.interpreter import trace_origins
from meshrun.trainer import train
from tests.faulty import faulty, marked_line
from tests.support import REFERENCES, ROOT, events, losses, meshrun, scalar, tensors, tiny, write_records

GIVING_UP = "recovery={patience: 2, max_rollbacks: 1}"


@pytest.fixture
def debug(capfd):
    def debug(*words):
        files = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
        capfd.readouterr()
        assert cli(["debug", "run", "--json", *map(str, words)]) == 0, capfd.readouterr().err
        assert files == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
        return json.loads(capfd.readouterr().out)

    return debug


def place(found):
    return found["phase"], found["layer"], (found["file"], found["line"])


@pytest.mark.parametrize(
    ("fault", "phase", "keys"),
    [
        pytest.param("backward", "backward", [], marks=pytest.mark.integration),
        pytest.param("forward", "forward", ["mesh={stage: 2, fsdp: 4}"], marks=pytest.mark.slow),
        pytest.param(
            "backward", "backward", ["step={scan: false}", "model.lora={rank: 2}"], marks=pytest.mark.slow
        ),
        pytest.param(
            "overflow", "forward", ["step.precision=bf16", "model.dropout=0.1"], marks=pytest.mark.slow
        ),
    ],
)
def test_it_names_the_line_the_layer_and_the_pass(fault, phase, keys, debug):
    with pytest.raises(RunError):
        train(faulty(fault, GIVING_UP, *keys))
    assert place(debug("--step", 1)) == (phase, 2, marked_line(fault))


def test_it_finds_the_batch_that_a_rollback_has_left_out(debug, tmp_path):
    texts = ["!" if n == 7 else "mesh run shard" * 2 for n in range(60)]
    data = f"data.train={write_records(tmp_path / 'text.jsonl', [{'text': text} for text in texts])}"
    keys = data, "data.eval=null", "task.name=tests.faulty:Poisoned", "recovery.patience=1", "run.dir=run"
    train(scalar(*keys, "run.steps=12", "checkpoint={every: 2, keep: 10}"))
    step = events(Path("run"), "rollback")[-1]["at"]
    found = debug()
    assert (found["step"], place(found)) == (step, ("forward", None, marked_line("task")))
    assert debug("--step", step, "--latest")["loss"] == losses(Path("run"))[step - 1]


def test_a_replay_follows_a_resume_that_changed_the_rate(debug):
    keys = "run.dir=run", "checkpoint={every: 2, keep: 1}", "optimizer.decay_steps=8"
    train(scalar(*keys, "run.steps=2"))
    train(scalar(*keys, "run.steps=8", "optimizer.lr=0.3", "mesh={data: 2, fsdp: 4}"))
    found = debug("--step", 5)
    assert (found["finite"], found["loss"]) == (True, pytest.approx(losses(Path("run"))[4], rel=1e-6))


def test_a_ruined_weight_leads_back_to_the_update_that_did_it(debug):
    with contextlib.suppress(RunError):
        train(scalar("optimizer.name=tests.faulty:breaks_at_3", "recovery.max_rollbacks=0", "run.dir=run"))
    found = debug()
    assert (found["step"], found["weight"], found["made_at"]) == (4, "parts", 3)
    assert place(found) == ("weights", None, marked_line("update"))


def test_harmless_infinities_and_nans_are_not_blamed():
    def function(x):
        masked = jax.nn.softmax(jnp.where(x > 0, x, -jnp.inf))
        guarded = jnp.where(x > 0, jnp.log(x), 0)
        _, grown = jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, jnp.exp(c[1])), (0, x))
        hidden = jnp.where(x > 0, x, -jnp.inf)
        empty = jax.nn.softmax(hidden[:1])
        mixed = jnp.where(x < 0, jnp.sqrt(-x), jnp.arcsin(x))
        return (
            masked + guarded,
            jax.lax.cond(x[0] < 0, lambda: masked * (grown - grown), lambda: x),
            empty,
            mixed,
        )

    fine, overflow, empty, mixed = (each.origin for each in trace_origins(function, jnp.array([-1.0, 3.0])))
    first = inspect.getsourcelines(function)[1]
    assert (fine, mixed.operation) == (None, "asin")
    assert (overflow.operation, overflow.value, overflow.frames[0].line - first) == ("exp", "inf", 3)
    assert (empty.value, empty.frames[0].line - first, empty.mask.frames[0].line - first) == ("nan", 5, 4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "holds no run"),
        (["run"], "Name one with --step"),
        (["run", "--step", "1000"], "ends at step"),
        (["run", "--step", "1", "model.layers=7"], "Drop their overrides"),
    ],
)
def test_bad_input_is_refused(words, message, capsys):
    shutil.copytree(ROOT / "tests/stored/run-v1/run", "run")
    assert cli(["debug", *words]) == 2
    assert message in capsys.readouterr().err


def test_no_event_can_name_code_in_the_folder(capsys):
    shutil.copytree(ROOT / "tests/stored/run-v1/run", "theirs")
    Path("theirs/marker.py").write_text("open('ran', 'w')")
    change = {
        "event": "config_changed",
        "step": 1,
        "keys": {"optimizer.schedule": ["theirs.marker:f", "cosine"]},
    }
    write_records(Path("theirs/events.jsonl"), [change])
    assert cli(["debug", "theirs", "--step", "1"]) == 2
    assert ("MESHRUN_TRUST" in capsys.readouterr().err, Path("ran").exists()) == (True, False)


@pytest.mark.slow
def test_one_device_replays_a_pipeline_from_a_checkpoint():
    train(tiny("run.dir=run", "mesh={stage: 2, fsdp: 4}", "checkpoint.every=2", "model.dropout=0.1"))
    done = meshrun("debug", "run", "--step", 6, "--json")
    assert "checkpoints/4" in done.stderr
    assert json.loads(done.stdout)["loss"] == pytest.approx(losses(Path("run"))[5], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], ["model.lora={rank: 2}"]])
def test_a_source_with_a_nan_is_blamed_on_its_weight(keys, debug, capfd):
    source = Path(shutil.copytree(REFERENCES / "llama", "source"))
    weights = tensors(source)
    weights["model.layers.1.mlp.up_proj.weight"][3, 5] = float("nan")
    save_file(weights, source / "model.safetensors")
    overrides = ["data={train: synthetic, seq_len: 16, batch_size: 8}", "run={dir: run, steps: 2}", *keys]
    with pytest.raises(RunError):
        train(config_from({"model": {"init_from": "source"}}, [*overrides, "recovery.max_rollbacks=0"]))
    assert "the weight stack.block.mlp.up.weight in layer 1 not finite" in capfd.readouterr().err
    found = debug()
    assert [found[x] for x in ("phase", "weight", "layer")] == ["weights", "stack.block.mlp.up.weight", 1]


def test_a_branch_is_replayed_from_its_parent_at_its_own_batch_sizes(debug):
    train(scalar("run.dir=parent", "run.steps=2"))
    train(scalar("run.dir=run", "run.branch_from=parent", "data.batch_size={0: 8, 3: 16}"))
    train(scalar("run.dir=parent", "run.steps=4"))
    assert debug("--step", 5)["loss"] == losses(Path("run"))[2]
    assert cli(["debug", "run", "--step", "2"]) == 2
