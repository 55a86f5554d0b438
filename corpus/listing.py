"""Which files a source's path stands for, and which it leaves out."""

import contextlib
import fnmatch
import glob
import json
import os
import re
import sysconfig
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from stat import S_ISREG
from typing import NamedTuple

from ..common.errors import InputError, RunError, reason_of
from ..common.paths import as_path, is_remote
from ..common.run_files import without_run_files
from ..configs.data import STANDARD_LIBRARY, TOKEN_FORMATS, Source
from .files import File
from .formats.content import opened
from .formats.plugins import describe_source
from .remote import match_remote, open_file

CACHE_FOLDER = re.compile(r"v\d+-[0-9a-f]{32}")
_HIDDEN, _SCRATCH, _CACHE = "hidden", "a tool's own folder", "a token cache"
_SCRATCH_FOLDERS = ("_temporary", "_spark_metadata", "_delta_log", "__MACOSX", "__pycache__")
_NEVER_DATA = {
    "a backup or unfinished": r".*(\.(bak|old|orig|part|partial|te?mp|crdownload|incomplete|aria2|lock|swp)|~)",
    "a checksum or a marker": r"(sha\d*|md5|check)sums?(\.txt)?|.*\.(sha\d*|md5|crc)|.*:Zone\.Identifier|Thumbs\.db"
    r"|desktop\.ini|_SUCCESS|_(common_)?metadata|_(committed|started)_\d+",
}
_BESIDE_SHARDS = re.compile(
    r"(readme|licen[cs]e|citation|changelog|requirements)(\.(md|txt|rst))?|(dataset_infos?|state|features)\.json"
    r"|metadata\.(json|csv)"
    r"|cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow",
    re.IGNORECASE,
)
_PROSE = (".txt", ".text", ".md", ".rst")
_SPLIT = re.compile(r"(?:^|[/_.-])(train|test|val|valid|validation)(?=[/_.-])")
_MOST_NAMED, _MOST_STRAYS = 8, 10

type Select = Callable[[list[File]], list[File]]
type LeftOut = dict[str, list[str]]


class Listing(NamedTuple):
    files: list[File]
    """Sorted."""
    notes: list[str]


class NoFiles(InputError):
    def __init__(self, key: str, path: str, left_out: LeftOut) -> None:
        self.caches = left_out.get(_CACHE, [])
        only = "".join(f" {note}" for note in _notes(left_out, _root(path)))
        super().__init__(f"{key}: no file matches {path}.{only} Name an existing file, a folder or a glob.")


def find_files(source: Source, key: str, select: Select | None = None) -> Listing:
    """`key` is the config key to blame. A task that reads whole files, such as images, may `select` its own."""
    if source.is_plugin:
        return Listing([describe_source(source.path, key)], [])
    if source.path == STANDARD_LIBRARY:
        return Listing(standard_library(), [])
    path, left_out = str(as_path(source.path)), defaultdict[str, list[str]](list)
    try:
        files = _walk_remote(path, left_out) if is_remote(path) else _walk(path, left_out)
    except ConnectionError as error:  # A restart may get through.
        raise RunError(f"{key}: cannot list {path}: {error}.") from None
    except OSError as error:
        raise InputError(
            f"{key}: cannot list {error.filename or path}: {reason_of(error)}. Check the path and its permissions."
        ) from None
    ours = {path, *without_run_files([file.path for file in files])}
    files = sorted(file._replace(known_format=source.format) for file in files if file.path in ours)
    if (
        not files and not is_remote(path) and os.path.exists(f"{path}.idx")
    ):  # Megatron names a pair by its prefix.
        return find_files(source.model_copy(update={"path": f"{path}.bin"}), key, select)
    if not files:
        raise NoFiles(key, path, left_out)
    files = _with_indexes(files, source)
    if [file.path for file in files] != [path]:
        _refuse_several_splits(files, key, path)
        files = _without_strays(files, left_out, select, key)
    elif select:
        files = select(files)
    for file in files:
        if not file.size and (file.compression or file.format not in ("text", "jsonl", "json")):
            raise InputError(
                f"{file.path}: the file is empty, as after a failed copy. Replace it or leave it out."
            )
        if not file.size and file.format != "text":
            left_out["empty"].append(file.path)
    return Listing(files, [*_notes(left_out, _root(path)), *_doubts(files, _root(path))])


