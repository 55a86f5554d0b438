"""A model and a task of one's own. From this folder: meshrun train convnet.yaml data.train=IMAGES"""

import itertools
import math

import jax
import optax
from flax import nnx
from jaxtyping import Array, Float, Key

from meshrun.configs.families import CustomConfig
from meshrun.models.context import Context
from meshrun.trainer.tasks import Batch, Classify, Loss


class ConvNet(nnx.Module):
    def __init__(self, config: CustomConfig, *, rngs: nnx.Rngs, widths: list[int]) -> None:
        sizes = itertools.pairwise([config.channels, *widths])
        self.convolutions = nnx.List(nnx.Conv(*size, (3, 3), strides=2, rngs=rngs) for size in sizes)
        side = math.ceil(config.image_size / 2 ** len(widths))
        self.classifier = nnx.Linear(side * side * widths[-1], len(config.labels), rngs=rngs)

    def __call__(
        self, x: Float[Array, "batch side side channels"], context: Context
    ) -> Float[Array, "batch labels"]:
        for convolution in self.convolutions:
            x = jax.nn.relu(convolution(x))
        return self.classifier(x.reshape(len(x), -1))


class SmoothedClassify(Classify):
    """Label smoothing (arXiv:1512.00567)."""

    def loss(self, model: ConvNet, batch: Batch, keys: Key[Array, " batch"] | None) -> Loss:
        logits, labels, weights = self.logits(model, batch, keys), batch["labels"], batch["weights"]
        targets = optax.smooth_labels(
            jax.nn.one_hot(labels, logits.shape[-1]), self.config.task.options["smoothing"]
        )
        total = (weights * optax.softmax_cross_entropy(logits, targets)).sum()
        return Loss(total, weights.sum(), {"accuracy": (weights * (logits.argmax(-1) == labels)).sum()})
