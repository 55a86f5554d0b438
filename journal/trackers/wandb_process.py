"""The script behind `WandbRun`. It answers each line `[request, argument]` with a line `[error, answer]`."""

import json
import os
import signal
import sys
import threading
import time
from typing import Any


class Client:
    def start(self, options: dict[str, Any]) -> int:
        """Returns the step that was logged last."""
        import wandb

        # The machine's statistics would be those of one host, and collecting them asks metadata services.
        settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True, save_code=False)
        self._run = wandb.init(**options, resume="allow", allow_val_change=True, settings=settings)
        # W&B drops a row whose own step is not the highest so far, so ours is a metric, and every chart's axis.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        return int(self._run.summary.get("step", 0))

    def log(self, rows: list[dict[str, float]]) -> None:
        for row in rows:
            self._run.log(row)

    def finish(self, status: int) -> None:
        self._run.finish(status)


def _end_with(trainer: int) -> None:
    """Without finishing: the trainer's successor may already be writing to the same run."""
    while os.getppid() == trainer:
        time.sleep(0.2)
    os._exit(1)


def main() -> None:
    # A scheduler signals every process of a job, and the trainer has yet to log its last steps.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=[int(sys.argv[1])], daemon=True).start()
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    for stream in (0, 1):  # Nothing that wandb reads or prints may get between them.
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    client = Client()
    for request, argument in map(json.loads, requests):
        try:
            reply = None, getattr(client, request)(argument)
        except Exception as error:
            reply = str(error) or repr(error), None
        print(json.dumps(reply), file=answers, flush=True)
    os._exit(1)


if __name__ == "__main__":
    main()
