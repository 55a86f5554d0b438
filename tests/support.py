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
from safetensors.numpy import load_file

from meshrun.configs import load_config
from meshrun.inference.generate import Generator
from meshrun.inference.requests import Request
from meshrun.inference.sampler import Sampler
from meshrun.inference.served import ServedModel
from meshrun.inference.source import open_model
from meshrun.inference.weights import load_weights, model_here
from meshrun.models.context import Context
from meshrun.models.sharded import ShardedModel
from meshrun.models.trees import overlaid
from meshrun.sharding.layout import Layout
from meshrun.sharding.placement import Placement, stored_shapes
from meshrun.trainer.step import TrainStep
from meshrun.trainer.tasks.language_modelling import pack
from tests.scalar import Level, Mean

ROOT = Path(__file__).parent.parent
REFERENCES = ROOT / "tests/models/references"
TORCH_PYTHON = ROOT / ".venv/torch/bin/python"
MESHRUN = [sys.executable, "-P", "-m", "meshrun.cli"]
TINY = [
    "model={layers: 2, d_model: 32, heads: 4, kv_heads: 2, mlp_dim: 48}",
    "data={train: synthetic, seq_len: 16, batch_size: 8}",
    "optimizer={lr: 1e-2, warmup_steps: 2}",
    "run.steps=6",
    "log.every=1",
]
SCALAR = [f"model.family={Level.__module__}:Level", f"task.name={Mean.__module__}:Mean"]
OPTIMISED = {"xla_backend_optimization_level": 3}


def tiny(*overrides):
    return load_config("quickstart", [*TINY, *overrides])


def scalar(*overrides):
    return tiny(*SCALAR, *overrides)


def step_of(*overrides, devices=1):
    config = tiny("model.vocab_size=250", *overrides)
    return TrainStep(ShardedModel(config, Layout.of(config.mesh_on(devices), jax.devices()[:devices])))


def packed_batch(config, seed=0):
    """Random documents of uneven length, and a last row that is mostly padding."""
    rng, data = np.random.default_rng(seed), config.data
    stream = rng.integers(1, config.model.vocab, (data.batch_size, data.seq_len + 1))
    stream[rng.random(stream.shape) < 0.12] = 0
    return pack([*stream[:-1], stream[-1, :5]], data.seq_len, eos_id=0)


def random_weights(step, seed=0):
    """The trained and the frozen ones, on the host, and so far from their initial values that every one matters."""
    rng = np.random.default_rng(seed)
    # Some norms store their scale less 1. With scales of 1, Gemma 4 would amplify a weight's last bit a thousandfold.
    scales = dict.fromkeys(["gemma2", "gemma3", "qwen3_5", "qwen3_5_moe"], 0) | {"gemma4": 0.5}
    scale = scales.get(step.config.model.family, 1)

    def draw(path, like):
        # A delta net that forgets slowly shows what leaks through its state.
        means = {"scale": scale, "output_scale": 1, "expert_scale": 1, "log_rate": -3}
        return np.float32(rng.normal(means.get(path[-1].key, 0), 0.1, like.shape))

    return jax.tree.map_with_path(draw, stored_shapes((step.placements.params, step.frozen_placements)))


def loss_and_gradients(step, weights, batch=None):
    places = step.placements.params, step.frozen_placements

    def compute(weights, batch):
        params, frozen = jax.tree.map(Placement.to_live, places, weights)
        loss, gradients = step.objective.gradients(params, batch, 3, frozen=frozen)
        return loss.total / loss.weight, jax.tree.map(Placement.to_stored, places[0], gradients)

    placed = jax.tree.map(lambda each, array: jax.device_put(array, each.stored.sharding), places, weights)
    return jax.device_get(step.model.jit(compute)(placed, batch or packed_batch(step.config)))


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


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def tensors(folder):
    return {name: array for file in folder.glob("*.safetensors") for name, array in load_file(file).items()}


def logits_of(sharded, weights, inputs, **options):
    """Of tokens, or of images with their channels first."""

    def run(weights, inputs):
        positions = np.broadcast_to(np.arange(inputs.shape[1]), inputs.shape[:2])
        model, context = sharded.definition.bind(weights), Context(positions, np.ones_like(positions))
        output = model(inputs.transpose(0, 2, 3, 1) if inputs.ndim == 4 else inputs, context)
        return model.logits(output[0]) if isinstance(output, tuple) else output

    return np.asarray(sharded.jit(run, **options)(weights, inputs))


def generated(sharded, weights, prompt, most, stop_ids=(-1,)):
    """Greedy."""
    served, request = ServedModel(sharded), Request([*map(int, prompt)], most, 0)
    Generator(served).generate(served.prepare(weights), [request], Sampler(0), stop_ids, [0])
    return request.tokens


def opened(name, *overrides):
    """A MODEL on the devices, and all its weights."""
    saved, config, _ = open_model(str(name), overrides)
    params, frozen = load_weights(saved, ours := model_here(config))
    return ours, overlaid(frozen, params)


def write_chat_tokenizer(folder):
    """A word for each letter from a to g. Both it and its template add `<s>`. Text ends at 2, and a turn at 7."""
    words = ["<unk>", "<s>", "</s>", "user", "assistant", "system", "tool", "<end>", *"abcdefg"]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    spec = dict.fromkeys(["truncation", "padding", "normalizer", "decoder"]) | {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": w, "special": True, **flags} for n, w in enumerate(words) if "<" in w
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {"type": "WordLevel", "vocab": {w: n for n, w in enumerate(words)}, "unk_token": "<unk>"},
    }
    template = (
        "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m.content }} <end> a{% endfor %}"
        "{{ ' assistant' if add_generation_prompt }}"
    )
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
