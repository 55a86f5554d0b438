"""The few file operations that differ between a local disk and `gs://`."""

import os
from collections.abc import Iterable

from etils.epath.backend import fsspec_backend

from ..configs.paths import Path, is_remote


def fresh(path: Path) -> Path:
    """The same path, as it is now: gcsfs keeps listings for ever, while others write behind its back."""
    if is_remote(path):
        fsspec_backend.fs(path).invalidate_cache()
    return path


def children(folder: Path) -> list[Path]:
    try:
        names = {child.name for child in fresh(folder).iterdir() if child != folder}
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [folder / name for name in sorted(names)]


def make_folder(folder: Path) -> None:
    if not is_remote(folder):  # A bucket needs no folders, and gcsfs would create a misspelt bucket.
        folder.mkdir(parents=True, exist_ok=True)


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Readers see the old file or the whole new one. `chunks` may be read lazily from the old one."""
    # A bucket needs the draft too: gcsfs publishes a half-written object when an exception closes it.
    draft = path.parent / f".{path.name}.draft"
    with draft.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)  # pyright: ignore[reportArgumentType]
        if not is_remote(path):
            file.flush()
            os.fsync(file.fileno())
    fresh(draft).replace(path)
