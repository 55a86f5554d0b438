"""Saves in the background, one checkpoint at a time, and deletes old ones only once a newer one is whole."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from jaxtyping import Array, PyTree

from ...configs.errors import RunError
from ...configs.run import CheckpointConfig
from ...journal import Journal, RunFolder
from ..state import TrainState
from .arrays import as_dictionaries


class Saver:
    def __init__(self, config: CheckpointConfig, folder: RunFolder, journal: Journal | None) -> None:
        """Only the leader has a journal."""
        self._config, self._folder, self._journal = config, folder, journal
        self._orbax = ocp.AsyncCheckpointer(ocp.StandardCheckpointHandler())
        self._background = ThreadPoolExecutor(1, "saver")
        self._finishing: Future[None] | None = None

    def save(self, step: int, state: TrainState, record: dict[str, Any]) -> None:
        """Returns once the state is in host memory. Raises if the save before this one has failed."""
        if not _all_finite(state):
            raise RunError(
                f"The weights are no longer finite at step {step}, so they were not saved. "
                "Lower optimizer.lr; the run resumes from its last checkpoint."
            )
        self._wait()
        began = time.monotonic()
        with self._naming_the_path(step):
            arrays = ocp.args.StandardSave(as_dictionaries(state))
            self._orbax.save(self._folder.checkpoint_path(step), args=arrays)
        self._finishing = self._background.submit(self._finish, step, record, began)

    def check(self) -> None:
        if self._finishing and self._finishing.done():
            self._wait()

    def close(self) -> None:
        with self._background:
            self._wait()
        self._orbax.close()

    def _wait(self) -> None:
        finishing, self._finishing = self._finishing, None
        if finishing:
            finishing.result()

    def _finish(self, step: int, record: dict[str, Any], began: float) -> None:
        with self._naming_the_path(step):
            self._orbax.wait_until_finished()
            if not self._journal:
                return
            self._journal.flush()  # A resume from this step will never write these metrics again.
            self._folder.commit_checkpoint(step, record)
        self._journal.event("save", step=step, seconds=round(time.monotonic() - began, 3))
        for old in self._folder.checkpoint_steps()[: -self._config.keep]:
            if not self._config.keep_every or old % self._config.keep_every:
                self._folder.delete_checkpoint(old)

    @contextmanager
    def _naming_the_path(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            path = self._folder.checkpoint_path(step)
            raise RunError(
                f"Cannot save {path}: {str(error)[:300]}. Older checkpoints are untouched."
            ) from error


@jax.jit
def _all_finite(tree: PyTree) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
