"""What the screen says of a step that is not finite."""

import contextlib

import numpy as np
import pytest

from meshrun.configs import RunError
from meshrun.trainer import train
from meshrun.trainer.data.loader import TrainBatches
from meshrun.trainer.recovery.nonfinite import is_fault
from tests.faulty import faulty
from tests.support import ROOT, meshrun, scalar

PIPELINE = ["mesh={stage: 2, fsdp: 2, tensor: 2}", "step.interleave=2"]
BACKWARD = "backward pass, in layer 2, and reaches the gradient of stack.block.mlp."


@pytest.mark.parametrize(
    ("fault", "keys", "cause"),
    [
        pytest.param("backward", [], BACKWARD, marks=pytest.mark.integration),
        pytest.param("forward", PIPELINE, "forward pass, in layer 2.", marks=pytest.mark.slow),
        pytest.param("backward", PIPELINE, BACKWARD, marks=pytest.mark.slow),
        pytest.param("backward", ["model.lora={rank: 2, base: int8}"], BACKWARD, marks=pytest.mark.slow),
        pytest.param(
            "overflow",
            ["mesh={data: 4, context: 2}", "step={scan: false, microbatches: 2, precision: fp16}"],
            "forward pass, in layer 2.",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_screen_and_the_last_error_name_the_layer(fault, keys, cause, capsys):
    with pytest.raises(RunError, match=r"meshrun debug \S+/run --step 1`") as error:
        train(faulty(fault, "recovery={patience: 3, max_rollbacks: 0}", "log.every=100", *keys))
    screen = capsys.readouterr().err
    assert cause in str(error.value)
    assert (screen.count("so the update is skipped"), screen.count(cause)) == (1, 1)


def test_lone_bad_steps_are_told_at_once_and_then_less_often(monkeypatch, capsys):
    read = TrainBatches.read

    def spoilt(self, index, rows):
        batch = read(self, index, rows)
        return batch | {"weights": batch["weights"] * np.float32("nan" if index % 3 == 1 else 1)}

    monkeypatch.setattr(TrainBatches, "read", spoilt)
    train(scalar("run.steps=36", "log.every=100"))
    told = [
        line.partition(":")[0] for line in capsys.readouterr().err.splitlines() if "is not finite" in line
    ]
    assert told == ["Step 2", "Step 5", "Step 8", "Step 11", "Step 23"]


def test_an_update_that_ruins_a_weight_is_blamed_on_that_weight(capsys):
    with pytest.raises(RunError, match=r"--step 3`.* The first weight at fault is parts\."):
        train(scalar("optimizer.name=tests.faulty:breaks_at_3", "run.steps=3", "run.dir=ends"))
    with contextlib.suppress(RunError):
        train(scalar("optimizer.name=tests.faulty:breaks_at_3", "recovery.max_rollbacks=0"))
    assert "has left the weight parts not finite" in capsys.readouterr().err


def test_an_overflow_is_routine_while_the_loss_scale_can_fall():
    steps = [(1, np.inf, 1024), (1, np.inf, 1), (np.nan, np.nan, 1024), (1, 1, 1)]
    names = "loss", "grad_norm", "loss_scale"
    assert [is_fault(dict(zip(names, each, strict=True))) for each in steps] == [False, True, True, False]


@pytest.mark.slow
def test_two_processes_name_the_layer_together(tmp_path):
    (tmp_path / "faulty.yaml").write_text(
        faulty("forward", "recovery={patience: 2, max_rollbacks: 0}").to_yaml()
    )
    launch = "launch", "local", "--processes", 2, "--max-restarts", 1, tmp_path / "faulty.yaml"
    done = meshrun(*launch, status=1, env={"PYTHONPATH": str(ROOT)})
    assert "It begins in the forward pass, in layer 2." in done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr
