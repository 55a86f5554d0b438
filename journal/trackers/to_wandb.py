"""A run in Weights & Biases, through a process of its own.

Importing wandb wraps stdout and stderr, and using it adds an exit hook that waits for the network. A process
keeps all that from the trainer, and can be killed.
"""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Any

from ...configs.paths import user_cache
from ...configs.run import RunConfig
from ...configs.storage import fresh, write_atomically
from ..folder import RunFolder
from .relay import Point


class WandbRun:
    def __init__(self, folder: RunFolder, config: RunConfig) -> None:
        entity, _, project = str(config.log.wandb).rpartition("/")
        self._options = {
            "entity": entity or None,
            "project": project,
            "id": _run_id(folder),
            "name": os.environ.get("WANDB_NAME") or folder.path.name,
            "config": config.model_dump(mode="json"),
            # Its debug logs may quote the key, so they stay out of the run folder, which may be the working one.
            "dir": os.environ.get("WANDB_DIR") or str(user_cache()),
        }
        self._step: int | None = None
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("wandb_process.py"), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Out of Ctrl-C's reach, and with no terminal to prompt on.
        )

    def rewind(self, step: int) -> int:
        self._step = min(step, self._ask("start", self._options) if self._step is None else self._step)
        return self._step

    def write(self, points: list[Point]) -> None:
        self._ask("log", [scalars | {"step": step} for step, scalars in points])
        self._step = points[-1][0]

    def finish(self, failed: bool) -> None:
        self._ask("finish", int(failed))

    def drop(self) -> None:
        with self._process:
            self._process.kill()

    def _ask(self, request: str, argument: Any) -> Any:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests
        assert answers
        with contextlib.suppress(BrokenPipeError):
            requests.write(json.dumps([request, argument]).encode() + b"\n")
            requests.flush()
        if not (line := answers.readline()):
            raise RuntimeError(f"its process ended with status {self._process.wait()}")
        error, answer = json.loads(line)
        if error:
            raise RuntimeError(error)
        return answer


def _run_id(folder: RunFolder) -> str:
    """Drawn once and kept in the folder, so a new run at an old path is a new run in W&B too."""
    path = folder.path / "wandb-id.txt"
    if not fresh(path).exists():
        write_atomically(path, [f"{uuid.uuid4().hex[:16]}\n".encode()])
    return path.read_text().strip()
