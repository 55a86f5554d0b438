"""Made-up traces, laid out as those of TPUs and GPUs are, whose shares can be worked out by hand."""

import pytest
from jax.profiler import ProfileData

from meshrun.runtime.annotations import DATA, END, PAUSE, STEP
from meshrun.trainer.monitor.operations import read_operations
from meshrun.trainer.monitor.timeline import IDLE, seconds_spent

TEXT = """HloModule jit_step

%fused.1 (a: bf16[64,64]) -> bf16[64,64] {
  %a = bf16[64,64]{1,0:T(8,128)(2,1)} parameter(0)
  ROOT %convolution.3 = bf16[64,64]{1,0:T(8,128)(2,1)} convolution(%a, %a), dim_labels=bf_io->bf
}

%wrapped (b: f32[8]) -> f32[4] {
  ROOT %reduce-scatter.2 = f32[4]{0} reduce-scatter(%b), dimensions={0}
}

ENTRY %main (x: bf16[64,64]) -> f32[8] {
  %fusion.1 = bf16[64,64]{1,0} fusion(%x), calls=%fused.1, metadata={op_name="jit(f)/transpose(jvp(mlp))/dot"}
  %add.4 = f32[8]{0} add(%y, %y), metadata={op_name="jit(f)/cond/optimizer/add"}
  %gemm.5 = (f32[8,8]{1,0}, s8[4]{0}) custom-call(%x, %x), custom_call_target="__cublas$gemm"
  %row = f32[1,64]{1,0} parameter(1)
  %dot.9 = f32[1,64]{1,0} dot(%row, %fusion.1), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  %start.6 = ((f32[8]{0}), f32[4]{0}) async-start(%y), calls=%wrapped
  %done.7 = f32[4]{0} async-done(%start.6)
  ROOT %while.8 = f32[8]{0} while(%y), condition=%c, body=%b
}
"""
OPERATIONS = read_operations(TEXT)


def plane(name, lines, in_stats=False):
    """Events are `(name, start, end)`, in seconds."""
    names = sorted({event[0] for events in lines.values() for event in events})

    def event(name, start, end):
        stats = f'stats {{ metadata_id: 1 str_value: "{name}" }}' * in_stats
        times = f"offset_ps: {start * 10**12} duration_ps: {(end - start) * 10**12}"
        return f"events {{ metadata_id: {names.index(name) + 1} {times} {stats} }}"

    parts = [
        f'lines {{ name: "{line}" {" ".join(event(*e) for e in each)} }}' for line, each in lines.items()
    ]
    for key, text in enumerate(names, 1):
        parts.append(
            f'event_metadata {{ key: {key} value {{ id: {key} name: "{"kernel" if in_stats else text}" }} }}'
        )
    return f'planes {{ name: "{name}" {" ".join(parts)} stat_metadata {{ key: 1 value {{ id: 1 name: "hlo_op" }} }} }}'


HOST = plane(
    "/host:CPU", {"python": [(STEP, 0, 4), (DATA, 0, 3), (DATA, 5, 6), (PAUSE, 12, 20), (END, 20, 21)]}
)


def test_operations_are_known_by_what_they_call():
    assert OPERATIONS["fusion.1"] == ("compute", "mlp", "matmul bf16[64,64], backward")
    assert OPERATIONS["add.4"] == ("memory", "optimizer", "add f32[8]")
    assert [OPERATIONS[name].kind for name in ("gemm.5", "done.7")] == ["compute", "communication"]
    assert OPERATIONS["dot.9"] == ("memory", "other", "matmul f32[1,64]")
    assert "while.8" not in OPERATIONS


def test_a_tpus_loops_pauses_and_later_steps_count_for_nothing():
    ops = [("while.8", 4, 12), ("fusion.1", 4, 9), ("done.7", 9, 11), ("add.4", 11, 12), ("add.4", 13, 19)]
    ops.append(("fusion.1", 22, 25))
    lines = {
        "XLA Modules": [("jit_step", 4, 12)],
        "XLA Ops": [(f"%{n} = f32[] x()", a, b) for n, a, b in ops],
    }
    trace = ProfileData.from_text_proto(HOST + plane("/device:TPU:0", lines))
    expected = {DATA: 3, IDLE: 1, "fusion.1": 5, "done.7": 2, "add.4": 1}
    assert seconds_spent(trace, OPERATIONS) == pytest.approx(expected)


def test_a_gpus_collective_or_small_kernel_counts_only_while_nothing_hides_it():
    lines = {
        "Stream #1": [("gemm.5", 3, 9)],
        "Stream #2": [("start.6", 6, 11)],
        "Stream #3": [("add.4", 7, 10)],
    }
    trace = ProfileData.from_text_proto(HOST + plane("/device:GPU:0", lines, in_stats=True))
    expected = {DATA: 3, IDLE: 1, "gemm.5": 6, "add.4": 1, "start.6": 1}
    assert seconds_spent(trace, OPERATIONS) == pytest.approx(expected)
