"""What a run that samples shows and keeps of its rewards and completions."""

import json
import re
from pathlib import Path

import pytest

from meshrun.cli.main import run as cli
from meshrun.configs import load_config
from meshrun.corpus import load_tokenizer
from meshrun.inference.requests import Completion
from meshrun.journal import Journal, RunFolder
from meshrun.journal.rollouts import read_rollouts
from meshrun.trainer import train
from meshrun.trainer.monitor.completions import examples
from meshrun.trainer.monitor.screens import Lines, progress_line
from meshrun.trainer.tasks.samples import Sample
from tests.support import ROOT, rows, tiny, write_records

UNRULY = "\x1b[2J\r\u202e<script>alert(1)</script>"
SAMPLE = {"prompt": "1+1=", "completion": UNRULY, "finish": "stop", "reward": 0.5}
ROW = {"step": 1000, "loss": 0.0, "reward": 0.25, "completion_length": 1234.5, "entropy": 1.5, "kl": 0.01}
ROW |= {"lr": 1e-3, "step_seconds": 30, "tokens_per_s": 1e6, "mfu": 0.3, "memory_gib": 70, "cost_usd": 1}


def test_the_best_and_worst_of_the_widest_group_are_kept():
    rewards = "[exact_match, {name: 'mine:length', weight: -1}]"
    config = tiny(f"task={{name: grpo, rewards: {rewards}, samples: 4, max_tokens: 4}}", "data.train=a.jsonl")
    scores = [(1, 0), (1, 0), (1, 0), (0, 0), (1, 1), (0, 3), (1, None), (0, 1)]
    samples = [
        Sample([97 + n // 4], "", Completion(str(n), [], [], "stop"), {"a": a, "b": b})
        for n, (a, b) in enumerate(scores)
    ]
    kept = examples(samples, config, load_tokenizer(tiny().data))
    assert [(x["prompt"], x["completion"], x["reward"]) for x in kept] == [("b", "6", 1), ("b", "5", -3)]


def test_the_reward_leads_the_line_and_a_completion_stays_text(capsys):
    brief = progress_line(ROW, 2000, brief=True)
    assert brief == "step 1000/2000  reward 0.2500  length 1234.5  entropy 1.500  8:20:00 left"
    Lines(2000).show(ROW | {"eval_reward": 0.75, "eval_loss": 0.0}, [SAMPLE])
    line, sample = capsys.readouterr().err.splitlines()
    assert ("kl 0.0100" in line, line.endswith("eval_reward 0.7500"), "loss" in line) == (True, True, False)
    assert sample == r"  1+1= -> \x1b[2J\r\u202e<script>alert(1)</script>  (reward 0.5)"


def test_stored_completions_open():
    (row,) = read_rollouts(ROOT / "tests/stored/rollouts-v1/rollouts.jsonl", 8)
    assert (row["step"], row["samples"][0]["prompt"]) == (1, "<s> <unk>")


def test_completions_are_cut_back_with_the_metrics_and_the_report_spans_the_run(tmp_path):
    folder = RunFolder(tmp_path)
    with Journal(folder, rollouts=True) as journal:
        for step in range(1, 61):
            journal.rollouts(step, [SAMPLE])
        journal.rewind(40)
        journal.rollouts(41, [SAMPLE])
    assert [row["step"] for row in rows(folder.rollouts_path)] == [*range(1, 42)]
    assert [row["step"] for row in read_rollouts(folder.rollouts_path, 8)] == [1, 9, 17, 25, 33, 41]

    folder.config_path.write_text("run: {dir: here}")
    write_records(folder.metrics_path, [ROW])
    assert cli(["report", str(tmp_path)]) == 0
    page = Path("report.html").read_text().partition("</main>")[0]
    assert r"<td>\x1b[2J\r\u202e&lt;script&gt;alert(1)&lt;/script&gt;</td>" in page
    assert re.findall("<h2>(\\w+)", page)[:5] == ["Reward", "Completion", "Entropy", "KL", "Training"]
    assert "to reach a loss" not in page


@pytest.mark.integration
def test_a_grpo_run_keeps_its_logged_steps_completions_and_the_commands_show_it(capsys):
    keys = [
        "run.dir=run",
        "run.steps=4",
        "log.every=2",
        "model.layers=1",
        "data.batch_size=16",
        "eval.batches=1",
    ]
    last = train(load_config("grpo-digits", keys)).metrics[-1]
    kept = rows(Path("run/rollouts.jsonl"))
    assert [(row["format"], row["step"]) for row in kept] == [(1, 2), (1, 4)]
    best, worst = kept[0]["samples"]
    assert (best["prompt"], best["reward"] >= worst["reward"]) == (worst["prompt"], True)

    capsys.readouterr()
    assert cli(["data", "show", "grpo-digits", *keys, "--step", "2", "--json"]) == 0
    assert best["prompt"] in [each["prompt"] for each in json.loads(capsys.readouterr().out)["records"]]
    assert cli(["data", "show", "grpo-digits", *keys, "--step", "2"]) == 0
    assert (
        f"'{best['prompt']}'\n  for the rewards: {{'answer': '{best['prompt'][2::-1]}'}}"
        in capsys.readouterr().out
    )
    assert cli(["eval", "run", "eval.batches=1"]) == 0
    assert f": reward {last['eval_reward']:.4f}, " in capsys.readouterr().out
