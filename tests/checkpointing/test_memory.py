"""Saving, checking and restoring never hold a second state on the devices."""

import gc

import jax
import pytest

from meshrun.checkpointing import checksums
from meshrun.sharding import placement
from meshrun.sharding.placement import in_host_memory, to_stored
from meshrun.trainer import train
from tests.support import assert_trees_equal, events, losses, step_of, tiny

DEEP = ["model.layers=4", "step.offload_optimizer=true"]


def bytes_on_devices():
    return sum(x.nbytes for x in jax.live_arrays() if hasattr(x, "sharding") and not in_host_memory(x))


@pytest.mark.parametrize("mesh", ["{fsdp: 2}", "{stage: 2}"])
@pytest.mark.integration
def test_a_save_adds_at_most_two_arrays_to_the_devices(mesh, monkeypatch):
    ours, fetched, seen = step_of(*DEEP, f"mesh={mesh}", devices=2), placement.fetched, []
    state = ours.initialise()
    gc.collect()
    before = bytes_on_devices()

    def watched(array):
        array = fetched(array)
        seen.append(bytes_on_devices())
        return array

    monkeypatch.setattr(placement, "fetched", watched)
    monkeypatch.setattr(checksums, "fetched", watched)
    stored = to_stored(ours.placements, state)
    found = checksums.Checksummer(ours.model.layout)(stored).checksums
    assert max(*seen, bytes_on_devices()) - before <= 2 * max(x.nbytes for x in jax.tree.leaves(state))

    plain = step_of("model.layers=4")
    assert_trees_equal(found, checksums.Checksummer(plain.model.layout)(plain.initialise()).checksums)


@pytest.mark.integration
def test_an_offloaded_pipeline_is_checked_and_resumes_bitwise(tmp_path):
    keys = [*DEEP, "mesh={stage: 2, fsdp: 4}", "recovery.check_every=3", "optimizer.schedule=constant"]
    straight = train(tiny(*keys, "run.steps=4", f"run.dir={tmp_path / 'straight'}"))
    for steps in (2, 4):
        resumed = train(tiny(*keys, f"run.steps={steps}", f"run.dir={tmp_path / 'resumed'}"))
    assert losses(tmp_path / "resumed") == losses(tmp_path / "straight")
    assert [event["step"] for event in events(tmp_path / "resumed", "restore")] == [2]
    assert not events(tmp_path / "resumed", "miscomputed")
    assert_trees_equal(resumed.state, straight.state)
    assert not any(map(in_host_memory, jax.tree.leaves(resumed.state.params)))
