"""GRPO's loss and gradients on fixed completions, for each variant, against those of TRL's own trainer.

python benchmarks/grpo_against_trl.py              # against the stored results, as the tests do
python benchmarks/grpo_against_trl.py TRL_PYTHON   # stores them anew; that interpreter has trl==1.20.*
"""

import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

TESTS = Path(__file__).parent.parent / "tests"
MODEL, STORED = TESTS / "models/references/llama", TESTS / "trainer/references/grpo.npz"
END, SAMPLES, MOST, VOCAB = 2, 4, 6, 50
REFERENCE_SCALE = 0.9  # The reference model is the policy with smaller weights.

_rng = np.random.default_rng(0)
PROMPTS = [prompt for n in (3, 6, 1, 4) for prompt in [_rng.integers(3, VOCAB, n).tolist()] * SAMPLES]
LENGTHS = [0, 5, 6, 2, 6, 6, 1, 3, 4, 2, 6, 5, 1, 3, 6, 2]  # Before the end token; 6 leaves it no room.
COMPLETIONS = [[*_rng.integers(3, VOCAB, n).tolist(), END][:MOST] for n in LENGTHS]
NOISE = _rng.normal(size=(len(PROMPTS), MOST))
FIRST = [1, 0, 0, 0.5, 0.2, 3, -1, 0, 0.7, 0.7, 0.7, 0.7, 0, 1, 1, 0]
ONE = [(1.0, FIRST)]
# No function scores the second completion, and the last group has a single score.
TWO = [
    (0.7, [1, None, *FIRST[2:6], None, *FIRST[7:13], None, None, None]),
    (-2.0, [0.3, None, None, 1, 0, 0.5, 1, None, 0, 0, 1, 0.25, 1, None, None, None]),
]

# Our keys; TRL's; the deviation of the sampler's log-probabilities from the model's; weights and rewards.
_KL = {"beta": 0.5, "temperature": 0.7}
_GSPO = {"importance_sampling_level": "sequence", "loss_type": "grpo", "num_iterations": 2}
VARIANTS = {
    "dapo": ({}, {}, 0, ONE),
    "grpo": ({"normalise": "completions"}, {"loss_type": "grpo"}, 0, ONE),
    "dr_grpo": (
        {"normalise": "max_tokens", "scale_rewards": False},
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
        0,
        ONE,
    ),
    "masked_truncation": ({"mask_truncated": True}, {"mask_truncated_completions": True}, 0, ONE),
    "weights_and_none": ({}, {}, 0, TWO),
    "correction": ({}, {}, 0.6, ONE),
    "clip_higher": (
        {"updates": 2, "clip": [0.2, 0.28]},
        {"num_iterations": 2, "epsilon_high": 0.28},
        0.3,
        ONE,
    ),
    "kl_and_temperature": (_KL, _KL, 0.3, ONE),
    "gspo_with_kl": (
        {"ratio": "completion", "normalise": "completions", "updates": 2, "mask_truncated": True, **_KL},
        {"epsilon": 3e-4, "epsilon_high": 4e-4, "mask_truncated_completions": True, **_GSPO, **_KL},
        0.05,
        ONE,
    ),
}


def in_trl(name: str, scratch: str) -> dict[str, np.ndarray]:
    import datasets
    import tokenizers
    import torch
    import transformers
    import trl

    _, keys, deviation, rewards = VARIANTS[name]
    plain, logprobs = transformers.AutoModelForCausalLM.from_pretrained(MODEL), NOISE * deviation
    for row, (prompt, completion) in enumerate(zip(PROMPTS, COMPLETIONS, strict=True)):
        logits = plain(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1].detach()
        each = (logits / keys.get("temperature", 1)).log_softmax(-1)[range(len(completion)), completion]
        logprobs[row, : len(completion)] += each.numpy()
    logprobs = logprobs.astype(np.float32)
    sampled = [row[: len(each)].tolist() for row, each in zip(logprobs, COMPLETIONS, strict=True)]

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCAB)}, "w0"))
    sizes = {
        "per_device_train_batch_size": len(PROMPTS),
        "num_generations": SAMPLES,
        "max_completion_length": MOST,
    }
    weights, correction = (
        [weight for weight, _ in rewards],
        {"vllm_importance_sampling_mode": "token_truncate"},
    )
    correction["vllm_importance_sampling_clip_max"] = 2.0
    records = [{"prompt": "w3"} for _ in PROMPTS]
    trainer = trl.GRPOTrainer(
        str(MODEL),
        [lambda scores=scores, **_: scores for _, scores in rewards],
        trl.GRPOConfig(
            scratch, use_cpu=True, bf16=False, reward_weights=weights, **sizes, **correction, **keys
        ),
        datasets.Dataset(datasets.table.InMemoryTable.from_pylist(records), fingerprint="fixed"),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token=f"w{END}", pad_token="w0"
        ),
        rollout_func=lambda *_: {"prompt_ids": PROMPTS, "completion_ids": COMPLETIONS, "logprobs": sampled},
    )
    for weight in trainer.ref_model.parameters() if trainer.ref_model else ():
        weight.data *= REFERENCE_SCALE
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions(records)
    if (
        trainer.num_iterations > 1
    ):  # As in a later update, when the model has moved on from the one that sampled.
        inputs["old_per_token_logps"] = inputs["sampling_per_token_logps"]
    trainer.use_vllm = bool(deviation)  # All that this still does is to correct for the sampler.
    (loss := trainer.compute_loss(trainer.model, inputs)).backward()
    gradients = [weight.grad.numpy().ravel() for _, weight in sorted(trainer.model.named_parameters())]
    logged = {"reward": "reward", "kl": "kl", "completion_length": "completions/mean_length"}
    logged["truncated"] = "completions/clipped_ratio"
    logged |= {} if "importance_sampling_level" in keys else {"clipped": "clip_ratio/region_mean"}
    metrics = {
        ours: found[0] for ours, theirs in logged.items() if (found := trainer._metrics["train"][theirs])
    }
    return {"logprobs": logprobs, "gradients": np.concatenate(gradients), "loss": loss.item(), **metrics}


