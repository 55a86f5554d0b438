"""`meshrun forecast`, on files and on runs."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from meshrun.cli.main import run
from meshrun.common.paths import as_path
from meshrun.corpus.tokenizer import ByteTokenizer, CharTokenizer
from meshrun.journal import RunFolder
from meshrun.journal.sweep import Result, Sweep
from meshrun.planner.counts import parameters
from meshrun.planner.scaling.files import read_points
from meshrun.trainer import train
from tests.support import ROOT, TINY, rows, tiny, write_documents, write_records

CHINCHILLA = ROOT.parent / "shared/data/chinchilla_runs.csv"
STORED = ROOT / "tests/stored/forecast-v1/forecast.json"
TARGET = ["--parameters", "1M", "--tokens", "1e6"]


def truth(size, tokens):
    return 1 + 20 / size**0.3 + 30 / tokens**0.35


POINTS = [
    (n, d, round(truth(n, d), 5)) for n in (20_000, 80_000, 320_000) for d in (100_000, 300_000, 900_000)
]


def table(header="parameters,tokens,loss", row="{},{},{}".format):
    return "\n".join([header, *itertools.starmap(row, POINTS)]) + "\n"


def saved(text, encoding="utf-8"):
    (path := Path("runs.csv")).write_bytes(text.encode(encoding))
    return path


@pytest.fixture
def forecast(capsys):
    def answer(*words, status=0):
        capsys.readouterr()
        found, said = run(["forecast", *map(str, words), "--json"]), capsys.readouterr()
        assert found == status, said.err
        return said.err if status else json.loads(said.out)

    return answer


def finished(name, width, steps, *overrides, off=1.0, done=None, older=False, **start):
    """A run's folder, with the loss that the law gives it."""
    keys = [f"model.d_model={width}", f"run.steps={steps}", "data.train=/text", "data.eval=0.1", *overrides]
    config, folder = tiny(*keys).sized(), RunFolder(name)
    folder.write_config(config.to_yaml())
    ByteTokenizer().save(name)
    if not older:
        start = {"tokenizer_digest": ByteTokenizer().fingerprint, "eval_digests": {name: "abc"}} | start
    write_records(Path(folder.events_path), [{"event": "start", "step": 0, **start}])
    loss = off and off * truth(parameters(config.model), steps * 128)
    write_records(
        Path(folder.metrics_path), [{"step": 1, "loss": 5.5}, {"step": done or steps, "eval_loss": loss}]
    )


@pytest.fixture
def ladder():
    for width, steps in itertools.product((16, 64, 256), (1000, 3000, 9000)):
        finished(f"ladder/w{width}-s{steps}", width, steps)


@pytest.mark.skipif(not CHINCHILLA.exists(), reason="the reference data is not beside the repository")
def test_chinchillas_runs_give_epochs_law(forecast):
    found = forecast(CHINCHILLA, "--parameters", "70B", "--tokens", "1.4T")
    law, (low, high) = found["law"], found["loss_range"]
    assert law == pytest.approx({"E": 1.817, "A": 478, "B": 2143, "alpha": 0.347, "beta": 0.367}, rel=2e-3)
    assert found["loss"] == pytest.approx(
        law["E"] + law["A"] / 70e9 ** law["alpha"] + law["B"] / 1.4e12 ** law["beta"]
    )
    assert 0.95 * found["loss"] < low < found["loss"] < high < 1.05 * found["loss"]


