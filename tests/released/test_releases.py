"""What was written against a release keeps working. Each release has a folder here, which never changes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.released.surface import surface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_its_keys_flags_and_calls_remain_with_their_defaults(release):
    assert set((release / "surface.txt").read_text().splitlines()) - set(surface()) == set()


@pytest.mark.integration
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_its_program_prints_what_it_printed(release):
    environment = os.environ | {"PYTHONPATH": str(release)}
    command = [sys.executable, "-c", "import program; program.main()"]
    now = json.loads(subprocess.check_output(command, env=environment))
    then = json.loads((release / "printed.json").read_text())
    assert now["losses"] == pytest.approx(then["losses"], rel=1e-5)
    assert now["exact"] == then["exact"]
    assert set(now["plan_keys"]) >= set(then["plan_keys"])
