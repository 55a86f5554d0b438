from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshrun.corpus import open_corpus
from meshrun.trainer.data.loader import EvalBatches, TrainBatches
from meshrun.trainer.data.mixture import Mixture
from meshrun.trainer.tasks import make_task
from meshrun.trainer.tasks.language_modelling import pack
from tests.support import tiny, write_documents

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def test_padding_is_no_target_even_where_its_id_ends_documents():
    for eos in (2, 0):
        batch = pack([np.array([5, 6, eos])], 5, eos_id=eos)
        assert batch["weights"].tolist() == [[1, 1, 0, 0, 0]]
        assert batch["segments"].tolist() == [[1, 1, 1, 0, 0]]


def test_packed_documents_restart_their_positions():
    batch = pack([np.array([5, 6, 2, 7, 2, 8])], 5, eos_id=2)
    assert batch["positions"].tolist() == [[0, 1, 2, 0, 1]]
    assert batch["segments"].tolist() == [[1, 1, 1, 2, 2]]
    assert batch["targets"][batch["weights"] > 0].tolist() == [6, 2, 2]


@quick
@given(
    st.lists(
        st.lists(st.sampled_from([0, 0.1, 1, 2.5, 7]), min_size=3, max_size=3).filter(any),
        min_size=1,
        max_size=3,
    )
)
def test_a_mixture_follows_its_weights_and_skips_no_row(phases):
    mixture = Mixture([(100 * i, weights) for i, weights in enumerate(phases)])
    picks = [mixture[row] for row in range(100 * len(phases))]
    for source in range(3):
        taken = [index for chosen, index in picks if chosen == source]
        assert taken == list(range(len(taken)))
    for i, weights in enumerate(phases):
        counts = Counter(source for source, _ in picks[100 * i : 100 * (i + 1)])
        for source, weight in enumerate(weights):
            assert abs(counts[source] - 100 * weight / sum(weights)) <= (2 if weight else 0)


def batches_of(*overrides):
    config = tiny(*overrides)
    return TrainBatches(make_task(config), open_corpus(config))


@pytest.fixture
def numbered_rows(tmp_path):
    """Exactly 24 rows of 4 tokens, each of one letter."""
    (tmp_path / "rows.txt").write_text("".join(4 * chr(ord("a") + i) for i in range(24)))
    return [f"data.train={tmp_path}/rows.txt", "data.seq_len=4"]


def epoch(batches, number):
    return [
        row[0] for step in range(3) for row in batches.read(3 * number + step, range(8))["tokens"].tolist()
    ]


def test_each_epoch_has_every_row_once_in_an_order_of_its_own(numbered_rows):
    first, second = batches_of(*numbered_rows), batches_of(*numbered_rows, "run.seed=1")
    orders = [epoch(first, 0), epoch(first, 1), epoch(second, 0), epoch(second, 1)]
    assert all(sorted(order) == list(range(ord("a"), ord("a") + 24)) for order in orders)
    assert len(set(map(tuple, orders))) == 4


def test_a_host_reads_its_rows_of_the_same_batch_at_any_step(numbered_rows):
    whole = batches_of(*numbered_rows).read(10**9, range(8))["tokens"]
    np.testing.assert_array_equal(
        batches_of(*numbered_rows).read(10**9, [2, 3, 7])["tokens"], whole[[2, 3, 7]]
    )


def test_weights_change_after_the_given_step(tmp_path):
    for letter in "ab":
        (tmp_path / letter).write_text(letter * 500)
    batches = batches_of(f"data.train=[{tmp_path}/a, {{path: {tmp_path}/b, weight: {{0: 0, 2: 3}}}}]")
    counts = [int((batches.read(step, range(8))["tokens"][:, 0] == ord("b")).sum()) for step in range(4)]
    assert counts == [0, 0, 6, 6]


@pytest.mark.parametrize("seq_len", [5, 16, 4000])
def test_evaluation_has_every_target_once(tmp_path, seq_len):
    texts = write_documents(tmp_path / "eval.jsonl")
    config = tiny(f"data.eval={tmp_path}/eval.jsonl", f"data.seq_len={seq_len}")
    source = EvalBatches(make_task(config), open_corpus(config), f"{tmp_path}/eval.jsonl")
    batches = [source.read(i, range(8)) for i in range(len(source))]
    targets = np.concatenate([batch["targets"][batch["weights"] > 0] for batch in batches])
    assert bytes(targets.tolist()) == b"".join(text.encode()[1:] + b"\xff" for text in texts)
