"""`meshrun plan --law`."""

import shlex
from pathlib import Path

import pytest

from meshrun.cli.main import run
from meshrun.configs import load_config

E, A, B, ALPHA, BETA = 1.8, 480, 2100, 0.35, 0.37
RULE = "scaling={layers: 12, d_model: 768, head_dim: 64, tokens: 2B, batch_size: 256, lr: 1e-3}"
BUDGET = ["--on", "h100:64", "--budget", "20k"]


def truth(size, tokens):
    return E + A / size**ALPHA + B / tokens**BETA


@pytest.fixture
def law():
    def written(ratios=(5, 20, 80), sizes=(1e8, 3e8, 1e9)):
        lines = [f"{n},{n * ratio},{truth(n, n * ratio)}" for n in sizes for ratio in ratios]
        Path("runs.csv").write_text("\n".join(["parameters,tokens,loss", *lines]))
        return ["--law", "runs.csv"]

    return written


def test_the_best_size_spends_the_budget_and_is_near_the_closed_form(plan, law):
    found = plan("llama3-8b", "data.seq_len=2048", *BUDGET, *law())
    size, tokens, (low, high) = found["parameters"], found["tokens"], found["loss_range"]
    assert (found["on"], 19_990 < found["cost_usd"] <= 20_000) == ("h100:64", True)
    assert found["loss"] == pytest.approx(truth(size, tokens), rel=1e-5)
    assert low < found["loss"] < high
    # Chinchilla's equation 4, for the parameters x tokens that were bought.
    best = (ALPHA * A / (BETA * B) * (size * tokens) ** BETA) ** (1 / (ALPHA + BETA))
    assert size == pytest.approx(best, rel=0.3)
    assert found["loss"] == pytest.approx(truth(best, size * tokens / best), rel=1e-3)


@pytest.mark.parametrize("on", ["h100:64", pytest.param("v5e:64", marks=pytest.mark.slow)])
def test_no_other_depth_does_better_at_the_planners_price(plan, law, on):
    Path("my.yaml").write_text(
        f"{RULE.replace('=', ': ')}\nmodel: {{vocab_size: 32000}}\ndata: {{seq_len: 2048}}"
    )
    config = ["my.yaml", "data.batch_size=512", "--on", on]
    found, losses = plan(*config, "--budget", "2k", *law()), {}
    for depth in (*range(8, 16), *range(16, 32, 2), 32, 36, 40, 44, 48):
        priced = plan(*config, f"model.layers={depth}", "--tokens", 2**35)
        losses[depth] = truth(priced["parameters"], 2**35 * 2000 / priced["cost_usd"])
    assert found["size_overrides"][0] == f"model.layers={min(losses, key=losses.get)}"
    assert found["loss"] == pytest.approx(min(losses.values()), rel=1e-4)


@pytest.mark.parametrize("keys", [[], ["data.batch_size={0: 64, 1000: 256}"], ["optimizer.decay_steps=9000"]])
def test_the_overrides_make_that_very_run(plan, law, keys):
    found = plan("llama3-8b", *keys, *BUDGET, *law())
    again = plan("llama3-8b", *keys, *found["overrides"], "--on", found["on"], "--keep-layout", *law())
    for key in ("parameters", "tokens", "cost_usd", "loss"):
        assert again[key] == pytest.approx(found[key])
    config = load_config("llama3-8b", [*keys, *found["overrides"]])
    assert (config.optimizer.decay_steps, config.optimizer.lr > 3e-4) == (None, True)


@pytest.mark.integration
def test_without_a_count_the_chips_are_chosen_too_and_a_deadline_costs_some_loss(plan, law):
    words = ["llama3-8b", "--budget", "20k", *law(), "--on"]
    free, hurried = plan(*words, "h100"), plan(*words, "h100", "--deadline", "12h")
    assert hurried["days"] <= 0.5 < free["days"]
    assert max(free["cost_usd"], hurried["cost_usd"]) <= 20_000
    assert free["loss"] < hurried["loss"] < 1.02 * free["loss"]
    assert free["loss"] < 1.002 * min(plan(*words, f"h100:{n}")["loss"] for n in (8, 64))


def test_with_tokens_the_model_stays_and_only_the_loss_is_added(plan, law):
    words = ["llama3-8b", *BUDGET, "--tokens", "10B"]
    before, found = plan(*words), plan(*words, *law())
    assert found["loss"] == pytest.approx(truth(before["parameters"], 1e10), rel=1e-5)
    assert all(found[key] == before[key] for key in before.keys() - {"notes"})


def test_the_table_has_the_run_from_a_printed_forecast(plan, law, capsys):
    found = plan("llama3-8b", *BUDGET, *law())
    assert run(["forecast", "runs.csv", "--parameters", "7B", "--tokens", "140B", "--json"]) == 0
    Path("law.json").write_text(capsys.readouterr().out)
    assert run(["plan", "llama3-8b", *BUDGET, "--law", "law.json"]) == 0
    text = capsys.readouterr().out
    for part in (f"{found['parameters']:,}", f"{found['loss']:.4f}", shlex.join(found["size_overrides"])):
        assert part in text


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--on", "h100", "--deadline", "3d"], "--on h100:64"),
        (["--on", "h100:8", "--budget", "1", "--assume", "usd_per_hour=1e7"], "No size of this model"),
        (["--on", "h100:8", "--budget", "1k", "--assume", "usd_per_hour=0"], "costs nothing"),
        (["--on", "h100:12", "--budget", "1k"], "a node has 8 chips"),
        (["run.branch_from=runs/a", *BUDGET], "size of a new model"),
    ],
)
def test_a_question_without_an_answer_is_refused(refusal, law, words, said):
    assert said in refusal("llama3-8b", *words, *law())


def test_one_ratio_cannot_choose_a_size(refusal, law):
    assert "cannot weigh" in refusal("llama3-8b", *BUDGET, *law([20], [1e8 * 2**n for n in range(6)]))
