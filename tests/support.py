"""Tiny runs, for tests of every folder."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

from meshrun.configs import load_config
from meshrun.sharding.layout import Layout
from meshrun.trainer.data.packing import pack
from meshrun.trainer.program import Program

ROOT = Path(__file__).parent.parent
MESHRUN = [sys.executable, "-P", "-m", "meshrun.cli"]
TINY = [
    "model={layers: 2, d_model: 32, heads: 4, kv_heads: 2, mlp_dim: 48}",
    "data={train: synthetic, seq_len: 16, batch_size: 8}",
    "optimizer={lr: 1e-2, warmup_steps: 2}",
    "run.steps=6",
    "log.every=1",
]


def tiny(*overrides):
    return load_config("quickstart", [*TINY, *overrides])


def program(*overrides, devices=1):
    config = tiny("model.vocab_size=250", *overrides)
    return Program(config, Layout.of(config.mesh_on(devices), jax.devices()[:devices]))


def packed_batch(config, seed=0):
    """Random documents of uneven length, and a last row that is mostly padding."""
    rng, data = np.random.default_rng(seed), config.data
    stream = rng.integers(1, config.model.vocab, (data.batch_size, data.seq_len + 1))
    stream[rng.random(stream.shape) < 0.12] = 0
    return pack([*stream[:-1], stream[-1, :5]], data.seq_len, eos_id=0)


def perturbed(params, seed=0):
    """Weights on the host, far enough from their initial values that every one of them matters."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda w: np.asarray(w) + rng.normal(0, 0.1, w.shape).astype(np.float32), params)


def assert_trees_close(actual, expected, **tolerance):
    def compare(path, a, b):
        np.testing.assert_allclose(a, b, err_msg=jax.tree_util.keystr(path), **tolerance)

    jax.tree.map_with_path(compare, actual, expected)


def assert_trees_equal(actual, expected):
    assert_trees_close(actual, expected, rtol=0, atol=0)


def write_documents(path, count=60, seed=0):
    rng, words = random.Random(seed), ["mesh", "run", "shard", "step", "token", "pod", "é"]
    texts = [" ".join(rng.choices(words, k=rng.randint(1, 12))) for _ in range(count)]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return texts


def meshrun(*args, status=0, cwd=None, env=None):
    done = subprocess.run(
        [*MESHRUN, *map(str, args)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | (env or {}),
        timeout=240,
    )
    assert done.returncode == status, done.stderr
    return done


def rows(path):
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def losses(run):
    return [row["loss"] for row in rows(run / "metrics.jsonl")]


def kept_steps(run):
    return sorted(int(marker.parent.name) for marker in run.glob("checkpoints/*/meshrun.json"))


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return result


def events(run, name):
    return [event for event in rows(run / "events.jsonl") if event["event"] == name]
