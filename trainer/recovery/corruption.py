"""Looks for silent data corruption: a chip that gives wrong results, and no error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax.profiler import TraceAnnotation
from jax.sharding import Mesh
from jaxtyping import Array, Shaped

from ...checkpointing.anomalies import SilentDataCorruption
from ...checkpointing.checksums import Checksummer, agree
from ...checkpointing.tiers import from_host, to_host
from ...common.errors import RunError
from ...journal import Journal
from ...journal.goodput import GoodputTracker
from ...runtime import hosts
from ...runtime.annotations import PAUSE
from ...runtime.devices import Device, slow, survey
from ..state import TrainState
from ..step import Metrics
from .peers import report_slow

_BLAME_SECONDS = 3

type Result = tuple[TrainState, Metrics]


class CorruptionCheck:
    def __init__(
        self, like: TrainState, checksummer: Checksummer, journal: Journal, goodput: GoodputTracker
    ) -> None:
        self._like, self._checksummer, self._journal, self._goodput = like, checksummer, journal, goodput
        self.trusted = 0
        """The last step that is known to be right."""

    def replayed(self, do_step: Callable[[TrainState], Result], state: TrainState, step: int) -> Result:
        """Does a step twice. Its input waits in host memory, as the devices may have no room for two states."""
        jax.block_until_ready(state)
        with self._goodput.during("checks"), TraceAnnotation(PAUSE):
            self._fingerprints(state, step)
            before = to_host(state)
        state, first = jax.block_until_ready(do_step(state))
        with self._goodput.during("checks"), TraceAnnotation(PAUSE):
            fingerprints = self._fingerprints(state, step)
            jax.tree.map(lambda array: array.delete(), state)
            state, second = do_step(from_host(before, self._like))
            differs = ~agree(fingerprints, self._fingerprints(state, step))
            # Where fingerprints are only approximate, the gradient shows far more than the weights do.
            norms = np.asarray(first["grad_norm"]), np.asarray(second["grad_norm"])
            if any(hosts.gather(bool(differs.any() or not np.allclose(*norms, rtol=0.01, equal_nan=True)))):
                # Collectives may carry an error to every device, and then those that differ are no clue.
                suspects = np.flatnonzero(differs).tolist() if differs.size == 1 or not differs.all() else []
                raise SilentDataCorruption(
                    step, "a replay of the step gave another result", suspects, self.trusted
                )

            devices = survey(brief=True)
            if any(map(_is_wrong, devices)):
                raise SilentDataCorruption(step, "a known matmul came out wrong", trusted=self.trusted)
            complaints = {device.host: complaint for device, complaint in slow(devices)}
            report_slow(complaints, "chips", self._journal, self._goodput)
        self.trusted = step
        return state, second

    def _fingerprints(self, state: TrainState, step: int) -> Shaped[Array, " devices"]:
        checksums = jax.device_get(self._checksummer(state))
        if checksums.outvoted.any() and checksums.finite:
            raise SilentDataCorruption.among_replicas(step, checksums.outvoted)
        return checksums.fingerprints


def _suspects(corruption: SilentDataCorruption, mesh: Mesh) -> list[Device]:
    """A wrong answer to a known question is better evidence than being outvoted."""
    devices = survey(brief=True)
    ids = {mesh.devices.flat[place].id for place in corruption.suspects}
    return list(filter(_is_wrong, devices)) or [device for device in devices if device.id in ids]


@contextmanager
def blaming(corruption: SilentDataCorruption, mesh: Mesh, journal: Journal) -> Iterator[str]:
    """Gives a sentence that names the suspects. If the run gives up within, their host is the first to fail."""
    suspects = _suspects(corruption, mesh)
    journal.event(
        "miscomputed", at=corruption.step, symptom=corruption.symptom, devices=[*map(str, suspects)]
    )
    who = " or ".join(map(str, suspects[:4])) or "A device that now answers rightly"
    try:
        yield f"{who} computes wrongly: at step {corruption.step}, {corruption.symptom}."
    except RunError:
        # A launcher blames the host that fails first, and may go on without it.
        mine = {device.id for device in jax.local_devices()}
        if suspects and not any(device.id in mine for device in suspects):
            time.sleep(_BLAME_SECONDS)
        raise


def _is_wrong(device: Device) -> bool:
    return not (device.multiplies_right and device.remembers_right)
