"""The divergence, the task that lowers it, and runs with a teacher."""

import functools
import json
import math
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from meshrun.cli.main import run
from meshrun.configs import InputError
from meshrun.inference.requests import Completion
from meshrun.models import Context
from meshrun.models.kernels import divergence
from meshrun.models.kernels.divergence import LazyLogits, divergence_and_cross_entropy
from meshrun.models.sharded import OTHERS
from meshrun.models.trees import overlaid
from meshrun.planner import plan
from meshrun.trainer import train
from meshrun.trainer.plan import plan_run
from meshrun.trainer.tasks.samples import Sample
from tests.support import (
    REFERENCES,
    TINY,
    assert_trees_close,
    assert_trees_equal,
    loss_and_gradients,
    packed_batch,
    random_weights,
    step_of,
    tiny,
    write_chat_tokenizer,
    write_documents,
    write_records,
)

integration, slow = pytest.mark.integration, pytest.mark.slow
DISTILL = ["task.name=distill", "task.teacher=teacher"]


@pytest.fixture
def teacher(tmp_path, monkeypatch):
    """Gemma 2 with a logit cap, 50 rows, and a tokenizer of 15 tokens."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(
        REFERENCES / "gemma2", "teacher", ignore=shutil.ignore_patterns("gradients", "generation*")
    )
    return write_chat_tokenizer(tmp_path / "teacher")


def plain_divergence(student, teacher, temperature, reverse):
    shared = min(student.shape[-1], teacher.shape[-1])
    ours, theirs = (jax.nn.log_softmax(x[..., :shared] / temperature) for x in (student, teacher))
    if not reverse:
        return (jnp.exp(theirs) * (theirs - jax.nn.log_softmax(student / temperature)[..., :shared])).sum(-1)
    inside = jax.nn.softmax(student / temperature)[..., :shared].sum(-1)
    return (jnp.exp(ours) * (ours - theirs)).sum(-1) - jnp.log(inside)


def random_logits(seed, width, vocab, cap=None, dtype=np.float32):
    rng = np.random.default_rng(seed)
    shapes = (3, 7, width), (math.ceil(vocab / 128) * 128, width)
    return LazyLogits(*(rng.normal(size=shape).astype(dtype) for shape in shapes), vocab, cap)


def whole(logits, numpy=jnp):
    values = logits.hidden @ logits.head[: logits.vocab_size].T
    return logits.cap * numpy.tanh(values / logits.cap) if logits.cap else values


TARGETS = np.random.default_rng(2).integers(100, size=(3, 7))


@pytest.mark.parametrize("reverse", [False, True])
def test_the_divergence_of_bfloat16_inputs_matches_scipy(reverse, monkeypatch):
    monkeypatch.setitem(divergence.CHUNK_LOGITS, "cpu", 2 * 21 * 50)  # The last chunks are all padding.
    pair = random_logits(0, 16, 130, None, jnp.bfloat16), random_logits(1, 24, 130, 5.0, jnp.bfloat16)
    ours = jax.jit(lambda: divergence_and_cross_entropy(*pair, TARGETS, "cpu", 2.0, reverse))()
    student, teacher = (whole(LazyLogits(*map(np.float64, each[:2]), *each[2:]), np) for each in pair)
    p, q = (scipy.special.softmax(x / 2, -1) for x in ((student, teacher) if reverse else (teacher, student)))
    picked = np.take_along_axis(scipy.special.log_softmax(student, -1), TARGETS[..., None], -1)[..., 0]
    assert_trees_close(ours, (scipy.special.rel_entr(p, q).sum(-1), -picked), rtol=1e-5)


@pytest.mark.parametrize(
    ("ours", "theirs", "reverse"), [(100, 300, False), (300, 100, False), (300, 100, True)]
)
def test_gradients_match_plain_jax_with_vocabularies_of_other_sizes(ours, theirs, reverse, monkeypatch):
    monkeypatch.setitem(divergence.CHUNK_LOGITS, "cpu", 2 * 21 * 50)
    student, teacher = random_logits(0, 16, ours, 4.0), random_logits(1, 8, theirs)

    def chunked(student):
        return divergence_and_cross_entropy(student, teacher, TARGETS, "cpu", 1.5, reverse)[0]

    def plain(student):
        return plain_divergence(whole(student), whole(teacher), 1.5, reverse)

    def results(function):
        weighted = lambda *arrays: (TARGETS / 100 * function(LazyLogits(*arrays, *student[2:]))).sum()  # noqa: E731
        return jax.jit(jax.value_and_grad(weighted, (0, 1)))(*student[:2])

    assert_trees_close(results(chunked), results(plain), rtol=1e-5, atol=1e-5)


def test_the_divergence_never_holds_all_logits():
    tokens, vocab = (8, 2048), 32768

    def total(hidden, head, *theirs):
        pair = LazyLogits(hidden, head, vocab), LazyLogits(*theirs, vocab)
        return sum(divergence_and_cross_entropy(*pair, jnp.zeros(tokens, int), "cpu")).sum()

    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in 2 * [(*tokens, 16), (vocab, 16)]]
    memory = jax.jit(jax.grad(total, (0, 1))).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 8 * 2048 * vocab / 10


def plain_loss(step, batch, params, frozen):
    """With all the logits at once."""
    task, definition = step.config.task, step.model.definition
    context, own = (
        Context(batch["positions"], batch["segments"]),
        {k: frozen[k] for k in frozen.keys() - {OTHERS}},
    )

    def logits(model):
        values = model.logits(model(np.minimum(batch["tokens"], model.vocab_size - 1), context)[0])
        if not task.on_policy:
            return values
        padded = jnp.pad(values, [(0, 0), (0, task.max_tokens), (0, 0)])
        return jnp.stack(
            [row[n : n + task.max_tokens] for row, n in zip(padded, batch["first"], strict=True)]
        )

    student = logits(definition.bind(overlaid(own, params)))
    teacher = logits(step.model.others["teacher"].definition.bind(frozen[OTHERS]["teacher"]))
    soft = task.temperature**2 * plain_divergence(
        student, teacher, task.temperature, task.divergence == "reverse"
    )
    hard = -jnp.take_along_axis(jax.nn.log_softmax(student), batch["targets"][..., None], -1)[..., 0]
    return jnp.average((1 - task.text_weight) * soft + task.text_weight * hard, weights=batch["weights"])


ON_SAMPLES = "task.learns_from=samples task.max_tokens=6"


@pytest.mark.parametrize(
    ("devices", "keys"),
    [
        pytest.param(4, "mesh.tensor=2 step.microbatches=2 task.text_weight=0.25", marks=integration),
        pytest.param(8, "mesh.tensor=2 mesh.stage=2 task.divergence=reverse", marks=slow),
        pytest.param(8, "mesh.data=2 mesh.context=2 step.microbatches=2 model.lora.rank=2", marks=slow),
        pytest.param(4, f"mesh.tensor=2 model.tie_embeddings=true {ON_SAMPLES}", marks=slow),
    ],
)
def test_every_mesh_has_the_loss_and_gradients_of_the_formula(devices, keys, teacher, monkeypatch):
    monkeypatch.setitem(divergence.CHUNK_LOGITS, "cpu", 2048)
    keys = [*DISTILL, "task.temperature=2", *keys.split()]
    one, many = step_of(*(k for k in keys if not k.startswith("mesh"))), step_of(*keys, devices=devices)
    params, frozen = random_weights(one)
    frozen[OTHERS] = jax.device_get(one.initial_frozen()[OTHERS])
    batch = packed_batch(one.config)
    if one.config.task.on_policy:
        rows = [(row[: n + 1], row[-1 - n % 6 :]) for n, row in enumerate(batch["tokens"].tolist()[:7])]
        done = [Sample(p, None, Completion("", c, [0.0] * len(c), "stop"), {}) for p, c in rows]
        batch = one.objective.task.from_samples(done, 8)
    expected = one.model.jit(jax.value_and_grad(functools.partial(plain_loss, one, batch)))(params, frozen)
    assert_trees_close(loss_and_gradients(many, (params, frozen), batch), expected, rtol=1e-5, atol=1e-5)


def swap_two_tokens(folder):
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["model"]["vocab"] |= {"a": 9, "b": 8}
    (folder / "tokenizer.json").write_text(json.dumps(spec))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            [],
            r"teacher, has another tokenizer than data.tokenizer=bytes: id 0 .* Set data.tokenizer=.*teacher\.$",
        ),
        (["data.tokenizer=other"], "id 8 is 'a' to the teacher, and 'b' to the student"),
        ([f"task.teacher={REFERENCES / 'bert'}", "data.seq_len=8"], "is a bert and predicts no next token"),
        ([f"task.teacher={REFERENCES / 'gpt2'}"], "more than the teacher's 12 positions"),
        ([f"task.teacher={REFERENCES / 'llama'}", "data={train: text.jsonl}"], "has no tokenizer.json"),
        (["task.teacher=other"], "^The teacher: .*other holds no run and no config.json"),
    ],
)
def test_a_teacher_that_does_not_suit_is_refused(keys, message, teacher, tmp_path):
    write_documents(tmp_path / "text.jsonl")
    swap_two_tokens(write_chat_tokenizer(tmp_path / "other"))
    with pytest.raises(InputError, match=message):
        plan_run(tiny(*DISTILL, "data.train=text.jsonl", *keys))


@integration
def test_another_tokenizer_is_refused_before_jax_is_imported(teacher, tmp_path):
    write_documents(tmp_path / "text.jsonl")
    code = "import sys, meshrun.cli.main as m; print(m.run(sys.argv[1:]), 'jax' in sys.modules)"
    words = ["train", "quickstart", *TINY, *DISTILL, "data.train=text.jsonl"]
    done = subprocess.run([sys.executable, "-P", "-c", code, *words], capture_output=True, text=True)
    assert (done.stdout, "has another tokenizer" in done.stderr) == ("2 False\n", True), done.stderr


def records_for(learns_from):
    rng = np.random.default_rng(0)
    pairs = [[" ".join(rng.choice([*"abcdefg"], 3)) for _ in range(2)] for _ in range(40)]
    if learns_from == "text":
        return [{"text": " ".join(pair)} for pair in pairs]
    turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs]
    return [{"messages": each} if learns_from == "chats" else {"prompt": each[:1]} for each in turns]


@pytest.mark.parametrize(
    ("learns_from", "plain"),
    [
        pytest.param("text", "pretrain", marks=integration),
        pytest.param("chats", "sft", marks=slow),
        pytest.param("samples", None, marks=slow),
    ],
)
def test_a_run_learns_and_resumes_bitwise_without_its_teacher(learns_from, plain, teacher, tmp_path, capsys):
    write_records(tmp_path / "data.jsonl", records_for(learns_from))
    data = ["data.train=data.jsonl", "data.eval=data.jsonl", "data.tokenizer=teacher"]
    keys = [*DISTILL, *data, f"task.learns_from={learns_from}", "mesh={data: 8}", "model.layers=1"]
    keys += ["run.dir=run", "checkpoint.every=3", "eval.every=3", "task.temperature=1.5"]
    state, metrics = train(tiny(*keys))
    assert metrics[-1]["divergence"] < metrics[0]["divergence"]

    shutil.rmtree(teacher)
    (tmp_path / "run/checkpoints/6/meshrun.json").unlink()
    assert_trees_equal(train(tiny(*keys)).state, state)

    def evaluated(*overrides):
        capsys.readouterr()
        assert run(["eval", "run", "--json", *overrides]) == 0
        return json.loads(capsys.readouterr().out)

    result = evaluated()
    assert result["divergence"] > 0
    assert plan(tiny(*keys, "model.vocab_size=15"), "h100:8")[0]["memory_parts_gib"]["teacher"] > 0
    if plain:
        alone = evaluated(f"task={{name: {plain}}}")
        assert metrics[-1]["eval_loss"] == pytest.approx(alone["loss"], rel=1e-5)
        assert result["bits_per_byte"] == pytest.approx(alone["bits_per_byte"], rel=1e-5)


@slow
def test_a_run_with_adapters_teaches_as_its_merged_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    same = ["mesh={data: 8}", "model.layers=1"]
    train(tiny(*same, "run.dir=teacher", "model.lora.rank=2", "optimizer.lr=0.1"))
    student = [*same, "model.init_from=teacher", "run={dir: student, steps: 1}"]
    # Only the teacher's rounding to bfloat16 parts the two.
    assert train(tiny(*student, *DISTILL)).metrics[0]["divergence"] < 1e-5
    assert train(tiny(*same, *DISTILL, "run={dir: base, steps: 1}")).metrics[0]["divergence"] > 1e-3
