"""Which files a snapshot takes: not those that git ignores, where credentials and data are kept."""

import ast
import contextlib
import functools
import importlib.util
import os
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ..common.errors import InputError, reason_of

type Files = dict[str, Path]
"""By their names under the snapshot's `code/`."""

_MOST_NAMED = 10


def choose_files(
    packages: Mapping[str, Path], include: Sequence[str], modules: Iterable[str], folders: Sequence[str] = ()
) -> tuple[Files, list[str]]:
    """Of meshrun's `packages` and the user's code, with warnings.

    The config names `modules`, and `folders`, which keep their paths from the working directory.
    """
    included = [Path(name).expanduser().absolute() for name in include]
    if missing := [path for path in included if not path.exists()]:
        raise InputError(f"The site's `include` names {missing[0]}, which does not exist.")
    ours = _files_of({f"meshrun/{name}": folder for name, folder in packages.items()})
    theirs = _files_of({path.name: path for path in [*_importable(packages.values()), *included]})
    named = {name: Path(name).absolute() for name in folders}
    theirs |= _files_of(named)
    files = ours | theirs

    # An installed meshrun may lie in an ignored environment, and those rules are not about its files.
    is_checkout = (packages["cli"].parent / ".git").exists()
    ignored, warnings = _ignored({*(files if is_checkout else theirs).values()})
    for root in (*included, *named.values()):
        if (asked := {path for path in theirs.values() if path.is_relative_to(root)}) <= ignored:
            ignored -= asked
    left_out = {name for name, path in files.items() if path in ignored}
    if needed := left_out and left_out & _imported(modules, files):
        warnings.append(f"The snapshot takes {_listed(needed)}, which git ignores but the job imports.")
        left_out -= needed
    if left_out:
        warnings.append(
            f"The snapshot leaves out what git ignores: {_listed(left_out)}. "
            "If the job needs any of it, list that under `include` in the site file."
        )
    return {name: path for name, path in files.items() if name not in left_out}, warnings


def _importable(ours: Collection[Path]) -> list[Path]:
    """What `import` finds in the working directory."""
    return [
        path
        for path in sorted(Path.cwd().iterdir())
        if path.suffix == ".py" or os.path.isfile(path / "__init__.py")
        if path.name != "meshrun" and path not in ours
    ]


def _files_of(roots: Mapping[str, Path]) -> Files:
    return {
        Path(name, path.relative_to(root)).as_posix(): path
        for name, root in roots.items()
        for path in _files_under(root)
    }


def _files_under(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    for folder, folders, names in root.resolve().walk():
        # Hidden files hold caches, repositories and credentials.
        folders[:] = [name for name in folders if name != "__pycache__" and not name.startswith(".")]
        paths = (root / folder.relative_to(root.resolve()) / name for name in names)
        yield from (path for path in paths if not path.name.startswith(".") and path.is_file())


def _ignored(files: Collection[Path]) -> tuple[set[Path], list[str]]:
    """Each file is judged by the repository nearest to it, as git answers for no submodule."""
    here, top_of = Path.cwd(), functools.cache(_top_of)
    judged: dict[Path, list[Path]] = {}
    questions: dict[Path, set[Path]] = defaultdict(set)
    for file in files:
        judged[file], path = [], file.parent.resolve() / file.name
        while top := top_of(path.parent):
            judged[file].append(path)
            questions[top].add(path)
            if here not in top.parents:
                break
            path = top  # A clone inside the project may be ignored as a whole.

    found, warnings = set(), []
    for top, paths in sorted(questions.items()):
        try:
            found |= _ask_git(top, paths)
        except OSError as error:
            warnings.append(f"The snapshot may hold files that git ignores in {top}. git: {reason_of(error)}")
    return {file for file, paths in judged.items() if found.intersection(paths)}, warnings


def _top_of(folder: Path) -> Path | None:
    """Of its repository, or of a copy that has kept only the `.gitignore`."""
    upwards = [folder, *folder.parents]
    repositories = (each for each in upwards if os.path.exists(each / ".git"))
    copies = (each for each in reversed(upwards) if os.path.exists(each / ".gitignore"))
    return next(repositories, None) or next(copies, None)


def _ask_git(top: Path, paths: Iterable[Path]) -> set[Path]:
    def git(*arguments: str, stdin: bytes = b"") -> bytes:
        command = ["git", "-c", "core.fsmonitor=", *arguments]  # A repository can name any program as that.
        done = subprocess.run(command, cwd=top, input=stdin, capture_output=True)
        if done.returncode not in (0, 1):  # 1 says that nothing is ignored.
            raise OSError(done.stderr.decode(errors="replace"))
        return done.stdout

    with tempfile.TemporaryDirectory() as empty:
        where = [] if (top / ".git").exists() else [f"--git-dir={empty}", "--work-tree=."]
        if where:
            git("init", "--bare", empty)
        # Without `./`, git would read a leading colon as a pattern's.
        names = b"".join(os.fsencode(f"./{path.relative_to(top)}\0") for path in paths)
        answer = git(*where, "check-ignore", "--stdin", "-z", stdin=names)
    return {top / os.fsdecode(name) for name in answer.split(b"\0") if name}


def _imported(modules: Iterable[str], files: Files) -> set[str]:
    """The files of those modules, and of all that their `import` statements lead to."""
    unseen = {
        match[1].removesuffix("/__init__").replace("/", "."): name
        for name in files
        if (match := re.fullmatch(r"([\w/]+)(\.py|(\.[\w-]+)?\.so)", name))
    }
    found, wanted = set(), list(modules)
    while wanted:
        module = wanted.pop()
        wanted += filter(None, [module.rpartition(".")[0]])
        if name := unseen.pop(module, None):
            found.add(name)
            wanted += _imports(name, files[name])
    return found


def _imports(name: str, path: Path) -> Iterator[str]:
    package = name.rpartition("/")[0].replace("/", ".")
    with contextlib.suppress(SyntaxError, ValueError, ImportError):  # Importing it will say so better.
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(sorted(names, key=lambda name: (name.count("/"), name))[:_MOST_NAMED]) + more
