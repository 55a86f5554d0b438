"""Looks for silent data corruption: a chip that gives wrong results, and no error."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import jax
import numpy as np
from jax.profiler import TraceAnnotation
from jax.sharding import Mesh
from jaxtyping import Array, UInt32

from ...checkpointing.anomalies import SilentDataCorruption
from ...checkpointing.checksums import Checksummer
from ...checkpointing.tiers import from_host, to_host
from ...common.errors import RunError
from ...journal import Journal
from ...journal.goodput import GoodputTracker
from ...runtime import hosts
from ...runtime.annotations import PAUSE
from ...runtime.devices import Device, brief_survey, slow
from ..state import TrainState
from ..step import Metrics
from .peers import report_slow
from .sketches import devices_that_differ, sketch

_BLAME_SECONDS = 3
_MOST_SUSPECTS = 64

type Result = tuple[TrainState, Metrics]


class CorruptionCheck:
    def __init__(
        self, like: TrainState, checksummer: Checksummer, journal: Journal, goodput: GoodputTracker
    ) -> None:
        self._like, self._checksummer, self._journal, self._goodput = like, checksummer, journal, goodput
        self._devices = list(like.step.sharding.mesh.devices.flat)  # pyright: ignore[reportAttributeAccessIssue]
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
            sketches = None if repeats_bitwise(self._devices[0]) else sketch((state.params, state.opt_state))
            jax.tree.map(lambda array: array.delete(), state)
            state, second = do_step(from_host(before, self._like))
            differing = np.flatnonzero(fingerprints != self._fingerprints(state, step)).tolist()
            if sketches:
                mine = devices_that_differ(sketches, sketch((state.params, state.opt_state)))
                theirs = hosts.to_leader([self._devices.index(device) for device in mine])
                differing = sorted(itertools.chain(*theirs))
            norms = np.asarray(first["grad_norm"]), np.asarray(second["grad_norm"])
            if hosts.first(bool(differing) or not np.allclose(*norms, rtol=0.01, equal_nan=True)):
                # Collectives may carry an error to every device, and then those that differ are no clue.
                clue = len(differing) < max(len(self._devices), 2)
                suspects = hosts.from_leader(differing[:_MOST_SUSPECTS] if clue else [])
                raise SilentDataCorruption(
                    step, "a replay of the step gave another result", suspects, self.trusted
                )

            devices = brief_survey()
            if hosts.from_leader(any(map(_is_wrong, devices))):
                raise SilentDataCorruption(step, "a known matmul came out wrong", trusted=self.trusted)
            complaints = {device.host: complaint for device, complaint in slow(devices)}
            report_slow(complaints, "chips", self._journal, self._goodput)
        self.trusted = step
        return state, second

    def _fingerprints(self, state: TrainState, step: int) -> UInt32[Array, " devices"]:
        checksums = jax.device_get(self._checksummer(state))
        if checksums.outvoted.any() and checksums.finite:
            raise SilentDataCorruption.among_replicas(step, checksums.outvoted)
        return checksums.fingerprints


def repeats_bitwise(device: Any) -> bool:
    """A GPU's kernels add in no fixed order unless they are told to."""
    return device.platform != "gpu" or "--xla_gpu_deterministic_ops=true" in os.environ.get("XLA_FLAGS", "")


def _suspects(corruption: SilentDataCorruption, mesh: Mesh) -> list[Device]:
    """A wrong answer to a known question is better evidence than being outvoted."""
    devices = brief_survey()
    ids = {mesh.devices.flat[place].id for place in corruption.suspects}
    found = list(filter(_is_wrong, devices)) or [device for device in devices if device.id in ids]
    return [Device(**each) for each in hosts.from_leader([*map(asdict, found[:_MOST_SUSPECTS])])]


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
