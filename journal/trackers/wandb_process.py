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
        """Returns the step up to which the server has the rows."""
        import wandb

        self._stopped = threading.Event()
        settings = wandb.Settings(
            console="off",
            # These would describe this script and this one host, and collecting them asks metadata services.
            x_disable_stats=True,
            x_disable_meta=True,
            save_code=False,
            # Otherwise one refused upload ends all later ones, and nobody is told.
            stop_on_fatal_error=True,
            stop_fn=self._stopped.set,
        )
        try:
            self._run = wandb.init(**options, resume="allow", allow_val_change=True, settings=settings)
        except Exception as error:
            key = wandb.setup().settings.api_key  # The trainer does not know one that `wandb login` stored.
            raise RuntimeError(str(error).replace(key, "$WANDB_API_KEY") if key else error) from None
        # W&B drops a row whose own step is not the highest so far, so ours is a metric, and every chart's axis.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        self._step = int(self._run.summary.get("step", 0))
        # The summary can be uploaded ahead of its row, so after a kill that row may be missing.
        return self._step if self._run.summary.get("closed_at_step") == self._step else max(self._step - 1, 0)

    def log(self, rows: list[dict[str, Any]]) -> None:
        if self._stopped.is_set():
            raise RuntimeError("the server refused an upload, or the run was stopped on its page")
        for row in rows:
            self._run.log(row)
            self._step = row["step"]

    def finish(self, status: int) -> None:
        self._run.summary["closed_at_step"] = self._step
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
