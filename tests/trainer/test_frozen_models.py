"""LoRA's targets and dropout, narrow frozen weights, and further frozen models."""

import json
import math
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
import yaml

from meshrun.checkpointing.info import find_info
from meshrun.checkpointing.weights import whole_model
from meshrun.cli.main import run
from meshrun.configs import InputError, load_config
from meshrun.configs.loading import config_from
from meshrun.inference.weights import published
from meshrun.models import Context
from meshrun.models.definition import ModelDef
from meshrun.models.layers.narrow import narrowed, widened
from meshrun.models.lora import adapter_change, adapter_of
from meshrun.models.narrowing import at
from meshrun.models.sharded import ShardedModel
from meshrun.models.trees import flat, overlaid
from meshrun.sharding.layout import Layout
from meshrun.trainer import train
from meshrun.trainer.step import TrainStep
from meshrun.trainer.tasks import Loss, Pretrain
from meshrun.trainer.tasks.task import FrozenModel
from tests.support import (
    REFERENCES,
    ROOT,
    assert_trees_close,
    assert_trees_equal,
    logits_of,
    loss_and_gradients,
    packed_batch,
    step_of,
    tiny,
)

FOLDERS = sorted(path.parent.name for path in REFERENCES.glob("*/config.json"))
TOKENS = np.random.default_rng(0).integers(1, 15, (8, 8))
integration, slow = pytest.mark.integration, pytest.mark.slow


def rounded(weight, storage):
    """By the paper's recipe: quantiles of the normal distribution, 8 above zero and 7 below."""
    if storage == "bf16":
        return np.float32(weight.astype(jnp.bfloat16))
    top = 1 - (1 / 30 + 1 / 32) / 2
    above, below = (scipy.stats.norm.ppf(np.linspace(top, 0.5, n + 1)[:-1]) for n in (8, 7))
    levels = np.r_[above, 0, -below] / above[0] if storage == "nf4" else np.arange(-127, 128) / 127
    blocks = []
    for block in np.split(np.float64(weight), range(64, weight.shape[-1], 64), -1):
        values = np.abs(block).max(-1)[..., None, None] * levels
        blocks.append(np.take_along_axis(values, np.abs(block[..., None] - values).argmin(-1)[..., None], -1))
    return np.concatenate(blocks, -2)[..., 0]


def step_on(mesh, folder, lora, *keys):
    devices = jax.devices()[: math.prod(yaml.safe_load(mesh).values())]
    keys = [
        "data={train: synthetic, seq_len: 12, batch_size: 8}",
        f"mesh={mesh}",
        f"model.lora={lora}",
        *keys,
    ]
    config = config_from({"model": {"init_from": str(folder)}}, keys)
    return TrainStep(ShardedModel(config, Layout.of(config.mesh_on(len(devices)), devices)))


def alone(folder):
    model = step_on("{}", folder, "null").model
    return model, published(model)


def random_adapters(step):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda each: np.float32(rng.normal(0, 0.1, each.stored.shape)), step.model.trained)


@pytest.mark.parametrize("storage", ["int8", "nf4"])
def test_each_weight_goes_to_the_nearest_level_of_its_block(storage):
    weight = np.float32(np.random.default_rng(0).normal(size=(2, 3, 131)))
    weight[0, 0, :64] = 0
    held = jax.jit(narrowed, static_argnums=1)(weight, storage)
    np.testing.assert_allclose(
        jax.jit(widened, static_argnums=1)(held, 131), rounded(weight, storage), atol=2e-6
    )
    assert held["codes"].nbytes == 6 * {"int8": 192, "nf4": 96}[storage]


@pytest.mark.parametrize(
    ("family", "targets", "expected"),
    [
        ("llama", "[q_proj, self_attn.v_proj]", {"attention.query", "attention.value"}),
        ("gpt2", "[c_attn]", {"attention.query", "attention.key", "attention.value"}),
        ("gpt2", "[c_proj]", {"attention.out", "mlp.down"}),
        ("mixtral", "[mlp, o_proj]", {"attention.out"}),
        ("mixtral", "[experts]", {"mlp"}),
    ],
)
def test_targets_are_pefts_names(family, targets, expected):
    config = tiny(f"model.family={family}", f"model.lora={{rank: 2, targets: {targets}}}").sized()
    paths = [path for path in flat(ModelDef(config.model).shapes) if "adapter" in path]
    assert {".".join(path[2 : path.index("adapter")]) for path in paths} == expected


@pytest.mark.parametrize("targets", ["[q_proj, proj]", "[experts]", "[c_attn, attention]", "[]"])
def test_a_target_that_matches_nothing_is_refused_with_the_models_names(targets):
    def check():
        model = tiny(f"model.lora={{rank: 2, targets: {targets}}}").model
        model.lora.check_targets(model.layer_shapes)

    with pytest.raises((InputError, ValueError), match=r"matches no .* all-linear, mlp.down_proj, .*q_proj"):
        check()


