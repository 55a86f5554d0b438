"""The code of a launch, frozen once, so that every host and every restart runs the same.

start.sh           `bash start.sh ARGUMENTS...` runs `meshrun ARGUMENTS...` from the snapshot
setup.sh           the site's commands
requirements.txt   the versions that an interpreter must have
config.yaml        the config before overrides; an argument names it as `@snapshot`
paths.json         for a sweep: the overrides that make each run's relative paths absolute
code/              meshrun, and the user's own modules and benchmark tasks
"""

import functools
import gzip
import hashlib
import importlib.metadata
import io
import os
import shlex
import sys
import tarfile
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement

from ..common.errors import InputError
from ..common.paths import user_cache
from .site import Site
from .sources import choose_files

SNAPSHOT_CONFIG = "@snapshot"
SWEEP_PATHS = "paths.json"
MAX_BYTES = 64 * 2**20
PACKAGES = (
    *("common", "configs", "corpus", "planner", "journal", "launch", "runtime"),
    *("sharding", "models", "checkpointing", "inference", "trainer", "diagnostics", "cli"),
)
# Without its plug-in JAX would match, and then train on the host's CPU.
_PLUGINS = {"tpu": "libtpu", "cuda": "jax-cuda12-plugin", "rocm": "jax-rocm7-plugin"}
TESTED_LIBTPU = "0.0.53.3"


@dataclass(frozen=True)
class Snapshot:
    files: Mapping[str, bytes] = field(repr=False)
    warnings: Sequence[str] = ()
    """Of what was left out."""

    @functools.cached_property
    def archive(self) -> bytes:
        """A .tar.gz that depends on the content alone."""
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as tar:
            for name, content in sorted(self.files.items()):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        return gzip.compress(buffer.getvalue(), mtime=0)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.archive).hexdigest()[:12]

    def cache_archive(self) -> Path:
        """Writes the archive into the user's cache, for a script to send."""
        folder = Path(user_cache(), "snapshots")
        folder.mkdir(parents=True, exist_ok=True)
        # A simultaneous launch may be reading the archive, or writing it.
        draft = folder / f".{uuid.uuid4().hex}"
        draft.write_bytes(self.archive)
        return draft.replace(folder / f"{self.digest}.tar.gz")

    def unpack(self, parent: str | os.PathLike[str]) -> Path:
        """Into `parent/DIGEST`, whole or not at all."""
        folder = Path(parent, self.digest)
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with (
                tempfile.TemporaryDirectory(dir=parent) as draft,
                tarfile.open(fileobj=io.BytesIO(self.archive)) as tar,
            ):
                tar.extractall(f"{draft}/all", filter="data")
                try:
                    os.rename(f"{draft}/all", folder)
                except OSError:
                    if not folder.exists():  # Or a simultaneous launch has just put the same there.
                        raise
        return folder


def take_snapshot(
    config_yaml: str,
    site: Site,
    extras: Sequence[str] = (),
    modules: Iterable[str] = (),
    folders: Sequence[str] = (),
) -> Snapshot:
    """`modules` and `folders` are the user's own that the config names."""
    ours = {package: Path(find_spec(f"meshrun.{package}").origin).parent for package in PACKAGES}  # type: ignore
    chosen, warnings = choose_files(ours, site.include, modules, folders)
    files, size = {"code/meshrun/__init__.py": b""}, 0  # A namespace would merge with the host's own meshrun.
    for name, path in chosen.items():
        if (size := size + path.stat().st_size) > MAX_BYTES:
            raise InputError(
                f"The code to ship passes {MAX_BYTES // 2**20} MiB at {path}. "
                "Keep data out of packages and of the site's `include`."
            )
        files[f"code/{name}"] = path.read_bytes()

    extras = [*site.extras, *extras]
    requirements = "".join(f"{line}\n" for line in _requirements(extras)).encode()
    constraint = _libtpu() if "tpu" in extras else ""
    settings = {
        "meshrun_site_python": site.python or "",
        "meshrun_launching_python": sys.executable,
        "meshrun_python_version": "{}.{}".format(*sys.version_info),
        "meshrun_constraint": constraint,
        "meshrun_environment": hashlib.sha256(requirements + constraint.encode()).hexdigest()[:12],
    }
    setup = [*(f"{name}={shlex.quote(value)}" for name, value in settings.items()), *site.setup]
    files |= {name: files[f"code/meshrun/launch/{name}"] for name in ("start.sh", "matches.py")}
    files |= {
        "setup.sh": "\n".join([*setup, ""]).encode(),
        "requirements.txt": requirements,
        "config.yaml": config_yaml.encode(),
    }
    files |= {f"code/meshrun-{importlib.metadata.version('meshrun')}.dist-info/METADATA": _metadata()}
    return Snapshot(files, warnings)


def _metadata() -> bytes:
    """So that a run records meshrun's version on hosts where it isn't installed."""
    return (
        f"Metadata-Version: 2.1\nName: meshrun\nVersion: {importlib.metadata.version('meshrun')}\n".encode()
    )


def _requirements(extras: Sequence[str]) -> Iterator[str]:
    """meshrun's dependencies at the versions that are here."""
    declared = importlib.metadata.metadata("meshrun").get_all("Provides-Extra", [])
    if unknown := set(extras) - set(declared):
        raise InputError(
            f"meshrun has no extra `{unknown.pop()}`. The site's `extras` may list {', '.join(declared)}."
        )
    for requirement in map(Requirement, importlib.metadata.requires("meshrun") or []):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
            name = requirement.name + (
                f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
            )
            here = _version_here(requirement.name)
            yield f"{name}=={here}" if here else f"{name}{requirement.specifier}"
    yield from (_PLUGINS[extra] for extra in dict.fromkeys(extras) if extra in _PLUGINS)


def _libtpu() -> str:
    """JAX leaves its last number open, so a host that replaces another would install a newer compiler."""
    allowed = [
        each.specifier
        for each in map(Requirement, importlib.metadata.requires("jax") or [])
        if each.name == "libtpu"
    ]
    versions = filter(None, [_version_here("libtpu"), TESTED_LIBTPU])
    return next((f"libtpu=={each}" for each in versions if all(each in bounds for bounds in allowed)), "")


def _version_here(name: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=name)), None)
