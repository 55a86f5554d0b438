"""A resumed run must find the data that its steps have seen."""

from ..checkpointing.info import CheckpointInfo, past_data
from ..common.errors import InputError
from ..configs import RunConfig
from ..corpus import Corpus, Tokenizer, open_corpus


def corpus_after(
    config: RunConfig, tokenizer: Tokenizer | None, origin: CheckpointInfo | None, resuming: bool
) -> Corpus:
    if not (origin and resuming):
        return open_corpus(config, tokenizer)
    digests = origin.past_data["digests"]
    seen = {
        source.label: digests[str(n)]
        for n, source in enumerate(config.data.train_sources)
        if str(n) in digests
    }
    try:
        corpus = open_corpus(config, tokenizer, seen)
    except InputError as error:
        raise InputError(
            f"{error} To go on from other data than the run has seen, {_branch(origin)}"
        ) from None
    _check_same_past(config, corpus, origin)
    return corpus


def _branch(origin: CheckpointInfo) -> str:
    return f"branch from it: set run.branch_from={origin.folder.path} and a new run.dir."


def _check_same_past(config: RunConfig, corpus: Corpus, origin: CheckpointInfo) -> None:
    now, then = past_data(config.data, corpus, origin.step), origin.past_data
    if now["weights"] != then["weights"]:
        raise refusal(origin, f"data.train's weights for steps 1 to {origin.step} have changed")
    if now["skips"] != then["skips"]:
        raise refusal(origin, f"data.skip_batches leaves out batches that steps 1 to {origin.step} have seen")
    if now["digests"] != then["digests"]:
        if config.data.held_out != origin.config.data.held_out:
            raise refusal(origin, "the fraction that data.eval holds out of data.train has changed")
        raise InputError(
            f"Cannot go on from {origin.path}: the text of data.train has changed, or an earlier meshrun read it "
            f"differently and its cache is gone. Restore either, or {_branch(origin)}"
        )


def refusal(origin: CheckpointInfo, cause: str) -> InputError:
    return InputError(
        f"Cannot go on from {origin.path}: {cause}. Undo that, or start a new run with another run.dir."
    )