@slow
@pytest.mark.parametrize("name", FOLDERS)
def test_the_config_counts_the_adapters_that_the_model_gets(name):
    source = config_from({"model": {"init_from": str(REFERENCES / name)}}).model
    for targets in ("attention, mlp", "all-linear, experts" if source.expert_count else "all-linear"):
        keys = [f"model.lora={{rank: 1, targets: [{targets}]}}"]
        model = config_from({"model": {"init_from": str(REFERENCES / name)}}, keys).model
        counted = sum(
            (matrix.experts or 1) * (matrix.inputs + matrix.outputs)
            for layer in model.layer_shapes
            for part in ("attention", "mlp")
            for matrix in getattr(layer, part).matrices
            if model.lora.adapts(matrix, part)
        )
        assert counted == sum(x.size for path, x in flat(ModelDef(model).shapes).items() if "adapter" in path)


@integration
def test_random_narrow_weights_are_the_float32_ones_rounded():
    keys = ["model.d_model=72", "model.lora.rank=2"]
    exact, narrow = (step_of(*keys, f"model.lora.base={base}").initial_frozen() for base in ("f32", "nf4"))
    for path, weight in flat(jax.device_get(exact)).items():
        expected = weight if path[-1] == "scale" else rounded(weight, "nf4" if "stack" in path else "bf16")
        np.testing.assert_allclose(widened(at(narrow, path), weight.shape[-1]), expected, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "base"),
    [
        pytest.param("gpt_oss", "nf4", marks=integration),
        *(pytest.param(n, "int8", marks=slow) for n in FOLDERS),
    ],
)
def test_a_narrow_model_with_adapters_computes_what_its_merged_weights_do(name, base):
    plain, exact = alone(REFERENCES / name)
    targets = "[all-linear, experts]" if plain.config.model.expert_count else "[all-linear]"
    step = step_on("{}", REFERENCES / name, f"{{rank: 2, base: {base}, targets: {targets}}}")
    model, exact = step.model, jax.device_get(exact)
    adapters = overlaid(random_adapters(step), model.definition.trained(exact))

    def merged(path, weight):
        path = tuple(key.key for key in path)
        storage, adapter = model.definition.narrow.get(path), at(adapters, adapter_of(path))
        assert not (storage and {"router", "scale", "bias"} & {*path})
        weight = np.float32(rounded(weight, storage)) if storage else weight
        return (
            weight + np.asarray(adapter_change(path, adapter, model.config.model.lora)) if adapter else weight
        )

    inputs = np.load(REFERENCES / name / "expected.npz")["inputs"]
    np.testing.assert_allclose(
        logits_of(model, overlaid(step.initial_frozen(), adapters), inputs),
        logits_of(plain, jax.tree.map_with_path(merged, exact), inputs),
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("name", "lora", "mesh", "step"),
    [
        pytest.param(
            "llama", "base: nf4, dropout: 0.3", "{fsdp: 2, tensor: 2, stage: 2}", "{}", marks=integration
        ),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("gpt_oss", "base: nf4, targets: [experts]", "{expert: 2, tensor: 2, fsdp: 2}", "{}"),
                ("deepseek_v3", "base: int8, targets: [experts, kv_b_proj]", "{expert: 2, stage: 2}", "{}"),
                ("qwen3_5", "base: bf16, dropout: 0.3", "{data: 2, context: 2}", "{microbatches: 2}"),
                ("gemma4", "base: nf4, targets: [all-linear]", "{fsdp: 4, tensor: 2}", "{scan: false}"),
            ]
        ),
    ],
)
def test_every_mesh_has_the_weights_loss_and_gradients_of_one_device(name, lora, mesh, step):
    one = step_on("{}", REFERENCES / name, f"{{rank: 2, {lora}}}")
    many = step_on(mesh, REFERENCES / name, f"{{rank: 2, {lora}}}", f"step={step}")
    weights = random_adapters(one), jax.device_get(one.initial_frozen())
    assert_trees_equal(jax.device_get(many.initial_frozen()), weights[1])
    assert_trees_close(loss_and_gradients(many, weights), loss_and_gradients(one, weights), atol=1e-5)


