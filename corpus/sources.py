"""From the `data` section to stored tokens, building whatever the cache lacks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..common.errors import InputError
from ..common.paths import as_path, user_cache
from ..configs import RunConfig
from ..configs.data import SYNTHETIC, DataConfig, Source
from .build import SourceFiles, characters, labels, tokenise
from .cache import open_cached
from .examples import Examples, examples_class
from .examples.labelled import Labelled, choose_labels
from .files import find_files, plan_pieces
from .readers import BATCH_CHARACTERS, read_batches
from .tokenizer import ByteTokenizer, CharTokenizer, Tokenizer
from .tokenizer_files import find_tokenizer
from .tokens import EveryNth, Excerpt, Synthetic, Tokens
from .vocabulary import fitting_tokenizer

SYNTHETIC_TRAIN_TOKENS = 1 << 40
SYNTHETIC_EVAL_BATCHES = 4


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    vocab_size: int
    train: dict[str, Tokens]
    """By label, in the config's order."""
    eval: dict[str, Tokens]
    width: int = 0
    """Of a stored row. With 0, each source is one stream of documents."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Prepared:
    """What the cache holds after `prepare`."""

    lines: tuple[str, ...]
    complete: bool

    def __str__(self) -> str:
        verdict = "The cache is complete." if self.complete else "The other shards will complete the cache."
        return "\n".join([*self.lines, verdict])


def load_tokenizer(data: DataConfig) -> Tokenizer:
    if data.tokenizer not in ("bytes", "chars"):
        return find_tokenizer(data.tokenizer, data.eos_token)
    if data.eos_token:
        raise InputError(f"data.eos_token: `{data.tokenizer}` has an end token of its own. Set it to null.")
    if data.tokenizer == "bytes":
        return ByteTokenizer()
    if not (texts := _texts(data, "train")):
        raise InputError("data.tokenizer: `chars` needs text in data.train. Use `bytes` with synthetic data.")
    return CharTokenizer("".join(sorted(set().union(*map(characters, texts.values())))))


def with_labels(config: RunConfig) -> RunConfig:
    """A classifier's config with its classes filled in."""
    if not (kind := examples_class(config)) or not issubclass(kind, Labelled):
        return config
    found = [*{label for text in _texts(config.data, "train", kind).values() for label in labels(text)}]
    known, imported = getattr(config.model, "labels", ()), bool(config.model.init_from)
    return config.with_keys("model", labels=choose_labels(found, known, replaceable=imported))


def open_corpus(config: RunConfig, tokenizer: Tokenizer | None = None) -> Corpus:
    """Pass the `tokenizer` of an existing run: the config's may have moved or changed since."""
    sources = _Sources(config, tokenizer, ["train", "eval"])
    # Evaluation sets are small, so a fault in one shows before hours go into the training set.
    evaluation = {} if config.data.held_out else sources.eval()
    return sources.corpus(sources.train(), evaluation or sources.eval())


def open_eval(config: RunConfig, tokenizer: Tokenizer | None = None) -> Corpus:
    """The evaluation sets alone. The training files are needed only if `data.eval` is a fraction of them."""
    sources = _Sources(config, tokenizer, ["train" if config.data.held_out else "eval"])
    return sources.corpus({}, sources.eval())


def prepare(config: RunConfig, shard: tuple[int, int] | None = None) -> Prepared:
    """Builds the cache, or share `i` of `n` of it. Whichever share ends last also writes the index."""
    index, shares = shard or (0, 1)
    if not 0 <= index < shares:
        raise InputError(f"--shard {index}/{shares} does not exist. Use i/n with i from 0 to n - 1.")
    config = with_labels(config)
    sources = _Sources(config, None, ["train", "eval"])
    if not (texts := [*sources.texts["eval"].values(), *sources.texts["train"].values()]):
        return Prepared(("Synthetic tokens need no preparation.",), complete=True)
    lines, complete = [], True
    for turn, text in enumerate(texts):
        store, label = text.store_for(sources.tokenizer, sources.examples), text.source.label
        # Shares take turns at the first piece, or share 0 would get every small source.
        share = ((index + turn) % shares, shares)
        stored = (
            tokenise(text, sources.tokenizer, sources.examples, share) if open_cached(store) is None else []
        )
        if (tokens := open_cached(store)) is not None:
            amount = f"{len(tokens) // sources.width:,} rows" if sources.width else f"{len(tokens):,} tokens"
            lines.append(f"{label}: {amount} in {store.folder}")
            continue
        owing = sorted({(piece - turn) % shares for piece, done in enumerate(stored) if not done})
        names = ", ".join(f"{i}/{shares}" for i in owing[:8]) + (", ..." if len(owing) > 8 else "")
        lines.append(f"{label}: {sum(stored)} of {len(stored)} pieces stored; missing shards: {names}")
        complete = False
    # What training would refuse is better refused now.
    notes = open_corpus(config, sources.tokenizer).notes if complete else ()
    return Prepared((*lines, *notes), complete)


