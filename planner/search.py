"""The best meshes, microbatches and remat for a run on a cluster."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ..common.errors import InputError
from ..configs import RunConfig
from ..configs.families import CustomConfig
from ..configs.fit import divisors
from ..configs.mesh import AutoMesh, MeshConfig
from ..configs.pipeline import Pipeline, plan_pipeline
from ..configs.step import StepConfig
from .chips import Chip, find_chip
from .cluster import AXES, Cluster, usual_clusters
from .efficiency import fitted
from .layouts import Choice, Work
from .memory import MARGIN, Memory, average_bytes, capacity, memory_of, optimizer_bytes, weight_bytes
from .speed import Timing, timing_of

_REMATS = ("none", "dots", "attention", "full")
_WIDEST_TENSOR, _SHORTEST_SHARE = 16, 512
_FINALISTS = 32
_NOTHING_SAVED, _LEANEST = StepConfig(), StepConfig(remat="full")
# The estimate cannot tell such small differences apart, and each axis is one more thing to go wrong.
_WORTH_AN_AXIS = 1.03


class Estimate(NamedTuple):
    choice: Choice
    memory: Memory
    timing: Timing

    @property
    def rank(self) -> tuple[float, float]:
        mesh = self.choice.mesh
        extras = sum(getattr(mesh, axis) > 1 for axis in AXES) + (self.choice.microbatches > 1) / 2
        return self.timing.seconds * _WORTH_AN_AXIS**extras, sum(self.memory)


def as_configured(work: Work, cluster: Cluster) -> Estimate:
    config = with_layout(work.config, cluster)
    mesh, step = config.mesh_on(cluster.devices), config.step
    pipeline = pipeline_for(config, mesh, cluster.chip)
    choice = Choice(mesh, step.microbatches, step.remat, step.shard_optimizer, pipeline)
    return Estimate(choice, memory_of(work, choice), timing_of(work, choice, cluster, fitted()))


def pipeline_for(config: RunConfig, mesh: MeshConfig, chip: Chip | None) -> Pipeline | None:
    """On a device that the catalogue lacks, a stage's weights are taken to fit."""
    step = config.step
    if not (pipeline := plan_pipeline(mesh, config.model.main_group.repeats, config.data.common_batch, step)):
        return None
    if not (chip and chip.memory_gib) or isinstance(config.model, CustomConfig):
        return dataclasses.replace(
            pipeline, gather_once=not chip if step.gather_once is None else step.gather_once
        )
    choice = Choice(mesh, step.microbatches, step.remat, step.shard_optimizer, pipeline)
    return _gathering_once(Work(config, chip), choice, chip).pipeline


def best_layouts(work: Work, cluster: Cluster, least: StepConfig = _NOTHING_SAVED) -> list[Estimate]:
    """Those that fit, the best first. None recomputes, accumulates or shards less than `least` does.

    Every mesh is tried with the leanest remat, and only the finalists with the others.
    """
    *roomier, leanest = (
        least.model_copy(update={"remat": remat})
        for remat in (_REMATS[_REMATS.index(least.remat) :] if least.remat in _REMATS else [least.remat])
    )
    first = filter(None, (_fitting(work, cluster, mesh, leanest) for mesh in meshes(work, cluster)))
    finalists = sorted(first, key=lambda each: each.rank)[:_FINALISTS]
    others = (_fitting(work, cluster, each.choice.mesh, step) for each in finalists for step in roomier)
    ranked = sorted([*finalists, *filter(None, others)], key=lambda each: each.rank)
    best_of_each = {each.choice.mesh: each for each in reversed(ranked)}
    return sorted(best_of_each.values(), key=lambda each: each.rank)


def fewest_chips(work: Work, chip: Chip) -> float:
    """That could hold the state alone."""
    moments = average_bytes(work) + (0 if work.config.step.offload_optimizer else optimizer_bytes(work))
    state = (
        weight_bytes(work) + 4 * work.trained + moments + (2 * work.teacher.parameters if work.teacher else 0)
    )
    return state * MARGIN / capacity(chip) / chip.devices


def does_not_fit(work: Work, cluster: Cluster) -> InputError:
    chip, fewest = cluster.chip, fewest_chips(work, cluster.chip)
    problem = f"{work.parameters:,} parameters on rows of {work.length:,} tokens fit {cluster} in no layout."
    try:
        for larger in usual_clusters(chip, max(fewest, cluster.chips + 1)):
            if any(_fitting(work, larger, mesh, _LEANEST) for mesh in meshes(work, larger)):
                return InputError(f"{problem} They need {larger.chips:,} chips: --on {larger}.")
    except InputError as missing:
        return InputError(f"{problem} More chips cannot be planned: {missing}")
    return InputError(
        f"{problem} Their state alone needs {math.ceil(fewest):,} chips, and no larger cluster was found that suits "
        f"data.batch_size={work.config.data.batch_size}. Raise the batch, shorten the rows, or take larger chips."
    )


