"""The shape of the repository, and what users install from it."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support import ROOT, kept_steps

WITHOUT_JAX = ["configs", "corpus", "planner", "journal", "launch"]
MAY_IMPORT = {
    "configs": [],
    "corpus": ["configs"],
    "planner": ["configs"],
    "journal": ["configs"],
    "launch": ["configs", "corpus", "planner", "journal"],
    "sharding": ["configs", "planner"],
    "models": ["configs", "sharding"],
    "trainer": ["configs", "corpus", "planner", "journal", "sharding", "models"],
    "cli": ["configs", "corpus", "planner", "journal", "launch", "sharding", "models", "trainer"],
}


def sources(*folders):
    return [path.relative_to(ROOT) for folder in folders for path in (ROOT / folder).rglob("*.py")]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_those_below_it(folder):
    for path in sources(folder):
        for node in ast.walk(ast.parse((ROOT / path).read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(path.parts):
                assert node.module.split(".")[0] in MAY_IMPORT[folder], path


def test_the_light_folders_and_the_command_line_import_no_jax():
    modules = [".".join(("meshrun", *path.with_suffix("").parts)) for path in sources(*WITHOUT_JAX, "cli")]
    script = f"import sys, {', '.join(modules)}; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", script], check=True)


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(("meshrun", *path.parent.parts)) for path in sources(*MAY_IMPORT)}


@pytest.mark.parametrize("way", ["wheel, tested versions", "git, newest versions", "wheel, oldest JAX"])
@pytest.mark.slow
def test_an_installed_package_trains_and_resumes_from_an_empty_folder(way, tmp_path):
    def run(*command, cwd=tmp_path):
        return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout

    uv, source, python = [sys.executable, "-m", "uv"], tmp_path / "source", tmp_path / "env/bin/python"
    for name in [*sources(*MAY_IMPORT), *run("git", "ls-files", cwd=ROOT).splitlines()]:
        if (ROOT / name).exists():
            os.makedirs((source / name).parent, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    if way.startswith("git"):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run("git", *command, cwd=source)
        wanted = [f"git+file://{source}"]
    else:
        run(*uv, "build", "--wheel", "--python", sys.executable, source)
        pins = ["jax==0.11.2"] if "oldest" in way else ["--constraint", ROOT / "constraints.txt"]
        wanted = [*source.glob("dist/*.whl"), *pins]
    run(*uv, "venv", "--python", sys.executable, "env")
    run(*uv, "pip", "install", "--python", python, *wanted)
    shutil.rmtree(source)

    assert len(run(*uv, "pip", "freeze", "--python", python).splitlines()) <= 100
    for steps in (2, 3):
        run(tmp_path / "env/bin/meshrun", "train", "quickstart", f"run.steps={steps}", "model.layers=1")
    assert kept_steps(tmp_path / "runs/quickstart") == [2, 3]
