"""The planner beside NVIDIA's compiler, on stacks of unlike layers. benchmarks/planner_memory.py has whole models."""

import jax
import pytest

from meshrun.configs.mesh import MeshConfig
from meshrun.configs.model.layers import Recurrence
from meshrun.diagnostics.hlo import parse
from meshrun.diagnostics.matmuls import find_matmuls
from meshrun.diagnostics.topologies import absent_gpus, compile_for
from meshrun.models.kernels.delta_rule import gated_delta_rule
from meshrun.planner.widths import ChunkedRule
from meshrun.sharding.layout import Layout

pytestmark = pytest.mark.chips


def test_the_planner_counts_the_delta_rules_matmuls():
    length, devices, shape = 2048, absent_gpus("h100", 1, 1), jax.ShapeDtypeStruct
    keyed, valued = shape((1, length, 2, 128), "bfloat16"), shape((1, length, 4, 256), "bfloat16")
    scalars = shape((1, length, 4), "float32")

    def total(inputs, segment_ids):
        return gated_delta_rule(*inputs, segment_ids)[0].sum()

    with Layout.abstract(MeshConfig(fsdp=1), devices[0]).tracing():
        traced = jax.jit(jax.value_and_grad(total)).trace(
            (keyed, keyed, valued, scalars, scalars), shape((1, length), "int32")
        )
        _, text = compile_for(devices, traced, {})
    rule = ChunkedRule.of(Recurrence(heads=4, key_heads=2, key_dim=128, value_dim=256))
    flops = 2 * length * (rule.forward + rule.backward)
    assert find_matmuls(parse(text)).total() == pytest.approx(flops, rel=0.03)
