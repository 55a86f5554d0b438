"""A kernel that is wrong, or doesn't compile, is replaced before the run starts."""

import dataclasses

import jax
import pytest

from meshrun.models.compute import choose_compute
from meshrun.models.kernel_choice import verified
from meshrun.models.kernels import triton_groups
from meshrun.models.kernels.attention import flash
from meshrun.sharding.layout import Layout
from tests.support import tiny

KEYS = ["model.family=mixtral", "step={precision: bf16, attention: pallas, grouped_matmul: pallas}"]


def trial():
    config = tiny(*KEYS)
    compute, _ = choose_compute(config, Layout.of(config.mesh_on(1), jax.devices()[:1]))
    compute, notes = verified(config, compute)
    return (compute.attention, compute.grouped_matmul), notes


def test_sound_kernels_stay():
    assert trial() == (("pallas", "pallas"), [])


def test_a_kernel_that_ignores_documents_and_one_with_a_wrong_gradient_are_replaced(monkeypatch):
    attention, outer = flash.flash_attention, triton_groups._outer_products
    monkeypatch.setattr(
        flash,
        "flash_attention",
        lambda q, k, v, ids, *rest, **kw: attention(q, k, v, 0 * ids, *rest, **kw),
    )
    monkeypatch.setattr(triton_groups, "_outer_products", lambda *args: outer(*args).at[2].set(0))
    kernels, notes = trial()
    assert kernels == ("xla", "xla")
    assert ["pallas kernel differs from its reference" in note for note in notes] == [True, True]


@pytest.mark.parametrize("at_hand", [True, False])
def test_a_chip_that_cannot_compile_its_kernels_takes_the_plain_path(at_hand):
    """This CPU poses as a GPU, and JAX refuses to lower Triton for it."""

    @dataclasses.dataclass
    class Posing:
        platform = "gpu"
        device_kind = "NVIDIA H100 80GB HBM3"
        compute_capability = "9.0"

    config = tiny("model.family=mixtral")
    layout = dataclasses.replace(Layout.of(config.mesh_on(1), jax.devices()[:1], at_hand), device=Posing())
    compute, notes = choose_compute(config, layout)
    assert {compute.attention, compute.grouped_matmul} == {"xla" if at_hand else "pallas"}
    assert ["the pallas kernel failed" in note for note in notes] == [True, True] * at_hand
