"""`launch.json`: how to find a run's latest job again."""

import json
from dataclasses import dataclass

from ..configs.errors import InputError
from ..configs.storage import fresh, make_folder, write_atomically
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

    def save(self, folder: RunFolder) -> None:
        settings = self.launcher.settings.model_dump(mode="json", exclude_unset=True)
        record = {
            "format": FORMAT,
            "launcher": self.kind,
            "settings": settings,
            "handle": self.handle,
            "time": self.time,
        }
        make_folder(folder.path)
        write_atomically(folder.launch_path, [json.dumps(record, indent=2).encode() + b"\n"])


def load_launch(folder: RunFolder) -> Launch | None:
    if not fresh(folder.launch_path).exists():
        return None
    try:
        record = json.loads(folder.launch_path.read_bytes())
    except ValueError:
        raise InputError(f"{folder.launch_path} is damaged. Delete it once its job has ended.") from None
    if record["format"] != FORMAT:
        raise InputError(
            f"{folder.launch_path} has format {record['format']}, not {FORMAT}. Upgrade meshrun."
        )
    launcher = launcher_class(record["launcher"])
    return Launch(
        record["launcher"],
        launcher(launcher.Settings.model_validate(record["settings"])),
        record["handle"],
        record["time"],
    )
