"""What a compiled step sends and multiplies, read off the CPU compiler's text."""

import jax
import jax.numpy as jnp
import pytest

from meshrun.diagnostics.collectives import find_collectives
from meshrun.diagnostics.hlo import parse
from meshrun.diagnostics.matmuls import find_matmuls
from meshrun.runtime.annotations import stating_trips
from tests.support import step_of


def sent(axis, *keys, devices):
    ours = step_of("data.batch_size=32", *keys, devices=devices)
    found = find_collectives(parse(ours.compile().as_text()), ours.model.layout)
    weights = sum(4 * x.size for x in jax.tree.leaves(ours.state_shapes.params))
    return sum(each.bytes * use.per_step for each, use in found.items() if axis in each.axes) / weights


def test_gradients_cross_data_once_whatever_the_microbatches():
    assert sent("data", "mesh={data: 2}", "step.microbatches=4", devices=2) == pytest.approx(1, abs=0.01)


@pytest.mark.integration
def test_a_pipeline_moves_its_weights_once_unless_told_otherwise():
    keys = ["mesh={stage: 2, fsdp: 2}", "step={microbatches: 8, interleave: 1}"]
    once, every_tick = (sent("fsdp", *keys, f"step.gather_once={x}", devices=4) for x in ("null", "false"))
    # A device has half of the weights. They come in, a tied table twice, and their gradients go out.
    assert once < 1.1
    assert every_tick > 3


def test_matmuls_are_counted_through_loops():
    def chain(x, weights, stop):
        x = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0]
        with stating_trips(2.5):
            return jax.lax.fori_loop(0, stop, lambda _, x: jnp.einsum("bij,bkj->bik", x, x) @ x, x)

    text = jax.jit(chain).lower(jnp.ones((3, 4, 8)), jnp.ones((5, 8, 8)), 7).compile().as_text()
    assert find_matmuls(parse(text)).total() == 5 * 2 * 3 * 4 * 8 * 8 + 2.5 * 2 * (2 * 3 * 4 * 4 * 8)


def test_a_tpus_way_of_spelling_a_batched_matmul_is_counted():
    text = """ENTRY %main (a: bf16[4,128,64], b: bf16[4,64,32]) -> f32[4,128,32] {
  %a = bf16[4,128,64]{2,1,0:T(8,128)(2,1)} parameter(0)
  %b = bf16[4,64,32]{2,1,0:T(8,128)(2,1)} parameter(1)
  ROOT %c = f32[4,128,32]{2,1,0:T(8,128)} convolution(%a, %b), window={size=4 stride=3 lhs_dilate=4}, dim_labels=0bf_0io->0bf
}"""  # noqa: E501
    assert find_matmuls(parse(text)).total() == 2 * 4 * 128 * 64 * 32
