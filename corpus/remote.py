"""Lists and opens a source's files where they are not on a disk: in a bucket, or on the Hugging Face Hub."""

import contextlib
import functools
import io
import os
import re
from collections.abc import Iterator
from typing import IO, Any
from urllib.parse import unquote

from ..common.errors import InputError, reason_of
from ..common.paths import HUB_DATASET, as_path, file_system, is_remote

type Listing = dict[str, dict[str, Any]]

_LEAST_AHEAD, _MOST_AHEAD = 1 << 20, 32 << 20


def pinned(path: str) -> str:
    """An `hf://` path with the commit that its revision stands for now. Any other path is left as it is."""
    if not (parts := HUB_DATASET.fullmatch(path)) or re.fullmatch("[0-9a-f]{40}", parts["revision"] or ""):
        return path
    from huggingface_hub import HfApi, constants

    revision = parts["revision"] and unquote(parts["revision"])
    with _explaining(path):
        info = HfApi().dataset_info(
            parts["repo"], revision=revision, expand=["sha"], timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
    return f"hf://datasets/{parts['repo']}@{info.sha}{parts['inside'] or ''}"


def unpinned(path: str) -> str:
    parts = HUB_DATASET.fullmatch(path)
    return f"hf://datasets/{parts['repo']}{parts['inside'] or ''}" if parts else path


def match_remote(pattern: str) -> list[tuple[str, int, str]]:
    """Each file's path, its size, and a text that changes whenever its content does. A folder gives all in it."""
    pattern = str(as_path(pattern))
    hub = HUB_DATASET.fullmatch(pattern)
    with _explaining(pattern):
        store, (scheme, exact) = _store(pattern), pinned(pattern).split("://", 1)
        if hub:
            store.resolve_path(exact)  # A missing data set must not pass for a missing folder.
        found = _match(store, exact)
    # Paths keep the revision as the pattern spells it.
    top = pattern.removesuffix(hub["inside"] or "") if hub else f"{scheme}://{exact.split('/')[0]}"
    return [
        (f"{top}/{name.split('/', 3 if hub else 1)[-1]}", int(info["size"]), _version(info))
        for name, info in sorted(found.items())
    ]


def open_file(path: str) -> IO[bytes]:
    """Seekable, wherever the file is."""
    if not is_remote(path):
        return open(as_path(path), "rb")
    with _explaining(path):
        return io.BufferedReader(_ReadAhead(path, _store(path).open(pinned(path), "rb", cache_type="none")))


def _match(store: Any, pattern: str) -> Listing:
    """In one or two listings. fsspec's glob makes one for each folder, and takes every `[` for a wildcard."""
    from fsspec.utils import glob_translate

    if not (wildcard := re.search(r"[*?[]", pattern)):
        return _files(store.find(pattern, detail=True))
    folder = pattern[: wildcard.start()].rpartition("/")[0]
    if not folder:
        raise InputError(f"{pattern}: a bucket's name takes no wildcard. List each bucket as a source.")
    # Within a name `**` is `*`, as on a disk.
    glob = "/".join(part if part == "**" else re.sub(r"\*+", "*", part) for part in pattern.split("/"))
    globs = re.compile("|".join(map(glob_translate, (glob, f"{glob}/**"))))

    def among(listing: Listing) -> Listing:
        literal = {name: info for name, info in listing.items() if f"{name}/".startswith(f"{pattern}/")}
        return literal or {name: info for name, info in listing.items() if globs.match(name)}

    if "/" not in (rest := pattern[len(folder) + 1 :]) and "**" not in rest:
        # The folder's own entries may do, and what lies below them may be millions.
        try:
            entries = among({info["name"]: info for info in store.ls(folder, detail=True)})
        except FileNotFoundError:
            return {}
        if all(info["type"] == "file" for info in entries.values()):
            return _files(entries)
    return among(_files(store.find(folder, detail=True)))


def _files(listing: Listing) -> Listing:
    """A console stores a folder as an empty object whose name ends in a slash."""
    return {name: info for name, info in listing.items() if info["type"] == "file" and not name.endswith("/")}


def _version(info: dict[str, Any]) -> str:
    return str(info.get("blob_id") or info.get("ETag") or info.get("generation") or info.get("mtime"))


def _store(path: str) -> Any:
    if path.startswith("hf://"):
        return _hub(os.getpid())
    if path.startswith("gs://"):
        import fsspec

        return fsspec.filesystem("gcs", use_listings_cache=False)
    return file_system(path)


@functools.cache
def _hub(_: int) -> Any:
    """One for each process. It is only asked about commits, so what it remembers stays true."""
    from huggingface_hub import HfFileSystem

    # With more workers it lists each folder in a request of its own, and the Hub limits requests.
    return HfFileSystem(max_workers=1, skip_instance_cache=True)


class _ReadAhead(io.RawIOBase):
    """Fetches more at a time while reads follow each other, and little after a jump, as Parquet makes many."""

    def __init__(self, path: str, file: IO[bytes]) -> None:
        self.name, self._file, self._size = path, file, file.seek(0, os.SEEK_END)
        self._position = self._start = self._ahead = 0
        self._block = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(f"cannot seek to before the start of {self.name}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= (offset := self._position - self._start) < len(self._block):
            growing = self._ahead and offset == len(self._block)
            self._ahead = min(4 * self._ahead, _MOST_AHEAD) if growing else _LEAST_AHEAD
            with _explaining(self.name):
                self._file.seek(self._position)
                self._block = memoryview(self._file.read(max(len(buffer), self._ahead)))
            self._start, offset = self._position, 0
        part = self._block[offset : offset + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def close(self) -> None:
        self._block = memoryview(b"")
        self._file.close()
        super().close()


@contextlib.contextmanager
def _explaining(path: str) -> Iterator[None]:
    """Lets out only OSError and InputError."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The errors of the HTTP clients share no narrower base.
        if path.startswith("hf://"):
            _hub.cache_clear()  # It would remember a refusal after the user has logged in.
            raise _from_the_hub(path, error) from None
        if isinstance(error, OSError):
            raise
        raise OSError(reason_of(error)) from None


def _from_the_hub(path: str, error: Exception) -> Exception:
    from huggingface_hub import errors

    match error.__cause__ if type(error) is FileNotFoundError else error:
        case errors.GatedRepoError():
            problem = "the data set is gated. Accept its terms on its page, and set HF_TOKEN"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            problem = "there is no such data set. Check OWNER/NAME, or set HF_TOKEN if it is private"
        case errors.RevisionNotFoundError():
            problem = "the data set has no such revision. Name a branch, a tag or a commit after the @"
        case errors.OfflineModeIsEnabled():
            problem = "HF_HUB_OFFLINE is set. Unset it, or name a local copy of the files"
        case errors.EntryNotFoundError() | None:
            return FileNotFoundError(f"the data set has no file {path}")
        case errors.HfHubHTTPError(response=response) if response.status_code in (401, 403):
            problem = "the Hub refused the request. Check that HF_TOKEN is valid, and may read the data set"
        case _:  # No InputError, as a restart may get through.
            return ConnectionError(
                f"the Hub cannot be reached ({reason_of(error)}). Check the network, or name a local copy of the files"
            )
    return InputError(f"{path}: {problem}.")
