"""Looks for a chip that computes wrongly and says nothing."""

from collections.abc import Callable

import jax
import numpy as np
from jax.profiler import TraceAnnotation
from jaxtyping import Array, Shaped

from ...journal import Journal
from ...journal.ledger import Ledger
from .. import hosts
from ..checkpoint.audit import agree
from ..checkpoint.shards import from_host, to_host
from ..doctor.devices import Device, slow, survey
from ..program import Program
from ..state import TrainState
from ..step import Metrics
from ..watch.timeline import PAUSE
from .peers import report_slow
from .setbacks import Miscomputed

type Result = tuple[TrainState, Metrics]


class ChipChecks:
    def __init__(self, program: Program, step: int, journal: Journal, ledger: Ledger) -> None:
        self._program, self._journal, self._ledger = program, journal, ledger
        self._trusted = step

    def checked(self, do_step: Callable[[TrainState], Result], state: TrainState, step: int) -> Result:
        """Does a step twice. Its input waits in host memory, as the devices may have no room for two states."""
        program = self._program
        jax.block_until_ready(state)
        with self._ledger.during("checks"), TraceAnnotation(PAUSE):
            self._prints(state, step)
            before = to_host(state)
        state, first = jax.block_until_ready(do_step(state))
        with self._ledger.during("checks"), TraceAnnotation(PAUSE):
            prints = self._prints(state, step)
            jax.tree.map(lambda array: array.delete(), state)
            state, second = do_step(from_host(before, program.state))
            differs = ~agree(prints, self._prints(state, step))
            # Where fingerprints are only approximate, the gradient shows far more than the weights do.
            norms = np.asarray(first["grad_norm"]), np.asarray(second["grad_norm"])
            if any(hosts.gather(bool(differs.any() or not np.allclose(*norms, rtol=0.01, equal_nan=True)))):
                # Collectives may carry an error to every device, and then those that differ are no clue.
                suspects = np.flatnonzero(differs).tolist() if differs.size == 1 or not differs.all() else []
                raise Miscomputed(step, "a replay of the step gave another result", suspects, self._trusted)

            devices = survey(brief=True)
            if any(map(_is_wrong, devices)):
                raise Miscomputed(step, "a known product came out wrong", trusted=self._trusted)
            complaints = {device.host: complaint for device, complaint in slow(devices)}
            report_slow(complaints, "chips", self._journal, self._ledger)
        self._trusted = step
        return state, second

    def _prints(self, state: TrainState, step: int) -> Shaped[Array, " devices"]:
        audit = jax.device_get(self._program.forms.audit(state))
        if audit.outvoted.any() and audit.finite:
            raise Miscomputed.among_replicas(step, audit.outvoted)
        return audit.prints


def name_suspects(setback: Miscomputed, program: Program) -> list[Device]:
    """A wrong answer to a known question is better evidence than being outvoted."""
    devices, mesh = survey(brief=True), program.layout.mesh
    ids = {mesh.devices.flat[place].id for place in setback.suspects}
    return list(filter(_is_wrong, devices)) or [device for device in devices if device.id in ids]


def _is_wrong(device: Device) -> bool:
    return not (device.multiplies_right and device.remembers_right)
