"""The step that `train` would run, compiled for TPUs that are not here."""

import time
from typing import Any

from ..configs import RunConfig
from ..planner.memory import GIB
from ..planner.slices import TpuCluster
from ..sharding.absent_tpus import absent_tpus
from ..sharding.collectives import find_collectives
from .memory import bytes_wanted, explain_shortage, is_out_of_memory, state_bytes
from .program import Program


def program_on(config: RunConfig, cluster: TpuCluster) -> Program:
    devices = absent_tpus(cluster.chip.name, cluster.shape, cluster.slices)
    return Program.on(config, devices)


def compile_report(config: RunConfig, cluster: TpuCluster) -> dict[str, Any]:
    """Memory is for a chip, which may be two devices. A collective's size is for one device."""
    began, program = time.monotonic(), program_on(config, cluster)
    capacity = program.layout.device.device_memory_bytes_limit
    host, collectives = None, {}
    try:
        compiled = program.compile()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        peak, fits = bytes_wanted(error), False
    else:
        memory: Any = compiled.memory_analysis()
        host = memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes
        peak = memory.peak_memory_in_bytes
        if host:  # The compiler's peak counts host memory too.
            peak = min(
                peak,
                memory.argument_size_in_bytes
                + memory.temp_size_in_bytes
                + memory.generated_code_size_in_bytes,
            )
        fits = peak <= capacity
        collectives = find_collectives(compiled.as_text() or "", program.layout)

    def gib(size: float | None) -> float | None:
        return size and round(size * cluster.chip.devices / GIB, 3)

    return {
        "peak_gib": gib(peak),
        "capacity_gib": gib(capacity),
        "fits": fits,
        "state_gib": {name: gib(size) for name, size in state_bytes(program).items()},
        "host_gib": gib(host),
        "mesh": dict(program.layout.sizes),
        "compile_seconds": round(time.monotonic() - began, 1),
        "collectives": [
            vars(each) | {"count": count}
            for each, count in sorted(collectives.items(), key=lambda c: -c[0].bytes)
        ],
        "notes": program.notes + ([] if fits else [explain_shortage(program, peak)]),
    }
