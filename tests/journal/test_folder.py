import json
import platform

import numpy as np
import pytest

from meshrun.common.paths import Path
from meshrun.configs import InputError
from meshrun.journal import RunFolder, find_checkpoint
from meshrun.journal.folder import ORBAX_MARKER


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.write_config("run: {steps: 5}\n")
    return folder


def save(folder, name, commit=True):
    path = folder.path / "checkpoints" / str(name)
    (path / "d").mkdir(parents=True)
    (path / "d/weights").write_text(f"of {name}")
    (path / ORBAX_MARKER).touch()
    if commit:
        folder.commit_checkpoint(name, {"tokens": name * 16})


def names(path):
    return sorted(child.name for child in path.iterdir())


def test_a_folder_holds_a_run_once_it_has_a_config(tmp_path):
    folder = RunFolder(tmp_path / "new" / "run")
    folder.check_writable()
    assert not folder.holds_run()
    assert (folder.checkpoint_steps(), folder.metrics(), folder.events()) == ([], [], [])
    folder.write_config("# naïve\n")
    assert folder.holds_run()
    assert folder.config_path.read_text() == "# naïve\n"
    assert names(folder.path) == ["config.yaml", "versions.json"]
    versions = json.loads((folder.path / "versions.json").read_text())
    assert (
        versions.items()
        >= {"format": 1, "python": platform.python_version(), "numpy": np.__version__}.items()
    )


def test_an_unwritable_folder_names_the_key(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"run\.dir: cannot write to .*file/run \(Not a directory\)"):
        RunFolder(tmp_path / "file" / "run").check_writable()


@pytest.mark.parametrize(("text", "message"), [('{"format": 2}', "format 2.*Upgrade"), ('{"for', "damaged")])
def test_a_newer_or_damaged_folder_is_refused(folder, text, message):
    (folder.path / "versions.json").write_text(text)
    with pytest.raises(InputError, match=message):
        RunFolder(folder.path)


def test_only_committed_checkpoints_count_and_survive_clearing(folder):
    for step in (10, 2):
        save(folder, step)
    for name in (1, 12, "best", "007"):
        save(folder, name, commit=False)
    assert folder.checkpoint_steps() == [2, 10]
    assert folder.checkpoint_record(10) == {"tokens": 160}
    assert folder.clear_unfinished_checkpoints() == []
    assert names(folder.path / "checkpoints") == ["007", "10", "2", "best"]


def test_what_may_be_the_only_copy_is_set_aside(folder):
    for _ in range(2):
        save(folder, 4, commit=False)
        (aside,) = folder.clear_unfinished_checkpoints()
        assert (aside / "d/weights").read_text() == "of 4"
        assert not folder.checkpoint_path(4).exists()
    assert len(names(folder.path / "checkpoints")) == 2


def test_an_interrupted_deletion_leaves_nothing_that_counts(folder, monkeypatch):
    for step in (2, 4, 6):
        save(folder, step)
    folder.delete_checkpoint(2)
    assert names(folder.path / "checkpoints") == ["4", "6"]

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(type(Path("/")), "rmtree", interrupt)
    with pytest.raises(KeyboardInterrupt):
        folder.delete_checkpoint(4)
    assert folder.checkpoint_steps() == [6]


def test_find_checkpoint(folder, monkeypatch):
    monkeypatch.chdir(folder.path.parent)
    with pytest.raises(InputError, match="holds no run"):
        find_checkpoint("elsewhere")
    with pytest.raises(InputError, match="no checkpoint yet"):
        find_checkpoint("run")
    for step in (0, 9, 10):
        save(folder, step)
    for text, expected in {"run": 10, "run/checkpoints/9/": 9, "run/checkpoints/0": 0}.items():
        found, step = find_checkpoint(text)
        assert (found.path, step) == (folder.path, expected)
    with pytest.raises(InputError, match=r"step 3\. .*0, 9, 10"):
        find_checkpoint("run/checkpoints/3")
