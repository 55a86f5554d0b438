"""The notebooks, and `train` in a cell, in a real kernel."""

import base64
import io
import re

import nbclient
import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from PIL import Image

from meshrun.configs import InputError
from meshrun.planner import plan
from meshrun.trainer import layout, train
from tests.support import ROOT, TINY, kept_steps, rows, wait_for

pytestmark = pytest.mark.integration


def executed(name, folder, monkeypatch):
    """The outputs of each code cell."""
    monkeypatch.delenv("XLA_FLAGS")  # They train for long enough to want optimised code.
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def printed(outputs):
    return "".join(output.get("text", "") for output in outputs)


def pages(outputs):
    return [output.data["text/html"] for output in outputs if "text/html" in output.get("data", {})]


def test_train_and_sample(tmp_path, monkeypatch):
    _, first, second, sampled = executed("train_and_sample", tmp_path, monkeypatch)
    progress, result = pages(first)  # One display, redrawn in place.
    assert '<progress value="60" max="60"' in progress
    plot = Image.open(io.BytesIO(base64.b64decode(re.search('base64,(.*?)"', progress)[1])))
    assert (31, 119, 180, 255) in [colour for _, colour in plot.getcolors(2**16)]  # The first curve's.
    assert f"{rows(tmp_path / 'runs/notebook/metrics.jsonl')[5]['eval_loss']:.4g}</td>" in result
    assert "step 80: held-out loss" in printed(second)
    assert len(printed(sampled)) > 10


@pytest.mark.slow
def test_learn_by_reward(tmp_path, monkeypatch):
    _, _, trained, sampled = executed("learn_by_reward", tmp_path, monkeypatch)
    assert re.search(
        r'reward [\d.]+ .*length .*\d{3}= -&gt; .*alt="the reward"', pages(trained)[0], re.DOTALL
    )
    assert rows(tmp_path / "runs/by-reward/metrics.jsonl")[-1]["eval_reward"] > 0.8
    assert "123=321" in printed(sampled)


def test_meshes_and_plans(tmp_path, monkeypatch):
    _, plans, layout, trained = executed("meshes_and_plans", tmp_path, monkeypatch)
    assert re.search("<th[^>]*>h100:512</th><th[^>]*>v5p:512</th>", pages(plans)[0])
    assert "embed over fsdp" in pages(layout)[0]
    assert "mesh={fsdp: 4, tensor: 2}" in printed(trained)
    first, second = map(float, re.findall(r"the last loss is (\S+)", printed(trained)))
    assert first == pytest.approx(second, abs=1e-4)


@pytest.mark.hub
def test_fine_tune(tmp_path, monkeypatch):
    before, _, _, after, files = executed("fine_tune", tmp_path, monkeypatch)
    assert "captain" not in printed(before)
    assert "Aye, captain: 12." in printed(after)
    assert "model.safetensors" in files[-1].data["text/plain"]


def test_an_interrupted_cell_saves_and_can_be_run_again(tmp_path):
    manager, client = start_new_kernel(cwd=tmp_path)
    run, keys = tmp_path / "run", [*TINY, "run.dir=run", "run.steps=100000"]
    try:
        client.execute_interactive(
            "from meshrun.configs import load_config; from meshrun.trainer import train"
        )
        for _ in range(2):
            before = max(kept_steps(run), default=0)
            client.execute(f"train(load_config('quickstart', {keys}))", stop_on_error=False)
            wait_for(lambda before=before: len(rows(run / "metrics.jsonl")) > before + 2)
            manager.interrupt_kernel()
            reply, steps = client.get_shell_msg(timeout=120)["content"], rows(run / "metrics.jsonl")
            assert [row["step"] for row in steps] == [*range(1, kept_steps(run)[-1] + 1)]
            assert reply["traceback"] == [
                f"Stopped: Saved step {len(steps)} in {run}. The same command carries on from there."
            ]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize(("call", "arguments"), [(train, ()), (layout, (8,)), (plan, ("h100:8",))])
def test_a_name_in_place_of_a_config_is_explained(call, arguments):
    with pytest.raises(InputError, match="Get one from load_config"):
        call("quickstart", *arguments)
