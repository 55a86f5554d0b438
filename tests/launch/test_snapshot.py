import importlib.metadata
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from meshrun.configs import InputError
from meshrun.launch import snapshot
from meshrun.launch.site import Site, load_site
from meshrun.launch.snapshot import Snapshot, take_snapshot
from meshrun.launch.sources import choose_files
from tests.support import ROOT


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


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


def shipped(include=(), modules=()):
    """The user's files, and what is said of them."""
    taken = take_snapshot("", Site(include=include), modules=modules)
    names = {name[5:] for name in taken.files if name.startswith("code/") and "meshrun" not in name}
    return names, " ".join(taken.warnings)


PLAIN = {"mine.py", "package/__init__.py", "package/table.csv"}
PRIVATE = ["package/prod.env", "package/service-account.json", "package/:é *\n.env", "keys.py"]


@pytest.mark.parametrize("is_repository", [True, False])
def test_what_git_ignores_is_left_out_and_named(project, is_repository):
    write(project, dict.fromkeys(PRIVATE, "") | {".gitignore": "*.env\nservice-*.json\n/keys.py\n"})
    if is_repository:
        git("init")
    names, said = shipped()
    assert names == PLAIN
    assert all(name in said for name in PRIVATE)
    assert (project / ".git").exists() == is_repository


def test_an_ignored_file_is_shipped_if_it_is_committed_or_included(project):
    ignored = ["package/a.bin", "package/b.bin", "package/c.bin", "env/lib/tool/__init__.py", "more/d.bin"]
    write(project, dict.fromkeys([*ignored, "more/e.txt"], "") | {".gitignore": "*.bin\nenv/\ndata/*\n"})
    git("init")
    git("add", "--force", "package/a.bin")
    names, said = shipped(include=["package/b.bin", "env/lib/tool", "data", "more"])
    assert names - PLAIN == {
        *("package/a.bin", "package/b.bin", "b.bin"),
        *("tool/__init__.py", "data/big.txt", "more/e.txt"),
    }
    assert "ignores: more/d.bin, package/c.bin. " in said


def test_ignored_modules_that_the_job_imports_are_shipped_without_their_neighbours(project):
    files = {
        ".gitignore": "scratch/\n",
        "scratch/model.py": "import os, lab.layers",
        "scratch/unused.py": "",
        "scratch/lab/__init__.py": "",
        "scratch/lab/layers.py": "def later():\n  from .inner.deep import name\n  from . import fast",
        "scratch/lab/inner/deep.py": "not Python at all",
        "scratch/lab/fast.cpython-312-x86_64-linux-gnu.so": "\0",
        "scratch/lab/prod.env": "",
    }
    write(project, files)
    git("init")
    os.chdir("scratch")
    names, said = shipped(modules=["model"])
    assert {f"scratch/{name}" for name in names} == files.keys() - {
        *(".gitignore", "scratch/unused.py", "scratch/lab/prod.env")
    }
    assert "takes model.py, lab/" in said
    assert "ignores: unused.py, lab/prod.env. " in said


def test_a_submodule_has_its_own_rules_and_a_clone_may_be_ignored_whole(project):
    inner = {"sub/.gitignore": "*.key", "sub/a.key": "", "sub/b.env": "", "clone/token": ""}
    write(project / "package", inner | {".gitignore": "*.env\nclone/"})
    for folder in (".", "package/sub", "package/clone"):
        git("init", folder)
    git("-C", "package/sub", "add", ".")
    git("-C", "package/sub", "commit", "--message=first")
    git("submodule", "add", "./package/sub", "package/sub")
    git("submodule", "absorbgitdirs")
    assert shipped()[0] - PLAIN == {"package/sub/b.env"}


def test_asking_git_runs_nothing_that_the_repository_names(project):
    git("init")
    git("add", ".")
    git("config", "core.fsmonitor", "touch ran; false")
    assert shipped() == (PLAIN, "")
    assert not (project / "ran").exists()


def test_without_git_the_risk_is_named(project, monkeypatch):
    write(project, {".gitignore": "*.csv"})
    monkeypatch.setenv("PATH", str(project))
    names, said = shipped()
    assert names == PLAIN
    assert f"may hold files that git ignores in {project}" in said


def test_meshrun_is_shipped_whole_from_an_ignored_environment(project):
    write(project, {".gitignore": "env/"})
    git("init")
    packages = {"cli": shutil.copytree(ROOT / "cli", project / "env/meshrun/cli")}
    files, warnings = choose_files(packages, (), ())
    assert "meshrun/cli/launch.py" in files
    assert warnings == []


@pytest.mark.parametrize(
    ("here", "pinned"),
    [(None, snapshot.TESTED_LIBTPU), ("0.0.53.9", "0.0.53.9"), ("0.0.1", snapshot.TESTED_LIBTPU)],
)
def test_every_tpu_host_installs_the_same_libtpu(monkeypatch, here, pinned):
    assert f"libtpu=={snapshot.TESTED_LIBTPU}" in (ROOT / "constraints.txt").read_text().split()
    requires = importlib.metadata.requires
    of_jax = ['libtpu==0.0.53.*; extra == "tpu"']
    monkeypatch.setattr(
        importlib.metadata, "requires", lambda name: of_jax if name == "jax" else requires(name)
    )
    monkeypatch.setattr(snapshot, "_version_here", {"libtpu": here}.get)
    files = take_snapshot("", Site(), ["tpu", "quantise"]).files
    assert f"meshrun_constraint=libtpu=={pinned}\n".encode() in files["setup.sh"]
    assert b"qwix<0.2,>=0.1.10\n" in files["requirements.txt"]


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
    monkeypatch.setattr(snapshot, "MAX_BYTES", 2**23)
    (project / "package/weights.bin").write_bytes(bytes(2**23))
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