def with_layout(config: RunConfig, cluster: Cluster) -> RunConfig:
    """Resolves `mesh: auto`. What the config does to save memory stands, in case the user knows better."""
    if not isinstance(config.mesh, AutoMesh):
        return config
    work = Work(config, cluster.chip)
    if best := best_layouts(work, cluster, config.step):
        choice = best[0].choice
        return config.with_keys("step", **choice.step_keys()).model_copy(update={"mesh": choice.mesh})
    if not any(meshes(work, cluster)):
        config.mesh_on(cluster.devices)
    raise does_not_fit(work, cluster)


def layout_for_devices(config: RunConfig, kind: str, devices: int, domains: int) -> RunConfig:
    """`mesh: auto` for the devices that JAX has found. Unknown ones get the plainest mesh that divides."""
    if (chip := find_chip(kind)) and isinstance(config.mesh, AutoMesh) and devices % chip.devices == 0:
        with contextlib.suppress(InputError):  # An estimate is no reason to refuse: the compiler will tell.
            return with_layout(config, Cluster(chip, devices // chip.devices, domains))
    return config


def meshes(work: Work, cluster: Cluster) -> Iterator[MeshConfig]:
    """Those that divide the model and the batch, without the ones that no estimate would favour."""
    devices, batch = cluster.devices, work.config.data.common_batch
    workloads = [each.config.workload for each in (work, work.teacher) if each]
    largest = {
        "tensor": _WIDEST_TENSOR,
        "context": work.length // _SHORTEST_SHARE,
        "expert": work.model.expert_count or 1,
        "stage": work.repeats,
    }
    sizes = [
        [
            n
            for n in divisors(devices)
            if n == 1 or (n <= most and not any(w.axis_obstacle(axis, n) for w in workloads))
        ]
        for axis, most in largest.items()
    ]
    for tensor, context, expert, stage in itertools.product(*sizes):
        rest, extra = divmod(devices, tensor * context * expert * stage)
        # Splash takes 256 tokens at a time from each shard of a row.
        if extra or batch % (rest * expert) or (context > 1 and work.length % (256 * context)):
            continue
        for data in divisors(rest):
            # Weights are split along their width, and stay whole where that doesn't divide.
            if work.stream % (rest // data * expert * context) == 0:
                axes = {"tensor": tensor, "context": context, "expert": expert, "stage": stage}
                yield MeshConfig.model_construct(None, data=data, fsdp=rest // data, **axes)


def _fitting(work: Work, cluster: Cluster, mesh: MeshConfig, least: StepConfig) -> Estimate | None:
    """With the fewest microbatches that fit. A pipeline chooses its own."""
    rows, fewest = work.config.data.common_batch // mesh.batch_shards, least.microbatches
    pipeline = _pipeline(mesh.stage, work.repeats, rows, fewest, work.config.step.interleave)
    if rows % fewest or (mesh.stage > 1 and not pipeline):
        return None
    for times in [1] if pipeline else divisors(rows // fewest):
        choice = Choice(mesh, fewest * times, least.remat, least.shard_optimizer, pipeline)
        if not (memory := memory_of(work, choice)).fits(cluster.chip) and mesh.data > 1:
            memory = memory_of(work, choice := dataclasses.replace(choice, shard_optimizer=True))
        if memory.fits(cluster.chip):
            choice = _gathering_once(work, choice, cluster.chip)
            return Estimate(choice, memory_of(work, choice), timing_of(work, choice, cluster, fitted()))
        if not memory._replace(activations=0).fits(cluster.chip):
            break
    return None


def _gathering_once(work: Work, choice: Choice, chip: Chip) -> Choice:
    """If the config says so, or else if there is room."""
    wanted = work.config.step.gather_once
    if not choice.pipeline or choice.mesh.fsdp == 1 or wanted is False:
        return choice
    once = dataclasses.replace(choice, pipeline=dataclasses.replace(choice.pipeline, gather_once=True))
    return once if wanted or memory_of(work, once).fits(chip) else choice


@functools.cache
def _pipeline(
    stages: int, layers: int, rows: int, microbatches: int, interleave: int | None
) -> Pipeline | None:
    step = StepConfig(microbatches=microbatches, interleave=interleave)
    return plan_pipeline(MeshConfig(stage=stages), layers, rows, step)
