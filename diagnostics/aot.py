"""The step that `train` would run, compiled ahead of time for chips that are not here."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..checkpointing.checksums import Checksummer
from ..checkpointing.info import find_info
from ..common.errors import InputError
from ..configs import RunConfig
from ..configs.families import CustomConfig
from ..configs.hub.init_from import run_behind
from ..models.narrowing import Narrowing, by_stack, random_layers
from ..models.sharded import ShardedModel
from ..planner.cluster import Cluster
from ..planner.counts import flops_per_step
from ..planner.memory import GIB, usable_share
from ..planner.search import layout_for_devices
from ..planner.slices import TpuCluster
from ..sharding.layout import Layout
from ..sharding.placement import Placement, converter, in_host_memory, on_device, stored_shapes
from ..trainer.memory import bytes_wanted, device_bytes, explain_shortage, is_out_of_memory, state_bytes
from ..trainer.step import TrainStep
from .collectives import find_collectives
from .hlo import Computation, parse
from .matmuls import find_matmuls
from .topologies import absent_gpus, absent_tpus, compile_for

# Below this share of the FLOPs, a float32 matmul only sums up some statistics.
_NEGLIGIBLE = 1e-4
_SAMPLING = "This is the training step alone. `meshrun plan` estimates the memory and the time of sampling."
_LARGEST = "This is the step with the largest of the sizes in data.batch_size."


class Compiled(NamedTuple):
    memory: Any
    text: str

    @property
    def host_bytes(self) -> int:
        return self.memory.host_argument_size_in_bytes + self.memory.host_temp_size_in_bytes

    @property
    def added_bytes(self) -> int:
        """What a device needs beside the arguments."""
        memory = self.memory
        results = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return max(results, 0) + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes

    @property
    def peak_bytes(self) -> int:
        """The compiler's own figure counts host memory too."""
        peak = self.memory.peak_memory_in_bytes
        return min(peak, self.memory.argument_size_in_bytes + self.added_bytes) if self.host_bytes else peak


type Compiler = Callable[[jax.stages.Traced, dict[str, Any]], Compiled]