def standard_library() -> list[File]:
    modules = sorted(glob.glob(os.path.join(glob.escape(sysconfig.get_path("stdlib")), "*.py")))
    return [local_file(path) for path in modules if not re.search(r"/(_sysconfig|sitecustom)[^/]*$", path)]


def local_file(path: str) -> File:
    stat = os.stat(path)
    return File(path, stat.st_size, str(stat.st_mtime_ns))


def named(paths: Sequence[str], root: str = "") -> str:
    more = f" and {len(paths) - _MOST_NAMED:,} more" if paths[_MOST_NAMED:] else ""
    return ", ".join(path.removeprefix(f"{root}/" if root else "") for path in paths[:_MOST_NAMED]) + more


def _root(pattern: str) -> str:
    """The part before any wildcard. A folder's own name may have brackets."""
    root = pattern
    while glob.has_magic(root) and not (not is_remote(root) and os.path.lexists(root)):
        root = os.path.dirname(root)
    return root


def _passed_over(name: str) -> str | None:
    if CACHE_FOLDER.fullmatch(name):
        return _CACHE
    return _HIDDEN if name.startswith(".") else _SCRATCH if name in _SCRATCH_FOLDERS else None


def _wanted(path: str, pattern: str, left_out: LeftOut) -> bool:
    """Names that the pattern spells out count, even when hidden."""
    parts, spelt_out = path.split("/"), pattern.split("/")
    for depth, part in enumerate(parts):
        if part not in spelt_out and (reason := _passed_over(part)):
            if left_out[reason][-1:] != [folder := "/".join(parts[: depth + 1])]:
                left_out[reason].append(folder)
            return False
    return True


def _walk_remote(pattern: str, left_out: LeftOut) -> list[File]:
    return [
        File(*found) for found in sorted(set(match_remote(pattern))) if _wanted(found[0], pattern, left_out)
    ]


def _walk(pattern: str, left_out: LeftOut) -> list[File]:
    """Raises for a broken link or a closed folder, where `glob` would lose shards unnoticed."""
    root, visited = _root(pattern), set()
    first_name: dict[tuple[int, int], str] = {}

    def below(path: str, parts: list[str]) -> Iterator[str]:
        if not _wanted(path, pattern, left_out):
            return
        if not os.path.isdir(path):
            yield from [path] if set(parts) <= {"**"} else []
            return
        if (visit := (os.path.realpath(path), len(parts))) in visited:
            left_out["a second way to the same files"].append(path)
            return
        visited.add(visit)
        part, *rest = parts or ["**"]
        # Links come last, so that it is they that are left out.
        entries = sorted(os.scandir(path), key=lambda entry: (entry.is_symlink(), entry.name))
        if part == "**" and rest:
            yield from below(path, rest)
        for entry in entries:
            if part == "**" and (entry.is_dir() or not rest):
                yield from below(entry.path, parts)
            elif part != "**" and fnmatch.fnmatchcase(entry.name, part):
                yield from below(entry.path, rest) if part.startswith(".") or entry.name[0] != "." else ()

    files = []
    parts = [part for part in pattern.removeprefix(root).split("/") if part]
    paths = dict.fromkeys(below(root, parts)) if os.path.lexists(root) else {}
    for path in sorted(paths, key=os.path.islink):
        stat = os.stat(path)
        if not S_ISREG(stat.st_mode):
            left_out["no plain file"].append(path)
        elif stat.st_ino and first_name.setdefault((stat.st_dev, stat.st_ino), path) != path:
            left_out["a second way to the same files"].append(path)
        else:
            files.append(File(path, stat.st_size, str(stat.st_mtime_ns)))
    return files


def _with_indexes(files: list[File], source: Source) -> list[File]:
    """Megatron's `.idx` is a part of the `.bin` beside it."""
    paths = {file.path for file in files}

    def with_index(file: File) -> File:
        index = f"{file.path.removesuffix('.bin')}.idx"
        if file.suffix == ".bin" and not source.format and (index in paths or as_path(index).exists()):
            return file._replace(known_format="megatron")
        return file

    return [
        with_index(file) for file in files if not (file.suffix == ".idx" and f"{file.path[:-4]}.bin" in paths)
    ]


