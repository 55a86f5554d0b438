"""Benchmarks on local task files: the scores against a plain forward pass, bad input, training, and launches."""

import importlib.util
import json
import math
import os
import random
import socket
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special
import yaml

from meshrun.cli.main import run as cli
from meshrun.common.errors import InputError
from meshrun.corpus import load_tokenizer
from meshrun.inference.harness_model import HarnessModel
from meshrun.inference.requests import Reader
from meshrun.launch.prepare import make_job
from meshrun.launch.restarts import RestartPolicy
from meshrun.launch.site import Site
from meshrun.trainer import train
from tests.support import (
    TINY,
    events,
    logits_of,
    losses,
    meshrun,
    opened,
    rows,
    tiny,
    write_chat_tokenizer,
    write_records,
)

RECORDS = [
    {"q": "ab", "choices": ["c", "de"], "label": 0, "text": "a text that is longer than two rows of 16"},
    {"q": "xyz", "choices": ["a", "b"], "label": 1, "text": "short"},
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "cloze": {"output_type": "loglikelihood", "doc_to_target": "q"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "text"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "q",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 3},
    },
    "coding": {"output_type": "generate_until", "doc_to_target": "q", "unsafe_code": True},
    "broken": {"output_type": "loglikelihood", "doc_to_target": "q", "doc_to_text": "{{missing}}"},
}
ALL = "choice,cloze,rolling,writing"


def write_tasks(folder):
    folder.mkdir()
    data = {"data_files": {"test": str(write_records(folder / "data.jsonl", RECORDS))}}
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "{{q}}"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | shared | task))
    (folder / "group.yaml").write_text(yaml.safe_dump({"group": "both", "task": ["choice", "coding"]}))
    return folder


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    asked = []

    def refuse(host, *_, **__):
        asked.append(host)
        raise OSError

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert not asked


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("harness") / "tasks")


@pytest.fixture(scope="module")
def run(tasks):
    """It has no `data.eval`."""
    keys = f"eval={{tasks: '{ALL}', include_path: {tasks}, every: 2}}", "data.eval=null", "run.steps=4"
    train(tiny(f"run.dir={tasks.parent}/run", "checkpoint.every=2", *keys))
    return tasks.parent / "run"


def test_requests_are_split_tokenised_and_stopped_as_the_harness_defines(tmp_path):
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

    def model_of(config, chat=False):
        tokenizer = load_tokenizer(config.data)
        model = HarnessModel(Reader(config, tokenizer), tokenizer, chat)
        model.attach(lambda call: calls.append(call) or [result] * len(call["inputs"]), 8, False)
        return model

    def request(*args):
        return [SimpleNamespace(args=args)]

    calls, result = [], SimpleNamespace(logprob=-1.0, greedy=True, tokens=[*b"hi.\nno", 255])
    model, text = model_of(tiny()), "more than two windows"
    assert model.loglikelihood_rolling(request(text)) == [-3.0]
    windows = map(make_disjoint_window, get_rolling_token_windows([*text.encode()], 255, 8, 1))
    assert sorted(calls.pop()["inputs"]) == sorted(windows)
    model.loglikelihood(request("a ", "b") + request("", "c"))
    assert calls.pop()["inputs"] == (([*b"a"], [*b" b"]), ([255], [*b"c"]))
    assert model.generate_until(request("0123456789", {"until": ["\n", "."], "max_gen_toks": 5})) == ["hi"]
    assert (calls[0]["inputs"], calls.pop()["sampling"]["temperature"]) == (([*b"789"],), 0)

    model = model_of(tiny(f"data.tokenizer={write_chat_tokenizer(tmp_path)}"), chat=True)
    turns = [{"role": "user", "content": "b"}, {"role": "assistant", "content": " c"}]
    model.loglikelihood(request(model.apply_chat_template(turns, add_generation_prompt=False), " d"))
    assert calls.pop()["inputs"] == (([1, 3, 9, 7, 8, 4, 10], [11]),)


