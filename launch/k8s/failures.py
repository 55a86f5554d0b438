"""What Kubernetes does when a pod ends: which endings restart the job, and which of them count.

The Job controller waits 10 s before it replaces a failed pod, and twice as long for each earlier one, up to
10 minutes. Pods that it is told to ignore lengthen the wait too, and ours all end together.
"""

from typing import Any

from ...common.errors import Exit
from ..job import Job

type Fields = dict[str, Any]

PATTERNS = "onJobFailureMessagePatterns"
BAD_INPUT_REASONS = ("PodFailurePolicy", "FailJobSetFailurePolicyAction")


def of_job(job: Job) -> Fields:
    """Counted by index, the limit and the wait grow with each restart and not with each pod."""
    limits = {"backoffLimitPerIndex": job.restart.max_restarts, "maxFailedIndexes": 0}
    return limits | _pod_rules(job, on_stop="Ignore")


def of_jobset(job: Job, *, old: bool) -> tuple[Fields, Fields]:
    """Its own policy, and that of its Jobs. A stop fails the Job, because a new Job starts without a wait.

    Only the Job's message tells a stop from bad input, and an `old` JobSet, before 0.10, cannot match on it.
    """
    by_rule = {"onJobFailureReasons": ["PodFailurePolicy"]}
    bad_input = {"name": "badInput", "action": "FailJobSet", **by_rule}
    stop = {"name": "startAgain", "action": "RestartJobSetAndIgnoreMaxRestarts", **by_rule}
    rules = [bad_input] if old else [bad_input | {PATTERNS: [f"exit code {Exit.BAD_INPUT:d} "]}, stop]
    of_jobs = {"backoffLimit": 0, **_pod_rules(job, on_stop="Ignore" if old else "FailJob")}
    return {"maxRestarts": job.restart.max_restarts, "rules": rules}, of_jobs


def _pod_rules(job: Job, on_stop: str) -> Fields:
    # Pods that cannot meet exit with 75. That is what `doctor` is there to find, so it must not try for ever.
    on_75 = "Count" if "doctor" in job.arguments[:1] else on_stop
    rules = [
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [int(Exit.BAD_INPUT)]}},
        {"action": on_75, "onExitCodes": {"operator": "In", "values": [int(Exit.START_AGAIN)]}},
        {"action": on_stop, "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
    ]
    return {"podFailurePolicy": {"rules": rules}}
