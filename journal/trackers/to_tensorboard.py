"""TensorBoard's event files.

tensorboardX only encodes. Its writer has a thread whose errors nobody sees, and on `gs://` it keeps the whole
file in memory and uploads it through a client of its own.
"""

import struct
import time
from typing import Any

from ...common.paths import Path, is_remote
from ...common.storage import children, make_folder, write_atomically
from ..folder import RunFolder
from ..lines import SEGMENT_BYTES, WRITE_SECONDS
from .relay import Point

_PREFIX = "events.out.tfevents.meshrun."
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")


class EventFiles:
    """TensorBoard reads files in the order of their names, so these are numbered: hosts' clocks differ."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder.path / "tensorboard"
        self._number, self._segment = 0, b""

    def rewind(self, step: int) -> int:
        make_folder(self._folder)
        names = [path.name.removeprefix(_PREFIX) for path in children(self._folder)]
        numbers = sorted((int(name) for name in names if name.isdecimal()), reverse=True)
        steps = (_last_step(self._path(number)) for number in numbers)
        self._number = max(numbers, default=0)
        has = min(step, next((last for last in steps if last is not None), 0))
        self._begin_file()
        # At this event TensorBoard forgets what it has read of that step and of later ones.
        self._append(_record(step=has + 1, session_log={"status": "START"}))
        return has

    def write(self, points: list[Point]) -> None:
        if len(self._segment) >= SEGMENT_BYTES:
            self._begin_file()
        self._append(b"".join(map(_summary, points)))

    def finish(self, failed: bool) -> None:
        pass

    def drop(self) -> None:
        pass

    def _path(self, number: int) -> Path:
        return self._folder / f"{_PREFIX}{number:08d}"

    def _begin_file(self) -> None:
        self._number, self._segment = self._number + 1, _record(file_version="brain.Event:2")

    def _append(self, records: bytes) -> None:
        path, self._segment = self._path(self._number), self._segment + records
        if is_remote(path):
            write_atomically(path, [self._segment])
            time.sleep(WRITE_SECONDS)
        else:  # A running TensorBoard holds the file open, and would not see one that replaced it.
            with open(path, "ab") as file:
                file.write(self._segment)
            self._segment = b""


def _summary(point: Point) -> bytes:
    step, scalars = point
    return _record(step=step, summary={"value": [{"tag": k, "simple_value": v} for k, v in scalars.items()]})


def _record(**fields: Any) -> bytes:
    from tensorboardX.proto.event_pb2 import Event  # pyright: ignore[reportAttributeAccessIssue]

    return _framed(Event(wall_time=time.time(), **fields).SerializeToString())


def _framed(event: bytes) -> bytes:
    from tensorboardX.record_writer import masked_crc32c

    header = _HEADER.pack(len(event), masked_crc32c(struct.pack("<Q", len(event))))
    return header + event + _FOOTER.pack(masked_crc32c(event))


def _last_step(path: Path) -> int | None:
    """The step up to which the curves stand at the file's end, which a kill or a power cut may have torn."""
    from tensorboardX.proto.event_pb2 import Event  # pyright: ignore[reportAttributeAccessIssue]

    data, start, records = path.read_bytes(), 0, []
    while start + _HEADER.size <= len(data) and (size := _HEADER.unpack_from(data, start)[0]):
        records.append(data[start : (start := start + _HEADER.size + size + _FOOTER.size)])
    for record in reversed(records):
        if record == _framed(body := record[_HEADER.size : -_FOOTER.size]):
            event = Event.FromString(body)
            return event.step - event.HasField("session_log") if event.step else None
    return None
