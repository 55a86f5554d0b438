"""Group relative policy optimisation (arXiv:2402.03300), with the variants of DAPO, Dr. GRPO and GSPO."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from ...configs import RunConfig
from ...corpus.tokens import Ids
from ...models.context import ComputeOptions
from ...models.decoder import LanguageModel
from ...models.kernels.cross_entropy import token_losses
from .samples import Sample, completion_states, sample_arrays
from .task import Batch, ExampleInfo, HostBatch, Loss, Task

_LOGGED = "logged/"
_SMALLEST_DEVIATION = 1e-4
_LARGEST_CORRECTION = 2.0
_LARGEST_LOG_RATIO = 20.0


class GRPO(Task):
    """The host sees the whole step, so it gives each token its share of the loss, and no split can change that."""

    loss_tells_health = False

    def __init__(self, config: RunConfig, compute: ComputeOptions) -> None:
        super().__init__(config, compute)
        self.needs_reference = config.task.beta > 0

    def example(self, row: Ids, draw: ExampleInfo) -> HostBatch:
        return {"prompt": row}

    def from_samples(self, samples: Sequence[Sample], rows: int) -> HostBatch:
        task, most, count = self.config.task, self.config.completion_tokens, len(samples)
        batch = sample_arrays(samples, rows, self.config.data.seq_len, most)
        by_function = np.array([[*each.rewards.values()] for each in samples], float).reshape(
            count, len(task.rewards)
        )
        unscored = np.isnan(by_function).all(1)
        rewards = np.where(
            unscored, np.nan, np.nansum(by_function * [each.weight for each in task.rewards], 1)
        )
        truncated = np.array([each.completion.finish == "length" for each in samples], bool)
        advantages = self.advantages(rewards.reshape(-1, task.samples))

        sampled = batch["mask"][:count]
        mask = sampled * ~(truncated[:, None] & task.mask_truncated)
        lengths, each_token = mask.sum(1, keepdims=True), count / max(mask.sum(), 1)
        shares = {"tokens": each_token, "completions": 1 / np.maximum(lengths, 1), "max_tokens": 1 / most}
        logged = {
            "reward": _filled(rewards),
            "unscored": unscored,
            "completion_length": sampled.sum(1),
            # The mean surprise of what was drawn estimates it without bias.
            "entropy": -batch["sampler_logprobs"][:count].sum(1) * count / max(sampled.sum(), 1),
            "truncated": truncated,
            "flat_groups": np.repeat(~advantages.any(1), task.samples),
        }
        for name, scores in zip(task.reward_names, by_function.T, strict=True) if task.rewards[1:] else ():
            logged[f"reward/{name}"] = _filled(scores)
        own = {
            "mask": mask,
            "weights": mask * shares[task.normalise],
            "token_shares": mask * each_token,
            "advantages": advantages.ravel(),
            "real": np.ones(count),
            **{_LOGGED + name: values for name, values in logged.items()},
        }
        padding = [(0, rows - count), (0, 0)]
        return batch | {name: np.pad(x, padding[: x.ndim]).astype(np.float32) for name, x in own.items()}

    def advantages(
        self, rewards: Float[np.ndarray, "prompts samples"]
    ) -> Float[np.ndarray, "prompts samples"]:
        """A reward of NaN is none: it is left out of its group, and gets 0."""
        counts = np.isfinite(rewards).sum(1, keepdims=True)
        # From the best, so that equal rewards give exactly 0 whatever their mean rounds to.
        relative = rewards - np.fmax.reduce(rewards, 1, keepdims=True)
        centred = np.nan_to_num(relative - np.nansum(relative, 1, keepdims=True) / np.maximum(counts, 1))
        deviation = np.sqrt(np.square(centred).sum(1, keepdims=True) / np.maximum(counts - 1, 1))
        return centred / (deviation + _SMALLEST_DEVIATION) if self.config.task.scale_rewards else centred

    def with_reference(self, reference: LanguageModel, batch: Batch) -> Batch:
        return batch | {"reference": self.logprobs(reference, batch)}

    def loss(self, model: LanguageModel, batch: Batch, keys: Key[Array, " batch"] | None) -> Loss:
        task, mask, sampler = self.config.task, batch["mask"], batch["sampler_logprobs"]
        logprobs, advantages = self.logprobs(model, batch), batch["advantages"][:, None]
        # In a single update the old policy is this one, and the sampler differs from it only by rounding.
        old = jax.lax.stop_gradient(logprobs) if task.updates == 1 else sampler
        correction = jnp.minimum(jnp.exp(mask * (old - sampler)), _LARGEST_CORRECTION)
        log_ratio = mask * (logprobs - old)
        ratio = token_ratio = jnp.exp(_bounded(log_ratio))
        if task.ratio == "completion":
            lengths = jnp.maximum(mask.sum(1, keepdims=True), 1)
            ratio = jnp.exp(_bounded(log_ratio.sum(1, keepdims=True) / lengths))
        free, clipped = ratio * advantages, jnp.clip(ratio, 1 - task.clip[0], 1 + task.clip[1]) * advantages
        losses = -correction * jnp.where(clipped < free, clipped, free)
        by_token = {"clipped": clipped < free, "sampler_gap": jnp.abs(logprobs - sampler)}
        if self.needs_reference:
            difference = _bounded(mask * (batch["reference"] - logprobs))
            # Without the token's own ratio, this estimate has the divergence's value but not its gradient.
            by_token["kl"] = token_ratio * (jnp.expm1(difference) - difference)
            losses += task.beta * by_token["kl"]
        metrics = {
            name.removeprefix(_LOGGED): x.sum() for name, x in batch.items() if name.startswith(_LOGGED)
        }
        metrics |= {name: (batch["token_shares"] * values).sum() for name, values in by_token.items()}
        return Loss((batch["weights"] * losses).sum(), batch["real"].sum(), metrics)

    def logprobs(self, model: LanguageModel, batch: Batch) -> Float[Array, "batch max_tokens"]:
        """At the temperature that sampled."""
        hidden, temperature = completion_states(model, batch, self.compute), self.config.task.temperature
        return -token_losses(
            hidden / temperature,
            model.head_weight,
            batch["targets"],
            model.vocab_size,
            self.compute.platform,
            model.logit_cap and model.logit_cap / temperature,
            self.compute.wire_dtype(hidden.dtype),
        )


def _filled(scores: Float[np.ndarray, " batch"]) -> Float[np.ndarray, " batch"]:
    """Their mean stands in for those that are missing, and so stays what it is."""
    return np.nan_to_num(scores, nan=np.nansum(scores) / max(np.isfinite(scores).sum(), 1))


def _bounded(log_ratio: Array) -> Array:
    return jnp.clip(log_ratio, -_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