def test_it_needs_no_jax_and_prints_the_loss_and_the_law():
    words = ["forecast", str(saved(table())), *TARGET]
    script = f"import sys, meshrun.cli.main as m; sys.exit(m.run({words}) or 'jax' in sys.modules)"
    said = subprocess.run([sys.executable, "-P", "-c", script], check=True, capture_output=True, text=True)
    assert f"a loss of {truth(1e6, 1e6):.4f}" in said.stdout
    assert "parameters^0.300" in said.stdout


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (table().replace("\n", "\r\n\r\n"), "utf-8-sig"),
        (table().replace(",", "\t"), "utf-16"),
        (
            table("My runs\nLoss;Name;Tokens;Model Size", lambda n, d, x: f"{x};é;{d};{n}".replace(".", ",")),
            "utf-8",
        ),
        (table("params,tokens,val_loss", '"{:,}","{:,.1f}",{}'.format), "utf-8"),
        (
            table("N;D;loss", lambda n, d, x: f"{n:_};{d:.2E};{x}".replace("_", " ").replace(".", ",")),
            "utf-8",
        ),
        (table(row=lambda n, d, x: f"{n / 1e3:g}k,{d / 1e6}M,{x}"), "utf-8"),
        (table("parameters,FLOPs,loss", lambda n, d, x: f"{n},{6 * n * d:e},{x}"), "utf-8"),
        (table("compute,tokens,loss", lambda n, d, x: f"{6 * n * d},{d},{x}"), "utf-8"),
    ],
    ids=["windows", "utf-16", "german", "thousands", "french", "suffixes", "flops", "no parameters"],
)
def test_a_table_is_read_as_people_save_it(text, encoding):
    assert [point[1:] for point in read_points(as_path(saved(text, encoding)))[0]] == POINTS


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "has no rows"),
        (table("width,tokens,loss"), "Its header has 'width', 'tokens', 'loss'"),
        (table() + "1e6,1e7,low\n", "line 11: the loss 'low'"),
        (table() + "1e6,1e7,-2\n", "line 11: the loss '-2'"),
        (table() + "1.3,1e7,2\n", "line 11: '1.3' is not a full count of parameters"),
        (table() + "1e6,125.000,2\n", "line 11: '125.000' is not a full count of tokens"),
        (table() + '"1,500M",1e7,2\n', "line 11: '1,500M'"),
        (table("parameters,flops,loss"), "Give FLOPs in full"),
        (table(row="{},{},nan".format), "no finite loss: line 2"),
        ('{"law": {"E": 1}}', "does not list a forecast's `runs`"),
        ('{"format": 2}', "Upgrade meshrun"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(forecast, text, said):
    assert said in forecast(saved(text), *TARGET, status=2)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["runs.csv", "--tokens", "1B"], "--parameters 7B --tokens 140B"),
        (["runs.csv", "--parameters", "big", "--tokens", "1B"], "write it as 7B"),
        (["runs.csv", *TARGET, "--config", "quickstart"], "Keep one"),
        (["runs.csv", "--config", "quickstart", "run.epochs=1"], "Add --tokens"),
        (["runs.csv", *TARGET, "--out", "runs.csv"], "does not end in .html"),
        (["gone.csv", *TARGET], "gone.csv does not exist"),
        ([".", *TARGET], "no run has started there"),
    ],
)
def test_bad_arguments_are_refused(forecast, words, said):
    saved(table())
    assert said in forecast(*words, status=2)


def test_a_stored_forecast_can_be_asked_again(forecast):
    stored = json.loads(STORED.read_text())
    found = forecast(STORED, "--parameters", stored["parameters"], "--tokens", stored["tokens"])
    assert (found["loss"], found["runs"]) == (pytest.approx(stored["loss"], rel=1e-5), stored["runs"])


def test_the_page_replaces_only_a_forecasts(forecast):
    page = Path("forecast.html")
    page.write_text("mine")
    assert forecast(saved(table()), *TARGET)["loss"] > 0
    assert "would be overwritten" in forecast("runs.csv", *TARGET, "--out", page, status=2)
    assert page.read_text() == "mine"
    page.unlink()
    for tokens in (2_000_000, 3_000_000):
        forecast("runs.csv", "--parameters", "1M", "--tokens", tokens)
        assert f"on {tokens:,} tokens" in page.read_text()


def test_a_folder_of_runs_gives_their_law_and_names_those_in_doubt(forecast, ladder):
    finished("ladder/worse<b>", 64, 3000, off=1.1)
    finished("ladder/halfway", 32, 1000, done=500)
    finished("ladder/nan", 32, 2000, off=None)
    finished("ladder/blown", 32, 3000, off=9)
    finished("ladder/early", 32, 4000, "optimizer.decay_steps=8000")
    finished("ladder/repeats", 32, 5000, epochs={"text": 2.5})
    found = forecast("ladder", "ladder/w16-s1000", *TARGET)
    assert (found["loss"], len(found["runs"])) == (pytest.approx(truth(1e6, 1e6), rel=1e-4), 10)
    assert found["notes"] == [
        "Left out, as diverged or failed: blown, nan.",
        "Left out, as ended before optimizer.decay_steps: early.",
        "Left out, as unfinished: halfway.",
        "Left out, as a run of the same size and tokens did better: worse<b>.",
        "These runs repeated their data, and the law takes every token to be new: repeats (2.5 epochs).",
    ]
    assert "worse<b>" not in Path("forecast.html").read_text()


