"""How fast the processes, all at once, write and read the run folder and read the data."""

import contextlib
import os
import socket
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

import numpy as np

from ...common.paths import Path, as_path, file_system, is_remote
from ...common.storage import children, fresh, make_folder, write_atomically
from ...configs import RunConfig
from ...configs.data import SYNTHETIC, DataConfig
from ...corpus.listing import find_files
from ...corpus.remote import open_file
from ...runtime import hosts

_BYTES = 64 << 20
_MOST_FILES = 32


@dataclass
class Storage:
    process: int
    host: str
    write_mb_per_s: float | None = None
    read_mb_per_s: float | None = None
    data_mb_per_s: float | None = None
    errors: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def attempting(self, what: str) -> Iterator[None]:
        """A process that fails carries on, or the others would wait for it."""
        try:
            yield
        except Exception as error:  # Cloud clients raise types of their own.
            self.errors.append(f"{self.host} cannot {what}: {error}")


def survey(config: RunConfig) -> list[Storage]:
    mine = Storage(hosts.number(), socket.gethostname())
    _probe(as_path(config.run.dir), mine)
    with mine.attempting("read the data"):
        mine.data_mb_per_s = _read_data(config.data)
    return [Storage(**theirs) for theirs in hosts.gather(asdict(mine))]


def warnings(config: RunConfig) -> list[str]:
    """Every process calls this, and the first asks the bucket."""
    return hosts.gather(list(_soft_delete(as_path(config.run.dir))) if hosts.is_leader() else [])[0]


def _soft_delete(folder: Path) -> Iterator[str]:
    if not str(folder).startswith("gs://"):
        return
    bucket = f"gs://{str(folder).split('/')[2]}"
    try:
        policy = file_system(bucket).info(bucket).get("softDeletePolicy", {})
    except Exception:  # A run needs no right to read its bucket's settings.
        return
    if seconds := int(policy.get("retentionDurationSeconds", 0)):
        yield (
            f"{bucket} has soft delete, so each checkpoint that the run deletes is billed for {seconds / 86_400:g} "
            f"more days. To turn it off: gcloud storage buckets update {bucket} --clear-soft-delete"
        )


def _probe(folder: Path, mine: Storage) -> None:
    absent = [] if is_remote(folder) else [p for p in (folder, *folder.parents) if not os.path.lexists(p)]
    names = hosts.gather(f".doctor-{uuid.uuid4().hex}")  # So all have looked before any makes the folder.
    # Reading another's file proves that the folder is shared, and keeps this host's cache out of the figure.
    other = (mine.process + max(len(names) // 2, 1)) % len(names)
    try:
        with mine.attempting(f"write in run.dir, {folder}"):
            make_folder(folder)
            content, began = _content(mine.process), time.perf_counter()
            write_atomically(folder / names[mine.process], [content])
            mine.write_mb_per_s = _rate(len(content), began)
        if all(hosts.gather(not mine.errors)):
            with mine.attempting(f"read what process {other} wrote in run.dir, which all hosts must share"):
                began = time.perf_counter()
                content = _read(fresh(folder / names[other]), _BYTES)
                mine.read_mb_per_s = _rate(len(content), began)
                if content != _content(other):
                    raise OSError("the bytes have changed")
        hosts.barrier("probes read")
    finally:
        with contextlib.suppress(Exception):
            for path in children(folder):
                if names[mine.process] in path.name:  # A full disk leaves a draft.
                    path.unlink()
    hosts.barrier("probes removed")
    for made in absent:
        with contextlib.suppress(OSError):
            os.rmdir(made)


def _read_data(data: DataConfig) -> float | None:
    sources = [source for source in data.train_sources if source.path != SYNTHETIC and not source.is_plugin]
    files = [file for source in sources for file in find_files(source, "data.train").files]
    done, began = 0, time.perf_counter()
    for i in range(min(len(files), _MOST_FILES)):
        if done < _BYTES:
            done += len(_read(as_path(files[(hosts.number() + i) % len(files)].path), _BYTES - done))
    return _rate(done, began) if files else None


def _read(path: Path, most: int) -> bytes:
    with open_file(str(path)) as file:
        if not is_remote(path) and hasattr(os, "posix_fadvise"):  # Or this would time the page cache.
            os.posix_fadvise(file.fileno(), 0, most, os.POSIX_FADV_DONTNEED)
        return file.read(most)


def _content(process: int) -> bytes:
    """Random, so that no file system compresses it."""
    return np.random.default_rng(process).bytes(_BYTES)


def _rate(size: int, began: float) -> float:
    return size / (time.perf_counter() - began) / 1e6
