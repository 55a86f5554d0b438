"""`launch.json`: how to find a run's latest job again.

Anyone may have written it. One for which this user has no receipt is foreign, and is acted on only where that can
do no harm, or with `--trust`.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, Field, ValidationError

from ..common.errors import InputError, reason_of
from ..common.paths import Path, is_remote, same_folder, user_cache
from ..common.storage import fresh, make_folder, write_atomically
from ..configs.messages import first_problem
from ..configs.section import Section
from ..journal import RunFolder
from . import LAUNCHERS, launcher_class
from .launcher import Command, Handle, Launcher, Progress
from .receipts import has_receipt, keep_receipt

FORMAT = 1


class _Record(Section):
    model_config = ConfigDict(extra="ignore")

    launcher: str
    settings: dict[str, Any]
    handle: dict[str, Any]
    time: float
    path: str | None = Field(None, pattern=r"^[^\x00]*$")


@dataclass(frozen=True)
class Launch:
    kind: str
    launcher: Launcher
    handle: Handle
    time: float
    foreign: Path | None = None
    """The record, if it is not known to be this user's."""
    trusted: bool = False
    """Whether the user has vouched for it all the same."""

    def progress(self, seconds: float) -> Progress:
        if self._risk("status"):
            return Progress("unknown", detail="not known to be your launch; --trust looks further")
        with self._guarded("status"):
            return self.launcher.progress(self.handle, seconds)

    def logs(self, process: int) -> str:
        with self._guarded("logs"):
            return self.launcher.logs(self.handle, process)

    def stop(self) -> None:
        with self._guarded("stop"):
            self.launcher.stop(self.handle)

    def require_harmless(self, command: Command) -> None:
        if risk := self._risk(command):
            raise InputError(
                f"{self.foreign} is not known to be yours, and by it `{command}` would {risk}. Add --trust if you "
                "launched the job from elsewhere or with an earlier meshrun, or have read that file."
            )

    def save(self, path: Path) -> None:
        settings = self.launcher.settings.model_dump(mode="json", exclude_unset=True)
        record = {
            "format": FORMAT,
            "launcher": self.kind,
            "settings": settings,
            "handle": self.handle,
            "time": self.time,
            "path": str(path),
        }
        content = json.dumps(record, indent=2).encode() + b"\n"
        keep_receipt(content)
        make_folder(path.parent)
        write_atomically(path, [content])

    def _risk(self, command: Command) -> str | None:
        if self.trusted or not self.foreign:
            return None
        with self._blaming_the_record():
            return self.launcher.risk(command, self.handle)

    @contextlib.contextmanager
    def _guarded(self, command: Command) -> Iterator[None]:
        self.require_harmless(command)
        with self._blaming_the_record():
            yield

    @contextlib.contextmanager
    def _blaming_the_record(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            if isinstance(error, InputError) or not self.foreign:
                raise
            raise _damaged(self.foreign, f"it does not describe a job ({error!r})") from None


def place_for_record(folder: RunFolder, launcher: Launcher) -> Path:
    """The run folder, unless it lies on a volume that only the hosts mount."""
    if launcher.sees_local_files or is_remote(folder.path) or folder.path.parent.exists():
        folder.check_not_foreign()
        folder.check_writable()
        return folder.launch_path
    return _stand_in(folder)


def load_launch(folder: RunFolder, trust: bool = False) -> Launch | None:
    found = (_read(path, trust) for path in (folder.launch_path, _stand_in(folder)) if fresh(path).exists())
    return max(filter(None, found), key=lambda launch: launch.time, default=None)


def _stand_in(folder: RunFolder) -> Path:
    return user_cache() / "launches" / f"{hashlib.sha256(os.fsencode(folder.path)).hexdigest()[:16]}.json"


def _read(path: Path, trust: bool) -> Launch | None:
    try:
        tree = json.loads(content := path.read_bytes())
        found = tree["format"]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {reason_of(error)}.") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise _damaged(path, "it holds no record of a launch") from None
    if found != FORMAT:
        raise InputError(f"{path} has format {found!r}, not {FORMAT}. Upgrade meshrun.")
    try:
        record = _Record.model_validate(tree)
        if _is_copy(path, record.path):
            return None
        if record.launcher not in LAUNCHERS:
            raise _damaged(path, f"there is no launcher {record.launcher!r}")
        launcher = launcher_class(record.launcher)
        settings = launcher.Settings.model_validate(record.settings, context="stored")
    except ValidationError as error:
        raise _damaged(path, first_problem(error)[2].rstrip(".")) from None
    if has_receipt(content) or path.parent == user_cache() / "launches":
        return Launch(record.launcher, launcher(settings), record.handle, record.time)
    handle = _confined(record.handle, path)
    return Launch(record.launcher, launcher(settings), handle, record.time, foreign=path, trusted=trust)


def _confined(handle: Handle, path: Path) -> Handle:
    """With nothing that a program would take for an option, and no other run folder than the one it lies in."""
    for key, value in handle.items():
        if isinstance(value, list | dict) or str(value).startswith("-"):
            raise _damaged(path, f"its {key!r} is {value!r:.80}")
    return handle | ({"run_dir": str(path.parent)} if "run_dir" in handle else {})


def _is_copy(path: Path, original: str | None) -> bool:
    """Then the job that it names is the original's. Where that is gone, or mounted elsewhere, nothing tells."""
    if not original or same_folder(original, path):
        return False
    return is_remote(original) or os.path.exists(original)  # A record gets no bucket opened.


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Delete it once its job has ended.")
