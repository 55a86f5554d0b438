"""Claims about memory, work and communication, checked with NVIDIA's real compiler. No GPU is needed."""

import json
import re

import jax
import jax.numpy as jnp
import pytest

from meshrun.configs import load_config
from meshrun.configs.mesh import MeshConfig
from meshrun.diagnostics.aot import compile_report, compile_step, step_on
from meshrun.diagnostics.collectives import calls_of, find_collectives
from meshrun.diagnostics.hlo import parse, walk
from meshrun.diagnostics.matmuls import find_matmuls
from meshrun.diagnostics.topologies import GPUS, absent_gpus, compile_for
from meshrun.models.context import ComputeOptions
from meshrun.models.kernels.attention.dispatch import attend
from meshrun.models.kernels.attention.plain import MaskSpec
from meshrun.planner import plan
from meshrun.planner.cluster import compilable
from meshrun.sharding.layout import Layout
from meshrun.trainer.memory import device_bytes
from tests.support import meshrun

pytestmark = pytest.mark.chips

SHAPE = [
    "model={layers: 4, d_model: 1024, heads: 8, kv_heads: 2, mlp_dim: 3072, vocab_size: 8192}",
    "data={seq_len: 2048, batch_size: 8}",
    "step.remat=full",
]
EXPERTS = ["model.family=qwen3_moe", "model.layers=2", "model.mlp_dim=384", "model.experts=32"]


def config_of(*keys):
    return load_config("quickstart", [*SHAPE, *keys])


class Step:
    def __init__(self, on, *keys):
        self.step, compiler = step_on(config_of(*keys), compilable(on))
        self.compiled = compile_step(self.step, compiler)
        self.entry = parse(self.compiled.text)
        self.collectives = find_collectives(self.entry, self.step.model.layout)
        self.matmuls = find_matmuls(self.entry)

    def sent(self, kind, axis):
        found = self.collectives.items()
        return sum(
            each.bytes * use.per_step for each, use in found if each.kind == kind and axis in each.axes
        )

    def flops(self, scope):
        return sum(flops for each, flops in self.matmuls.items() if scope in each.origin)

    def weights(self, *names):
        params = self.step.state_shapes.params
        return sum(
            x.size for name in names for x in jax.tree.leaves(params[name]) if x.shape[-1] * x.size > 2**24
        )


def test_the_command_reports_an_offloaded_pipeline():
    keys = ["mesh={stage: 2, fsdp: 2}", "step.offload_optimizer=true", "model.layers=8"]
    report = json.loads(meshrun("compile", *SHAPE, *keys, "--on", "h100:4", "--json").stdout)
    weights = report["state_gib"]["weights"]
    assert (report["fits"], report["float32_matmuls"], round(report["capacity_gib"])) == (True, [], 71)
    assert weights < report["save_peak_gib"] < min(2 * weights, report["peak_gib"])
    assert report["host_gib"] == pytest.approx(2 * weights, rel=0.01)
    assert 1.25 < report["flops_ratio"] < 1.5


def test_every_gather_in_the_layer_loop_overlaps_a_matmul_and_the_planner_knows_the_memory():
    keys = ["mesh={fsdp: 8}", "model.layers=8", "model.d_model=4096", "model.heads=32", "model.head_dim=128"]
    keys += ["model.mlp_dim=14336", "data.seq_len=8192"]
    step = Step("h100:8", *keys)
    looped = [hidden for each, times, hidden in calls_of(step.entry) if "gather" in each.opcode and times > 1]
    assert len(looped) > 10
    assert all(looped)
    # In 16 bits: the layers for each pass, the tables once, and an eighth of the gradients, the embedding's in 32.
    stack, table = step.weights("stack"), step.weights("head")
    assert step.sent("all-gather", "fsdp") == pytest.approx(2 * (2 * stack + 2 * table), rel=0.01)
    assert step.sent("reduce-scatter", "fsdp") == pytest.approx(2 * (stack + 3 * table) / 8, rel=0.01)
    (planned,) = plan(config_of(*keys), "h100:8", keep_layout=True)
    assert planned["memory_gib"] == pytest.approx(step.compiled.peak_bytes / 2**30, rel=0.15)


def test_a_pipelines_weights_and_gradients_travel_once():
    keys = ["mesh={data: 2, stage: 2, fsdp: 2}", "data.batch_size=32"]
    few, many = (Step("h100:8", *keys, f"step.microbatches={count}") for count in (2, 8))
    own = device_bytes(many.step.state_shapes.params)
    assert many.sent("all-gather", "fsdp") == pytest.approx(own, rel=0.01)
    assert 0 < many.sent("reduce-scatter", "fsdp") + many.sent("all-reduce", "fsdp") < 1.3 * own
    assert 0 < many.sent("all-reduce", "data") <= own
    for route in ("all-gather", "fsdp"), ("reduce-scatter", "fsdp"), ("all-reduce", "data"):
        assert many.sent(*route) == pytest.approx(few.sent(*route), rel=0.01)


def test_gradients_can_be_summed_in_float32_with_no_float32_matmul():
    step = Step("h100:2", *EXPERTS, "step.reduce_in_f32=true")
    summed = [each.arrays for each in step.collectives if "reduce" in each.kind]
    assert {array[:3] for arrays in summed for array in arrays} == {"f32"}
    assert sum(flops for each, flops in step.matmuls.items() if each.in_float32) < 1e-4 * step.matmuls.total()


