"""The few file operations that differ between a local disk and a bucket."""

import json
import os
import tempfile
from collections.abc import Iterable
from typing import Any

from .errors import InputError
from .paths import Path, file_system, is_remote

# TensorStore's errors that say nothing about what is stored, which may be read at the next try.
PASSING_ERRORS = "UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED"
_CONCURRENT_REQUESTS = 384  # A batch's rows are read at once.


def fresh(path: Path) -> Path:
    """The same path, as it is now: gcsfs keeps listings for ever, while others write behind its back."""
    if is_remote(path):
        file_system(path).invalidate_cache()
    return path


def kvstore_spec(folder: Path) -> dict[str, Any]:
    """The folder, as TensorStore names it."""
    if not is_remote(folder):
        return {"driver": "file", "path": f"{folder}/"}
    scheme, _, bucket, path = f"{folder}/".split("/", 3)
    if scheme == "hf:":
        raise InputError(
            f"{folder}: hf:// is read-only. Set data.cache to a folder on a disk, gs:// or s3://."
        )
    if scheme == "s3:":
        from . import s3_kvstore

        spec, context = s3_kvstore.spec(bucket, path), s3_kvstore.resources()
    else:
        spec, context = {"driver": "gcs", "bucket": bucket, "path": path}, {}
    concurrency = {f"{spec['driver']}_request_concurrency": {"limit": _CONCURRENT_REQUESTS}}
    return spec | {"context": context | concurrency}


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
            file_system(path).put_file(file.name, os.fspath(path))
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
        file_system(path).pipe_file(os.fspath(path), content, mode="create")
        return
    with open(path, "xb") as file:
        file.write(content)
