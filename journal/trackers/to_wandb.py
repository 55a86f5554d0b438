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

from ...common.paths import user_cache
from ...common.storage import fresh, write_atomically
from ...configs import RunConfig
from ..folder import RunFolder
from .relay import Point


class WandbRun:
    def __init__(self, folder: RunFolder, config: RunConfig) -> None:
        self._folder, self._config = folder, config
        self._process: subprocess.Popen[bytes] | None = None
        self._step = 0

    def rewind(self, step: int) -> int:
        self._step = min(step, self._step if self._process else self._start())
        return self._step

    def write(self, points: list[Point]) -> None:
        self._ask("log", [scalars | {"step": step} for step, scalars in points])
        self._step = points[-1][0]

    def finish(self, failed: bool) -> None:
        if self._process:
            self._ask("finish", int(failed))

    def drop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()

    def _start(self) -> int:
        entity, _, project = str(self._config.log.wandb).rpartition("/")
        options = {
            "entity": entity or None,
            "project": project,
            "id": _run_id(self._folder),
            "name": os.environ.get("WANDB_NAME") or self._folder.path.name,
            "config": self._config.model_dump(mode="json"),
            # Its debug logs may quote the key, so they stay out of the run folder, which may be the working one.
            "dir": os.environ.get("WANDB_DIR") or str(user_cache()),
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("wandb_process.py"), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Out of Ctrl-C's reach, and with no terminal to prompt on.
        )
        return self._ask("start", options)

    def _ask(self, request: str, argument: Any) -> Any:
        process = self._process
        assert process
        requests, answers = process.stdin, process.stdout
        assert requests
        assert answers
        with contextlib.suppress(BrokenPipeError):
            requests.write(json.dumps([request, argument]).encode() + b"\n")
            requests.flush()
        if not (line := answers.readline()):
            raise RuntimeError(f"its process ended with status {process.wait()}")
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
