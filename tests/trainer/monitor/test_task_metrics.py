"""A task's sums, means and maxima, against NumPy on the batches that it saw."""

import jax.numpy as jnp
import numpy as np
import pytest

from meshrun.configs import InputError
from meshrun.corpus import open_corpus
from meshrun.trainer import train
from meshrun.trainer.data.loader import EvalBatches, TrainBatches
from meshrun.trainer.monitor.screens import progress_line
from meshrun.trainer.tasks import Max, Mean, Sum, make_task
from tests import scalar as plain
from tests.support import losses, scalar, write_documents


class Counting(plain.Mean):
    def loss(self, model, batch, keys):
        loss, targets, real = super().loss(model, batch, keys), batch["targets"], batch["weights"] > 0
        letters = real & (targets > 96)
        metrics = {
            "spaces": Sum(real & (targets == 32)),
            "letter": Mean(letters * targets, letters),
            "lowest": Max(jnp.where(real.any(1), -targets.sum(1), -jnp.inf)),
            "watched_loss": Mean(100 * loss.total, loss.weight),
            "never": Mean(0, 0),
        }
        return loss._replace(metrics=metrics | {name: Sum(1) for name in self.config.task.options})


def expected(batches):
    targets, weights = (np.concatenate([each[name] for each in batches]) for name in ("targets", "weights"))
    seen = targets[weights > 0]
    lowest = -targets[weights.any(1)].sum(1).min()
    return {"spaces": (seen == 32).sum(), "letter": seen[seen > 96].mean(), "lowest": lowest}


@pytest.mark.parametrize("layout", [["mesh={data: 2, fsdp: 4}", "step.microbatches=2"], ["mesh={fsdp: 8}"]])
def test_a_line_covers_all_steps_since_the_last_and_an_evaluation_all_its_batches(layout, tmp_path, capsys):
    write_documents(tmp_path / "text.jsonl", count=300)
    keys = [
        f"data.train={tmp_path}/text.jsonl",
        "data.eval=0.2",
        "data.batch_size=16",
        "log.every=3",
        *layout,
    ]
    config = scalar(*keys, f"task.name={__name__}:Counting", "run.dir=run", "checkpoint.every=4")
    rows = train(config).metrics
    screen, task, corpus = capsys.readouterr().err, make_task(config), open_corpus(config)
    assert [row["step"] for row in rows] == [
        3,
        4,
        6,
    ]  # A save ends an interval, or a kill would lose part of it.
    for row, steps in zip(rows, (range(3), [3], [4, 5]), strict=True):
        wanted = expected([TrainBatches(task, corpus).read(step, range(16)) for step in steps])
        assert {name: row[name] for name in wanted} == pytest.approx(wanted)
        assert (f"spaces {wanted['spaces']} " in screen, row["never"]) == (True, None)
    held_out = EvalBatches(task, corpus, *corpus.eval)
    wanted = expected([held_out.read(number, range(16)) for number in range(len(held_out))])
    assert len(held_out) > 1
    assert {name: rows[-1][f"eval_{name}"] for name in wanted} == pytest.approx(wanted)

    train(scalar(*keys, "run.dir=unwatched"))
    assert losses(tmp_path.cwd() / "unwatched") == pytest.approx([rows[0]["loss"], rows[2]["loss"]])


def test_a_name_that_meshrun_logs_is_refused():
    with pytest.raises(InputError, match="a metric `tokens`"):
        train(scalar(f"task.name={__name__}:Counting", "task.options={tokens: 1}"))


def test_the_live_line_makes_room_for_dpos_metrics():
    row = {
        "step": 10,
        "loss": 0.5,
        "accuracy": 0.75,
        "chosen_reward": -0.125,
        "reward_margin": 1.5,
        "grad_norm": 1.0,
    }
    row |= {
        "lr": 1e-3,
        "step_seconds": 1.0,
        "tokens_per_s": 1e3,
        "mfu": None,
        "memory_gib": 1.0,
        "cost_usd": None,
    }
    own = "step 10/20  loss 0.5000  accuracy 0.75  chosen_reward -0.125  "
    assert progress_line(row, 20).startswith(f"{own}reward_margin 1.5  lr")
    assert progress_line(row, 20, brief=True) == f"{own}0:00:10 left"
    assert progress_line(row, 20, brief=True, columns=100) == f"{own}reward_margin 1.5  0:00:10 left"
