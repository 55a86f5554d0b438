"""What a run folder holds, and which of its checkpoints count."""

import contextlib
import importlib.metadata
import json
import os
import platform
import re
import uuid
import zlib
from itertools import islice
from typing import Any

from ..common.errors import InputError, reason_of
from ..common.paths import Path, as_path, is_remote
from ..common.run_files import CONFIG, LAUNCH, OF_A_RUN, VERSIONS, is_run_folder
from ..common.storage import children, fresh, make_folder, size_of, write_atomically, write_json
from ..configs.loading import read_tree, stored_config
from ..configs.schema import RunConfig
from .lines import Row, parse_row, raw_lines, read_rows

FORMAT = 1
MARKER = "meshrun.json"
ORBAX_MARKER = "commit_success.txt"
FROZEN = "frozen"  # In place of a step: the weights that a run never changes, stored once.
_IN_A_CHECKPOINT = re.compile(
    r"\.?(meshrun\.json|commit_success\.txt|_[A-Z_]*METADATA|_sharding|_strings\.json|array_metadatas|d|manifest\.ocdbt"
    r"|ocdbt\.process_\d+)(\.draft|\.__lock)?"
)
_LIBRARIES = (
    "meshrun",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "tensorstore",
    "grain",
    "numpy",
)


class Damaged(InputError):
    """A checkpoint is not as it was saved."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is damaged: {cause}. Restore it from a copy, or use an older checkpoint.")
        self.cause = cause


class TakenOver(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"another job has taken over {path}.")


class RunFolder:
    """A run's folder, local or in a bucket. It need not exist yet.

    A checkpoint counts only while it holds the marker, which is written last and deleted first.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._point_at(as_path(path))
        self._former_paths: list[Path] = []
        self.taken_over = False
        """Set by a `RunLock` that has lost or released the folder. Nothing may be written or deleted from then on."""
        if fresh(self._versions_path).exists():
            found = _read_json(self._versions_path).get("format", FORMAT)
            if found != FORMAT:
                raise InputError(
                    f"{self.path} has format {found}, but this meshrun reads {FORMAT}. Upgrade meshrun."
                )

    def follow(self, path: str | os.PathLike[str]) -> None:
        """For when someone has moved the folder under a running job."""
        if as_path(path) != self.path:
            self._former_paths.append(self.path)
            self._point_at(as_path(path))

    def _point_at(self, path: Path) -> None:
        self.path = path
        self.config_path = path / CONFIG
        self.metrics_path = path / "metrics.jsonl"
        self.events_path = path / "events.jsonl"
        self.rollouts_path = path / "rollouts.jsonl"
        self.launch_path = path / LAUNCH
        self.goodput_path = path / "goodput.json"
        self.claims_path = path / "claims"
        self.faults_path = path / "faults"
        self.profiles_path = path / "profiles"
        self._versions_path = path / VERSIONS
        self._checkpoints = path / "checkpoints"

    def holds_run(self) -> bool:
        return fresh(self.config_path).exists()

    def require_run(self) -> None:
        if not self.holds_run():
            raise InputError(
                f"{self.path} holds no run (no config.yaml). Name the folder that run.dir named."
            )

    def require_ours(self) -> None:
        if self.taken_over:
            raise TakenOver(self.path)

    def config(self) -> RunConfig:
        return stored_config(read_tree(self.config_path, to_run=False))

    def check_not_foreign(self) -> None:
        if clash := self._someone_elses():
            raise InputError(
                f"run.dir: {self.path} holds {clash}, which meshrun did not write and would overwrite. "
                "Set run.dir to a new folder, such as runs/first."
            )

    def check_writable(self) -> None:
        probe = self.path / f".probe-{uuid.uuid4().hex}"  # Every host may be asking at once.
        try:
            make_folder(self.path)
            write_atomically(probe, [b"\n"])  # A full disk still takes an empty file.
            probe.unlink()
        except Exception as error:  # The errors of gcsfs and google-auth share no narrower base.
            reason = reason_of(error)
            if is_remote(self.path) and isinstance(error, FileNotFoundError):
                reason = "no such bucket"
            raise InputError(
                f"run.dir: cannot write to {self.path} ({reason}). Set run.dir to a writable folder with room."
            ) from error

    def _someone_elses(self) -> str | None:
        with contextlib.suppress(Exception):  # Whoever cannot list the folder cannot write to it either.
            if is_run_folder(self.path) or self.checkpoint_steps():
                return None
            names = {path.name for path in children(self.path)}
            if not all("event" in (parse_row(line) or ()) for line in islice(raw_lines(self.events_path), 1)):
                return self.events_path.name
            # A launcher's journal leaves an empty one.
            if self.metrics_path.name in names and not size_of(self.metrics_path):
                names.remove(self.metrics_path.name)
            for claim in children(self.claims_path):
                if claim.name.isdecimal() and (
                    claim.is_dir() or not b'{"host"'.startswith(claim.read_bytes()[:7])
                ):
                    return self.claims_path.name
            return next((name for name in OF_A_RUN if name in names), None)
        return None

    def write_versions(self) -> None:
        """Before anything else, as this is what marks the folder as meshrun's."""
        self.require_ours()
        versions = {"format": FORMAT, "python": platform.python_version()}
        for library in _LIBRARIES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[library] = importlib.metadata.version(library)
        make_folder(self.path)
        write_json(self._versions_path, versions)

    def write_config(self, yaml_text: str) -> None:
        self.write_versions()
        write_atomically(self.config_path, [yaml_text.encode()])

    def metrics(self) -> list[Row]:
        return read_rows(self.metrics_path)

    def events(self) -> list[Row]:
        return read_rows(self.events_path)

    def checkpoint_path(self, step: int | str) -> Path:
        return self.path / FROZEN if step == FROZEN else self._checkpoints / str(step)

    def checkpoint_steps(self) -> list[int]:
        return sorted(
            step
            for child in children(self._checkpoints)
            if (step := _step(child)) is not None and (child / MARKER).exists()
        )

    def standing_saves(self, kind: str = "save") -> list[Row]:
        """The events of that kind which no later start or rollback has gone back behind, oldest first."""
        saves: list[Row] = []
        for event in self.events():
            if event["event"] == kind:
                saves.append(event)
            elif event["event"] in ("start", "rollback"):
                saves = [save for save in saves if save["step"] <= event["step"]]
        return saves

    def commit_checkpoint(self, step: int | str, record: dict[str, Any]) -> None:
        """Makes a checkpoint count. Call it once Orbax has finished on every host."""
        self.require_ours()
        write_json(self.checkpoint_path(step) / MARKER, record | {"seal": _seal(record)})

    def checkpoint_record(self, step: int | str) -> dict[str, Any]:
        try:
            record = _read_json(self.checkpoint_path(step) / MARKER)
        except (InputError, FileNotFoundError):
            raise Damaged(self.checkpoint_path(step), f"{MARKER} is missing or broken") from None
        if record.pop("seal", None) != _seal(record):
            raise Damaged(self.checkpoint_path(step), f"{MARKER} fails its checksum")
        return record

    def delete_checkpoint(self, step: int | str) -> None:
        self.require_ours()
        if not os.path.islink(self.checkpoint_path(step)):
            fresh(self.checkpoint_path(step) / MARKER).unlink(missing_ok=True)
        _delete_our_files(self.checkpoint_path(step))

    def discard_checkpoint(self, step: int) -> None:
        """What a failed save has written, also where that has brought a moved or deleted folder back."""
        self.delete_checkpoint(step)
        for path in (self.path, *self._former_paths):
            if not is_remote(path) and not (path / VERSIONS).exists():
                _delete_our_files(path / "checkpoints" / str(step))
                for folder in (path / "checkpoints", path):
                    with contextlib.suppress(OSError):
                        os.rmdir(folder)

    def set_checkpoint_aside(self, step: int, label: str) -> Path | None:
        """Moves it to `STEP.LABEL-SUFFIX`, out of the next save's way. None if nothing is left of it."""
        self.require_ours()
        if not fresh(self.checkpoint_path(step)).exists():
            return None
        aside = self._checkpoints / f"{step}.{label}-{uuid.uuid4().hex[:6]}"
        self.checkpoint_path(step).rename(aside)
        return aside

    def clear_unfinished_checkpoints(self) -> list[Path]:
        """Deletes what interrupted saves and deletions left behind. No save may be in flight.

        If no checkpoint counts, one that lacks only its marker may be the only copy of the weights. Such are
        set aside instead, and returned.
        """
        self.require_ours()
        committed, set_aside = self.checkpoint_steps(), []
        for child in children(self._checkpoints):
            if (step := _step(child)) is None or step in committed:
                continue
            if not committed and (child / ORBAX_MARKER).exists():
                set_aside.append(self.set_checkpoint_aside(step, "unmarked"))
            else:
                _delete_our_files(child)
        return set_aside


