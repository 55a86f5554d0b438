import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshrun.configs import InputError
from meshrun.journal import Journal, RunFolder
from meshrun.launch.k8s.launcher import Kubernetes
from meshrun.launch.local import Local
from meshrun.launch.prepare import smaller_sizes
from meshrun.launch.restarts import RestartPolicy, Tally
from meshrun.launch.tpu.launcher import Tpu
from meshrun.launch.tpu.settings import TpuSettings
from tests.support import tiny


def test_only_failures_without_a_new_checkpoint_count(tmp_path):
    folder, tally = RunFolder(tmp_path), Tally()

    def delays(*statuses):
        return [tally.delay_after(0, status, RestartPolicy(3, 1, 3), folder) for status in statuses]

    assert delays(1, 75, -9, 1) == [1, 1, 2, 3]
    folder.checkpoint_path(5).mkdir(parents=True)
    folder.commit_checkpoint(5, {})
    assert delays(1, 1, 1, 1) == [1, 2, 3, None]


@settings(max_examples=50, derandomize=True, database=None)
@given(st.sets(st.integers(0, 11), max_size=6), st.sampled_from([1, 2, 3]))
def test_the_job_takes_the_most_whole_groups_that_suit_it(gone, group):
    sizes = [size for size in (12, 6, 4, 3) if size % group == 0]
    members = Tally().members(12, RestartPolicy(smaller=tuple(sizes[1:]), group=group), gone)
    whole = [first for first in range(0, 12, group) if gone.isdisjoint(range(first, first + group))]
    assert len(members) == max([size for size in sizes if size <= len(whole) * group], default=0)
    assert members[::group] == whole[: len(members) // group]


def test_a_size_is_struck_out_once_the_hosts_devices_are_known(tmp_path):
    folder, tally, policy = RunFolder(tmp_path), Tally(), RestartPolicy(smaller=(3, 2))
    folder.write_config(tiny("data.batch_size=48", "mesh={tensor: 4}").to_yaml())
    with Journal(folder) as journal:
        journal.event("start", step=0, devices=8, processes=4)
    tally.delay_after(3, None, policy, folder)
    assert tally.members(4, policy, gone={3}) == [0, 1]


def test_the_smaller_sizes_divide_the_batch_and_keep_slices_whole():
    local, config = Local(Local.Settings(processes=6)), tiny("data.batch_size=96")
    assert smaller_sizes(config, local, 2, devices=12) == (4, 3, 2)
    slices = Tpu(TpuSettings(name="pod", zone="us-east5-a", on="v5e:48", slices=3))
    assert smaller_sizes(config, slices, 1, devices=48) == (8, 4)
    for launcher, fewest, keys, message in [
        (local, 7, [], "more than the job's 6"),
        (local, 1, ["mesh={fsdp: 12}"], "Set an axis of the mesh to -1"),
        (Kubernetes(Kubernetes.Settings(nodes=2, image="trainer")), 1, [], "replaces a lost host by itself"),
    ]:
        with pytest.raises(InputError, match=message):
            smaller_sizes(tiny("data.batch_size=96", *keys), launcher, fewest, devices=12)
