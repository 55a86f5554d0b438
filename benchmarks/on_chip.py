"""The parts of accelerator.py, which runs each as `on_chip.py PART [--tiny]` in an empty folder."""

import contextlib
import dataclasses
import functools
import json
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from meshrun.configs import RunConfig, load_config
from meshrun.corpus.tokenizer import ByteTokenizer
from meshrun.inference.model import Model
from meshrun.inference.served import ServedModel
from meshrun.journal import RunFolder
from meshrun.journal.lines import Row
from meshrun.models.compute import choose_compute
from meshrun.models.kernel_choice import TRIALS, tolerance, worst_error
from meshrun.models.kernels.cross_entropy import cross_entropy_and_z_loss, token_losses
from meshrun.models.sharded import ShardedModel
from meshrun.planner.chips import peak_flops
from meshrun.planner.counts import flops_per_token
from meshrun.runtime.environment import configure_jax
from meshrun.sharding.layout import Layout
from meshrun.trainer import train
from meshrun.trainer.memory import is_out_of_memory
from meshrun.trainer.step import TrainStep
from meshrun.trainer.tasks.language_modelling import pack

TINY = "--tiny" in sys.argv
# Llama 3.2 1B's shape; a sixth of the layers and half of the experts of Qwen3 30B-A3B; and one that saves quickly.
LLAMA = [
    "model={layers: 16, d_model: 2048, heads: 32, kv_heads: 8, mlp_dim: 8192, vocab_size: 128256}",
    "model.tie_embeddings=true",
]
EXPERTS = [
    "model={family: qwen3_moe, layers: 8, d_model: 2048, heads: 32, kv_heads: 4, head_dim: 128, mlp_dim: 768}",
    *("model.vocab_size=32768", "model.experts=64", "model.experts_per_token=8"),
]
SMALL = ["model={layers: 8, d_model: 768, heads: 12, kv_heads: 4}", "optimizer={lr: 1e-3, warmup_steps: 10}"]
SMALL_EXPERTS = [*SMALL, "model.family=mixtral", "model.mlp_dim=512", "model.experts=16"]
SHRUNK = [
    *("model.layers=2", "model.d_model=128", "model.heads=2", "model.kv_heads=1", "model.mlp_dim=384"),
    *("model.vocab_size=500", "data.seq_len=128", "data.batch_size=4"),
    *("step.precision=bf16", "step.attention=pallas", "step.grouped_matmul=pallas"),
]
STEPS, TIMED_STEPS = (20, 2) if TINY else (60, 10)
# A GPU adds the embedding's gradient in no fixed order, and training amplifies that.
MOST_DRIFT = 0.02
# Between the log-probabilities of two programs in 16 bits, on average.
MOST_GAP = 0.05


def config_of(shape: list[str], *keys: str) -> RunConfig:
    data = ["data.seq_len=2048", "data.batch_size=8", "data.eval=null", f"run.steps={STEPS}", "log.every=1"]
    few_experts = (
        ["model.experts=4", "model.experts_per_token=2"] if shape in (EXPERTS, SMALL_EXPERTS) else []
    )
    return load_config("quickstart", [*data, *shape, *(SHRUNK + few_experts if TINY else []), *keys])


def found(what: str, **figures: Any) -> None:
    print(json.dumps({"what": what} | figures, default=lambda number: number.tolist()), flush=True)


@contextlib.contextmanager
def trying(what: str) -> Iterator[Callable[..., None]]:
    try:
        yield functools.partial(found, what)
    except Exception as error:
        traceback.print_exc()
        found(what, ok=False, error="out of memory" if is_out_of_memory(error) else f"{error!r:.300}")


def one_device(config: RunConfig, at_hand: bool = True) -> Layout:
    return Layout.of(config.mesh_on(1), jax.devices()[:1], at_hand)


def kernels() -> None:
    """Each against its reference, forward and backward."""
    gpu = jax.default_backend() != "tpu"
    attention = [
        ["model.head_dim=64"],
        ["model.head_dim=128", "model.sliding_window=50"],
        ["model.head_dim=80", "model.family=bert"],
        ["model.head_dim=256", "model.family=gemma2"],
        ["model.head_dim=192", "model.family=deepseek_v3"],
        ["model.head_dim=64", "model.family=gpt_oss"],
        ["model.head_dim=256", "model.family=gemma4"],
        ["step.attention=xla"],
        *([["step.attention=cudnn"], ["data.seq_len=197"]] if gpu else []),
    ]
    grouped = [["model.family=mixtral", f"step.precision={each}"] for each in ("bf16", "fp8", "int8")]
    for job, cases in {"attention": attention, "grouped_matmul": grouped}.items():
        for keys in cases:
            with trying(f"{job}, {' '.join(keys)}") as report:
                config = config_of(SMALL, "model.vocab_size=500", *keys)
                compute, notes = choose_compute(config, one_device(config, at_hand=False))
                error = np.max([*TRIALS[job](config, compute)])
                report(
                    kernel=getattr(compute, job), error=error, notes=notes, ok=error < tolerance(job, compute)
                )
    _losses()


