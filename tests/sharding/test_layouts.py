"""The layout never changes the mathematics. Each new family, axis or way of computing joins this test."""

import functools
import math

import jax
import numpy as np
import pytest

from meshrun.configs.families import FAMILIES
from meshrun.trainer.step import shardings
from tests.support import assert_trees_close, assert_trees_equal, packed_batch, perturbed, program

QUICK = [
    ("llama", "{data: 2, fsdp: 2, tensor: 2}", "step.microbatches=2"),
    ("llama", "{tensor: 4}", "step.remat=dots"),
    ("llama", "{fsdp: 1}", "step={microbatches: 4, remat: full, scan: true, attention: reference}"),
    ("gpt2", "{fsdp: 4, tensor: 2}", "step.scan=true"),
    ("gpt2", "{data: 8}", "step.remat=full"),
]


def model_keys(family):
    return [f"model.family={family}", "model.dropout=0.1"]


def loss_and_gradients(ours, params):
    placed = jax.device_put((params, packed_batch(ours.config)), shardings((ours.state.params, ours.batch)))
    loss, gradients = jax.device_get(ours.jit(ours.gradients)(*placed, 3))
    return loss.total / loss.weight, gradients


@functools.cache
def on_one_device(family):
    ours = program(*model_keys(family))
    params = perturbed(ours.initialise().params)
    return params, loss_and_gradients(ours, params)


def on_mesh(mesh, *overrides):
    devices = math.prod(int(pair.split(":")[1]) for pair in mesh.strip("{}").split(","))
    return program(*overrides, f"mesh={mesh}", devices=devices)


@pytest.mark.parametrize(("family", "mesh", "step"), QUICK)
def test_loss_and_gradients_are_those_of_one_device(family, mesh, step):
    params, expected = on_one_device(family)
    assert_trees_close(
        loss_and_gradients(on_mesh(mesh, *model_keys(family), step), params), expected, atol=1e-5
    )


def test_every_family_is_covered():
    assert {family for family, _, _ in QUICK} == set(FAMILIES)


def test_initial_weights_do_not_depend_on_the_mesh():
    assert_trees_equal(on_mesh("{fsdp: 4, tensor: 2}").initialise().params, program().initialise().params)


def test_weights_are_created_sharded():
    ours = on_mesh("{fsdp: 4, tensor: 2}", "model={d_model: 1024, heads: 8, layers: 4, vocab_size: 16384}")
    memory = ours.initialise.lower().compile().memory_analysis()
    sizes = [4 * leaf.size for leaf in jax.tree.leaves(ours.state)]
    np.testing.assert_allclose(memory.output_size_in_bytes, sum(sizes) / 8, rtol=0.01)
    text = ours.initialise.lower().compile().as_text()
    assert "[16384,1024]" not in text
    assert "f32[8192,256]" in text
