"""The search, and `mesh: auto`."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshrun.configs import load_config
from meshrun.planner import search
from meshrun.planner.chips import catalogue
from meshrun.planner.cluster import Cluster
from meshrun.planner.layouts import Work
from meshrun.trainer import train
from tests.support import events, losses, tiny


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.sampled_from(["llama3-8b", "llama3-70b", "mixtral-8x7b", "gpt2-124m"]),
    st.sampled_from(["h100", "v5p", "7x", "a100-40gb"]),
    st.sampled_from([8, 64, 192]),
    st.sampled_from([48, 96, 384]),
    st.sampled_from([1, 2, 3]),
)
def test_every_layout_found_is_a_valid_config_that_fits(preset, name, chips, batch, microbatches):
    given = [f"data.batch_size={batch}", f"step.microbatches={microbatches}", "model.vocab_size=32000"]
    config, cluster = load_config(preset, given), Cluster.of(catalogue()[name], chips)
    for estimate in search.best_layouts(Work(config, cluster.chip), cluster, config.step)[:4]:
        pasted = load_config(preset, given + estimate.choice.overrides())
        assert search.as_configured(Work(pasted, cluster.chip), cluster) == estimate
        assert estimate.memory.fits(cluster.chip)
        assert pasted.step.microbatches % microbatches == 0


def test_train_takes_the_layout_that_plan_shows(plan):
    config = search.layout_for_devices(load_config("llama3-70b"), "NVIDIA H100 80GB HBM3", 64, domains=8)
    assert dict(config.mesh) == plan("llama3-70b", "--on", "h100:64")["mesh"]
    assert config.step.remat == "full", "as the preset says"


def test_auto_finds_a_mesh_after_a_host_is_lost():
    config = load_config("llama3-70b", ["data.batch_size=384"])
    assert [hosts for hosts in (8, 7, 6) if config.works_on(hosts, 8 * hosts)] == [8, 7, 6]
    for hosts in (7, 6):
        smaller = search.layout_for_devices(config, "NVIDIA H100 80GB HBM3", 8 * hosts, hosts)
        assert math.prod(dict(smaller.mesh_on(8 * hosts)).values()) == 8 * hosts


def test_unknown_devices_get_the_plainest_mesh_that_divides():
    assert tiny("mesh=auto").mesh_on(8).fsdp == 8
    assert tiny("mesh=auto", "data.batch_size=4").mesh_on(8).fsdp == 4


@pytest.mark.slow
def test_a_planned_run_has_the_losses_of_any_other(monkeypatch, tmp_path):
    keys = ["data={train: synthetic, seq_len: 64, batch_size: 32}", "run.steps=2"]
    cramped = catalogue()["h100"].changed({"memory_gib": 3e-4}, "test")
    monkeypatch.setattr(search, "find_chip", lambda kind: cramped)
    train(tiny(*keys, "mesh=auto", f"run.dir={tmp_path / 'auto'}"))
    train(tiny(*keys, f"run.dir={tmp_path / 'plain'}"))
    assert events(tmp_path / "auto", "start")[0]["chosen"]
    np.testing.assert_allclose(losses(tmp_path / "auto"), losses(tmp_path / "plain"), rtol=1e-5)
    assert "mesh: auto" in (tmp_path / "auto/config.yaml").read_text()


@pytest.mark.parametrize(
    ("preset", "on", "mesh", "compiled"),
    [
        ("llama3-8b", "v6e:256", "fsdp: 256", 4.11),
        ("llama3-70b", "v6e:256", "fsdp: 256", 18.3),
        ("llama3-8b-128k", "v6e:256", "fsdp: 16, context: 16", 4.6),
        ("gpt3-175b", "v5p:512", "fsdp: 128, tensor: 4", 24.5),
        ("llama3-405b", "v5p:512", "fsdp: 128, tensor: 4", 54.5),
        ("palm-540b", "v4:6144", "data: 2, fsdp: 256, tensor: 12", 6.8),
    ],
)
def test_memory_is_near_the_tpu_compilers_figures_in_the_docs(plan, preset, on, mesh, compiled):
    found = plan(preset, f"mesh={{{mesh}}}", "--on", on, "--keep-layout")
    assert found["memory_gib"] == pytest.approx(compiled, rel=0.15)