def _losses() -> None:
    config, rng = config_of(LLAMA), np.random.default_rng(0)
    model, rows, platform = config.model, (2, config.data.seq_len), jax.default_backend()
    targets, weights = rng.integers(model.vocab, size=rows), rng.random(rows, np.float32)
    hidden, head = rng.normal(size=(*rows, 256)), rng.normal(scale=0.1, size=(model.padded_vocab, 256))

    def plain(hidden: jax.Array, head: jax.Array) -> jax.Array:
        logits = hidden @ head[: model.vocab].T
        return (optax.softmax_cross_entropy_with_integer_labels(logits, targets) * weights).sum()

    for way, loss in {
        "tokens": lambda *both: cross_entropy_and_z_loss(*both, targets, weights, model.vocab, platform)[0],
        "words": lambda *both: (weights * token_losses(*both, targets, model.vocab, platform)).sum(),
    }.items():
        with trying(f"cross-entropy by chunks of {way}") as report:
            error = worst_error(loss, plain, hidden.astype(jnp.bfloat16), head.astype(jnp.bfloat16))
            report(error=error, ok=error < 0.02)


class Interruption(Exception):
    pass


def trained(name: str, shape: list[str], *keys: str, stop_at: int | None = None) -> list[Row]:
    """On the source of Python's standard library."""

    def stop(row: Row) -> None:
        if row["step"] == stop_at:
            raise Interruption

    config = config_of(shape, f"run.dir={name}", *keys)
    if stop_at:
        with contextlib.suppress(Interruption):
            train(config, stop)
    return train(config).metrics


def events(name: str, kind: str) -> list[Row]:
    return [event for event in RunFolder(name).events() if event["event"] == kind]


def compared(name: str, rows: list[Row], straight: list[Row]) -> dict[str, Any]:
    ours, theirs = (np.array([row["loss"] for row in each]) for each in (rows, straight))
    drift, resumed = np.abs(ours / theirs - 1).max(), [event["step"] for event in events(name, "restore")]
    alarms = len(events(name, "rollback"))
    ok = drift < MOST_DRIFT and ours[-1] < 0.8 * ours[0] and len(resumed) == 1 and not alarms
    return {
        "first": ours[0],
        "last": ours[-1],
        "resumed_at": resumed,
        "drift": drift,
        "alarms": alarms,
        "ok": ok,
    }


