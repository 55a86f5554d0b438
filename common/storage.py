"""The few file operations that differ between a local disk and `gs://`."""

import json
import os
import tempfile
from collections.abc import Iterable
from typing import Any

from etils.epath.backend import fsspec_backend

from .paths import Path, is_remote


def fresh(path: Path) -> Path:
    """The same path, as it is now: gcsfs keeps listings for ever, while others write behind its back."""
    if is_remote(path):
        fsspec_backend.fs(path).invalidate_cache()
    return path


def kvstore_spec(folder: Path) -> str | dict[str, Any]:
    """The folder, as TensorStore names it."""
    return f"{folder}/" if is_remote(folder) else {"driver": "file", "path": f"{folder}/"}


def children(folder: Path) -> list[Path]:
    try:
        # A bucket may list the placeholder object of the folder itself.
        return sorted(set(fresh(folder).iterdir()) - {folder})
    except (FileNotFoundError, NotADirectoryError):
        return []


def size_of(file: Path) -> int:
    # etils looks up the owner's name, and fails for the nameless owners of a container's volumes.
    return file.stat().length if is_remote(file) else os.path.getsize(file)


def make_folder(folder: Path) -> None:
    if not is_remote(folder):  # A bucket needs no folders, and gcsfs would create a misspelt bucket.
        folder.mkdir(parents=True, exist_ok=True)


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Readers see the old file or the whole new one. `chunks` may be read lazily from the old one."""
    if is_remote(path):
        # Not `path.open("wb")`, which publishes half an object when an exception closes it, and whose
        # failed uploads crash early Python 3.12's garbage collector (python/cpython#111049).
        with tempfile.NamedTemporaryFile() as file:
            file.writelines(chunks)
            file.flush()
            fsspec_backend.fs(path).put_file(file.name, os.fspath(path))
        return
    draft = path.parent / f".{path.name}.draft"
    try:
        draft.unlink(missing_ok=True)
        with open(draft, "xb") as file:  # Which follows no link that the folder's last owner has left.
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, [json.dumps(value, indent=2).encode() + b"\n"])


def create_exclusively(path: Path, content: bytes) -> None:
    """Raises FileExistsError for all but one of those who try at once."""
    if is_remote(path):
        fsspec_backend.fs(path).pipe_file(os.fspath(path), content, mode="create")
        return
    with open(path, "xb") as file:
        file.write(content)
