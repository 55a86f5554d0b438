"""The step that `train` would run, compiled for chips that are not here."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..configs import InputError, RunConfig
from ..configs.families import OwnConfig
from ..planner.cluster import Cluster
from ..planner.counts import flops_per_token
from ..planner.memory import GIB, usable_share
from ..planner.search import layout_for_devices
from ..planner.slices import TpuCluster
from ..sharding.absent_gpus import absent_gpus, compile_for
from ..sharding.absent_tpus import absent_tpus
from ..sharding.collectives import find_collectives
from ..sharding.hlo import Computation, parse
from ..sharding.layout import Layout
from ..sharding.matmuls import find_matmuls
from .memory import bytes_wanted, device_bytes, explain_shortage, is_out_of_memory, state_bytes
from .program import Program

# Below this share of the FLOPs, a float32 matmul only sums up some statistics.
_NEGLIGIBLE = 1e-4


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


def program_on(config: RunConfig, cluster: TpuCluster | Cluster) -> tuple[Program, Compiler]:
    if isinstance(cluster, TpuCluster):
        devices = absent_tpus(cluster.chip.name, cluster.shape, cluster.slices)
        return Program.on(config, devices, at_hand=False), _compile_for_tpus
    devices = absent_gpus(cluster.chip.name, cluster.islands, cluster.chips // cluster.islands)
    config = layout_for_devices(config, devices[0].device_kind, cluster.chips, cluster.islands)
    if config.step.attention == "cudnn":
        raise InputError("cuDNN builds its kernels only beside a driver. Compile with step.attention=auto.")
    layout = Layout.abstract(config.mesh_on(cluster.chips), devices[0], cluster.islands)
    return Program(config, layout), functools.partial(_compile_for_gpus, devices)


def compile_step(program: Program, compiler: Compiler) -> Compiled:
    return compiler(program.train_step.trace(program.state, program.batch, program.frozen), program.options)


def compile_report(config: RunConfig, cluster: TpuCluster | Cluster) -> dict[str, Any]:
    """Memory is for a chip, which may be two devices. A collective's size is for one device."""
    began, (program, compiler) = time.monotonic(), program_on(config, cluster)
    capacity = program.layout.device.device_memory_bytes_limit
    capacity *= 1 if cluster.chip.torus else usable_share(cluster.chip)
    host, saving, entry = None, None, []
    try:
        compiled = compile_step(program, compiler)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        peak, fits = bytes_wanted(error), False
    else:
        peak, host, entry = compiled.peak_bytes, compiled.host_bytes, parse(compiled.text)
        saving = save_peak_bytes(program, compiler)
        fits = max(peak, saving) <= capacity

    def gib(size: float | None) -> float | None:
        return size and round(size * cluster.chip.devices / GIB, 3)

    collectives = sorted(find_collectives(entry, program.layout).items(), key=lambda each: -each[0].bytes)
    return {
        "peak_gib": gib(peak),
        "save_peak_gib": gib(saving),
        "capacity_gib": gib(capacity),
        "fits": fits,
        "state_gib": {name: gib(size) for name, size in state_bytes(program).items()},
        "host_gib": gib(host),
        "mesh": dict(program.layout.sizes),
        **(matmuls := _matmul_report(program, entry)),
        "compile_seconds": round(time.monotonic() - began, 1),
        "collectives": [vars(each) | vars(use) for each, use in collectives],
        "notes": [
            *program.notes,
            *_float32_notes(matmuls["float32_matmuls"]),
            *([] if fits else [explain_shortage(program, peak)]),
        ],
    }


def save_peak_bytes(program: Program, compiler: Compiler) -> int:
    """The state, and the most that any of the programs of a save or a restore adds to it."""
    added = (
        compiler(function.trace(*args), {}).added_bytes + device_bytes(fetched)
        for function, args, fetched in program.forms.programs(program.places)
    )
    return device_bytes((program.state, program.frozen)) + max(added)


def _matmul_report(program: Program, entry: Computation) -> dict[str, Any]:
    config, matmuls = program.config, find_matmuls(entry)
    total, ratio = matmuls.total(), None
    if total and not isinstance(config.model, OwnConfig):
        tokens = config.data.tokens_per_step * (2 if config.task.name == "dpo" else 1)
        own = flops_per_token(config.model, config.data.seq_len) * tokens
        ratio = round(total * program.layout.mesh.size / own, 3)
    wide = [
        {"operands": each.operands, "origin": each.origin, "share": round(flops / total, 5)}
        for each, flops in matmuls.most_common()
        if each.in_float32 and flops > _NEGLIGIBLE * total and program.compute.dtype != jnp.float32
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
