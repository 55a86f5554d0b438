"""The shape of the repository, and what users install from it."""

import ast
import graphlib
import importlib.util
import itertools
import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from meshrun.launch.site import Site
from meshrun.launch.snapshot import take_snapshot
from tests.support import ROOT, kept_steps

WITHOUT_JAX = ["common", "configs", "corpus", "planner", "journal", "launch"]
FOLDERS = [
    *WITHOUT_JAX,
    "runtime",
    "sharding",
    "models",
    "checkpointing",
    "inference",
    "trainer",
    "diagnostics",
    "cli",
]


def sources(*folders):
    return [path.relative_to(ROOT) for folder in folders for path in (ROOT / folder).rglob("*.py")]


def imports(path, text):
    """The modules of meshrun that a file imports, however it spells them, as tuples of names."""
    for node in ast.walk(ast.parse(text)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        if isinstance(node, ast.ImportFrom):
            package = ".".join(("meshrun", *path.parent.parts))
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{name}" for name in names]
        for top, *parts in (name.split(".") for name in names):
            if top == "meshrun":
                while not (Path(ROOT, *parts).is_dir() or Path(ROOT, *parts).with_suffix(".py").exists()):
                    parts.pop()
                yield (*parts, "__init__") if Path(ROOT, *parts).is_dir() else tuple(parts)


def dependencies(texts):
    """Between neighbours in any folder: its files, and each of its subfolders as a whole."""
    graph = defaultdict(set)
    for path, text in texts.items():
        here = path.with_suffix("").parts
        for there in set(imports(path, text)) - {here}:
            depth = next(n for n in itertools.count(1) if here[:n] != there[:n])
            graph["/".join(here[:depth])].add("/".join(there[:depth]))
    return graph


@pytest.fixture(scope="module")
def texts():
    return {path: (ROOT / path).read_text() for path in sources(*FOLDERS)}


def test_a_folder_imports_only_those_before_it_and_nothing_imports_in_a_circle(texts):
    graph = dependencies(texts)
    for place, folder in enumerate(FOLDERS):
        assert graph[folder] <= set(FOLDERS[:place]), folder
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "line",
    [
        "from ..data import loader",
        "from meshrun.trainer.data.mixture import Mixture",
        "import meshrun.trainer.data",
    ],
)
def test_a_circle_through_subfolders_would_be_found(texts, line):
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(dependencies(texts | {Path("trainer/tasks/new.py"): line})).prepare()


def test_no_folder_is_crowded(texts):
    counts = Counter(path.parent for path in texts if path.name != "__init__.py" and path.parts[0] != "cli")
    assert max(counts.values()) <= 15, counts.most_common(1)


def test_one_module_has_all_of_jaxs_private_api(texts):
    users = [str(path) for path, text in texts.items() if re.search(r"jax(lib)?\._[a-z]|\._internal", text)]
    assert users == ["runtime/jax_internals.py"]


def test_the_light_folders_and_the_command_line_import_no_jax():
    modules = [".".join(("meshrun", *path.with_suffix("").parts)) for path in sources(*WITHOUT_JAX, "cli")]
    script = f"import sys, {', '.join(modules)}; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", script], check=True)


def test_a_launch_ships_every_source_file():
    shipped = take_snapshot("", Site()).files
    assert [path for path in sources(*FOLDERS) if f"code/meshrun/{path}" not in shipped] == []


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(("meshrun", *path.parent.parts)) for path in sources(*FOLDERS)}


@pytest.mark.parametrize(
    "way",
    [
        pytest.param("wheel, tested versions", marks=pytest.mark.integration),
        pytest.param("git, newest versions", marks=pytest.mark.slow),
        pytest.param("wheel, oldest JAX", marks=pytest.mark.slow),
    ],
)
def test_an_installed_package_trains_and_resumes_from_an_empty_folder(way, tmp_path):
    def run(*command, cwd=tmp_path):
        return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout

    uv, source, python = [sys.executable, "-m", "uv"], tmp_path / "source", tmp_path / "env/bin/python"
    for name in [*sources(*FOLDERS), *run("git", "ls-files", cwd=ROOT).splitlines()]:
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


def test_the_docs_name_files_that_exist_and_the_readme_has_the_whole_example():
    assert (ROOT / "examples/first.yaml").read_text() in (ROOT / "README.md").read_text()
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text()
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
            assert anchor in [
                "",
                *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles),
            ]
        for path in re.findall(rf"\b(?:{'|'.join(FOLDERS)}|tests|benchmarks)/[\w/]+\.py", text):
            assert (ROOT / path).exists(), (page.name, path)
