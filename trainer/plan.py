"""All that the config and the files decide before JAX is needed: the data, and whether to resume."""

import contextlib
from dataclasses import dataclass

from ..checkpointing.frozen_info import check_teacher
from ..checkpointing.info import (
    CheckpointInfo,
    candidate_steps,
    find_info,
    load_info,
    none_is_intact,
)
from ..common.errors import InputError
from ..common.paths import as_path
from ..configs import RunConfig
from ..configs.families.classifier import ClassifierConfig
from ..corpus import Corpus, Tokenizer, load_saved_tokenizer, load_tokenizer, open_corpus, with_labels
from ..corpus.tokenizer.files import is_as_written
from ..journal import Damaged, RunFolder
from ..journal.trackers import check_trackers
from .length import Length, with_length
from .past import check_same_model_and_batches, corpus_after, refusal, seen_by, with_parent_batches, with_pins
from .record import source_digest
from .rollouts.rewards import Rewards


@dataclass(frozen=True)
class RunPlan:
    config: RunConfig
    folder: RunFolder
    corpus: Corpus
    origin: CheckpointInfo | None
    """The newest checkpoint that seems intact."""
    kept: list[int]
    """The checkpoints that the run folder held."""
    source_digest: str | None
    length: Length


def plan_run(config: RunConfig) -> RunPlan:
    check_trackers(config.log)
    Rewards(config)
    folder = RunFolder(config.run.dir)
    folder.check_not_foreign()
    kept, origin = folder.checkpoint_steps(), _origin(config, folder)
    resumed = origin if origin and origin.folder.path == folder.path else None
    config = _with_derived_keys(config, origin, bool(resumed))
    if origin:
        check_same_model_and_batches(config, origin, bool(resumed))
        if config.run.key == "run.steps":  # No need to wait for the data.
            _check_not_past(config, origin)
    check_teacher(config)
    source = source_digest(config, origin)
    if origin and not config.model.init_from:
        config = config.with_keys("model", init_from=origin.config.model.init_from)
    corpus = corpus_after(config, origin and _tokenizer_of(origin, config), origin, bool(resumed))
    config, length = with_length(config, corpus, origin, bool(resumed))
    if origin:
        _check_not_past(config, origin)
    folder.check_writable()

    config = config.with_keys("model", vocab_size=corpus.vocab_size)
    config = config.model_copy(update={"data": config.data.anchored()})
    return RunPlan(config, folder, corpus, origin, kept, source, length)


def data_of(config: RunConfig) -> tuple[RunConfig, Corpus]:
    """The data as `train` would see it, with nothing written to the run folder."""
    origin = _origin(config, folder := RunFolder(config.run.dir))
    tokenizer, resuming = None, bool(origin and origin.folder.path == folder.path)
    with contextlib.suppress(InputError):  # What could not go on from that run may still be shown.
        tokenizer = origin and _tokenizer_of(origin, config)
    config = _with_derived_keys(config, origin, resuming)
    corpus = open_corpus(config, tokenizer, seen_by(origin, config) if origin and resuming else None)
    return with_length(config, corpus, origin, resuming)[0], corpus


def _with_derived_keys(config: RunConfig, origin: CheckpointInfo | None, resuming: bool) -> RunConfig:
    config = with_pins(_with_recorded_skips(config, origin), origin)
    config = with_parent_batches(config, origin, resuming)
    if not origin:
        return with_labels(config)
    model, then = config.model, origin.config.model
    config = config.with_keys("model", vocab_size=model.vocab_size or then.vocab_size)
    if isinstance(model, ClassifierConfig) and (model.init_from or not model.labels):
        return config.with_keys("model", labels=getattr(then, "labels", ()))
    return config


def _with_recorded_skips(config: RunConfig, origin: CheckpointInfo | None) -> RunConfig:
    """The batches that rollbacks have left out stay out, without the user having to say so."""
    folder, skips = RunFolder(config.run.dir), origin.config.data.skipped_until(origin.step) if origin else ()
    if folder.holds_run():
        skips += folder.config().data.skip_batches
    return config.model_copy(update={"data": config.data.skipping(skips)})


def _origin(config: RunConfig, folder: RunFolder) -> CheckpointInfo | None:
    """The newest checkpoint whose record is intact. Only reading its arrays will tell whether they are."""
    damage = {}
    for step in candidate_steps(folder):
        try:
            return load_info(folder, step)
        except Damaged as error:
            damage[step] = error.cause
    if damage:
        raise none_is_intact(folder, damage)
    return find_info(config.run.branch_from) if config.run.branch_from else None


def _check_not_past(config: RunConfig, origin: CheckpointInfo) -> None:
    if (run := config.run).steps < origin.step:
        end = "" if run.key == "run.steps" else f" ends at step {run.steps}"
        raise InputError(
            f"{run.length}{end}, but {origin.path} is already at step {origin.step}. "
            f"Raise {run.key}, or start a new run with another run.dir."
        )


def _tokenizer_of(origin: CheckpointInfo, config: RunConfig) -> Tokenizer:
    saved, name = load_saved_tokenizer(origin.folder.path), config.data.tokenizer
    then = origin.config.data
    # A name keeps its first meaning: new sources add no characters, and a resume needs no download.
    same_name = (name, config.data.eos_token) == (then.tokenizer, then.eos_token) and not as_path(
        name
    ).exists()
    if not (same_name or is_as_written(saved, config.data) or load_tokenizer(config.data) == saved):
        raise refusal(origin, f"data.tokenizer ({name}) is not the tokenizer that it was trained with")
    return saved