@pytest.mark.integration
def test_scores_are_those_of_a_plain_forward_pass_with_that_steps_weights(run, tasks, capsys):
    capsys.readouterr()
    words = ["eval", f"{run}/checkpoints/2", "--tasks", ALL, "--include-path", str(tasks)]
    assert cli([*words, "--json"]) == 0
    found, (model, weights) = json.loads(capsys.readouterr().out)["tasks"], opened(f"{run}/checkpoints/2")

    def logprob(before, after):
        ids = [*before, *after][-17:]
        logits = logits_of(model, weights, np.int32([(ids[:-1] + [0] * 16)[:16]] * 8))[0]
        picked = scipy.special.log_softmax(np.float64(logits), -1)[range(len(ids) - 1), ids[1:]]
        return picked[-len(after) :].sum()

    cloze = [logprob(each["q"].encode(), each["q"].encode()) for each in RECORDS]
    assert found["cloze"]["perplexity"] == pytest.approx(math.exp(-np.mean(cloze)), rel=1e-4)
    texts = [each["text"].encode() for each in RECORDS]
    total = sum(logprob([255, *x[:n]], x[n : n + 16]) for x in texts for n in range(0, len(x), 16))
    assert found["rolling"]["bits_per_byte"] == pytest.approx(
        -total / len(b"".join(texts)) / math.log(2), 1e-5
    )
    picks = [np.argmax([logprob(x["q"].encode(), f" {c}".encode()) for c in x["choices"]]) for x in RECORDS]
    assert found["choice"]["acc"] == np.mean(np.equal(picks, [0, 1]))
    assert found["writing"] == {"exact_match": 0, "exact_match_stderr": 0}

    logged = {row["step"]: row.get("benchmark/cloze/perplexity") for row in rows(run / "metrics.jsonl")}
    assert (logged[1], logged[3], logged[2]) == (
        None,
        None,
        pytest.approx(found["cloze"]["perplexity"], 1e-4),
    )
    assert logged[4] != pytest.approx(logged[2], 1e-2)
    assert cli([*words, "--limit", "1"]) == 0
    line = next(x for x in capsys.readouterr().out.splitlines() if x.split()[:2] == ["cloze", "perplexity"])
    assert float(line.split()[2]) == pytest.approx(math.exp(-cloze[0]), rel=1e-3)
    assert cli(["report", str(run)]) == 0
    assert "<h2>rolling/bits_per_byte</h2>" in Path("report.html").read_text()


@pytest.mark.integration
def test_benchmarks_change_no_bit_of_training_and_one_that_fails_does_not_end_it(run, tmp_path):
    folder = write_tasks(tmp_path / "tasks")
    (folder / "own.py").write_text("def results(doc, found):\n    return 1 / 0\n")
    with (folder / "cloze.yaml").open("a") as file:
        file.write("process_results: !function own.results\n")
    keys, state = ["data.eval=null", "run.steps=4"], random.getstate()
    train(tiny("run.dir=failing", *keys, f"eval={{tasks: cloze, include_path: {folder}}}"))
    assert "ZeroDivisionError" in events(Path("failing"), "benchmark_failed")[0]["error"]
    assert random.getstate() == state
    assert losses(Path("failing")) == losses(run)  # That one met its task only after the last step.


@pytest.mark.integration
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("tasks: coding", "executes code that the model writes"),
        ("tasks: both", "The task coding executes code"),
        ("tasks: broken", "Cannot load broken .*missing"),
        ("tasks: choice, chat: true", "needs a chat template"),
        ("tasks: choice, num_fewshot: 5", "choice cannot write its first prompt"),
        pytest.param("tasks: choise", "has no task choise.*Did you mean choice", marks=pytest.mark.slow),
    ],
)
def test_a_bad_task_is_refused_before_the_run_begins(tasks, keys, message):
    with pytest.raises(InputError, match=message):
        train(tiny("run.dir=run", f"eval={{{keys}, include_path: {tasks}}}"))
    assert not os.path.exists("run/config.yaml")


@pytest.mark.integration
def test_the_command_names_a_bad_folder_an_idle_flag_and_a_missing_extra(run, capsys, monkeypatch):
    def refusal(*flags):
        capsys.readouterr()
        assert cli(["eval", str(run), *flags]) == 2
        return capsys.readouterr().err

    assert "nowhere is not a folder" in refusal("--tasks", "a", "--include-path", "nowhere")
    assert "as in --tasks" in refusal("--limit", "3")
    monkeypatch.setattr(importlib.util, "find_spec", lambda *_: None)
    assert "Install meshrun's `eval` extra" in refusal("--tasks", "a")


def test_a_launch_ships_the_tasks_the_rewards_module_and_the_extra():
    def job(folder):
        keys = ["task.rewards=mine:score", f"eval={{tasks: choice, include_path: {folder}}}"]
        launcher = SimpleNamespace(extras=(), accelerators=None, processes=1)
        return make_job("train", "grpo-digits", keys, [], launcher, Site(), RestartPolicy())

    os.mkdir("my")
    folder = write_tasks(Path("my/tasks"))
    Path("mine.py").write_text("def score(completions): ...\n")
    Path(".gitignore").write_text("mine.py\nmy\n")
    files = job(folder).snapshot.files
    assert {"code/mine.py", "code/my/tasks/choice.yaml", "code/my/tasks/data.jsonl"} <= files.keys()
    assert b"lm-eval==" in files["requirements.txt"]
    assert job(folder.absolute()).paths[str(folder.absolute())] == "eval.include_path"
    with pytest.raises(InputError, match="include_path=other is not a folder"):
        job("other")


@pytest.mark.slow
def test_two_processes_score_a_shipped_task_as_one_does(run):
    write_tasks(Path("tasks"))
    keys = f"eval={{tasks: '{ALL}', include_path: tasks, every: 2}}", "data.eval=null", "run.steps=4"
    meshrun(
        "launch", "local", "--cpu-devices", 2, "--processes", 2, "quickstart", *TINY, *keys, "run.dir=two"
    )
    found, expected = (rows(each / "metrics.jsonl")[-1] for each in (Path("two"), run))
    names = [name for name in expected if name.startswith("benchmark/")]
    assert [found[name] for name in names] == pytest.approx([expected[name] for name in names], rel=1e-2)
