import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshrun.configs import load_config
from meshrun.configs.mesh import across_domains
from meshrun.configs.pipeline import Pipeline, plan_pipeline
from meshrun.sharding.pipeline_parallel import arrange, timetable, unarrange


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    layers=st.integers(1, 30), stages=st.integers(2, 4), groups=st.integers(1, 3), rounds=st.integers(1, 3)
)
def test_each_microbatch_meets_every_layer_in_order_at_consecutive_ticks(layers, stages, groups, rounds):
    plan = Pipeline(layers, stages, groups * stages if rounds > 1 else groups, rounds)
    numbers = np.arange(1, layers + 1)
    held = np.asarray(arrange(numbers, plan)).reshape(stages, plan.depth, rounds)
    microbatch, round_, busy = timetable(plan)
    for each in range(plan.microbatches):
        ticks, visited = np.nonzero(busy & (microbatch == each))
        met = np.concatenate(
            [held[stage, :, round_[tick, stage]] for tick, stage in zip(ticks, visited, strict=True)]
        )
        assert met[met > 0].tolist() == numbers.tolist()
        assert set(np.diff(ticks)) == {1}
    assert unarrange(held.ravel(), plan).tolist() == numbers.tolist()


def test_interleaving_shrinks_the_bubble_of_126_layers_on_16_stages():
    def plan(*overrides):
        config = load_config(
            "llama3-405b", ["mesh={stage: 16, fsdp: 8, tensor: 4}", "step.microbatches=32", *overrides]
        )
        return plan_pipeline(config.mesh, 126, 512, config.step)

    assert plan("step.interleave=1").idle == pytest.approx(1 - 126 / 128 * 32 / (32 + 15))
    assert (plan().virtual_stages, plan().idle) == (4, pytest.approx(1 - 126 / 128 * 32 / (32 + 15 / 4)))


def test_data_and_stage_are_the_first_to_cross_the_slow_network():
    assert across_domains((2, 4, 8, 1, 1, 8), domains=4) == [2, 2, 1, 1, 1, 1]
    assert across_domains((3, 1, 8, 1, 1, 8), domains=6) == [3, 1, 2, 1, 1, 1]
