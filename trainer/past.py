"""A run must find the data that its steps have seen, and each of its hosts the same."""

from ..checkpointing.info import CheckpointInfo, branch_keys, fixed_keys, past_data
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


def with_parent_batches(config: RunConfig, origin: CheckpointInfo | None, resuming: bool) -> RunConfig:
    """A branch's row numbers and token counts go on from its parent's, whatever shape those batches had."""
    before = origin.config.data.before_branch if origin else ()
    if origin and not resuming:
        before = tuple(origin.config.data.stretches(0, origin.step))
        own = config.data.model_copy(update={"before_branch": ()}).stretches(0, origin.step)
        before = () if tuple(own) == before else before
    if before == config.data.before_branch:
        return config
    config = config.with_keys("data", before_branch=before)
    if tokens := config.run.tokens:
        config = config.with_keys("run", steps=config.data.steps_for(tokens))
    # A table of positions defaults to the length of a row, but a branch to shorter ones has its parent's.
    length, table = config.data.seq_len, origin and origin.config.model.longest_row
    if table and config.model.longest_row == length < table:
        config = config.with_keys("model", max_positions=table)
    return config


def check_same_model_and_batches(config: RunConfig, origin: CheckpointInfo, resuming: bool) -> None:
    data, table = config.data, origin.config.model.longest_row
    if table and data.seq_len > table:
        raise refusal(
            origin,
            f"it has learnt model.max_positions={table} positions, which cannot grow to data.seq_len={data.seq_len} "
            "as rotary ones can",
        )
    now, then = fixed_keys(config), fixed_keys(origin.config)
    changed = {k: f"{k} was {then.get(k)}, now {now.get(k)}" for k in now | then if now.get(k) != then.get(k)}
    if fixed := [change for key, change in changed.items() if key not in branch_keys(origin.config)]:
        raise refusal(origin, "; ".join(fixed))
    if changed and resuming:
        cause = "; ".join(changed.values())
        raise InputError(f"Cannot go on from {origin.path}: {cause}. Undo that, or {_branch(origin)}")
    if data.stretches(0, origin.step) != origin.config.data.stretches(0, origin.step):
        was = origin.config.data
        sizes = {start: size for start, size in was.batch_schedule.items() if start < origin.step}
        sizes[origin.step] = data.batch_size_at(origin.step + 1)
        sizes |= {start: size for start, size in data.batch_schedule.items() if start > origin.step}
        raise InputError(
            f"Cannot go on from {origin.path}: data.batch_size was {was.batch_size}, now {data.batch_size}, which "
            f"changes steps that are done. To change only those to come, set 'data.batch_size={sizes}'."
        )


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
