"""Claims about memory and communication, checked with the real TPU compiler."""

import functools
import json
import math
import re

import jax
import pytest

from meshrun.configs import load_config
from meshrun.configs.step import _FEWEST_CHUNK_TOKENS, CHUNK_LOGITS
from meshrun.diagnostics.aot import compile_report, step_on
from meshrun.diagnostics.collectives import find_collectives
from meshrun.diagnostics.hlo import parse
from meshrun.planner.slices import parse_tpus
from tests.support import meshrun

pytest.importorskip("libtpu", reason="libtpu, which holds the TPU compiler, is not installed")

LAYERS, WIDTH, MLP, VOCAB, ROWS, LENGTH = 6, 256, 768, 8192, 16, 128
SHAPE = [
    f"model={{layers: {LAYERS}, d_model: {WIDTH}, mlp_dim: {MLP}, vocab_size: {VOCAB}}}",
    "model.kv_heads=2",
    "model.head_dim=128",
    f"data={{seq_len: {LENGTH}, batch_size: {ROWS}}}",
    "step.remat=full",
]
GATHER, REDUCE, SCATTER, PERMUTE = "all-gather", "all-reduce", "reduce-scatter", "collective-permute"
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def _no_compilation_cache():
    with jax._src.config.enable_compilation_cache(False):
        yield


def compiled_for(on, *overrides, slices=None):
    ours, _ = step_on(load_config("quickstart", [*SHAPE, *overrides]), parse_tpus(on, slices))
    return ours, ours.compile()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        slow(["mesh={data: 4}"], {REDUCE}),
        slow(["mesh={data: 4}", "step.shard_optimizer=true"], {REDUCE, SCATTER, GATHER}),
        (["mesh={fsdp: 4}"], {GATHER, SCATTER, REDUCE}),
        slow(["mesh={fsdp: 4}", "step.remat=none"], {GATHER, SCATTER, REDUCE}),
        slow(["mesh={tensor: 4}"], {GATHER, SCATTER, REDUCE}),
        slow(
            ["mesh={context: 4}", "data={seq_len: 1024, batch_size: 2}"], {GATHER, SCATTER, REDUCE, PERMUTE}
        ),
        (["mesh={stage: 4}"], {PERMUTE, REDUCE}),
        slow(["mesh={expert: 4}", "model.family=mixtral"], {GATHER, SCATTER, REDUCE, "all-to-all"}),
    ],
    ids=lambda value: " ".join(sorted(value)),
)
def test_an_axis_brings_its_own_collectives_and_no_others(overrides, expected, capfd, monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "tpu", 2**18)  # As small beside this batch as it is beside a real one.
    monkeypatch.setitem(_FEWEST_CHUNK_TOKENS, "tpu", 1)
    ours, compiled = compiled_for("v5p:4", *overrides)
    text, (axis,) = compiled.as_text(), (name for name, size in ours.model.layout.sizes if size > 1)
    found = find_collectives(parse(text), ours.model.layout)
    assert {(each.kind, each.axes) for each in found} == {(kind, (axis,)) for kind in expected}
    assert "splash_mha" in text
    assert "nvoluntary full rematerialization" not in capfd.readouterr().err

    shapes = {tuple(map(int, dims.split(","))) for dims in re.findall(r"(?:bf16|f32)\[([\d,]+)\]", text)}
    if axis != "data":
        stack = LAYERS * (ours.config.model.expert_count or 1) * MLP * WIDTH
        assert (
            max(
                math.prod(shape)
                for shape in shapes
                if {MLP, MLP // 4} & set(shape) and {WIDTH, WIDTH // 4} & set(shape)
            )
            < stack
        )
    logits_of_a_device = ROWS * LENGTH * VOCAB // 4
    over_words = [
        shape for shape in shapes if {VOCAB, VOCAB // 4} & set(shape) and not {WIDTH, WIDTH // 4} & set(shape)
    ]
    assert 0 < max(map(math.prod, over_words)) <= logits_of_a_device / 8


@pytest.mark.parametrize(
    ("on", "mesh"),
    [
        ("v5e:16", "{data: 2, stage: 2, expert: 2, context: 2}"),
        slow("v4:16", "{data: 2, stage: 2, fsdp: 2, tensor: 2}"),
        slow("v6e:16", "{data: 2, stage: 2, context: 2, tensor: 2}"),
        slow("7x:16", "{data: 2, stage: 2, fsdp: 2, expert: 2, tensor: 2}"),
    ],
)
def test_only_data_and_stage_cross_between_slices(on, mesh, capfd):
    ours, compiled = compiled_for(
        on,
        "model.family=mixtral",
        "model.vocab_size=512",
        "data={seq_len: 512, batch_size: 16}",
        f"mesh={mesh}",
        slices=4,
    )
    assert "nvoluntary full rematerialization" not in capfd.readouterr().err
    found = {
        (each.kind, each.axes) for each in find_collectives(parse(compiled.as_text()), ours.model.layout)
    }
    assert {(REDUCE, ("data",)), (PERMUTE, ("stage",))} <= found
    for domain in ours.model.layout.mesh.devices.reshape(4, -1):
        assert len({device.slice_index for device in domain}) == 1
    assert not any("slow network" in note for note in ours.model.notes)


@pytest.mark.slow
def test_offloading_and_zero_move_memory_off_the_chip():
    def report(*overrides):
        return compile_report(
            load_config(
                "quickstart", [*SHAPE, "mesh={data: 4}", "model.layers=48", "data.batch_size=64", *overrides]
            ),
            parse_tpus("v5p:4"),
        )

    plain, zero = report(), report("step.shard_optimizer=true")
    state, activations = report("step.offload_optimizer=true"), report("step.remat=offload")
    optimizer = plain["state_gib"]["optimizer"]
    assert zero["state_gib"] == pytest.approx(plain["state_gib"] | {"optimizer": optimizer / 4}, rel=0.02)
    assert plain["peak_gib"] - zero["peak_gib"] > 0.6 * optimizer
    assert state["host_gib"] == pytest.approx(optimizer, rel=0.02)
    assert plain["peak_gib"] - state["peak_gib"] > 0.5 * optimizer
    assert activations["host_gib"] >= 48 * 16 * LENGTH * WIDTH * 2 / 2**30
    assert activations["peak_gib"] < plain["peak_gib"]


@pytest.mark.slow
@pytest.mark.parametrize(("on", "precision"), [("v5e:4", "int8"), ("7x:4", "fp8")])
def test_quantised_products_reach_the_chip(on, precision):
    _, compiled = compiled_for(on, f"step.precision={precision}")
    assert {"int8": "s8[", "fp8": "f8e4m3fn["}[precision] in compiled.as_text()


def test_compile_says_what_does_not_fit_and_what_to_change():
    keys = ["model={layers: 2000, d_model: 128, heads: 1}", "data={seq_len: 128, batch_size: 32}"]
    report = json.loads(meshrun("compile", *keys, "--on", "v5e:1", "--json").stdout)
    assert not report["fits"]
    assert report["peak_gib"] > report["capacity_gib"] == pytest.approx(15.75, abs=0.01)
    assert "Activations take the most: try step.remat=full or step.microbatches=2" in report["notes"][-1]