def test_microbatches_in_fp8_sum_their_gradients_over_data_once():
    step = Step("h100:2", "mesh={data: 2}", "step.microbatches=4", "step.precision=fp8", "model.layers=2")
    assert step.sent("all-reduce", "data") == pytest.approx(
        device_bytes(step.step.state_shapes.params), rel=0.01
    )
    assert step.flops("mlp") == pytest.approx(4 * 2048 * 2 * 1024 * 3072 * 2 * 11, rel=0.01)
    assert all("f8e" in each.operands[0] for each in step.matmuls if "mlp" in each.origin)


def test_long_rows_hold_no_scores_and_skip_half_of_them():
    length = 32768
    keys = [
        "mesh={context: 4, tensor: 2}",
        f"data={{seq_len: {length}, batch_size: 1}}",
        "step.remat=attention",
    ]
    step = Step("h100:8", *keys)
    largest = max(array.size for each, _ in walk(step.entry) for array in each.results)
    assert largest < length * length / 4 / 4
    # Two matmuls forward, once, and seven backward, over half of the scores of four heads in four layers.
    assert step.flops("attention/mix") == pytest.approx(9 * 2 * 128 * length**2 / 2 / 4 * 16, rel=0.01)
    assert not [each for each in step.collectives if each.kind == "all-to-all"]
    assert sum(use.per_step for each, use in step.collectives.items() if "permute" in each.kind) < 10


def test_experts_do_their_own_work_in_buffers_that_do_not_grow_with_the_axis():
    narrow, wide = (
        Step(
            f"h100:{n}",
            *EXPERTS,
            f"mesh={{expert: {n}}}",
            f"data.batch_size={n}",
            f"step.precision={precision}",
        )
        for n, precision in ((2, "int8"), (8, "bf16"))
    )
    for step in narrow, wide:
        k = step.step.config.model.experts_per_token
        assert step.flops("experts") == pytest.approx(2048 * k * 2 * 1024 * 384 * 2 * 11, rel=0.03)
    assert wide.sent("all-to-all", "expert") == narrow.sent("all-to-all", "expert") > 0
    assert wide.compiled.memory.temp_size_in_bytes <= narrow.compiled.memory.temp_size_in_bytes


@pytest.mark.parametrize(
    ("on", "keys"),
    [
        ("a100:1", [*EXPERTS, "model.head_dim=64", "data.seq_len=1000"]),
        ("b200:1", [*EXPERTS, "step.precision=fp8", "step.attention=xla"]),
        (
            "h200:1",
            ["model.family=gemma2", "model.layers=2", "model.head_dim=256", "model.sliding_window=512"],
        ),
    ],
    ids=["a100", "b200", "h200"],
)
def test_other_chips_compile_the_kernels(on, keys):
    step = Step(on, *keys)
    assert step.step.model.notes == []
    assert re.search(r"xla\.gpu\.triton", step.compiled.text)
    assert sum(flops for each, flops in step.matmuls.items() if each.in_float32) < 1e-4 * step.matmuls.total()


@pytest.mark.parametrize(
    ("chip", "width", "value_width"),
    [("h100", 192, 128), ("b200", 192, 128), ("h100", 64, 64), ("h100", 512, 512), ("a100", 512, 512)],
)
def test_attention_with_sinks_fits_the_chip_and_pads_no_head(chip, width, value_width):
    """The compiler refuses a kernel that needs more shared or tensor memory than the chip has."""
    length, heads, devices = 16384, 4, absent_gpus(chip, 1, 1)
    compute = ComputeOptions(attention="pallas", platform="gpu", capability=GPUS[chip].capability)

    def total(inputs, segment_ids):
        q, k, v, sinks = inputs
        return attend(q, k, v, segment_ids, MaskSpec(), compute, sinks).sum()

    shape = jax.ShapeDtypeStruct
    qkv = [shape((1, length, *head), "bfloat16") for head in ((heads, width), (2, width), (2, value_width))]
    with Layout.abstract(MeshConfig(fsdp=1), devices[0]).tracing():
        traced = jax.jit(jax.grad(total)).trace(
            (*qkv, shape((heads,), "float32")), shape((1, length), "int32")
        )
        _, text = compile_for(devices, traced, {})
    # Of the nine matmuls over half of the scores, five are as wide as a key and four as a value.
    flops = 2 * (5 * width + 4 * value_width) * heads * length**2 / 2
    assert find_matmuls(parse(text)).total() == pytest.approx(flops, rel=0.01)


@pytest.mark.parametrize("widened", [False, True])
def test_the_loss_by_words_runs_in_16_bits_and_float32_is_flagged(widened, monkeypatch):
    if widened:
        monkeypatch.setattr(
            "meshrun.models.kernels.cross_entropy.wide_einsum",
            lambda *args: jnp.einsum(*args, preferred_element_type=jnp.float32),
        )
    report = compile_report(config_of("task.name=dpo", "model.layers=1"), compilable("h100:1"))
    assert ["loss" in each["origin"] for each in report["float32_matmuls"]] == [True, True] * widened
    assert any("float32 matmuls" in note for note in report["notes"]) == widened
