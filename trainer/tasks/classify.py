"""One class for each text or image."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Key, UInt8

from ...corpus.examples.labelled import LABEL_BYTES, has_images
from ...corpus.tokens import Ids
from ...models.context import Context
from .task import Batch, ExampleInfo, HostBatch, Loss, Task

_SHIFT = 8  # An image moves by up to one part in so many.


class Classify(Task):
    reads = "classify"

    def example(self, row: Ids, draw: ExampleInfo) -> HostBatch:
        if has_images(self.config):
            label = int.from_bytes(row[:LABEL_BYTES].astype(np.uint8), "little")
            inputs = {"images": self._image(row[LABEL_BYTES:], draw)}
        else:
            label, real = row[0], row[1:] > 0
            inputs = {"tokens": row[1:] - real, "segments": real.astype(np.int32)}
        return inputs | {
            "labels": np.array(max(label - 1, 0), np.int32),
            "weights": np.array(label > 0, np.float32),
        }

    def loss(self, model: Any, batch: Batch, keys: Key[Array, " batch"] | None) -> Loss:
        logits, labels, weights = self.logits(model, batch, keys), batch["labels"], batch["weights"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        right = logits.argmax(-1) == labels
        return Loss((weights * losses).sum(), weights.sum(), {"accuracy": (weights * right).sum()})

    def logits(
        self, model: Any, batch: Batch, keys: Key[Array, " batch"] | None
    ) -> Float[Array, "batch labels"]:
        if has_images(self.config):
            shape: Any = self.config.model
            inputs = (batch["images"] / 255 - jnp.array(shape.image_mean)) / jnp.array(shape.image_std)
            segment_ids = jnp.ones((len(inputs), 1), jnp.int32)
        else:
            inputs, segment_ids = batch["tokens"], batch["segments"]
        positions = jnp.broadcast_to(jnp.arange(segment_ids.shape[1]), segment_ids.shape)
        return model(inputs, Context(positions, segment_ids, keys, compute=self.compute)).astype(jnp.float32)

    def _image(self, pixels: Ids, draw: ExampleInfo) -> UInt8[np.ndarray, "side side channels"]:
        shape: Any = self.config.model
        side, augment = shape.image_size, self.config.task.augment if draw.training else ()
        image = pixels.astype(np.uint8).reshape(side, side, -1)
        if "flip" in augment and draw.rng.random() < 0.5:
            image = image[:, ::-1]
        if "shift" in augment:  # The edge's pixels fill the gap.
            moved = np.arange(side) + draw.rng.integers(-(side // _SHIFT), side // _SHIFT + 1, (2, 1))
            image = image[np.ix_(*moved.clip(0, side - 1))]
        return image
