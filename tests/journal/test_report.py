"""`meshrun report` on run folders whose every figure is known."""

import base64
import html
import json
import re
import shutil
import signal

import numpy as np
import pytest
import yaml

from meshrun.cli.main import run as cli
from meshrun.journal.report import page, tables
from meshrun.journal.report.charts import Charts
from meshrun.journal.report.columns import read_columns
from meshrun.journal.report.curves import BUCKETS, Curve
from meshrun.journal.report.incidents import incidents_of
from meshrun.journal.report.runs import read_runs
from meshrun.journal.report.target import choose_target
from tests.support import ROOT, write_records

NONE = tables.UNKNOWN
MARKUP = '<img src=x onerror="alert(1)"></script><b>&amp;'


def start(step=0, devices=8, **more):
    return {
        "event": "start",
        "step": step,
        "device": "H100",
        "devices": devices,
        "mesh": {"fsdp": devices},
    } | more


def write_run(folder, losses=(4, 3, 2, 1), events=None, config=None, ledger=None, **columns):
    """A row for every tenth step. A step takes 2 s and 100 tokens."""
    folder.mkdir(parents=True)
    settings = {"run": {"dir": str(folder)}, "optimizer": {"lr": 0.001}} | (config or {})
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    rows = [
        {
            "step": 10 * n,
            "loss": loss,
            "grad_norm": 1.0,
            "tokens": 1000 * n,
            "step_seconds": 2,
            "tokens_per_s": 50,
        }
        | {name: values[n - 1] for name, values in columns.items()}
        for n, loss in enumerate(losses, 1)
    ]
    write_records(folder / "metrics.jsonl", rows)
    write_records(folder / "events.jsonl", [{"time": 1e9} | event for event in events or [start()]])
    if ledger:
        summary = {"goodput": ledger["steps"] / sum(ledger.values()), "restarts": 1, "seconds": ledger}
        (folder / "goodput.json").write_text(json.dumps(summary))
    return str(folder)


def figures(text):
    blocks = re.findall(r'id="([\w-]+)"(?:(?!</section>).)*?"application/json">(.*?)</script>', text, re.S)
    return {name: json.loads(figure)["data"] for name, figure in blocks}


def values(array):
    return np.frombuffer(base64.b64decode(array["bdata"]), array["dtype"]).tolist()


def reached(paths, loss=None):
    runs = read_runs(paths)
    table = tables.to_target(runs, choose_target(runs, loss))
    return [row[1:] for row in table.rows], " ".join(table.notes)


@pytest.fixture
def report(tmp_path, monkeypatch):
    """The page, less Plotly's script."""
    monkeypatch.setattr(page, "get_plotlyjs", lambda: "")

    def report(*args):
        assert cli(["report", *map(str, args), "--out", str(tmp_path / "new/page.html")]) == 0
        return (tmp_path / "new/page.html").read_text()

    return report


def test_stored_runs_are_reported_and_left_as_they_were(tmp_path, report):
    stored = shutil.copytree(ROOT / "tests/stored", tmp_path / "stored")

    def state():
        return {path: path.stat().st_mtime_ns for path in stored.rglob("*")}

    before, text = state(), report(stored / "run-v1/run", stored / "lora-v1/run")
    assert state() == before
    first = figures(text)["loss"][0]
    assert (first["name"], values(first["y"])) == ("run-v1/run", pytest.approx([2.943086, 3.016860]))
    for words in ("lora-v1/run", "157 ms *", "no wall time was recorded", "no plan", "may not compare"):
        assert words in text


def test_the_default_target_is_the_lowest_evaluation_that_all_reach(tmp_path):
    spent = {"elapsed_seconds": [30, 60, 90, 7200], "cost_usd": [0.5, 1, 1.5, 1200]}
    paths = [
        write_run(tmp_path / "a", eval_loss=[None, 2.4, None, 1.0], **spent),
        write_run(tmp_path / "b", eval_loss=[None, 3.0, None, 2.5], **spent),
    ]
    rows, notes = reached(paths)
    assert rows == [["20", "2,000", "60 s", "$1.00"], ["40", "4,000", "2.0 h", "$1,200.00"]]
    assert "first evaluation" in notes
    assert [row[0] for row in reached(paths, 2.0)[0]] == ["40", "not reached (best 2.5000)"]


def test_one_lucky_batch_does_not_reach_the_target(tmp_path):
    lucky = write_run(tmp_path / "a", [3] * 10 + [1] + [3] * 49 + [2] * 40)
    rows, notes = reached([lucky, write_run(tmp_path / "b", eval_loss=[1] * 4)], 2.0)
    assert rows[0] == ["650", "65,000", "21.7 min *", NONE]
    assert "50-step mean of the training loss" in notes


def test_a_branch_is_timed_from_its_own_first_step(tmp_path):
    path = write_run(tmp_path / "a", [2, 1], [start(9000)], step=[9010, 9020])
    rows, notes = reached([path])
    assert (rows[0][2], "leave out, as its record is gone," in notes) == ("40 s *", True)