def step_on(config: RunConfig, cluster: TpuCluster | Cluster) -> tuple[TrainStep, Compiler]:
    if isinstance(cluster, TpuCluster):
        devices = absent_tpus(cluster.chip.name, cluster.shape, cluster.slices)
        return TrainStep(ShardedModel.on(config, devices, at_hand=False)), _compile_for_tpus
    devices = absent_gpus(cluster.chip.name, cluster.domains, cluster.chips // cluster.domains)
    config = layout_for_devices(config, devices[0].device_kind, cluster.chips, cluster.domains)
    if config.step.attention == "cudnn":
        raise InputError("cuDNN builds its kernels only beside a driver. Compile with step.attention=auto.")
    layout = Layout.abstract(config.mesh_on(cluster.chips), devices[0], cluster.domains)
    return TrainStep(ShardedModel(config, layout)), functools.partial(_compile_for_gpus, devices)


def compile_step(step: TrainStep, compiler: Compiler) -> Compiled:
    return compiler(step.jitted.trace(*step.arguments), step.compiler_options)


def compile_report(config: RunConfig, cluster: TpuCluster | Cluster) -> dict[str, Any]:
    """Memory is for a chip, which may be two devices. A collective's size is for one device."""
    began, (step, compiler) = time.monotonic(), step_on(config, cluster)
    capacity = step.model.layout.device.device_memory_bytes_limit
    capacity *= 1 if cluster.chip.torus else usable_share(cluster.chip)
    host, saving, loading, entry = None, None, None, []
    try:
        compiled = compile_step(step, compiler)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        peak, fits = bytes_wanted(error), False
    else:
        peak, host, entry = compiled.peak_bytes, compiled.host_bytes, parse(compiled.text)
        saving, loading = save_peak_bytes(step, compiler), load_peak_bytes(step, compiler)
        fits = max(peak, saving, loading or 0) <= capacity

    def gib(size: float | None) -> float | None:
        return size and round(size * cluster.chip.devices / GIB, 3)

    collectives = sorted(find_collectives(entry, step.model.layout).items(), key=lambda each: -each[0].bytes)
    return {
        "peak_gib": gib(peak),
        "save_peak_gib": gib(saving),
        "load_peak_gib": gib(loading),
        "capacity_gib": gib(capacity),
        "fits": fits,
        "state_gib": {name: gib(size) for name, size in state_bytes(step).items()},
        "host_gib": gib(host),
        "mesh": dict(step.model.layout.sizes),
        **(matmuls := _matmul_report(step, entry)),
        "compile_seconds": round(time.monotonic() - began, 1),
        "collectives": [vars(each) | vars(use) for each, use in collectives],
        "notes": [
            *step.model.notes,
            *([_LARGEST] if isinstance(config.data.batch_size, dict) else []),
            *([_SAMPLING] if config.task.on_policy else []),
            *(
                [f"Loading the frozen weights takes {gib(loading)} GiB."]
                if (loading or 0) > (peak or 0)
                else []
            ),
            *_float32_notes(matmuls["float32_matmuls"]),
            *([] if fits else [explain_shortage(step, peak)]),
        ],
    }


def save_peak_bytes(step: TrainStep, compiler: Compiler) -> int:
    """The state, and the most that any of the programs of a save or a restore adds to it."""
    state, _, frozen, _ = step.arguments
    added = (
        compiler(function.trace(argument), {}).added_bytes + device_bytes(beside_the_state)
        for function, argument, beside_the_state in _save_programs(step)
    )
    return device_bytes((state, frozen)) + max(added)


def load_peak_bytes(step: TrainStep, compiler: Compiler) -> int | None:
    """The most that a device holds while the frozen weights are made and checked. None if there are none."""
    state, _, frozen, _ = step.arguments
    if not (placements := jax.tree.leaves(step.frozen_placements)):
        return None
    stored, place = (
        stored_shapes(placements),
        step.model.layout.place(jax.ShapeDtypeStruct((), jnp.int32), ()),
    )

    def added(function: Any, *arguments: Any) -> int:
        return compiler(function.trace(*arguments), {}).added_bytes

    held, peaks = 0, []
    for model in (step.model, *step.model.others.values()):
        source = model.config.model.init_from
        for paths in by_stack(model.definition, model.definition.narrow):
            narrowing = Narrowing(model, paths)
            held, layer = held + device_bytes(narrowing.shapes), narrowing.layer_shapes
            peaks.append(held + device_bytes(layer) + added(narrowing.put, narrowing.shapes, layer, place))
            if not source:
                peaks.append(held + added(random_layers(model, paths, step.objective.weights_key), place))
        if source and model.definition.narrow and run_behind(source):  # A run is read by whole stacks.
            stacks = jax.tree.leaves(stored_shapes(model.beside(find_info(source).config.model).placements))
            peaks.append(held + max(map(device_bytes, stacks)))
    checking = added(Checksummer(step.model.layout).program(tuple(stored)), stored)
    arranging = (
        added(converter(Placement.to_live, each), each.stored) for each in {*placements} if each.pipeline
    )
    return device_bytes(state) + max([*peaks, device_bytes(frozen) + max([checking, *arranging])])


def _save_programs(step: TrainStep) -> Iterator[tuple[Any, Any, list[Any]]]:
    """Each with its argument, and the arrays of that which the live state doesn't hold."""
    placements, checksummer = jax.tree.leaves(step.placements), Checksummer(step.model.layout)
    moved = [each for each in dict.fromkeys(placements) if each.pipeline or in_host_memory(each.live)]
    here = stored_shapes([each for each in placements if each not in moved])
    yield checksummer.program(tuple(here)), here, []
    for each in moved:
        live, stored, offloaded = on_device(each.live), on_device(each.stored), in_host_memory(each.live)
        yield checksummer.program((stored,)), [stored], [stored]
        if each.pipeline:
            yield converter(Placement.to_stored, each), live, [live] if offloaded else []
            yield converter(Placement.to_live, each), stored, [stored] if offloaded else []


def _matmul_report(step: TrainStep, entry: Computation) -> dict[str, Any]:
    config, matmuls = step.config, find_matmuls(entry)
    total, ratio = matmuls.total(), None
    teacher = step.model.others["teacher"].config.model if "teacher" in step.model.others else None
    if total and not any(isinstance(each, CustomConfig) for each in (config.model, teacher)):
        ratio = round(total * step.model.layout.mesh.size / flops_per_step(config, teacher), 3)
    wide = [
        {"operands": each.operands, "origin": each.origin, "share": round(flops / total, 5)}
        for each, flops in matmuls.most_common()
        if each.in_float32 and flops > _NEGLIGIBLE * total and step.model.compute.dtype != jnp.float32
    ]
    return {"flops_ratio": ratio, "float32_matmuls": wide}


def _float32_notes(wide: list[dict[str, Any]]) -> list[str]:
    if not wide:
        return []
    return [
        f"{sum(each['share'] for each in wide):.2%} of the FLOPs are float32 matmuls, which take twice as long or "
        f"more. The largest is {' x '.join(wide[0]['operands'])}, at {wide[0]['origin']}."
    ]


def _compile_for_tpus(traced: jax.stages.Traced, _: dict[str, Any]) -> Compiled:
    compiled = traced.lower().compile()  # The options are those of the `jit`.
    return Compiled(compiled.memory_analysis(), compiled.as_text() or "")


def _compile_for_gpus(devices: list[Any], traced: jax.stages.Traced, options: dict[str, Any]) -> Compiled:
    return Compiled(*compile_for(devices, traced, options))
