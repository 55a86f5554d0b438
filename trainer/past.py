"""A run must find the data that its steps have seen, and each of its hosts the same."""

from ..checkpointing.info import CheckpointInfo, past_data
from ..common.errors import InputError, RunError
from ..configs import RunConfig
from ..configs.data import Source
from ..corpus import Corpus, Tokenizer, open_corpus
from ..corpus.remote import pinned, unpinned
from ..runtime import hosts


def corpus_after(
    config: RunConfig, tokenizer: Tokenizer | None, origin: CheckpointInfo | None, resuming: bool
) -> Corpus:
    if not (origin and resuming):
        return open_corpus(config, tokenizer)
    try:
        corpus = open_corpus(config, tokenizer, seen_by(origin, config))
    except InputError as error:
        raise InputError(
            f"{error} To go on from other data than the run has seen, {_branch(origin)}"
        ) from None
    _check_same_past(config, corpus, origin)
    return corpus


def seen_by(origin: CheckpointInfo, config: RunConfig) -> dict[str, str]:
    """The digests of the sources that its steps have drawn from, by label."""
    digests, sources = origin.past_data["digests"], enumerate(config.data.train_sources)
    return {source.label: digests[str(n)] for n, source in sources if str(n) in digests}


def with_pins(config: RunConfig, origin: CheckpointInfo | None) -> RunConfig:
    """A data set on the Hub stays at the commit at which the run first met it. Its label stays as it was typed."""
    then = (*origin.config.data.train_sources, *origin.config.data.eval_sources) if origin else ()

    def pin(source: Source) -> Source:
        if not source.path.startswith("hf://"):
            return source
        floating = source.path.replace("@main", "", 1)
        known = (
            each.path
            for each in then
            if each.label == source.path or (each.label == source.label and unpinned(each.path) == floating)
        )
        try:
            return source.model_copy(
                update={"path": next(known, None) or pinned(source.path), "name": source.label}
            )
        except ConnectionError as error:
            raise RunError(f"{source.path}: {error}.") from None

    for key, sources in (("train", config.data.train_sources), ("eval", config.data.eval_sources)):
        if (pins := tuple(map(pin, sources))) != sources:
            config = config.with_keys("data", **{key: pins})
    return config


def check_hosts_agree(corpus: Corpus) -> None:
    """Files may change between two hosts' looks at them, or differ between their disks."""
    mine = [tokens.digest for tokens in (*corpus.train.values(), *corpus.eval.values())]
    if host := hosts.first(hosts.from_leader(mine) != mine and hosts.name()):
        raise RunError(
            f"{host} finds other data than the first host does. Give all hosts the same files, or name a finished "
            "cache that they share."
        )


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