def test_a_branch_counts_its_ancestors_time_and_cost_up_to_where_it_left_them(tmp_path):
    def branch(name, parent, step, losses):
        events = [start(step), {"event": "restore", "step": step, "path": f"{parent}/checkpoints/{step}"}]
        spent = {"elapsed_seconds": [10, 20], "cost_usd": [1, 2]}
        return write_run(tmp_path / name, losses, events, step=[step + 10, step + 20], **spent)

    root = write_run(tmp_path / "a", elapsed_seconds=[30, 60, 900, 1200], cost_usd=[3, 6, 90, 120])
    rows, notes = reached([branch("c", branch("b", root, 20, [2, 2]), 35, [2, 1])])
    assert rows[0][2:] == ["95 s", "$9.50"]
    assert "include its parent's first 35 steps" in notes


@pytest.mark.parametrize(("evaluation", "warned"), [(0.03, True), ("valid.jsonl", False)])
def test_shares_of_different_data_do_not_compare(evaluation, warned, tmp_path):
    paths = [
        write_run(tmp_path / name, config={"data": {"train": name, "eval": evaluation}}, eval_loss=[1] * 4)
        for name in "ab"
    ]
    assert ("differ in data.train, so their losses may not compare" in reached(paths)[1]) == warned


def test_each_set_of_devices_is_held_against_its_own_plan(tmp_path, report):
    events = [start(planned_step_seconds=1.5), start(30, 4, planned_step_seconds=2.5)]
    events.append({"event": "rollback", "step": 20, "at": 35, "cause": "Too high."})
    seconds = np.array([2, 2, 5, 5])
    speed = {"step_seconds": seconds.tolist(), "tokens_per_s": (100 / seconds).tolist()}
    path = write_run(tmp_path / "a", events=events, **speed)
    assert [row[1:] for row in tables.against_plan(read_runs([path])).rows] == [
        ["8 x H100 (fsdp 8)", "1.5 s", "2 s", "75%"],
        ["4 x H100 (fsdp 4)", "2.5 s", "5 s", "50%"],
    ]
    planned = next(line for line in figures(report(path))["speed"] if line["name"] == "a, planned")
    assert values(planned["y"]) == pytest.approx([100 / 1.5] * 2 + [40] * 2)


def test_faults_and_restarts_stand_at_their_steps(tmp_path):
    events = [
        *(start(), start(10)),
        *({"event": "restart", "process": 1, "status": -9}, start(20)),
        {"event": "rollback", "step": 20, "at": 27, "cause": "Too high."},
        *({"event": "stop", "step": 30}, {"event": "restart", "process": 0, "status": 75}, start(30)),
        *({"event": "end", "step": 35}, start(35)),
        {"event": "fault", "error": "No {room}."},
    ]
    (run,) = read_runs([write_run(tmp_path / "a", events=events)])
    assert [incident[1:] for incident in incidents_of(run)] == [
        (10, "fault", "The job was killed, or lost its host."),
        (10, "restart", "Started again from step 10."),
        (20, "fault", f"Process 1 died of signal 9 ({signal.strsignal(9)})."),
        (20, "restart", "Started again from step 20."),
        (27, "fault", "Too high."),
        (20, "restart", "Rolled back to step 20."),
        (30, "restart", "Started again from step 30."),
        (40, "fault", "No {room}."),
    ]
    (faults,) = Charts([run], choose_target([run], None)).loss().select_traces({"name": "fault"})
    assert (list(faults.x), list(faults.y)) == ([10, 20, 27, 40], pytest.approx([4, 3, 2.3, 1]))


@pytest.mark.parametrize(
    ("status", "how"),
    [(-signal.SIGSTOP, "was frozen for 5 s"), (3, "exited with status 3"), (None, "was lost")],
)
def test_a_death_is_told_as_the_launcher_tells_it(tmp_path, status, how):
    events = [start(), {"event": "restart", "process": 1, "host": "birch", "status": status}]
    (run,) = read_runs([write_run(tmp_path / "a", events=events)])
    assert [incident.text for incident in incidents_of(run)] == [f"birch {how}."]


def test_a_crash_loop_makes_no_long_page(tmp_path, report):
    text = report(write_run(tmp_path / "a", events=[start(), {"event": "fault", "error": "Lost."}] * 3000))
    assert len(text) < 100_000
    assert "the last 200 of 5,999" in text


def test_the_ledger_the_profile_and_the_meters_are_shown(tmp_path, report):
    profile = {
        "event": "profile",
        "first": 3,
        "last": 5,
        "bound": "data",
        "advice": "Read ahead.",
        "path": "p",
    }
    ledger, columns = {"steps": 60, "downtime": 20}, {"gpu_watts": [600] * 4, "eval_loss/code": [2] * 4}
    text = report(write_run(tmp_path / "a", events=[start(), profile], ledger=ledger, **columns))
    assert {bar["name"]: bar["x"] for bar in figures(text)["ledger"]} == {"steps": [0.75], "downtime": [0.25]}
    assert [line["name"] for line in figures(text)["evaluation"]] == ["a: code"]
    assert "Read ahead." in text
    assert "GPU power" in text
    assert "GPU utilisation" not in text


