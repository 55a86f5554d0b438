import pytest

from meshrun.cli.main import run
from meshrun.common.paths import Path
from meshrun.journal import Journal, RunFolder
from meshrun.journal.profiles import leave_request, take_request
from tests.journal.test_report import figures, values

pytestmark = pytest.mark.integration


def test_a_running_job_in_a_bucket_is_reported_into_a_bucket_and_asked_for_a_profile():
    folder = RunFolder("gs://bucket/run")
    folder.write_config("run: {}\n")
    with Journal(folder) as journal:
        for step, loss in enumerate([3.0, 2.5], 1):
            journal.metrics({"step": step, "loss": loss})
        journal.flush()
        assert run(["report", "gs://bucket/run", "--out", "gs://bucket/page.html"]) == 0
    assert values(figures(Path("gs://bucket/page.html").read_text())["loss"][0]["y"]) == [3.0, 2.5]

    assert take_request(folder) is None
    leave_request(folder, 7)
    assert [take_request(folder), take_request(folder)] == [7, None]
