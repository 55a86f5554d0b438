"""GRPO against TRL's stored results, against the faults that other trainers have had, and in whole runs."""

import json
import math
import subprocess
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks.grpo_against_trl import VARIANTS, differences
from meshrun.cli.main import run
from meshrun.common.errors import InputError, RunError
from meshrun.configs import load_config
from meshrun.configs.presets.digits import places
from meshrun.corpus import open_corpus
from meshrun.inference.requests import Completion
from meshrun.models.trees import overlaid
from meshrun.sharding.placement import shardings, stored_shapes, to_live
from meshrun.trainer import train
from meshrun.trainer.data.loader import TrainBatches
from meshrun.trainer.plan import data_of
from meshrun.trainer.rollouts.source import Rollouts
from meshrun.trainer.tasks import make_task
from meshrun.trainer.tasks.samples import Sample
from tests.support import (
    MESHRUN,
    assert_trees_close,
    assert_trees_equal,
    events,
    kept_steps,
    meshrun,
    random_weights,
    rows,
    step_of,
    wait_for,
    write_chat_tokenizer,
    write_records,
)

integration, slow = pytest.mark.integration, pytest.mark.slow

TASK = "task={name: grpo, rewards: 'mine:score', samples: 4, max_tokens: 6}"
SMALL = ["model={layers: 2, d_model: 16, heads: 2}", "data.batch_size=16", "task.samples=4", "log.every=1"]
SMALL += ["run.steps=6", "optimizer={warmup_steps: 0, decay_steps: 6, lr: 1e-2}", "data.eval=0.005"]
SMALL += ["eval.every=2", "checkpoint.every=100"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_loss_its_gradients_and_the_metrics_are_trls(variant):
    """Also trl#6439 (masked_truncation), trl#3029 (temperature), trl#4772 (correction) and verl#5417 (dr_grpo)."""
    gaps = differences(variant)
    assert {"loss", "gradients", "reward"} <= gaps.keys()
    assert all(gap < 1e-5 for gap in gaps.values()), gaps


@pytest.mark.parametrize(
    ("variant", "devices", "layout"),
    [
        pytest.param("masked_truncation", 2, ["mesh={data: 2}", "step.microbatches=4"], marks=integration),
        pytest.param("gspo_with_kl", 8, ["mesh={stage: 2, fsdp: 2, tensor: 2}"], marks=integration),
        pytest.param(
            "kl_and_temperature", 4, ["mesh={context: 2, fsdp: 2}", "step.microbatches=2"], marks=slow
        ),
    ],
)
def test_they_are_so_for_any_microbatches_and_mesh(variant, devices, layout):
    """trl#6024, trl#5619, ms-swift#10117 and verl#6957 counted the tokens of the wrong batch."""
    gaps = differences(variant, *layout, devices=devices)
    assert all(gap < 1e-5 for gap in gaps.values()), gaps


def task_of(*keys):
    return make_task(load_config("quickstart", [TASK, "data.seq_len=16", *keys]))


def samples(rewards, lengths=(1, 3, 6, 2)):
    """Of the prompt 0, 8. The end token is 0 as well, like padding; a completion of 6 has none."""
    tokens = [[*range(10, 9 + n), 0] if n < 6 else [*range(10, 16)] for n in lengths]
    completions = [Completion("", ids, [-5.0] * len(ids), "length" if ids[-1] else "stop") for ids in tokens]
    return [Sample([0, 8], "", each, {"score": x}) for each, x in zip(completions, rewards, strict=True)]


def test_one_mask_holds_the_end_token_and_no_prompt_or_padding():
    """Tunix's e16a9f57, 4f8d7237 and 5454984b."""
    batch = task_of().from_samples(samples([1, 0, 0, 0]), 6)
    assert batch["mask"].sum(1).tolist() == [1, 3, 6, 2, 0, 0]
    assert batch["tokens"][1, :4].tolist() == [0, 8, 10, 11]
    assert (batch["first"][1], batch["targets"][1, :3].tolist()) == (1, [10, 11, 0])
    for name in ("weights", "token_shares", "sampler_logprobs"):
        np.testing.assert_array_equal(batch[name] != 0, batch["mask"])


@pytest.mark.parametrize(
    ("keys", "shares"),
    [
        ([], [1 / 12] * 4),
        (["task.mask_truncated=true"], [1 / 6, 1 / 6, 0, 1 / 6]),  # trl#6439
        (["task.normalise=completions"], [1 / 4, 1 / 12, 1 / 24, 1 / 8]),
        (["task.normalise=max_tokens", "task.mask_truncated=true"], [1 / 24, 1 / 24, 0, 1 / 24]),  # verl#5417
    ],
)
def test_a_tokens_share_of_the_loss(keys, shares):
    batch = task_of(*keys).from_samples(samples([1, 0, 0, 0]), 6)
    np.testing.assert_allclose(batch["weights"][:4, 0] / batch["real"].sum(), shares, rtol=1e-6)


def test_advantages_of_close_equal_and_missing_rewards():
    """verl#6348 put a floor under the variance."""
    nan = math.nan
    rewards = [[1e6, 1e6, 1e6, 1e6 + 0.002], [0.1] * 4, [nan, 0.1, 0.1, 0.1], [nan, 1, nan, nan], [nan] * 4]
    advantages = task_of().advantages(np.array(rewards))
    np.testing.assert_allclose(advantages[0], np.array([-0.5, -0.5, -0.5, 1.5]) / 1.1, rtol=1e-6)
    assert not advantages[1:].any()


def test_a_step_with_nothing_to_learn_from_is_finite():
    batch = task_of("task.mask_truncated=true").from_samples(samples([None] * 4, [6] * 4), 4)
    assert all(np.isfinite(x).all() for x in batch.values())
    assert not batch["weights"].any()
    assert batch["logged/unscored"].all()


heard = []


def listener(completions, **columns):
    heard.append(columns | {"completions": completions})
    return [len(str(each)) for each in completions]


@pytest.mark.parametrize(
    ("devices", "keys"),
    [
        (1, ["model.family=gemma2", "model.logit_cap=1", "model.dropout=0.2"]),
        pytest.param(
            4, ["mesh={stage: 2, tensor: 2}", "model.lora.rank=2", "task.beta=1"], marks=integration
        ),
        pytest.param(4, ["mesh={expert: 2, context: 2}", "model.family=mixtral"], marks=slow),
        # With seed 0, half of these samples happen to end at their first token, and so are equal.
        pytest.param(
            2, ["model.family=qwen3_5", "model.full_attention_layers=[1]", "run.seed=1"], marks=slow
        ),
    ],
)
def test_the_sampler_is_the_trainers_model_and_rewards_get_what_trl_gives(devices, keys, tmp_path):
    """trl#4159 and trl#6789 had ratios far from 1, and trl#5783 groups of equal samples."""
    chat = [{"role": "system", "content": "g"}, {"role": "user", "content": "a b"}]
    records = [{"prompt": chat, "level": {"of": [1, "é"]}}, {"prompt": "c d e", "hint": 7}]
    data = f"data={{train: {write_records(tmp_path / 'a.jsonl', records)}, eval: null, seq_len: 24}}"
    keys = [*keys, data, f"data.tokenizer={write_chat_tokenizer(tmp_path / 'words')}", "model.vocab_size=15"]
    step = step_of(TASK, f"task.rewards={__name__}:listener", "task.temperature=0.6", *keys, devices=devices)
    objective, corpus = step.objective, open_corpus(step.config)
    placements = step.placements.params, step.frozen_placements
    params, frozen = to_live(
        placements, jax.device_put(random_weights(step), shardings(stored_shapes(placements)))
    )
    read, source = TrainBatches(objective.task, corpus).read, Rollouts(objective, corpus.tokenizer)
    first, second = source.batches(read, range(2), lambda: (params, frozen), True, objective.batch_shapes)

    bind = step.model.definition.bind
    ours = step.model.jit(lambda weights, batch: objective.task.logprobs(bind(weights), batch))
    ours, first = jax.device_get((ours(overlaid(frozen, params), first), first))
    np.testing.assert_allclose(ours * first["mask"], first["sampler_logprobs"], atol=1e-4)
    assert len({*map(tuple, [*first["targets"], *np.asarray(second["targets"])])}) > 10

    given = heard[-2]
    assert (given["trainer_state"].global_step, heard[-1]["trainer_state"].global_step) == (0, 1)
    text = int(given["prompts"][0] == chat) * 4
    assert given["prompts"][text:][:4] == ["c d e"] * 4
    assert (given["prompts"][4 - text], given["level"][4 - text]) == (chat, records[0]["level"])
    assert (given["hint"][text], given["hint"][4 - text]) == (7, None)
    assert first["tokens"][4 - text, :11].tolist() == [1, 5, 14, 7, 8, 3, 8, 9, 7, 8, 4]
    for prompt, completion, ids in zip(
        *map(given.get, ["prompts", "completions", "completion_ids"]), strict=True
    ):
        assert not {2, 7} & {*ids[:-1]}
        assert len(ids) == 6 or ids[-1] in (2, 7)
        said = corpus.tokenizer.decode(each for each in ids if each not in (0, 1, 2, 7))
        assert completion == ([{"role": "assistant", "content": said}] if prompt == chat else said)


@integration
def test_several_updates_are_one_step_that_is_suspect_only_if_it_is_not_finite():
    keys = ["optimizer={name: sgd, betas: [0, 0], weight_decay: 0, clip_norm: 0, warmup_steps: 0, lr: 0.1}"]
    step = step_of(TASK, "task.updates=3", "data.batch_size=4", "recovery.patience=2", *keys)
    batch, state = step.objective.task.from_samples(samples([1, 0, 0, 0]), 4), step.initial_state()
    expected, gradients = jax.device_get(state.params), step.model.jit(step.objective.gradients)
    for _ in range(3):
        expected = jax.tree.map(lambda x, g: x - 0.1 * g, expected, gradients(expected, batch, 0)[1])
    state, metrics = step.jitted(state, batch)
    assert_trees_close(state.params, expected, atol=1e-6)
    assert (state.step, metrics["clipped"] > 0) == (1, True)

    for size in [1e-3] * 25 + [1e3] * 3:  # With any other task, a spike.
        state, _ = step.jitted(
            state, batch | {"advantages": np.float32([-size] * 4), "mask": 0 * batch["mask"]}
        )
    assert (state.health.suspect, state.health.onset) == (0, 0)
    for count in (1, 2):
        state, _ = step.jitted(state, batch | {"advantages": np.float32([math.nan] * 4)})
        assert (state.health.skipped, state.health.onset) == (count, 30 if count == 2 else 0)


def test_epochs_count_prompts():
    config, _ = data_of(load_config("grpo-digits", ["data.batch_size=32", "run.epochs=2"]))
    assert config.run.steps == 2 * 800 // 4


def digits(folder, *keys):
    return ["grpo-digits", *SMALL, f"run.dir={folder}", *keys]


def trained(folder, *keys):
    return train(load_config("grpo-digits", digits(folder, *keys)[1:]))


def figures(folder):
    names = "step", "loss", "reward", "entropy", "grad_norm", "eval_reward"
    return [[row.get(name, 0) for name in names] for row in rows(Path(folder, "metrics.jsonl"))]


faults = {}


def moody(completions, answer, trainer_state):
    """The two batches of an evaluation have 16 completions and 4."""
    fault = faults.pop((trainer_state.global_step, len(completions)), None)
    return fault(completions) if fault else places(completions, answer)


MOODY = f"task.rewards={__name__}:moody"


@slow
def test_a_failing_reward_exits_2_with_the_run_saved_which_then_goes_on_bitwise(capsys):
    keys = [MOODY, "recovery.hang_seconds=2"]
    expected = jax.device_get(trained("unbroken", MOODY).state)
    for step, size, fault, message in [
        (0, 16, lambda _: 1 / 0, "raised ZeroDivisionError"),
        (2, 4, lambda _: time.sleep(100), "has not returned within 2 s"),
        (3, 16, lambda each: [math.nan] * len(each), "returned NaN"),
    ]:
        faults[step, size] = fault
        assert run(["train", *digits("run", *keys)]) == 2
        said = capsys.readouterr().err
        assert (said.count(message), "Traceback" in said) == (1, False)
        assert f"Step {step} is saved" in said
        assert kept_steps(Path("run"))[-1] == step
    assert_trees_equal(jax.device_get(trained("run", MOODY).state), expected)


@slow
def test_weights_that_are_not_finite_end_the_run():
    with pytest.raises(RunError):
        trained("run", "optimizer.lr=1e30", "data.eval=null")
    assert not kept_steps(Path("run"))


@slow
@pytest.mark.parametrize("keys", [[], ["model.lora.rank=2", "task.updates=2"]])
def test_a_killed_run_with_a_reference_resumes_bitwise(keys):
    keys = [*keys, "task.beta=0.1", "run.steps=60", "checkpoint.every=3", "eval.every=30"]
    process = subprocess.Popen([*MESHRUN, "train", *digits("killed", *keys)], stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: kept_steps(Path("killed")), 240)
    finally:
        process.kill()
        process.wait()
    for folder in ("killed", "unbroken"):
        meshrun("train", *digits(folder, *keys))
    assert 0 < events(Path("killed"), "restore")[0]["step"] < 60
    assert figures("killed") == figures("unbroken")
    logged = rows(Path("killed/metrics.jsonl"))
    assert logged[0]["kl"] < 1e-9 < 1e-5 < logged[-1]["kl"]


@slow
def test_two_processes_sample_and_learn_as_one_and_both_end_when_a_reward_fails():
    Path("late.py").write_text(
        "def score(completions, trainer_state):\n    return [0 / (4 - trainer_state.global_step)] * 16"
    )
    launch = ["launch", "local", "--processes", 2, "--cpu-devices", 2]
    keys = ["task.rewards=['meshrun.configs.presets.digits:places', 'late:score']", "data.eval=null"]
    done = meshrun(*launch, *digits("two", *keys, "mesh={fsdp: 2, tensor: 2}"), status=2)
    assert "ZeroDivisionError" in done.stderr
    assert (kept_steps(Path("two")), events(Path("two"), "restart")) == ([4], [])
    trained("one", *keys, "run.steps=4")
    np.testing.assert_allclose(figures("two"), figures("one"), atol=1e-4)


@slow
def test_the_preset_learns():
    meshrun("train", "grpo-digits", "run.dir=run", env={"XLA_FLAGS": ""})
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["eval_reward/exact_match"] > 0.9


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("task.rewards=[]", "needs task.rewards"),
        ("task.rewards=exact", "exact is unknown"),
        ("task.rewards=regex", "needs a `pattern`"),
        ("task.rewards={name: regex, pattern: '('}", "no regular expression"),
        ("task.rewards={name: 'a:b', column: c}", "takes no `column`"),
        ("task.rewards={name: overlong, tokens: 5}", "more than task.max_tokens=4"),
        ("task.rewards=math:pi", "no function"),
        ("task.rewards=absent:score", "No module named"),
        ("task.samples=1", "2 or more"),
        ("task.samples=7", "multiple of that"),
        ("task.max_tokens=8", "no room for a prompt"),
        ("task.temperature=0", "task.temperature"),
        ("task.top_p=0.9", "top_p"),  # trl#6789
        ("task.teacher=other", "not for this task"),
        ("task.name=sft", "not for this task"),
        ("model.family=bert", "cannot do task.name=grpo"),
    ],
)
def test_a_config_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        train(load_config("grpo-digits", [keys]))