def test_only_keys_that_differ_are_listed(tmp_path):
    other = {"optimizer": {"lr": 0.006 * 0.1, "betas": [0.9, 0.95]}, "data": {"eval": None}}
    runs = read_runs([write_run(tmp_path / "a"), write_run(tmp_path / "b", config=other)])
    assert tables.differences(runs).rows == [
        ["optimizer.lr", "0.001", "0.0006"],
        ["optimizer.betas", NONE, "[0.9, 0.95]"],
    ]


def test_names_are_as_short_as_tells_the_runs_apart(tmp_path):
    paths = [write_run(tmp_path / name) for name in ("x/run", "y/run", "y/other")]
    assert [run.name for run in read_runs([*paths, paths[0] + "/"])] == ["x/run", "y/run", "other"]


def test_null_losses_and_a_torn_line(tmp_path, report):
    path = write_run(tmp_path / "a", [4, None, 2, None])
    with open(f"{path}/metrics.jsonl", "a") as file:
        file.write('{"step": 50, "loss": 0.')
    drawn = {line["name"]: values(line["x"]) for line in figures(report(path))["loss"]}
    assert drawn == {"a": [10, 30], "not finite": [20, 40]}


def test_columns_agree_with_the_rows_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("meshrun.journal.report.columns._BATCH", 2)
    rows = [
        {"step": 1, "loss": 3, "expert_load": [0.5, 0.5]},
        {"step": 2, "loss": 2.5},
        {"step": 3, "loss": None},
    ]
    path = write_records(tmp_path / "metrics.jsonl", [*rows, {"step": 4, "eval_loss/a": 1.5}])
    path.write_bytes(path.read_bytes() + b'\0\0\0\n{"step": 5, "lo')
    found = read_columns(path)
    np.testing.assert_array_equal(found["loss"], [3, 2.5, np.nan, np.nan])
    np.testing.assert_array_equal(found["eval_loss/a"], [np.nan, np.nan, np.nan, 1.5])


@pytest.mark.parametrize("losses", [[], [None, None]])
def test_a_run_without_a_loss_alone_and_among_others(losses, tmp_path, report):
    path = write_run(tmp_path / "a", losses)
    (tmp_path / "a/events.jsonl").unlink()
    assert "No finite loss has been logged yet" in report(path)
    assert "not reached" in report(path, "--loss", 2)
    assert "reach a loss of 1\n" in report(path, write_run(tmp_path / "b"))


def test_users_text_is_escaped(tmp_path, report):
    events = [start(device=MARKUP), {"event": "fault", "error": MARKUP}]
    columns = {f"eval_loss/{MARKUP}": [1] * 4}
    text = report(write_run(tmp_path / "<b>", events=events, config={MARKUP: MARKUP}, **columns))
    for shown in (text, json.dumps(figures(text))):
        assert "<img" not in shown
        assert "<b>" not in shown
    assert html.unescape(text).count(MARKUP) == 4


def test_thinning_keeps_every_spike_of_a_million_steps():
    rng, steps = np.random.default_rng(0), np.arange(1, 1_000_001)
    losses, spikes = rng.uniform(2, 3, len(steps)), np.arange(777, len(steps), 4999)
    losses[spikes] = rng.choice([0, 9], len(spikes))
    thin = Curve(steps, losses).thinned()
    assert len(thin.x) <= 2 * BUCKETS + 2
    assert {1, 1_000_000, *steps[spikes]} <= set(thin.x)
    np.testing.assert_array_equal(thin.y, losses[thin.x - 1])


def test_smoothing_is_a_trailing_mean_that_outlives_a_huge_spike():
    steps, losses = np.array([1, 2, 3, 10, 11, 12, 20]), np.array([1, 1e30, 3, 4, 5, 6, 7])
    expected = [losses[(step - 3 < steps) & (steps <= step)].mean() for step in steps]
    np.testing.assert_allclose(Curve(steps, losses).smoothed(3).y, expected)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a missing", "missing holds no run"),
        ("a/metrics.jsonl", "metrics.jsonl holds no run"),
        ("other", "is not a run's config"),
        ("damaged", "Cannot read .*damaged"),
        ("az://container/a", "gs://"),
        ("a --out a/metrics.jsonl", "does not end in .html"),
        ("a --out a/config.yaml/page.html", "cannot write .* Name a file in a writable folder"),
        ("a --out folder.html", "it is a folder"),
        ("a --loss nan", "Give a number"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "a")
    write_run(tmp_path / "damaged", ["high"])
    write_run(tmp_path / "other", config={"run": "make"})
    (tmp_path / "folder.html").mkdir()
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    assert cli(["report", *words.split()]) == 2
    assert re.fullmatch(f"meshrun: .*{message}.*\n", capsys.readouterr().err)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_a_link_at_out_is_replaced_and_not_written_through(tmp_path, report):
    path = write_run(tmp_path / "a")
    (tmp_path / "new").mkdir()
    (tmp_path / "new/page.html").symlink_to(tmp_path / "a/metrics.jsonl")
    assert report(path) == report(path)
