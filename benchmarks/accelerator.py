"""On one GPU or TPU: checks each kernel against its reference, then measures a 1B Llama's speed.

    python benchmarks/accelerator.py [--tiny] [key=value ...]

It exits with 1 if a kernel is wrong. `--tiny` shrinks everything, to try the script on a CPU.
"""

import argparse
import dataclasses
import itertools
import sys
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

from meshrun.configs import RunConfig, load_config
from meshrun.models.kernels.attention import attend
from meshrun.models.kernels.cross_entropy import cross_entropy_sum
from meshrun.models.kernels.matmul import project_groups
from meshrun.models.kernels.plain_attention import Rule
from meshrun.planner.chips import peak_flops
from meshrun.planner.counts import flops_per_token, parameters
from meshrun.sharding.layout import Layout
from meshrun.trainer.data.packing import pack
from meshrun.trainer.environment import configure_jax
from meshrun.trainer.memory import is_out_of_memory
from meshrun.trainer.program import Program

# Llama 3.2 1B's shape.
FULL = [
    "model={layers: 16, d_model: 2048, heads: 32, kv_heads: 8, mlp_dim: 8192, vocab_size: 128256}",
    "model.tie_embeddings=true",
    "data={seq_len: 2048, batch_size: 8}",
]
TINY = ["model={layers: 2, d_model: 128, heads: 2, kv_heads: 1, vocab_size: 500}", "data.batch_size=4"]
# From the fastest to the leanest. Each that fits is measured.
SETTINGS = [
    ["step.remat=none"],
    ["step.remat=dots"],
    ["step.remat=full"],
    ["step.remat=dots", "step.attention=xla"],
    ["step.remat=full", "step.microbatches=4", "optimizer.name=adafactor"],
]
TOLERANCE = 0.02  # Of the error's norm to the result's, for 16-bit kernels against float32.
TIMED_STEPS = 10


def program_of(config: RunConfig) -> Program:
    return Program(config, Layout.of(config.mesh_on(1), jax.devices()[:1]))


def batch_of(config: RunConfig, rows: int) -> dict[str, np.ndarray]:
    rng, length = np.random.default_rng(0), config.data.seq_len
    tokens = rng.integers(1, config.model.vocab, (rows, length + 1))
    tokens[rng.random(tokens.shape) < 2 / length] = 0
    return pack(list(tokens), length, eos_id=0)


def worst_error(kernel: Callable, reference: Callable, *inputs: jax.Array) -> float:
    """Over the result and the gradient of each input."""

    def with_gradients(function: Callable, *inputs: jax.Array) -> list[jax.Array]:
        result, backward = jax.vjp(function, *inputs)
        cotangent = jax.random.normal(jax.random.key(1), result.shape).astype(result.dtype)
        return [x.astype(jnp.float32).ravel() for x in (result, *backward(cotangent))]

    run = jax.jit(with_gradients, static_argnums=0)
    actual = run(kernel, *inputs)
    with jax.default_matmul_precision("highest"):
        expected = run(reference, *(x.astype(jnp.float32) for x in inputs))
    errors = [jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in zip(actual, expected, strict=True)]
    return float(jnp.stack(errors).max())


def kernel_errors(program: Program) -> Iterator[tuple[str, float]]:
    model, length, compute = program.config.model, program.config.data.seq_len, program.compute
    batch, keys = batch_of(program.config, rows=2), iter(jax.random.split(jax.random.key(0), 8))

    def normal(*shape: int, scale: float = 1) -> jax.Array:
        return (scale * jax.random.normal(next(keys), shape)).astype(compute.dtype)

    def attention(kernel: str, window: int | None) -> Callable:
        chosen = dataclasses.replace(compute, attention=kernel)
        return lambda q, k, v: attend(q, k, v, jnp.asarray(batch["segments"]), Rule(window), chosen)

    q = normal(2, length, model.heads, model.head_dim, scale=model.head_dim**-0.5)
    k, v = (normal(2, length, model.kv_heads, model.head_dim) for _ in range(2))
    for kernel, window in itertools.product(dict.fromkeys([compute.attention, "xla"]), [None, length // 4]):
        error = worst_error(attention(kernel, window), attention("reference", window), q, k, v)
        yield f"attention, {kernel}, window {window}", error

    def grouped(rows: jax.Array, matrices: jax.Array) -> jax.Array:
        return project_groups(rows, matrices, jnp.array([100, 0, 300, 112]), None)

    def one_by_one(rows: jax.Array, matrices: jax.Array) -> jax.Array:
        return jnp.concatenate(
            [x @ m for x, m in zip(jnp.split(rows, [100, 100, 400]), matrices, strict=True)]
        )

    yield "grouped products", worst_error(grouped, one_by_one, normal(512, 256), normal(4, 256, 128))

    targets, weights = batch["targets"][:1], batch["weights"][:1]

    def plain_loss(hidden: jax.Array, head: jax.Array) -> jax.Array:
        logits = hidden @ head[: model.vocab].T
        return (optax.softmax_cross_entropy_with_integer_labels(logits, targets) * weights).sum()

    hidden, head = normal(1, length, 256), normal(model.padded_vocab, 256, scale=0.1)

    def loss(hidden: jax.Array, head: jax.Array) -> jax.Array:
        return cross_entropy_sum(hidden, head, targets, weights, model.vocab, compute.platform)

    yield "cross-entropy", worst_error(loss, plain_loss, hidden, head)


def tokens_per_second(program: Program) -> float:
    step, state = program.compile(), program.initialise()
    batch = jax.device_put(batch_of(program.config, program.config.data.batch_size))
    state, _ = jax.block_until_ready(step(state, batch, {}))
    start = time.perf_counter()
    for _ in range(TIMED_STEPS):
        state, metrics = step(state, batch, {})
    if not np.isfinite(metrics["loss"]):
        sys.exit("The loss is not finite.")
    return TIMED_STEPS * program.config.data.tokens_per_step / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    configure_jax()
    device = jax.devices()[0]
    if device.platform == "cpu" and not args.tiny:
        sys.exit("JAX finds no GPU or TPU. Install the cuda, rocm or tpu extra, or pass --tiny.")

    def config_with(*keys: str) -> RunConfig:
        return load_config("quickstart", [*(TINY if args.tiny else FULL), *keys, *args.overrides])

    config = config_with()
    print(f"{device.device_kind}, JAX {jax.__version__}, {parameters(config.model):,} parameters")
    wrong = False
    for name, error in kernel_errors(program_of(config)):
        wrong |= not error < TOLERANCE
        print(f"{name}: relative error {error:.1e}, {'ok' if error < TOLERANCE else 'WRONG'}", flush=True)

    peak, flops = peak_flops(device.device_kind), flops_per_token(config.model, config.data.seq_len)
    for keys in SETTINGS[: 1 if args.tiny else None]:
        try:
            speed = tokens_per_second(program_of(config_with(*keys)))
            result = f"{speed:,.0f} tokens/s, MFU " + (f"{speed * flops / peak:.1%}" if peak else "unknown")
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            result = "out of memory"
        print(f"{' '.join(keys)}: {result}", flush=True)
    sys.exit(wrong)


if __name__ == "__main__":
    main()
