import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from meshrun.configs import InputError
from meshrun.launch import snapshot
from meshrun.launch.site import Site, load_site
from meshrun.launch.snapshot import Snapshot, take_snapshot


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in (
        "mine.py",
        "package/__init__.py",
        "package/table.csv",
        "package/.env",
        "data/big.txt",
        ".netrc",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("VALUE = 1")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_it_ships_importable_code_and_no_data_or_hidden_file(project):
    def theirs(site):
        return {
            name
            for name in take_snapshot("", site).files
            if name.startswith("code/") and "meshrun" not in name
        }

    assert theirs(Site()) == {"code/mine.py", "code/package/__init__.py", "code/package/table.csv"}
    assert theirs(Site(include=["data"])) - theirs(Site()) == {"code/data/big.txt"}


def test_it_runs_its_own_code_whatever_changes_later(project):
    site = Site(setup=["export GREETING=hello"])
    taken = take_snapshot("", site)
    assert take_snapshot("", site).digest == taken.digest
    folder = taken.unpack(project / "it's a $place")
    (project / "mine.py").write_text("VALUE = 2")
    assert take_snapshot("", site).digest != taken.digest

    (folder / "code/meshrun/cli/__main__.py").write_text(
        "import mine, os; print(mine.VALUE, os.environ['GREETING'])"
    )
    environment = os.environ | {"MESHRUN_PYTHON": sys.executable}
    assert subprocess.check_output(["bash", folder / "start.sh"], text=True, env=environment) == "1 hello\n"


def test_simultaneous_launches_each_find_the_whole_archive(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    taken = Snapshot({"noise": os.urandom(2**20)})
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: taken.cache_archive().read_bytes() == taken.archive, range(64)))
    assert os.listdir(tmp_path / "meshrun/snapshots") == [f"{taken.digest}.tar.gz"]


def test_too_much_code_is_refused(project, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_BYTES", 2**20)
    (project / "package/weights.bin").write_bytes(bytes(2**20))
    with pytest.raises(InputError, match=r"weights.bin"):
        take_snapshot("", Site())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slrum: {account: a}", "Did you mean slurm"),
        ("env: {HF_TOKEN: abc}", "List it under `secrets`"),
        ("env: {'A B': 1}", "cannot be the name"),
        ("setup: module load cuda", "setup"),
    ],
)
def test_a_bad_site_file_is_named(tmp_path, text, message):
    (tmp_path / "site.yaml").write_text(text)
    with pytest.raises(InputError, match=f"site.yaml: .*{message}") as error:
        load_site(str(tmp_path / "site.yaml"))
    assert "abc" not in str(error.value)
