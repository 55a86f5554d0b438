"""`launch.json`: how to find a run's latest job again."""

import contextlib
import hashlib
import json
import os
from dataclasses import dataclass

from ..common.errors import InputError
from ..common.paths import Path, is_remote, same_folder, user_cache
from ..common.storage import fresh, make_folder, write_json
from ..journal import RunFolder
from . import launcher_class
from .launcher import Handle, Launcher, Progress

FORMAT = 1


@dataclass(frozen=True)
class Launch:
    kind: str
    launcher: Launcher
    handle: Handle
    time: float

    def progress(self, seconds: float) -> Progress:
        return self.launcher.progress(self.handle, seconds)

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
        make_folder(path.parent)
        write_json(path, record)


def place_for_record(folder: RunFolder, launcher: Launcher) -> Path:
    """The run folder, unless it lies on a volume that only the hosts mount."""
    if launcher.sees_local_files or is_remote(folder.path) or folder.path.parent.exists():
        folder.check_writable()
        return folder.launch_path
    return _stand_in(folder)


def load_launch(folder: RunFolder) -> Launch | None:
    found = [
        _read(path)
        for path in (folder.launch_path, _stand_in(folder))
        if fresh(path).exists() and not _is_copy(path)
    ]
    return max(found, key=lambda launch: launch.time, default=None)


def _stand_in(folder: RunFolder) -> Path:
    return user_cache() / "launches" / f"{hashlib.sha256(os.fsencode(folder.path)).hexdigest()[:16]}.json"


def _is_copy(path: Path) -> bool:
    """Then the job that it names is the original's. Where that is gone, or mounted elsewhere, nothing tells."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        original = Path(json.loads(path.read_bytes())["path"])
        return not same_folder(original, path) and original.exists()
    return False


def _read(path: Path) -> Launch:
    try:
        record = json.loads(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} is damaged. Delete it once its job has ended.") from None
    if record["format"] != FORMAT:
        raise InputError(f"{path} has format {record['format']}, not {FORMAT}. Upgrade meshrun.")
    launcher = launcher_class(record["launcher"])
    return Launch(
        record["launcher"],
        launcher(launcher.Settings.model_validate(record["settings"])),
        record["handle"],
        record["time"],
    )
