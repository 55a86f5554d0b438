"""The words for how a process or a run ended, which the launchers, `status` and the report share."""

import signal

FROZEN_SECONDS = 5.0  # Less than JAX gives a heartbeat, so that the blame falls on the right process.
STATE_BY_LAST_EVENT = {"end": "finished", "stop": "stopped", "fault": "failed"}


def how_it_ended(status: int) -> str:
    if status == -signal.SIGSTOP:
        return f"was frozen for {FROZEN_SECONDS:g} s"
    if status < 0:
        return f"died of signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