class _Sources:
    def __init__(self, config: RunConfig, tokenizer: Tokenizer | None, needed: Sequence[str]) -> None:
        self._data, kind = config.data, examples_class(config)
        self.texts = {key: _texts(config.data, key, kind) for key in needed}
        self.tokenizer = fitting_tokenizer(
            config, tokenizer, lambda: load_tokenizer(config.data), has_text=any(self.texts.values())
        )
        self.examples = kind(config, self.tokenizer) if kind else None
        self.width = self.examples.width if self.examples else 0
        self._vocab_size = config.model.vocab_size or self.tokenizer.vocab_size
        self._notes: dict[str, str] = {}

    def corpus(self, train: dict[str, Tokens], evaluation: dict[str, Tokens]) -> Corpus:
        return Corpus(
            self.tokenizer, self._vocab_size, train, evaluation, self.width, (*self._notes.values(),)
        )

    def train(self) -> dict[str, Tokens]:
        data = self._data
        sets = {
            s.label: self._open("train", s.label, False, SYNTHETIC_TRAIN_TOKENS) for s in data.train_sources
        }
        for label, tokens in sets.items():
            if self.width and not len(tokens):
                raise InputError(
                    f"data.train: {self._notes[label]} None is left. Add some, or raise data.seq_len."
                )
            if not self.width and len(tokens) <= data.seq_len:
                raise InputError(
                    f"data.train: {label} has {len(tokens):,} tokens to train on, and one row needs data.seq_len + 1 "
                    f"= {data.seq_len + 1}. Add text or lower data.seq_len."
                )
        return sets

    def eval(self) -> dict[str, Tokens]:
        data, length = self._data, SYNTHETIC_EVAL_BATCHES * self._data.tokens_per_step + 1
        key, sources = ("train", data.train_sources) if data.held_out else ("eval", data.eval_sources)
        sets = {source.label: self._open(key, source.label, True, length) for source in sources}
        for label, tokens in sets.items():
            if len(tokens) < 2:
                way_out = "Hold out a larger fraction" if data.held_out else "Add text, or leave the set out"
                lack = "no example" if self.width else f"{len(tokens)} tokens, and a loss needs 2"
                raise InputError(f"data.eval: {label} has {lack}. {way_out}.")
        return sets

    def _open(self, key: str, label: str, evaluating: bool, synthetic_length: int) -> Tokens:
        if not (text := self.texts[key].get(label)):
            seed = f"{'eval' if evaluating else 'train'} {label}"
            return Synthetic(seed, synthetic_length, self._vocab_size, self.tokenizer.eos_id)
        while (tokens := open_cached(text.store_for(self.tokenizer, self.examples))) is None:
            tokenise(text, self.tokenizer, self.examples)
        if self.examples:
            self._notes[label] = f"{label}: {self.examples.report(tokens.counts)}."
        if not (share := self._data.held_out):
            return tokens
        if self.width:
            return EveryNth(tokens, self.width, math.ceil(len(tokens) // self.width * share), evaluating)
        cut = len(tokens) - round(len(tokens) * share)
        return Excerpt(tokens, cut, len(tokens)) if evaluating else Excerpt(tokens, 0, cut)


def _texts(data: DataConfig, key: str, kind: type[Examples] | None = None) -> dict[str, SourceFiles]:
    """The sources of `data.train` or `data.eval` that have files, by label."""
    if key == "train":
        data.require_train()
    cache = as_path(data.cache) if data.cache else user_cache() / "tokens"
    sources: Sequence[Source] = data.train_sources if key == "train" else data.eval_sources
    if kind and any(source.path == SYNTHETIC for source in sources):
        raise InputError(f"data.{key}: this task needs records, and `{SYNTHETIC}` has none. Name some files.")
    select = kind.select if kind else list
    return {
        source.label: SourceFiles(source, select(find_files(source.path, f"data.{key}", cache)), cache)
        for source in sources
        if source.path != SYNTHETIC
    }


def training_texts(data: DataConfig, most_bytes: int) -> Iterator[str]:
    """A sample of `data.train`: as much from each source as from any other, taken from all over it."""
    sources = sorted(_texts(data, "train").values(), key=lambda text: sum(file.size for file in text.files))
    for done, text in enumerate(sources):  # The smallest first, so that others make up what it lacks.
        share, pieces = most_bytes // (len(sources) - done), plan_pieces(text.files)
        places = min(len(pieces), 1 + share // BATCH_CHARACTERS)
        for place in range(places):
            room = share // (places - place)
            stretch = pieces[len(pieces) * place // places : len(pieces) * (place + 1) // places]
            batches = (batch for piece in stretch for batch in read_batches(piece, text.source.field, int))
            for passage in (passage for batch in batches for passage in batch):
                taken = passage.text.encode()[:room]
                yield taken.decode(errors="ignore")  # The cut may fall inside a character.
                room, share, most_bytes = (left - len(taken) for left in (room, share, most_bytes))
                if not room:
                    break