def test_dropout_is_on_each_adapters_own_input_and_only_in_training():
    definition = ModelDef(tiny("model.lora={rank: 32, alpha: 32, dropout: 0.25}").sized().model)
    identity = {"down": np.eye(32)[None], "up": np.eye(48, 32)[None]}
    weights = jax.tree.map(lambda like: np.zeros((1, *like.shape[1:]), np.float32), definition.shapes)
    for name in ("gate", "up"):
        weights["stack"]["block"]["mlp"][name] = {"weight": np.eye(48, 32)[None], "adapter": identity}
    mlp = jax.tree.map(lambda stack: stack[0], definition.bind(weights).stack.block.mlp)

    @jax.jit
    def outputs(keys):
        x, context = jnp.ones((8, 8, 32)), Context(TOKENS, TOKENS, keys)
        return jnp.stack([mlp.gate(x, context), mlp.up(x, context)])[..., :32]

    np.testing.assert_array_equal(outputs(None), 2)
    dropped = np.asarray(outputs(jax.random.split(jax.random.key(0), 8)))
    np.testing.assert_allclose(np.unique(dropped), [1, 1 + 1 / 0.75], rtol=1e-6)
    assert (dropped == 1).mean() == pytest.approx(0.25, abs=0.02)
    assert (dropped == 1).all(0).mean() == pytest.approx(0.25**2, abs=0.02)


@integration
def test_a_run_of_frozen_format_2_resumes_on_another_mesh_samples_and_seeds_another(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/stored/lora-v2", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    _, metrics = train(load_config("run/config.yaml", ["run.steps=4", "mesh={fsdp: 4, tensor: 2}"]))
    np.testing.assert_allclose([row["loss"] for row in metrics], np.loadtxt("losses.txt"), rtol=1e-5)
    assert run(["sample", "run", "--prompt", "a", "--max-tokens", "2"]) == 0

    step = step_on("{}", "run", "{rank: 2, base: int8}")
    merged, path = whole_model(find_info("run"), step.model), ("stack", "block", "mlp", "up", "weight")
    expected = rounded(np.asarray(at(merged, path)), "int8")
    np.testing.assert_allclose(widened(at(step.initial_frozen(), path), 16), expected, atol=1e-6)


class Imitate(Pretrain):
    def frozen_models(self):
        return {"teacher": FrozenModel("teacher")}

    def loss(self, model, batch, keys):
        def logits(model, compute):
            context = Context(batch["positions"], batch["segments"], compute=compute)
            return model.logits(model(batch["tokens"], context)[0])[..., :15]

        chances = jax.nn.softmax(logits(*batch["teacher"]))
        losses = -(chances * jax.nn.log_softmax(logits(model, self.compute))).sum(-1)
        return Loss((losses * batch["weights"]).sum(), batch["weights"].sum(), {})


@integration
def test_a_teacher_is_stored_once_in_16_bits_and_needs_its_source_no_more(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(REFERENCES / "gpt2", "teacher")
    keys = [f"task.name={__name__}:Imitate", "mesh={data: 8}", "model.layers=1", "data.seq_len=8"]
    keys += ["run={dir: run, steps: 2}", "checkpoint.every=1", "data.eval=synthetic", "eval.batches=1"]
    state, _ = train(tiny(*keys))
    record = json.loads((tmp_path / "run/frozen/meshrun.json").read_text())
    assert (record["format"], record["models"]["teacher"]["model"]["family"]) == (2, "gpt2")

    shutil.rmtree("teacher")
    (tmp_path / "run/checkpoints/2/meshrun.json").unlink()
    assert_trees_equal(train(tiny(*keys)).state, state)
    assert run(["eval", "run"]) == 0


@slow
def test_a_teacher_of_another_shape_computes_as_it_does_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(REFERENCES / "gpt2", "teacher")
    keys = [f"task.name={__name__}:Imitate", "data.seq_len=8", "model.layers=3", "mesh={stage: 2, tensor: 2}"]
    step = step_of(*keys, devices=4)
    ones = np.ones_like(TOKENS)
    batch = packed_batch(step.config) | {"tokens": TOKENS, "positions": ones.cumsum(1) - 1, "segments": ones}
    params = jax.tree.map(
        lambda each: jax.random.normal(jax.random.key(0), each.stored.shape), step.model.trained
    )
    params, batch["weights"] = jax.device_get(params), np.float32(ones)
    loss, _ = loss_and_gradients(step, (params, step.initial_frozen()), batch)

    teacher, weights = alone("teacher")
    weights = jax.tree.map_with_path(
        lambda path, x: rounded(np.asarray(x), "bf16") if path[-1].key == "weight" else x, weights
    )
    chances = scipy.special.softmax(logits_of(teacher, weights, TOKENS)[..., :15], -1)
    student = logits_of(step_of("model.layers=3").model, params, TOKENS)[..., :15]
    assert loss == pytest.approx(-(chances * scipy.special.log_softmax(student, -1)).sum(-1).mean(), rel=1e-4)


@pytest.mark.parametrize("storage", ["int8", "nf4"])
def test_a_small_change_to_weights_on_the_levels_survives_rounding_at_random(storage):
    weight, change = np.random.default_rng(0).standard_normal((2, 512, 1024), np.float32)
    again = jax.jit(lambda weight, key: widened(narrowed(weight, storage, key), 1024))
    base = again(weight, None)
    after = again(base + 0.003 * change, jax.random.key(0)) - base
    assert (after * change).mean() == pytest.approx(0.003, rel=0.15)