def find_checkpoint(text: str | os.PathLike[str]) -> tuple[RunFolder, int]:
    """The run and step that `RUN/checkpoints/STEP` names; for `RUN`, its newest checkpoint."""
    path = as_path(text)
    step = _step(path) if path.parent.name == "checkpoints" else None
    folder = RunFolder(path if step is None else path.parent.parent)
    if not folder.holds_run():
        raise InputError(f"{folder.path} holds no run (no config.yaml). Name RUN or RUN/checkpoints/STEP.")
    steps = folder.checkpoint_steps()
    if not steps:
        raise InputError(f"{folder.path} has no checkpoint yet. Train until it has saved one.")
    if step is not None and step not in steps:
        kept = ", ".join(map(str, steps))
        raise InputError(f"{folder.path} has no checkpoint of step {step}. Choose a kept step: {kept}.")
    return folder, steps[-1] if step is None else step


def _delete_our_files(checkpoint: Path) -> None:
    """Notes or exports that a user has put beside them stay, and with them the folder."""
    if os.path.islink(checkpoint):  # What it leads to is another run's.
        os.unlink(checkpoint)
    for path in children(checkpoint):
        if _IN_A_CHECKPOINT.fullmatch(path.name) and path.is_dir() and not os.path.islink(path):
            path.rmtree()
        elif _IN_A_CHECKPOINT.fullmatch(path.name):
            path.unlink(missing_ok=True)
    if not children(checkpoint) and checkpoint.is_dir():
        checkpoint.rmtree(missing_ok=True)


def _step(path: Path) -> int | None:
    # A name such as `007` is the user's own: `checkpoint_path` would never lead back to it.
    return int(path.name) if path.name.isdecimal() and path.name == str(int(path.name)) else None


def _seal(record: dict[str, Any]) -> int:
    """The same in every format, so that damage is never taken for a newer meshrun's work."""
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def _read_json(path: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(fresh(path).read_bytes()), dict):
            return value
    raise InputError(f"{path} is damaged: it holds no JSON object. Restore it from a copy, or delete it.")
