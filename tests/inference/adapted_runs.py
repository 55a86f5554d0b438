"""Runs whose trained weights have moved at random, which takes no compiled step."""

import jax
import numpy as np

from meshrun.checkpointing.arrays import finish_writing, start_writing
from meshrun.checkpointing.checksums import Checksummer
from meshrun.checkpointing.frozen import store_frozen
from meshrun.checkpointing.info import CheckpointInfo
from meshrun.checkpointing.weights import first_frozen, imported
from meshrun.configs.hub.init_from import KEY
from meshrun.configs.loading import config_from
from meshrun.corpus import load_tokenizer
from meshrun.inference.weights import model_here
from meshrun.journal import RunFolder
from meshrun.models.trees import overlaid
from meshrun.sharding.placement import stored_shapes
from meshrun.trainer.record import source_digest


def first_weights(model):
    zeros = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), stored_shapes(model.trained))
    frozen = first_frozen(model, model.frozen(), lambda: jax.random.key(0)) if model.frozen() else {}
    return overlaid(zeros, imported(model, model.trained)), frozen


def begun(config):
    params, frozen = first_weights(model := model_here(config))
    return model, overlaid(frozen, params)


def saved_run(path, source, *keys, step=1, moved=0.1):
    config = config_from({}, [f"model.init_from={source}", f"run.dir={path}", *keys])
    model, folder, rng = (
        model_here(config),
        RunFolder(path),
        np.random.default_rng([step, *path.name.encode()]),
    )
    params, frozen = first_weights(model)

    def trained(weight, like):
        return jax.device_put(
            np.asarray(weight) + moved * rng.standard_normal(like.shape, np.float32), like.sharding
        )

    state = {"params": jax.tree.map(trained, params, stored_shapes(model.trained))}
    path.mkdir(exist_ok=True)
    folder.write_config(config.to_yaml())
    (path / "versions.json").write_text("{}")
    load_tokenizer(config.data).save(path)
    if frozen:
        store_frozen(folder, frozen, model)
    start_writing(folder.checkpoint_path(step), state)()
    finish_writing(folder.checkpoint_path(step))
    checksums, provenance = (
        Checksummer(model.layout)(state).by_name(),
        {KEY: source_digest(config, None) or ""},
    )
    folder.commit_checkpoint(
        step, CheckpointInfo(folder, step, config, {}, checksums, 0, provenance).to_record()
    )
    return path
