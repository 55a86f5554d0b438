"""A sweep's ranking, its warnings and its page."""

import json
import re
import shutil

import pytest

from meshrun.common.errors import InputError
from meshrun.common.paths import as_path
from meshrun.common.run_files import without_run_files
from meshrun.journal import RunFolder
from meshrun.journal.report.sweep import against
from meshrun.journal.sweep import Result, Sweep, final, read_sweep
from meshrun.launch.status import run_status
from tests.support import ROOT

STORED = ROOT / "tests/stored/sweep-v1"


def sweep_of(key, losses):
    runs = [
        Result(name=f"run{n}", overrides={key: value}, loss=loss, state="finished")
        if loss is not None
        else Result(name=f"run{n}", overrides={key: value}, state="diverged", cause="Not finite.")
        for n, (value, loss) in enumerate(losses.items())
    ]
    return Sweep(runs=runs)


@pytest.mark.parametrize(
    ("key", "losses", "warning"),
    [
        ("optimizer.lr", {1: 3, 2: 2, 4: 1}, "edge of the grid. Add higher"),
        ("optimizer.lr", {4: 3, 1: 1, 2: None}, "edge of the grid. Add lower"),
        ("optimizer.lr", {1: 3, 2: 2, 4: None}, ""),
        ("optimizer.lr", {1: 3}, ""),
        ("optimizer.lr", {1: None}, "No run has finished"),
        ("optimizer.weight_decay", {0: 1, 0.1: 2}, ""),
        ("optimizer.name", {"adamw": 2, "muon": 1}, ""),
        ("model.qk_norm", {False: 2, True: 1}, ""),
        ("run.seed", {1: 2, 2: 1}, ""),
        ("data.tokenizer", {"bytes": 2, "chars": 1}, "measure different things"),
    ],
)
def test_warnings(key, losses, warning):
    said = " ".join(sweep_of(key, losses).warnings())
    assert warning in said if warning else not said


def test_the_loss_is_the_last_evaluations_or_the_last_steps_mean():
    rows = [{"step": step, "loss": float(step)} for step in range(1, 101)]
    assert final(rows, "loss") == sum(range(91, 101)) / 10
    rows[49]["eval_loss"] = 7.0
    assert final(rows, "loss") == 7
    rows[-1]["eval_loss"] = None
    assert final(rows, "loss") is None


def test_runs_with_a_reward_are_ranked_by_it():
    runs = [Result(name=f"r{n}", overrides={"k": n}, loss=n, reward=n, state="finished") for n in (1, 2)]
    assert [run.name for run in Sweep(runs=runs).ranked()] == ["r2", "r1"]


def test_a_chart_has_the_losses_in_the_keys_order_and_is_not_flattened_by_one():
    figure = against(
        sweep_of("optimizer.lr", {1e-2: 2.0, 1e-3: 3.0, 0.1: 2.5, 1: 9e9, 10: None}), "optimizer.lr"
    )
    line, lost = figure.data
    assert [*zip(line.x, line.y, strict=True)] == [(1e-3, 3), (1e-2, 2), (0.1, 2.5), (1, 9e9), (10, None)]
    assert (lost.x, figure.layout.xaxis.type) == ((1, 10), "log")
    assert 3 < figure.layout.yaxis.range[1] < 20
    assert against(sweep_of("data.train", {"<b>": 1.0}), "data.train").data[0].x == ("&lt;b&gt;",)


def test_a_stored_sweep_opens_and_is_no_data():
    status = run_status(RunFolder(STORED))
    assert [(run["overrides"], run["state"]) for run in status["runs"]] == [
        ({"optimizer.lr": 0.01}, "finished"),
        ({"optimizer.lr": 1e30}, "diverged"),
    ]
    assert without_run_files([f"{STORED}/sweep.json", f"{STORED}/a.json"]) == [f"{STORED}/a.json"]


def test_a_record_of_a_later_format_or_with_a_path_for_a_name_is_not_followed(tmp_path):
    path = shutil.copytree(STORED, tmp_path / "sweep") / "sweep.json"
    record = path.read_text()
    path.write_text(re.sub('"name": "', '"name": "../', record))
    assert read_sweep(as_path(path.parent)) is None
    path.write_text(json.dumps(json.loads(record) | {"format": 2}))
    with pytest.raises(InputError, match="Upgrade meshrun"):
        read_sweep(as_path(path.parent))