def samples_of(name: str, stored: dict[str, np.ndarray]) -> list:
    from meshrun.inference.requests import Completion
    from meshrun.trainer.tasks.samples import Sample

    return [
        Sample(
            prompt,
            None,
            Completion(
                "", ids, stored["logprobs"][row, : len(ids)].tolist(), "stop" if END in ids else "length"
            ),
            {str(n): scores[row] for n, (_, scores) in enumerate(VARIANTS[name][3])},
        )
        for row, (prompt, ids) in enumerate(zip(PROMPTS, COMPLETIONS, strict=True))
    ]


def as_weights(flat: np.ndarray) -> dict:
    """Numbers in the order of Transformers' names, as a tree of ours."""
    from meshrun.inference.source import open_model
    from meshrun.inference.weights import load_weights, model_here

    tensors = dict(sorted(load_file(MODEL / "model.safetensors").items()))
    parts = np.split(flat, np.cumsum([x.size for x in tensors.values()])[:-1])
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(MODEL / "config.json", folder)
        shaped = {key: part.reshape(x.shape) for (key, x), part in zip(tensors.items(), parts, strict=True)}
        save_file(shaped, f"{folder}/model.safetensors")
        return load_weights(None, model_here(open_model(folder, ["data.tokenizer=bytes"])[1]))[0]


@functools.cache
def policy() -> dict:
    import jax

    tensors = sorted(load_file(MODEL / "model.safetensors").items())
    return jax.device_get(as_weights(np.concatenate([x.ravel() for _, x in tensors])))


_compiled = {}


def differences(name: str, *overrides: str, devices: int = 1) -> dict[str, float]:
    """The largest, of the loss, of each metric and of the gradients."""
    import jax

    from meshrun.configs import load_config
    from meshrun.models.sharded import ShardedModel
    from meshrun.sharding.layout import Layout
    from meshrun.sharding.placement import Placement
    from meshrun.trainer.objective import Objective

    keys, _, _, rewards = VARIANTS[name]
    stored = {key.partition("/")[2]: x for key, x in np.load(STORED).items() if key.startswith(f"{name}/")}
    functions = [{"name": f"mine:f{n}", "weight": weight} for n, (weight, _) in enumerate(rewards)]
    task = {"name": "grpo", "samples": SAMPLES, "max_tokens": MOST, "rewards": functions, **keys}
    sizes = f"data={{seq_len: 12, batch_size: {len(PROMPTS)}}}"
    config = load_config("quickstart", [f"model.init_from={MODEL}", f"task={task}", sizes, *overrides])
    model = ShardedModel(config, Layout.of(config.mesh_on(devices), jax.devices()[:devices]))
    objective = Objective(model)

    def gradients(weights: dict, batch: dict) -> tuple:
        params = jax.tree.map(Placement.to_live, model.trained, weights)
        reference = jax.tree.map(lambda x: REFERENCE_SCALE * x, params) if config.task.beta else None
        loss, gradients = objective.gradients(params, batch, 0, frozen=reference)
        return loss, jax.tree.map(Placement.to_stored, model.trained, gradients)

    # The other keys are the host's business.
    program = overrides, *(str(keys.get(key)) for key in ("beta", "temperature", "ratio", "clip", "updates"))
    batch = objective.task.from_samples(samples_of(name, stored), len(PROMPTS))
    batch = {key: jax.device_put(x, objective.batch_shapes[key].sharding) for key, x in batch.items()}
    loss, ours = jax.device_get(_compiled.setdefault(program, model.jit(gradients))(policy(), batch))
    sums, theirs = {"loss": loss.total, **loss.metrics}, jax.device_get(as_weights(stored["gradients"]))
    gaps = jax.tree.leaves(jax.tree.map(lambda a, b: np.abs(a - b).max(), ours, theirs))
    scalars = {key: abs(sums[key] / loss.weight - x) for key, x in stored.items() if not x.ndim}
    return scalars | {"gradients": np.max(gaps)}


if __name__ == "__main__":
    if sys.argv[1:] == ["--in-trl"]:
        with tempfile.TemporaryDirectory() as scratch:
            results = {f"{name}/{key}": x for name in VARIANTS for key, x in in_trl(name, scratch).items()}
        np.savez_compressed(STORED, **results)
        sys.exit()
    if sys.argv[1:]:
        subprocess.run([sys.argv[1], __file__, "--in-trl"], check=True)
    found = {name: differences(name) for name in VARIANTS}
    for name, gaps in found.items():
        print(f"{name:20}", "  ".join(f"{key} {gap:.0e}" for key, gap in gaps.items()))
    sys.exit(not all(gap < 1e-5 for gaps in found.values() for gap in gaps.values()))
