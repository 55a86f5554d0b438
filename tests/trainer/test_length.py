"""Epochs and tokens as steps, once the data is open."""

import shutil
from collections import Counter

import pytest
import yaml
from PIL import Image

from meshrun.configs import InputError, load_config
from meshrun.trainer import train
from meshrun.trainer.data.loader import TrainBatches
from meshrun.trainer.plan import data_of, plan_run
from meshrun.trainer.tasks import make_task
from tests.corpus.samples import write
from tests.support import SCALAR, events, tiny, write_records


def text(name, rows):
    """Rows of 16 bytes, and the end token as the last one's target."""
    return write(name, name[0] * 16 * rows)


def config_of(*keys):
    return tiny("run.steps=null", "run.dir=run", *keys)


def steps_of(*keys):
    return plan_run(config_of(*keys)).config.run.steps


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        (["run.epochs=3"], 30),
        (["run.epochs=1.1"], 11),
        (["run.epochs=0.001"], 1),
        (["run.epochs=2", "data.eval=0.25"], 15),
        (["run.epochs=3", "data.skip_batches=[[2, 9]]"], 30),
        (["run.tokens=1.3k"], 11),
    ],
)
def test_the_steps_of_a_stream(keys, steps):
    keys = [f"data.train={text('a.txt', 80)}", *keys]
    assert steps_of(*keys) == data_of(config_of(*keys))[0].run.steps == steps


def test_an_epoch_is_of_packed_rows_pairs_or_images(tmp_path):
    # With its end token an example has 8 tokens, so two share a row.
    records = [
        {"prompt": f"{n:04}", "completion": "yes", "chosen": "yes", "rejected": "no"} for n in range(32)
    ]
    keys = f"data.train={write_records(tmp_path / 'a.jsonl', records)}", "run.epochs=3"
    assert (steps_of(*keys, "task.name=sft"), steps_of(*keys, "task.name=dpo")) == (6, 12)
    for n in range(20):
        (folder := tmp_path / f"images/{n % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (n, 0, 0)).save(folder / f"{n}.png")
    model = "model={family: vit, image_size: 4, patch_size: 2, layers: 1, d_model: 32, heads: 4}"
    assert steps_of(model, f"data.train={tmp_path}/images", "data.eval=0.2", "run.epochs=3") == 6


def test_a_mixture_sees_the_epochs_that_it_announces():
    sources = [
        f"{{path: {text('a.txt', 72)}, weight: {{0: 3, 5: 1}}}}",
        f"{{path: {text('b.txt', 8)}}}",
        f"{{path: {text('c.txt', 40)}, weight: {{20: 1}}}}",
    ]
    plan = plan_run(config_of(f"data.train=[{', '.join(sources)}]", "run.epochs=2"))
    assert plan.config.run.steps == 20  # Without c.txt, which would start after the end.
    batches = TrainBatches(make_task(plan.config), plan.corpus)
    drawn = Counter(batches.source(step, row) for step in range(20) for row in range(8))
    expected = {"a.txt": drawn["a.txt"] / 72, "b.txt": drawn["b.txt"] / 8, "c.txt": drawn["c.txt"] / 40}
    assert plan.length.epochs == pytest.approx(expected)
    assert steps_of(f"data.train=[{', '.join(sources)}]", "run.epochs=3") == 45


def test_more_steps_than_a_run_can_have_are_refused():
    with pytest.raises(InputError, match="makes 117,187,500,000 steps"):
        steps_of("run.tokens=15T")


def test_extending_and_branching_by_epochs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    keys = [*SCALAR, f"data.train={text('a.txt', 16)}", "optimizer={warmup: 50%}"]
    assert int(train(config_of(*keys, "run.epochs=3")).state.step) == 6
    assert "Steps 1 to 6 see 3.00 epochs of a.txt." in capsys.readouterr().err
    assert events(tmp_path / "run", "start")[0]["epochs"] == {"a.txt": 3}
    stored = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (stored["run"]["steps"], stored["run"]["epochs"], stored["optimizer"]["warmup_steps"]) == (6, 3, 3)

    def schedule(config):
        config = plan_run(config).config
        return config.run.steps, config.optimizer.decay_steps, config.optimizer.warmup_steps

    assert schedule(load_config("run/config.yaml")) == (6, 6, 3)
    assert schedule(load_config("run/config.yaml", ["run.epochs=5"])) == (10, 6, 3)
    assert schedule(config_of(*keys, "run.epochs=5")) == (10, 6, 3)
    assert schedule(config_of(*keys, "run.epochs=5", "optimizer.decay_steps=10")) == (10, 10, 3)
    with pytest.raises(InputError, match=r"run\.epochs=2 ends at step 4, .* Raise run\.epochs"):
        steps_of(*keys, "run.epochs=2")

    branch = [*keys, "run.dir=branch", "run.branch_from=run"]
    assert schedule(config_of(*branch, "run.epochs=4")) == (8, 8, 4)
    branch += [f"data.train={text('b.txt', 8)}", "optimizer={warmup_steps: 8}"]
    assert int(train(config_of(*branch, "run.epochs=2")).state.step) == 8
    said = capsys.readouterr().err
    assert "Steps 7 to 8 see 2.00 epochs of b.txt." in said
    assert "the rate never reaches" in said
    shutil.rmtree("run")
    assert steps_of(*branch, "run.epochs=3") == 9
