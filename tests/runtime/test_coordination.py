"""Real clients of the coordination service, a thread each."""

import runpy
from types import SimpleNamespace

import pytest

from meshrun.configs import RunError
from meshrun.runtime import devices, hosts
from meshrun.trainer.past import check_hosts_agree
from tests.support import ROOT


@pytest.fixture(scope="module")
def bench():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks/coordination.py")))


def test_a_hosts_traffic_does_not_grow_with_the_job_nor_the_keys_with_the_run(bench, monkeypatch):
    monkeypatch.setattr(devices, "_measure", lambda *_: bench.CHIP)
    monkeypatch.setattr(devices.socket, "gethostname", lambda: f"host{hosts.number()}")
    costs = []
    for size in (4, 16):
        with bench.simulated_job(size) as job:
            works = bench.log_line, bench.save, devices.brief_survey, bench.heartbeat
            costs.append([job.cost(work)["bytes"] / size for work in works])
            kept = [job.run(lambda: [bench.save() for _ in range(16)]) and job.keys() for _ in range(3)]
            assert kept[0] == kept[2]
    assert all(large < 1.2 * small for small, large in zip(*costs, strict=True))


def test_a_host_that_finds_other_data_is_named_to_all(bench):
    def check():
        corpus = SimpleNamespace(train={"a": SimpleNamespace(digest=hosts.number() == 2)}, eval={})
        with pytest.raises(RunError, match=r"\(process 2\) finds other data"):
            check_hosts_agree(corpus)

    with bench.simulated_job(3) as job:
        job.run(check)


def test_all_hear_the_same_answer(bench):
    with bench.simulated_job(5) as job:
        for turn in range(40):  # Past two deletions of old keys.
            assert (
                job.run(lambda n=turn: hosts.first(hosts.number() > 1 and [n, hosts.number()]))
                == [[turn, 2]] * 5
            )
        assert job.run(lambda: hosts.to_leader(hosts.number())) == [[0, 1, 2, 3, 4], [], [], [], []]
        assert job.run(lambda: bench.alarm(grace=0.5)) == ["host 1"] * 5