def resume() -> None:
    """A run that stops and resumes, with checks of the chip on the way, against one that doesn't."""
    for name, shape in {"dense": SMALL, "experts": SMALL_EXPERTS}.items():
        with trying(f"stop and resume, {name}") as report:
            straight = trained(f"{name}-straight", shape)
            rows = trained(name, shape, f"recovery.check_every={STEPS // 3}", stop_at=STEPS // 2)
            report(**compared(name, rows, straight))


def offload() -> None:
    """It comes first, as a device's peak memory never falls."""
    with trying("optimiser and activations in host memory") as report:
        keys = ["step.offload_optimizer=true", "step.remat=offload", f"recovery.check_every={STEPS // 3}"]
        rows = trained("offloaded", SMALL, *keys, stop_at=STEPS // 2)
        straight = trained("plain", SMALL, "step.remat=full")
        figures = {key: [rows[-1][key], straight[-1][key]] for key in ("memory_gib", "step_seconds")}
        report(**figures, **compared("offloaded", rows, straight))


def speeds(shape: list[str], *settings: list[str]) -> None:
    """Each row is one document, so attention skips only what the count of FLOPs leaves out."""
    for keys in settings:
        with trying(" ".join(keys)) as report:
            config = config_of(shape, *keys)
            train_step, data = TrainStep(ShardedModel(config, one_device(config))), config.data
            tokens = np.random.default_rng(0).integers(
                1, config.model.vocab, (data.batch_size, data.seq_len + 1)
            )
            seconds = _step_seconds(train_step, jax.device_put(pack(list(tokens), data.seq_len, eos_id=0)))
            speed, peak = (
                data.tokens_per_step / seconds,
                peak_flops(train_step.model.layout.device.device_kind),
            )
            mfu = peak and round(speed * flops_per_token(config.model, data.seq_len) / peak, 4)
            used = dataclasses.asdict(train_step.model.compute)
            report(
                precision=used["quantise"] or "bf16",
                kernels=[used["attention"], used["grouped_matmul"]],
                tokens_per_s=round(speed),
                mfu=mfu,
                notes=train_step.model.notes,
            )


def _step_seconds(train_step: TrainStep, batch: Any) -> float:
    step, state = train_step.compile(), train_step.initialise()
    rates = train_step.rates(state.step)
    state, _ = jax.block_until_ready(step(state, batch, {}, rates))
    began = time.perf_counter()
    for _ in range(TIMED_STEPS):
        state, metrics = step(state, batch, {}, rates)
    if not np.isfinite(metrics["loss"]):
        raise FloatingPointError("The loss is not finite.")
    return (time.perf_counter() - began) / TIMED_STEPS


def dense() -> None:
    cudnn = [] if jax.default_backend() == "tpu" else [["step.attention=cudnn"]]
    speeds(LLAMA, ["step.precision=bf16"], ["step.precision=fp8"], *cudnn, ["step.remat=attention"])


def experts() -> None:
    speeds(EXPERTS, *([f"step.precision={each}", "step.remat=attention"] for each in ("bf16", "fp8")))


def families() -> None:
    """A delta net, latent attention with a balancing bias, and attention sinks, each stopped and resumed."""
    for family in ("qwen3_5", "deepseek_v3", "gpt_oss"):
        with trying(family) as report:
            keys = [f"model.family={family}"]
            straight, rows = (
                trained(f"{family}-straight", SMALL, *keys),
                trained(family, SMALL, *keys, stop_at=STEPS // 2),
            )
            report(tokens_per_s=round(rows[-1]["tokens_per_s"]), **compared(family, rows, straight))


def generate() -> None:
    """Its speed, and its log-probabilities against those of the training kernels."""
    config, tokens = config_of(LLAMA), 16 if TINY else 256
    step = TrainStep(ShardedModel(config, one_device(config)))
    served, weights = ServedModel(step.model), step.model.jit(lambda: step.objective.initial_weights({}))()
    model = Model(served, served.prepare(weights, consume=True), ByteTokenizer())
    for count in (1, 4) if TINY else (1, 32, 256):
        with trying(f"{count} prompts") as report:
            prompts = np.random.default_rng(0).integers(255, size=(count, 64)).tolist()
            model.generate(prompts, max_tokens=tokens)
            began, completions = time.perf_counter(), model.generate(prompts, max_tokens=tokens)
            speed = sum(len(each.tokens) for each in completions) / (time.perf_counter() - began)
            scores = model.score(prompts, [each.tokens for each in completions])
            gaps = [np.subtract(a.logprobs, b.logprobs) for a, b in zip(completions, scores, strict=True)]
            gap = np.abs(np.concatenate(gaps)).mean()
            report(tokens_per_s=round(speed), logprob_gap=gap, ok=gap < MOST_GAP)


def grpo() -> None:
    """The last of three steps, on 64 completions of up to 256 tokens."""
    with trying("a GRPO step") as report:
        Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": f"{n} ="}) + "\n" for n in range(64)))
        task = "task={name: grpo, rewards: [{name: regex, pattern: '[a-e]'}], samples: 4}"
        data = ["data.seq_len=32"] if TINY else ["data.seq_len=512", "data.batch_size=64", "step.remat=full"]
        last = trained("grpo", LLAMA, task, *data, "data.train=prompts.jsonl", "run.steps=3")[-1]
        figures = {
            key: last[key] for key in ("step_seconds", "completion_length", "sampler_gap", "memory_gib")
        }
        report(**figures, ok=last["sampler_gap"] < MOST_GAP and np.isfinite(last["grad_norm"]))


def profile() -> None:
    with trying("profile") as report:
        last = trained("profiled", SMALL_EXPERTS, "log.profile=[10, 14]", "log.every=20")[-1]
        found("NVML", **_meters(last))
        (verdict,) = events("profiled", "profile")
        scopes = verdict["scopes"].keys() >= {"experts", "attention/mix", "loss", "optimizer"}
        read = sum(
            verdict["shares"].values()
        )  # Of the time: the rest went to operations that it could not name.
        report(
            **{key: verdict[key] for key in ("bound", "shares", "scopes", "operations")},
            ok=scopes and read > 0.9,
        )


def _meters(row: Row) -> dict[str, Any]:
    meters = {key: row.get(key) for key in ("gpu_utilisation", "gpu_watts", "energy_kwh")}
    return meters | (
        {"ok": all(meters.values())} if jax.default_backend() == "gpu" else {"skipped": "no GPU"}
    )


def main() -> None:
    configure_jax()
    device = jax.devices()[0]
    if device.platform == "cpu" and not TINY:
        sys.exit("JAX finds no GPU or TPU. Install the cuda or tpu extra, or pass --tiny.")
    found("device", kind=device.device_kind, jax=jax.__version__)
    parts = kernels, resume, dense, experts, offload, profile, families, generate, grpo
    {part.__name__: part for part in parts}[sys.argv[1]]()


if __name__ == "__main__":
    main()
