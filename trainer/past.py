"""A resumed run must find the data that its steps have seen."""

from ..checkpointing.info import CheckpointInfo, past_data
from ..common.errors import InputError
from ..configs import RunConfig
from ..corpus import Corpus, Tokenizer, open_corpus


def corpus_after(
    config: RunConfig, tokenizer: Tokenizer | None, origin: CheckpointInfo | None, resuming: bool
) -> Corpus:
    corpus = open_corpus(config, tokenizer)
    if origin and resuming:
        _check_same_past(config, corpus, origin)
    return corpus


def _check_same_past(config: RunConfig, corpus: Corpus, origin: CheckpointInfo) -> None:
    now, then = past_data(config.data, corpus, origin.step), origin.past_data
    if now["weights"] != then["weights"]:
        raise refusal(origin, f"data.train's weights for steps 1 to {origin.step} have changed")
    if now["skips"] != then["skips"]:
        raise refusal(origin, f"data.skip_batches leaves out batches that steps 1 to {origin.step} have seen")
    if now["digests"] != then["digests"]:
        held_out = config.data.held_out != origin.config.data.held_out
        cause = (
            "the fraction that data.eval holds out of data.train" if held_out else "the text of data.train"
        )
        raise refusal(origin, f"{cause} has changed")


def refusal(origin: CheckpointInfo, cause: str) -> InputError:
    return InputError(
        f"Cannot go on from {origin.path}: {cause}. Undo that, or start a new run with another run.dir."
    )