def _without_strays(files: list[File], left_out: LeftOut, select: Select | None, key: str) -> list[File]:
    def without(reason: str, is_stray: Callable[[File], object]) -> list[File]:
        strays = dict.fromkeys(file.path for file in files if is_stray(file))
        if len(strays) == len(files):  # Then they are what was asked for.
            return files
        left_out[reason] += strays
        return [file for file in files if file.path not in strays]

    for reason, pattern in _NEVER_DATA.items():
        files = without(
            reason, lambda file, p=pattern: re.fullmatch(p, os.path.basename(file.path), re.IGNORECASE)
        )
    files = without("not in the state.json beside it", _is_stale(files))
    is_shard = _is_shard if select else _shards_among(files)
    has_shards = any(is_shard(file) and not is_about_the_data(file) for file in files)
    files = without("not data", lambda file: is_about_the_data(file) and (has_shards or is_shard(file)))
    if select:
        chosen = set(select(files))
        return without("not what the task reads", lambda file: file not in chosen)
    if not has_shards:
        return files
    prose = () if any(file.known_format for file in files) else _PROSE
    shards = without(
        reason := "of no known format", lambda file: not is_shard(file) and file.suffix not in prose
    )
    if len(strays := left_out[reason]) > max(len(shards), _MOST_STRAYS):
        raise InputError(
            f"{key}: beside {shards[0].path} lie {len(strays):,} files of no known format, such as {strays[0]}. "
            "To read every file as a document, set the source's `format` to text; for the records alone, use a glob."
        )
    return shards


def is_about_the_data(file: File) -> bool:
    return bool(_BESIDE_SHARDS.fullmatch(os.path.basename(file.path)))


def _is_stale(files: list[File]) -> Callable[[File], bool]:
    """`datasets` saves over a folder, and leaves the shards of the last save that it has no use for."""
    current = {}
    for state in (file for file in files if file.path.endswith("/state.json")):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError), open_file(state.path) as stream:
            current[os.path.dirname(state.path)] = {
                each["filename"] for each in json.load(stream)["_data_files"]
            }

    def is_stale(file: File) -> bool:
        folder, name = os.path.split(file.path)
        return file.suffix == ".arrow" and name not in current.get(folder, {name})

    return is_stale


def _shards_among(files: list[File]) -> Callable[[File], bool]:
    """Where no name tells, the largest file without a suffix speaks for those like it."""
    bare = [file for file in files if not file.suffix and file.size and not is_about_the_data(file)]
    if bare and len(bare) < len(files) and not any(map(_is_shard, files)):
        with opened(max(bare, key=lambda file: file.size)) as content:
            if content.file.format != "text":
                return lambda file: not file.suffix
    return _is_shard


def _is_shard(file: File) -> bool:
    """By its name."""
    stated = file.known_format
    if stated == "text" or (
        stated and stated not in TOKEN_FORMATS and file._replace(known_format=None).format == "text"
    ):
        return False
    if stated in TOKEN_FORMATS and file.suffix != ".npy":
        return file.suffix in (".bin", ".dat", ".tokens", ".ds")
    return file.format != "text" or bool(
        re.fullmatch(r"part-(\w-)?\d+[-\w]*(\.\w+)?", os.path.basename(file.path))
    )


def _splits(files: list[File], root: str) -> set[str]:
    return {
        split
        for file in files
        if _is_shard(file)
        for split in _SPLIT.findall(file.path.removeprefix(root))[:1]
    }


def _refuse_several_splits(files: list[File], key: str, path: str) -> None:
    """Where a library has laid them out, so that the names are no accident."""
    saved = any(os.path.basename(file.path) == "dataset_dict.json" for file in files)
    if saved or (path.startswith("hf://") and len(_splits(files, _root(path))) > 1):
        example = "train" if saved else "**/train*"
        raise InputError(f"{key}: {path} holds a data set's splits. Name one, as in {_root(path)}/{example}.")


def _doubts(files: list[File], root: str) -> Iterator[str]:
    if len(splits := _splits(files, root)) > 1 and "train" in splits:
        yield f"By their names the files are several splits ({', '.join(sorted(splits))}), and all are read."
    usual = Counter[str]()
    for file in files:
        usual[file.suffix] += 1 + file.size
    ((suffix, _),) = usual.most_common(1)
    if 0 < len(odd := [file.path for file in files if file.suffix != suffix]) <= _MOST_NAMED:
        yield f"Read too, though unlike the other files: {named(odd, root)}."


def _notes(left_out: LeftOut, root: str) -> list[str]:
    return [
        f"Left out ({reason}): {named([*dict.fromkeys(paths)], root)}."
        for reason, paths in left_out.items()
        if paths and reason != _CACHE
    ]
