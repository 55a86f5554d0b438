import types

import pytest

from meshrun.journal import RunFolder, goodput
from meshrun.journal.goodput import GoodputTracker, read_goodput


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=1000.0)
    clock.time = clock.monotonic = lambda: clock.now
    monkeypatch.setattr(goodput, "time", clock)
    return clock


def test_the_parts_add_up_to_the_wall_time_across_a_restart(clock, tmp_path):
    def spend(book, activity, seconds):
        with book.during(activity):
            clock.now += seconds

    folder, first = RunFolder(tmp_path), GoodputTracker(began=995)
    (tmp_path / "config.yaml").touch()
    spend(first, "compile", 10)
    with first.during("steps"):
        clock.now += 50
        spend(first, "save", 2)
        spend(first, "data", 3)
        with first.during("data", counts=lambda: False):
            clock.now += 10
    first.store(folder)

    clock.now += 24
    second = GoodputTracker(began=clock.now - 4)
    second.carry_on(folder)
    second.rewind(useful_seconds=50)
    spend(second, "steps", 46)
    second.store(folder, finished=True)
    stored = read_goodput(folder)
    assert {part: seconds for part, seconds in stored["seconds"].items() if seconds} == {
        "steps": 96, "startup": 9, "compile": 10, "save": 2, "data": 3, "redone": 10, "downtime": 20
    }  # fmt: skip
    assert (stored["goodput"], stored["restarts"]) == (96 / (clock.now - 995), 1)

    clock.now += 10_000
    extension = GoodputTracker(began=clock.now)
    extension.carry_on(folder)
    assert (extension.seconds(), extension.restarts) == (stored["seconds"], 1)
