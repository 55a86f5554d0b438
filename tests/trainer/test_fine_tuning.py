"""From a published model, through each task, and back."""

import json
import math
import shutil

import jax
import numpy as np
import pytest
import scipy.special
from PIL import Image

from meshrun.cli.main import run
from meshrun.configs import InputError, load_config
from meshrun.trainer import train
from meshrun.trainer.data.loader import TrainBatches
from meshrun.trainer.plan import data_of
from meshrun.trainer.tasks import make_task
from tests.support import (
    REFERENCES,
    ROOT,
    assert_trees_equal,
    logits_of,
    meshrun,
    opened,
    rows,
    tensors,
    write_chat_tokenizer,
    write_records,
)

pytestmark = pytest.mark.integration

TOKENS = np.load(REFERENCES / "gpt2/expected.npz")["inputs"]


def tuning(folder, name, records, *more):
    source = write_chat_tokenizer(shutil.copytree(REFERENCES / name, folder / "source", dirs_exist_ok=True))
    data = write_records(folder / "records.jsonl", records)
    keys = [f"model.init_from={source}", f"data.train={data}", f"data.eval={data}", f"run.dir={folder}/run"]
    rest = ["data.seq_len=12", "data.batch_size=8", "optimizer={lr: 0.03, warmup_steps: 0}", "log.every=1"]
    return ["mesh={data: 8}", "run.steps=20", *keys, *rest, *more]


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    chat = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "c b"}]}
    keys = tuning(
        folder, "gpt2", [chat], "task.name=sft", "model.lora.rank=4", "run.steps=40", "checkpoint.every=20"
    )
    return folder, keys, train(load_config("quickstart", keys))


def test_adapters_alone_have_gradients_optimiser_state_and_checkpoints(adapted):
    folder, _, (state, metrics) = adapted
    assert metrics[-1]["loss"] < metrics[0]["loss"] / 2
    paths = [jax.tree_util.keystr(path) for path, x in jax.tree.leaves_with_path(state) if x.ndim]
    assert len(paths) == 3 * 2 * 6
    assert all("adapter" in path for path in paths)
    assert "embedding" not in (folder / "run/checkpoints/40/_METADATA").read_text()
    assert "embedding" in (folder / "run/frozen/_METADATA").read_text()


def test_a_resume_is_bitwise_and_needs_no_source(adapted, tmp_path):
    folder, keys, (expected, _) = adapted
    shutil.copytree(folder / "run", tmp_path / "run")
    (tmp_path / "run/checkpoints/40/meshrun.json").unlink()
    (folder / "source").rename(folder / "gone")
    try:
        state, _ = train(load_config("quickstart", [*keys, f"run.dir={tmp_path}/run"]))
    finally:
        (folder / "gone").rename(folder / "source")
    assert_trees_equal(state, expected)


def test_the_merged_export_computes_what_the_run_does_and_stops_at_both_ends(adapted, tmp_path, capsys):
    folder = adapted[0]
    assert run(["export", str(folder / "run"), str(tmp_path)]) == 0
    np.testing.assert_allclose(
        logits_of(*opened(tmp_path), TOKENS), logits_of(*opened(folder / "run"), TOKENS), atol=1e-4
    )
    assert {2, 7} <= set(json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"])
    assert "<end>" in (tmp_path / "chat_template.jinja").read_text()
    assert run(["sample", str(tmp_path), "--chat", "--prompt", "a", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "c b\n"


def test_the_adapter_adds_up_to_the_merged_export(adapted, tmp_path):
    for name, flags in {"merged": [], "adapter": ["--adapter"]}.items():
        assert run(["export", str(adapted[0] / "run"), str(tmp_path / name), *flags]) == 0
    base, merged, adapter = (
        tensors(REFERENCES / "gpt2"),
        tensors(tmp_path / "merged"),
        tensors(tmp_path / "adapter"),
    )
    assert len(adapter) == 2 * 4 * 2
    for name, weight in base.items():
        a, b = (adapter.get(f"base_model.model.{name[:-6]}lora_{half}.weight") for half in "AB")
        np.testing.assert_allclose(merged[name], weight if a is None else weight + 2 * (b @ a).T, atol=1e-6)


def test_dpo_starts_at_ln_2_from_another_run_and_follows_the_papers_loss(adapted, tmp_path):
    pairs = [
        {"prompt": "a", "chosen": " d e", "rejected": " f"},
        {"prompt": "b c", "chosen": " g", "rejected": " a a"},
    ]
    keys = tuning(
        tmp_path, "gpt2", pairs, "task.name=dpo", "run.steps=3", "model.dropout=0.5", "step.microbatches=1"
    )
    config = load_config("quickstart", [*keys, f"model.init_from={adapted[0]}/run"])
    _, metrics = train(config)
    assert metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)

    config, corpus = data_of(config)
    batch = {
        k: v.reshape(-1, 12) for k, v in TrainBatches(make_task(config), corpus).read(0, range(2)).items()
    }

    def likelihoods(model):
        chances = scipy.special.log_softmax(logits_of(*opened(model), batch["tokens"]), -1)
        return (np.take_along_axis(chances, batch["targets"][..., None], -1)[..., 0] * batch["weights"]).sum(
            -1
        )

    rewards = 0.1 * (likelihoods(tmp_path / "run") - likelihoods(adapted[0] / "run"))
    expected = -scipy.special.log_expit(rewards[::2] - rewards[1::2]).mean()
    assert metrics[-1]["eval_loss"] == pytest.approx(expected, abs=1e-5)
    assert expected < 0.6


def test_a_masked_bert_becomes_a_classifier(tmp_path, capsys):
    records = [{"text": f"{a} {b}", "label": "same" if a == "a" else "other"} for a in "ab" for b in "cdefg"]
    _, metrics = train(
        load_config(
            "quickstart", tuning(tmp_path, "bert", records, "task.name=classify", "optimizer.lr=0.01")
        )
    )
    said = capsys.readouterr().err
    assert "no use for these tensors" in said
    assert "start at random: classifier.bias, classifier.weight, pooler.bias" in said
    assert metrics[-1]["eval_accuracy"] == 1
    assert opened(tmp_path / "run")[0].config.model.labels == ("other", "same")


@pytest.mark.parametrize(
    ("names", "expected"), [(["dog", "cat"], ("cat", "dog", "7")), (["x", "y"], ("x", "y"))]
)
def test_a_published_head_stays_only_for_its_own_classes(tmp_path, names, expected):
    keys = tuning(tmp_path, "bert-classifier", [{"text": "a", "label": name} for name in names])
    assert data_of(load_config("quickstart", keys))[0].model.labels == expected


def test_a_task_that_does_not_suit_the_model_is_refused():
    with pytest.raises(InputError, match=r"model.family=bert cannot do task.name=sft"):
        load_config("quickstart", ["model.family=bert", "task.name=sft"])


def test_the_example_of_a_users_own_model_and_task_learns_on_a_mesh(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(40):
        (folder := tmp_path / "images" / ("dark", "light")[number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(128, size=(9, 9), dtype=np.uint8) + 127 * (number % 2)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    keys = [f"data.train={tmp_path}/images", f"run.dir={tmp_path}/run", "run.steps=30", "data.batch_size=8"]
    keys += ["optimizer.warmup_steps=0", "--cpu-devices", 2]
    meshrun("train", "convnet.yaml", *keys, cwd=ROOT / "examples")
    assert rows(tmp_path / "run/metrics.jsonl")[-1]["eval_accuracy"] == 1
