"""Checkpoints that are not as they were saved."""

import shutil

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshrun.checkpointing.checksums import checksum
from meshrun.configs import InputError
from meshrun.trainer import train
from tests.support import ROOT, SCALAR, TINY, assert_trees_equal, events, kept_steps, losses, meshrun, scalar


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    return run, train(scalar(f"run.dir={run}", "checkpoint={every: 3, keep: 2}")).state


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken[0], tmp_path / "run")


def largest(checkpoint):
    return max(checkpoint.glob("*/d/*"), key=lambda path: path.stat().st_size)


def flip(path):
    """Several bits, as parts of a data file are index nodes that later ones have replaced."""
    content = bytearray(path.read_bytes())
    for place in range(len(content) // 2 % 4096, len(content), 4096):
        content[place] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "flipped weight": lambda checkpoint: flip(largest(checkpoint)),
    "flipped record": lambda checkpoint: flip(checkpoint / "meshrun.json"),
    "truncated": lambda checkpoint: largest(checkpoint).write_bytes(largest(checkpoint).read_bytes()[:1000]),
    "missing file": lambda checkpoint: largest(checkpoint).unlink(),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_the_run_falls_back_sets_the_bad_one_aside_and_ends_as_it_would_have(unbroken, run, kind, capsys):
    DAMAGE[kind](run / "checkpoints/6")
    state, _ = train(scalar(f"run.dir={run}", "checkpoint.keep=1"))
    assert_trees_equal(state, unbroken[1])
    assert losses(run) == losses(unbroken[0])
    (aside,) = run.glob("checkpoints/6.damaged-*")
    assert [(e["checkpoint"], e["path"]) for e in events(run, "damaged_checkpoint")] == [(6, str(aside))]
    assert [event["step"] for event in events(run, "restore")] == [3]
    assert "The checkpoint of step 6 is damaged" in capsys.readouterr().err


def test_if_none_is_sound_the_run_is_refused_and_all_stay(run):
    for step in (3, 6):
        flip(largest(run / f"checkpoints/{step}"))
    with pytest.raises(InputError, match=r"No checkpoint in .* is intact \(step 6: .*step 3: "):
        train(scalar(f"run.dir={run}"))
    assert (kept_steps(run), len(losses(run))) == ([3, 6], 6)


@pytest.mark.integration
def test_an_unreadable_checkpoint_gets_one_short_message(run):
    for step in (3, 6):
        DAMAGE["truncated"](run / f"checkpoints/{step}")
    said = meshrun("train", *TINY, *SCALAR, f"run.dir={run}", status=2, cwd=ROOT).stderr.splitlines()
    assert len(said) == 2, said
    assert said[1].startswith("meshrun: No checkpoint in")


def test_a_run_whose_checkpoints_have_vanished_does_not_start_afresh(run):
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(InputError, match="No checkpoint in"):
        train(scalar(f"run.dir={run}"))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 191), st.integers(0, 31), st.integers(1, 191))
def test_a_checksum_notices_any_flipped_bit_and_any_swap(place, bit, distance):
    words = np.random.default_rng(0).integers(2**32, size=192, dtype=np.uint32)
    flipped, swapped, other = words.copy(), words.copy(), (place + distance) % 192
    flipped[place] ^= 1 << bit
    swapped[[place, other]] = words[[other, place]]
    sums = {int(jax.jit(checksum)(each.reshape(4, 6, 8))) for each in (words, flipped, swapped)}
    assert len(sums) == 3
