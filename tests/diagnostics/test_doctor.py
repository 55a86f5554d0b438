"""The doctor passes a healthy machine, and names what has been broken on purpose."""

import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshrun.cli.main import run
from meshrun.diagnostics.doctor import links, software, storage
from meshrun.planner.chips import catalogue
from meshrun.runtime import devices, hardware
from tests.support import meshrun, tiny, write_documents

HOST = socket.gethostname()
H100 = devices.Device(0, "gpu:0 of process 0", "a", "H100", 700, 3000, 989, 3350, True, True)


@pytest.fixture
def doctor(capsys, monkeypatch, tmp_path):
    """The command, in this process and on three of its devices, with small files."""
    three = jax.local_devices()[:3]
    monkeypatch.setattr(jax, "local_devices", lambda: three)
    monkeypatch.setattr(storage, "_BYTES", 1 << 16)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "8")

    def doctor(*words, status):
        assert run(["doctor", f"run.dir={tmp_path}/new/run", *words]) == status
        return capsys.readouterr().out

    return doctor


def spoil(monkeypatch, kernel, index, change):
    real, device = getattr(devices, kernel), jax.local_devices()[index]

    def spoilt(*arrays):
        result = real(*arrays)
        return change(result) if result.device == device else result

    monkeypatch.setattr(devices, kernel, spoilt)


@pytest.mark.integration
def test_a_healthy_machine_passes_and_keeps_no_trace(tmp_path):
    write_documents(tmp_path / "text.jsonl")
    words = "run.dir=new/run", "data.train=text.jsonl", "--cpu-devices", 2, "--json"
    report = json.loads(meshrun("doctor", *words, cwd=tmp_path).stdout)
    assert (report["healthy"], report["problems"]) == (True, [])
    assert [device["name"] for device in report["devices"]] == ["cpu:0 of process 0", "cpu:1 of process 0"]
    assert [(link["span"], link["devices"]) for link in report["links"]] == [("within", 2)]
    assert report["processes"][0]["versions"]["jax"] == jax.__version__
    assert all(report["storage"][0][f"{what}_mb_per_s"] > 0 for what in ("write", "read", "data"))
    assert os.listdir(tmp_path) == ["text.jsonl"]


@pytest.mark.integration
def test_a_slow_device_is_named(doctor, monkeypatch):
    spoil(monkeypatch, "multiply", 1, lambda c: time.sleep(0.15) or c)
    (slow,) = json.loads(doctor("--json", status=1))["problems"]
    assert slow.startswith(f"cpu:1 of process 0 on {HOST} is slow")


def test_a_single_wrong_number_names_its_device(doctor, monkeypatch):
    monkeypatch.setattr(devices, "_OF_CPU_PEERS", 0)  # Spoiling takes time too.
    spoil(monkeypatch, "multiply", 0, lambda c: c.at[17, 5].add(1))
    spoil(monkeypatch, "increment", 2, lambda x: x.at[99].set(0))
    wrong, forgetful = json.loads(doctor("--json", status=1))["problems"]
    assert wrong.startswith(f"cpu:0 of process 0 on {HOST} gives wrong answers in a matmul")
    assert forgetful.startswith(f"cpu:2 of process 0 on {HOST} gives wrong answers from its memory")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_reference_is_exact_in_the_types_and_at_the_depth_that_accelerators_use(dtype):
    a, b = np.resize(devices._factors(1024), (2, 64, 8192))
    product = devices.multiply(a.astype(dtype), b.T.astype(dtype))
    assert devices._is_product(np.asarray(product), a, b.T)


@pytest.mark.integration
def test_a_passing_hiccup_is_forgiven(doctor, monkeypatch):
    delays = [0.15] * 5
    spoil(monkeypatch, "multiply", 1, lambda c: time.sleep(delays.pop() if delays else 0) or c)
    assert doctor(status=0).endswith("Healthy.\n")


def test_wrong_sums_and_missing_data_are_named(doctor, monkeypatch, tmp_path):
    monkeypatch.setattr(links, "all_reduce", lambda x, span: jax.lax.psum(x, span).at[0, 0, 7].add(1))
    said = doctor(f"data.train={tmp_path}/absent.jsonl", status=1)
    assert f"Problem: The all-reduce within {HOST} gives wrong sums" in said
    assert f"Problem: {HOST} cannot read the data: data.train: no file matches" in said