@pytest.mark.parametrize(
    ("overrides", "start", "said"),
    [
        ([], {"eval_digests": {"text": "other"}}, "evaluation sets"),
        ([], {"tokenizer_digest": "other"}, "tokenizers"),
        (["data.eval=0.2"], {"older": True}, "evaluation sets"),
        (["task.name=sft"], {}, "tasks"),
    ],
)
def test_runs_whose_losses_mean_different_things_are_not_mixed(forecast, ladder, overrides, start, said):
    finished("odd", 32, 1000, *overrides, **start)
    refusal = forecast("ladder", "odd", *TARGET, status=2)
    assert f"different {said}" in refusal
    assert "against odd." in refusal


def test_a_sweep_is_read_whole_from_above_or_through_a_shells_glob(forecast, ladder):
    names = [path.name for path in Path("ladder").iterdir()]
    Sweep(runs=[Result(name=name, overrides={}) for name in [*names, "waiting"]]).save(RunFolder("ladder"))
    Path("ladder/report.html").write_text("<html>")
    Path("ladder/metrics.jsonl").touch()
    Path("ladder/compiled").mkdir()
    whole, above, globbed = (forecast(*x, *TARGET) for x in (["ladder"], ["."], Path("ladder").iterdir()))
    assert whole == above
    assert (whole["notes"], globbed["notes"]) == (["Left out, as no run has started there: waiting."], [])
    assert (len(whole["runs"]), whole["law"]) == (9, globbed["law"])


def test_an_older_run_is_compared_by_its_saved_tokenizer_and_its_paths(forecast, ladder):
    finished("older", 32, 1000, older=True)
    assert "paths were compared: older." in forecast("ladder", "older", *TARGET)["notes"][0]
    CharTokenizer("abc").save("older")
    assert "different tokenizers" in forecast("ladder", "older", *TARGET, status=2)


def test_the_first_releases_run_is_read(forecast):
    config = Path(shutil.copytree(ROOT / "tests/stored/run-v1/run", "old"), "config.yaml")
    config.write_text(config.read_text().replace("decay_steps: 5", "decay_steps: 2"))
    found = forecast("old", saved(table()), *TARGET)
    loss = rows(Path("old/metrics.jsonl"))[-1]["loss"]
    assert found["runs"][0] == {"name": "old", "parameters": 396, "tokens": 128, "loss": loss}


@pytest.mark.integration
def test_real_runs_are_compared_by_content_and_counted_as_a_config_is(forecast):
    write_documents(Path("text.jsonl"), 400)
    write_documents(Path("held.jsonl"), seed=1)
    shutil.copy("held.jsonl", "copy.jsonl")
    keys = ["data.train=text.jsonl", "data.eval=held.jsonl"]
    train(tiny(*keys, "run.dir=a"))
    train(tiny(*keys, "run.dir=b", "data.eval=copy.jsonl", "run.steps=8"))
    write_documents(Path("held.jsonl"), seed=2)
    train(tiny(*keys, "run.dir=c"))
    assert "different evaluation sets: a, b against c." in forecast("a", "b", "c", *TARGET, status=2)

    found = forecast("a", "b", saved(table()), "--config", "quickstart", *TINY)
    size, loss = (
        2 * 256 * 32 + 32 + 2 * (3 * 32 * 32 + 3 * 32 * 48 + 2 * 32),
        rows(Path("a/metrics.jsonl"))[-1],
    )
    assert found["runs"][0] == {"name": "a", "parameters": size, "tokens": 768, "loss": loss["eval_loss"]}
    assert (found["parameters"], found["tokens"]) == (size, 768)
