"""Which interpreter `start.sh` picks, and how it installs one."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from meshrun.launch.site import Site
from meshrun.launch.snapshot import Snapshot, take_snapshot
from tests.support import ROOT, TINY, losses, wait_for

# Stands in for uv, so that a test decides when and how an installation ends.
UV = f"""#!/bin/bash
echo "$1" >>"$HOME/calls"
if [[ $1 == venv ]]; then
  [[ " $* " != *" ${{NO_SUCH_PYTHON:-none}} "* ]] || exit 2
  mkdir -p "${{@: -1}}/bin" && ln -s {shlex.quote(sys.executable)} "${{@: -1}}/bin/python"
else
  echo "$UV_DEFAULT_INDEX $(<"${{@: -1}}")" >"$HOME/asked"
  until [[ -s $HOME/verdict ]]; do sleep 0.02; done
  exit "$(<"$HOME/verdict")"
fi
"""


@pytest.fixture
def start(tmp_path):
    (uv := tmp_path / "bin" / "uv").parent.mkdir()
    uv.write_text(UV)
    uv.chmod(0o755)
    environment = {"HOME": str(tmp_path), "PATH": f"{uv.parent}:/usr/bin:/bin"}

    def start(requirement, *arguments, setup=""):
        variables = f"meshrun_launching_python={shlex.quote(sys.executable)} meshrun_environment=e\n"
        files = {
            **{name: (ROOT / "launch" / name).read_bytes() for name in ("start.sh", "matches.py")},
            "setup.sh": (variables + setup).encode(),
            "requirements.txt": requirement.encode(),
            "code/meshrun/__init__.py": b"",
            "code/meshrun/cli.py": b"import sys; print(sys.executable, *sys.argv[1:], sep='|', end='')",
        }
        command = ["bash", Snapshot(files).unpack(tmp_path / "a b") / "start.sh", *arguments]
        return subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    return start


def test_a_matching_interpreter_is_used_as_it_is(start, tmp_path):
    host = start(
        f"pytest[dev]=={pytest.__version__}\nhypothesis<1000,>=1\n", "a b", "$HOME", setup="echo noise"
    )
    assert host.communicate() == (f"{sys.executable}|a b|$HOME", "noise\n")
    assert not (tmp_path / "calls").exists()


def test_the_sites_interpreter_is_not_questioned(start):
    host = start("pytest==0", setup=f"meshrun_site_python={shlex.quote(sys.executable)}")
    assert host.communicate()[0] == sys.executable


def test_a_failed_set_up_command_starts_nothing(start):
    host = start("pytest", setup="(exit 7)\ntrue")
    assert (host.communicate()[0], host.returncode) == ("", 7)


def test_two_processes_install_once_and_neither_starts_early(start, tmp_path):
    first = start("pytest==0")
    wait_for(lambda: (tmp_path / "calls").exists() and "pip" in (tmp_path / "calls").read_text())
    second = start("pytest==0")
    wait_for(lambda: _waits_for_lock(tmp_path / ".cache/meshrun/environments/e.lock"))
    (tmp_path / "verdict").write_text("0")
    python = str(tmp_path / ".cache/meshrun/environments/e/bin/python")
    assert [first.communicate()[0], second.communicate()[0]] == [python, python]
    assert (tmp_path / "calls").read_text().split() == ["venv", "pip"]


def test_a_failed_installation_is_explained_and_never_used(start, tmp_path):
    (tmp_path / "verdict").write_text("1")
    for _ in range(2):
        host = start("absent-package")
        assert "cannot install on" in host.communicate()[1]
        assert host.returncode == 2
    assert (tmp_path / "calls").read_text().split() == ["venv", "pip"] * 2


@pytest.mark.parametrize(("lacking", "status"), [("3.99", 0), ("--python", 2)])
def test_another_python_will_do_and_having_none_is_explained(start, tmp_path, lacking, status):
    (tmp_path / "verdict").write_text("0")
    host = start("pytest==0", setup=f"meshrun_python_version=3.99; export NO_SUCH_PYTHON={lacking}")
    assert ("UV_PYTHON_INSTALL_MIRROR" in host.communicate()[1], host.returncode) == (bool(status), status)


def test_uv_is_given_pips_mirror_and_the_constraint(start, tmp_path):
    (tmp_path / "verdict").write_text("0")
    (tmp_path / "bin/uv").rename(tmp_path / "uv")
    pip = """python3() {
      case $3 in
        install) mkdir -p "$7/bin" && cp ~/uv "$7/bin" ;;
        config) echo https://mirror.invalid/simple ;;
        *) false ;;
      esac
    }"""
    start("pytest==0", setup=f"meshrun_constraint=libtpu==1\n{pip}").communicate()
    assert (tmp_path / "asked").read_text() == "https://mirror.invalid/simple libtpu==1\n"


@pytest.mark.slow
def test_a_bare_host_installs_from_the_package_index_and_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = take_snapshot("extends: quickstart", Site(setup=("meshrun_launching_python=/absent",))).unpack(
        tmp_path
    )
    path = f"{sys.base_prefix}/bin:/usr/bin:/bin"  # A Python of the right version, without our packages.
    bare = {"PATH": path, "XDG_CACHE_HOME": str(tmp_path / "cache"), "UV_PYTHON_DOWNLOADS": "never"}
    subprocess.run(
        ["bash", folder / "start.sh", "train", "@snapshot", *TINY, "run.dir=run"],
        env=os.environ | bare,
        check=True,
    )
    assert list(tmp_path.glob("cache/meshrun/environments/*/complete"))
    assert len(losses(tmp_path / "run")) == 6


def _waits_for_lock(path):
    return any(
        "->" in line and f":{path.stat().st_ino} " in line
        for line in Path("/proc/locks").read_text().splitlines()
    )