@pytest.mark.parametrize(
    ("probe", "extra"), [("nvidia_gpus", "cuda"), ("amd_gpus", "rocm"), ("has_tpu", "tpu")]
)
def test_an_idle_accelerator_names_the_extra_to_install(doctor, monkeypatch, probe, extra):
    monkeypatch.setattr(hardware, probe, lambda: ["one"])
    assert not list(software.idle_accelerator("cpu"))
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    assert f"Install meshrun[{extra}], and unset JAX_PLATFORMS" in doctor(status=1)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([{}, {"tflops": 620}], []),
        ([{}, {"tflops": 500, "host": "b"}], ["on b is slow: 500 TFLOP/s, where its peers reach 700"]),
        ([{"memory_gb_per_s": 1005}], ["1005 GB/s of memory bandwidth, 30% of its peak of 3350"]),
        ([{}, {"kind": "T4", "tflops": 40, "peak_tflops": None}], []),
    ],
)
def test_accelerators_are_held_to_their_peers_and_the_catalogue(changes, expected):
    found = devices.faults([replace(H100, **change) for change in changes])
    assert all(part in fault for part, fault in zip(expected, found, strict=True))


def test_a_host_with_slow_links_or_a_lost_device_is_named():
    measured = [links.Link("within", host, 8, rate, 450, True) for host, rate in (("a", 360), ("b", 20))]
    (fault,), (warning,) = links.faults(measured, "gpu"), links.warnings(measured)
    assert "within b is slow" in fault
    assert "within b reaches 20 GB/s" in warning
    (lost,) = links.missing_devices({"a": [0] * 7, "b": [0] * 8})
    assert lost.startswith("a has 7 device(s)")


def test_the_catalogue_has_bandwidths_in_the_right_units():
    for chip in catalogue().values():
        if chip.kinds:
            slowest = 10 if chip.links == "pcie" else 100
            assert slowest < chip.link_gb_per_s < chip.memory_gb_per_s < 10_000, chip.name


def test_a_run_folder_is_left_as_it_was_or_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_BYTES", 1 << 16)
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    assert storage.survey(tiny(f"run.dir={tmp_path}/empty"))[0].errors == []
    (error,) = storage.survey(tiny(f"run.dir={tmp_path}/file/run"))[0].errors
    assert "cannot write in run.dir" in error
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["empty", "file"]


def two_hosts(folders):
    """Two tasks of srun that take themselves for different hosts. Returns the statuses and the report."""
    script = """
import os, socket
me = os.environ["SLURM_PROCID"]
socket.gethostname = lambda: "node" + me
from meshrun.cli.main import run_and_exit
run_and_exit()
"""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    env = os.environ | {"SLURM_STEP_NUM_TASKS": "2", "MESHRUN_COORDINATOR": address}
    command = [sys.executable, "-P", "-c", script, "doctor", "--json", "--cpu-devices", "2"]
    tasks = [
        subprocess.Popen(
            [*command, f"run.dir={folder}"], env=env | {"SLURM_PROCID": str(i)}, stdout=subprocess.PIPE
        )
        for i, folder in enumerate(folders)
    ]
    leader, other = (task.communicate(timeout=240)[0] for task in tasks)
    assert other == b""
    return [task.returncode for task in tasks], json.loads(leader)


@pytest.mark.integration
def test_two_hosts_measure_their_links_and_find_that_they_share_no_folder(tmp_path):
    statuses, report = two_hosts([tmp_path / "a", tmp_path / "b"])
    assert statuses == [1, 1]
    assert [problem.partition(" in run.dir")[0] for problem in report["problems"]] == [
        "node0 cannot read what process 1 wrote",
        "node1 cannot read what process 0 wrote",
    ]
    found = [(link["span"], link["host"], link["sums_right"]) for link in report["links"]]
    assert found == [(span, f"node{i}", True) for span in ("within", "between") for i in range(2)]
    assert os.listdir(tmp_path) == []


def test_hosts_with_different_jaxes_are_named_before_they_compute(doctor, monkeypatch):
    versions = [{"jaxlib": "0.1", "jax-cuda12-plugin": "0.1"}] * 2 + [{"jaxlib": "0.2"}]
    processes = [software.Process(i, f"node{i}", theirs) for i, theirs in enumerate(versions)]
    monkeypatch.setattr(software, "survey", lambda: processes)
    report = json.loads(doctor("--json", status=1))
    plugin, jaxlib = report["problems"]
    assert "none on node2" in plugin
    assert "jaxlib differs between hosts: 0.1 on node0 (process 0) and 1 more; 0.2 on node2" in jaxlib
    assert report["devices"] == []


@pytest.mark.integration
def test_a_launched_doctor_reports_once(tmp_path):
    done = meshrun("launch", "local", "--processes", 2, "--cpu-devices", 1, "--doctor", cwd=tmp_path)
    said = done.stdout + done.stderr
    assert said.count("Healthy.") == 1
    assert "2 process(es) on 1 host(s)" in said
    assert "all-reduce in a host" in said
