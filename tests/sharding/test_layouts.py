"""The layout never changes the mathematics. Each new family, axis or way of computing joins this test."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest
import yaml

from meshrun.configs.families import FAMILIES
from meshrun.configs.mesh import MeshConfig
from meshrun.models.kernels import cross_entropy
from meshrun.sharding import vocabulary
from meshrun.sharding.placement import Placement, shardings, stored_shapes, to_stored
from tests.support import assert_trees_close, assert_trees_equal, packed_batch, random_weights, step_of

# Three layers, which two stages don't divide.
GEMMA = ["model.sliding_window=6", "model.full_attention_layers=[1]"]
MODELS = {
    "llama": ["model.sliding_window=6", "task.z_loss=0.01"],
    "mistral": ["model.lora.rank=2", "task.name=dpo"],
    "qwen2": ["model.lora.rank=2", "task.name=sft"],
    "qwen3": ["task.name=dpo"],
    "gemma2": GEMMA,
    "gemma3": GEMMA,
    "gpt2": ["model.qk_norm=true", "model.attention_cap=1", "model.logit_cap=2", "task.z_loss=0.01"],
    "mixtral": ["model.experts=4", "model.expert_capacity=1.25"],
    "qwen3_moe": ["model.experts=4", "model.normalise_gates=false"],
    "bert": [],
    "vit": ["model.image_size=8", "model.patch_size=4", "model.labels=[a, b, c]"],
}
BALANCED = ["model.layers=4", "model.experts=8", "model.expert_groups=4", "model.groups_per_token=2"]
LONGROPE = (
    "{rope_type: longrope, factor: 4, original_max_position_embeddings: 6, "
    "short_factor: [1, 1, 2, 2], long_factor: [2, 3, 4, 5]}"
)
# Those with unlike layers have some outside the pattern that a pipeline divides.
NEWER = {
    "qwen3_5": ["model.layers=7", "model.full_attention_layers=[2, 5]", "model.linear_key_heads=2"],
    "qwen3_5_moe": ["model.layers=5", "model.full_attention_layers=[1, 3]", "model.experts=4"],
    "gemma4": [
        *("model.layers=6", "model.sliding_window=6", "model.full_attention_layers=[1, 3, 5]"),
        *(
            "model.kv_shared_layers=2",
            "model.layer_input_dim=4",
            "model.experts=4",
            "model.keys_as_values=true",
        ),
    ],
    "deepseek_v3": [*BALANCED, "model.query_rank=12", "model.qk_norm=true"],
    "glm4_moe": [*BALANCED, "model.qk_norm=true"],
    "gpt_oss": ["model.experts=4", "model.sliding_window=6"],
    "olmo3": GEMMA,
    "smollm3": ["model.layers_without_rope=[1]"],
    "phi3": [f"model.rope_scaling={LONGROPE}"],
}
QUICK = [
    ("llama", "{data: 2, fsdp: 2, tensor: 2}", "step.microbatches=2"),
    ("llama", "{}", "step={microbatches: 4, remat: offload, scan: true, attention: reference}"),
    ("gpt2", "{stage: 2, fsdp: 2, tensor: 2}", "step={remat: full, interleave: 2}"),
    ("mixtral", "{expert: 4, context: 2}", "step.microbatches=2"),
]
MORE = [
    ("llama", "{stage: 2, context: 4}", "step={attention: cudnn, interleave: 1, microbatches: 4}"),
    ("mistral", "{fsdp: 2, tensor: 2}", "step={}"),
    ("gemma2", "{context: 2, tensor: 4}", "step.remat=dots"),
    ("mixtral", "{stage: 2, expert: 2, tensor: 2}", "step={}"),
    ("qwen3_moe", "{data: 2, expert: 4}", "step={microbatches: 1, remat: attention}"),
    ("bert", "{stage: 3, context: 2}", "step.microbatches=2"),
    ("vit", "{fsdp: 2, context: 2, tensor: 2}", "step={}"),
    ("qwen3_5", "{stage: 2, context: 2, tensor: 2}", "step.remat=full"),
]
AXES = list(MeshConfig.model_fields)
MIXES = [
    *itertools.combinations(AXES, 1),
    *itertools.combinations(AXES, 2),
    ("data", "stage", "tensor"),
    ("fsdp", "expert", "context"),
    ("stage", "context", "tensor"),
]
# CI has every pair of axes, with the families in turn. Only a mixture of experts puts `expert` to its own use.
_DENSE, _SPARSE = (
    itertools.cycle(["llama", "gemma2", "bert", "mistral"]),
    itertools.cycle(["mixtral", "qwen3_moe"]),
)
PAIRS = {(next(_SPARSE if "expert" in mix else _DENSE), mix) for mix in itertools.combinations(AXES, 2)}
ALL = [
    pytest.param(
        family,
        "{" + ", ".join(f"{axis}: 2" for axis in mix) + "}",
        "step.scan=true",
        marks=pytest.mark.integration if (family, mix) in PAIRS else pytest.mark.slow,
    )
    for family in MODELS | NEWER
    for mix in (MIXES if family in MODELS else [("stage", "expert", "tensor"), *MIXES[-3:]])
]


def model_keys(family):
    return [f"model.family={family}", "model.layers=3", "model.dropout=0.1", *(MODELS | NEWER)[family]]


def on_mesh(mesh, *overrides):
    return step_of(*overrides, f"mesh={mesh}", devices=math.prod(yaml.safe_load(mesh).values()))


def random_batch(ours):
    config, rng = ours.config, np.random.default_rng(0)
    if config.task.name == "classify":
        images = rng.integers(256, size=ours.objective.batch_shapes["images"].shape, dtype=np.uint8)
        return {"images": images, "labels": rng.integers(3, size=8), "weights": np.float32([1] * 7 + [0])}
    if config.task.name == "dpo":
        return jax.tree.map(
            lambda *pair: np.stack(pair, 1), packed_batch(config), packed_batch(config, seed=1)
        )
    return packed_batch(config)


def loss_and_gradients(ours, weights):
    places = ours.placements.params, ours.frozen_placements

    def run(weights, batch):
        params, frozen = jax.tree.map(Placement.to_live, places, weights)
        loss, gradients = ours.objective.gradients(params, batch, 3, frozen=frozen)
        means = jax.tree.map(lambda total: total / loss.weight, (loss.total, loss.metrics))
        return means, jax.tree.map(Placement.to_stored, places[0], gradients)

    placed = jax.device_put(
        (weights, random_batch(ours)), shardings((stored_shapes(places), ours.objective.batch_shapes))
    )
    return jax.device_get(ours.model.jit(run)(*placed))


@functools.cache
def on_one_device(family):
    ours = step_of(*model_keys(family))
    weights = random_weights(ours)
    return weights, loss_and_gradients(ours, weights)


def check(family, mesh, step):
    params, expected = on_one_device(family)
    assert_trees_close(
        loss_and_gradients(on_mesh(mesh, *model_keys(family), step), params), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("family", "mesh", "step"),
    [*QUICK, *(pytest.param(*case, marks=pytest.mark.integration) for case in MORE), *ALL],
)
def test_loss_and_gradients_are_those_of_one_device(family, mesh, step):
    check(family, mesh, step)


def test_the_loss_by_chunks_of_the_vocabulary_is_the_same(monkeypatch):
    on_one_device("gpt2")
    monkeypatch.setattr(vocabulary, "most_gathered", lambda: 2048)
    monkeypatch.setitem(cross_entropy.CHUNK_LOGITS, "cpu", 130)
    check("gpt2", "{fsdp: 2, context: 2, tensor: 2}", "step.scan=true")


def test_every_family_is_covered():
    assert set(MODELS | NEWER) == set(FAMILIES)


def test_initial_weights_do_not_depend_on_the_mesh():
    ours = on_mesh("{stage: 2, fsdp: 2, tensor: 2}", "model.layers=3")
    assert_trees_equal(to_stored(ours.placements, ours.initialise()), step_of("model.layers=3").initialise())


def test_weights_are_created_sharded():
    ours = on_mesh("{fsdp: 4, tensor: 2}", "model={d_model: 1024, heads: 8, layers: 4, vocab_size: 16384}")
    compiled = ours.initialise.lower().compile()
    whole = sum(4 * leaf.size for leaf in jax.tree.leaves(ours.state_shapes))
    np.testing.assert_allclose(compiled.memory_analysis().output_size_in_bytes, whole / 8, rtol=0.01)
    assert "[16384,1024]" not in compiled.as_text()
    assert "f32[8192,256]" in compiled.as_text()
