"""From the `data` section to stored tokens, building whatever the cache lacks."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..common.errors import InputError
from ..common.paths import as_path, user_cache
from ..configs import RunConfig
from ..configs.data import SYNTHETIC, DataConfig, Source
from .cache.in_place import TokensInPlace
from .examples import Examples, examples_class
from .examples.labelled import Labelled, choose_labels
from .opening import OpenSource, Stored, files_read
from .scans import characters, labels, sample_texts
from .tokenizer import ByteTokenizer, CharTokenizer, Tokenizer
from .tokenizer.files import find_tokenizer
from .tokenizer.vocabulary import fitting_tokenizer
from .tokens import EveryNth, Excerpt, Synthetic, Tokens, digest_of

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
    packed: bool = True
    """Whether `data.seq_len` decides what shares a row. Otherwise each is one record."""

    def evaluated(self, name: str, config: RunConfig) -> int:
        """How many of a set's ids, from its start, evaluation reads."""
        most, whole = config.eval_tokens, len(self.eval[name])
        if not most:
            return whole
        # A stream's last token is only a target.
        return min(whole, -(-most // config.data.seq_len) * self.width if self.width else most + 1)

    def eval_digests(self, config: RunConfig) -> dict[str, str]:
        return {
            name: digest_of(each.digest, self.evaluated(name, config)) for name, each in self.eval.items()
        }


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
    return CharTokenizer(
        "".join(sorted(set().union(*(characters(t.source, t.files, t.cache) for t in texts.values()))))
    )


def with_labels(config: RunConfig) -> RunConfig:
    """A classifier's config with its classes filled in."""
    if not (kind := examples_class(config)) or not issubclass(kind, Labelled):
        return config
    known, imported = getattr(config.model, "labels", ()), bool(config.model.init_from)
    if known and not imported:
        return config
    texts = _texts(config.data, "train", kind).values()
    found = [*{label for text in texts for label in labels(text.source, text.files, text.cache)}]
    return config.with_keys("model", labels=choose_labels(found, known, replaceable=imported))


def open_corpus(
    config: RunConfig, tokenizer: Tokenizer | None = None, seen: Mapping[str, str] | None = None
) -> Corpus:
    """An existing run passes its `tokenizer`, as the config's may have moved or changed since, and the digests of
    the training sources that it has `seen`, by label.
    """
    return _Sources(config, tokenizer, ["train", "eval"], seen).all()


def open_eval(
    config: RunConfig, tokenizer: Tokenizer | None = None, seen: Mapping[str, str] | None = None
) -> Corpus:
    """The evaluation sets alone. The training files are needed only if `data.eval` is a fraction of them."""
    sources = _Sources(config, tokenizer, ["train" if config.data.held_out else "eval"], seen)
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
        # Shares take turns at the first piece, or share 0 would get every small source.
        found, label = sources.stored(text, ((index + turn) % shares, shares)), text.source.label
        if not isinstance(found, list):
            amount = f"{len(found) // sources.width:,} rows" if sources.width else f"{len(found):,} tokens"
            where = "place" if isinstance(found, TokensInPlace) else found.store.folder
            lines.append(f"{label}: {amount} in {where}")
            text.built = True
            continue
        owing = sorted({(piece - turn) % shares for piece, done in enumerate(found) if not done})
        names = ", ".join(f"{i}/{shares}" for i in owing[:8]) + (", ..." if len(owing) > 8 else "")
        lines.append(f"{label}: {sum(found)} of {len(found)} pieces stored; missing shards: {names}")
        lines += (f"{label}: {note}" for note in text.notes)
        complete = False
    # What training would refuse is better refused now.
    return Prepared((*lines, *(sources.all().notes if complete else ())), complete)


class _Sources:
    def __init__(
        self,
        config: RunConfig,
        tokenizer: Tokenizer | None,
        needed: Sequence[str],
        seen: Mapping[str, str] | None = None,
    ) -> None:
        self._data, self._eval_tokens, kind = config.data, config.eval.tokens, examples_class(config)
        self.texts = {key: _texts(config.data, key, kind) for key in needed}
        self.tokenizer = fitting_tokenizer(
            config, tokenizer, lambda: load_tokenizer(config.data), has_text=any(self.texts.values())
        )
        self.examples = kind(config, self.tokenizer) if kind else None
        self.width = self.examples.width if self.examples else 0
        self._vocab_size = config.model.vocab_size or self.tokenizer.vocab_size
        self._opened: dict[OpenSource, Stored] = {}
        self._reports: dict[str, str] = {}
        self._keep_format1(seen or {})

    def all(self) -> Corpus:
        # Evaluation sets are small, so a fault in one shows before hours go into the training set.
        evaluation = {} if self._data.held_out else self.eval()
        return self.corpus(self.train(), evaluation or self.eval())

    def corpus(self, train: dict[str, Tokens], evaluation: dict[str, Tokens]) -> Corpus:
        notes, tokenizer = [], self.tokenizer
        for text, tokens in self._opened.items():
            read = [f"Read {summary}."] if text.built and (summary := files_read(tokens)) else []
            notes += (f"{text.source.label}: {note}" for note in (*read, *text.remarks(tokens)))
        if isinstance(tokenizer, ByteTokenizer) and any(each.largest > 255 for each in self._opened.values()):
            if not all(isinstance(each, TokensInPlace) for each in self._opened.values()):
                raise InputError(
                    "Some sources hold token ids, and others text. Name their tokenizer in data.tokenizer."
                )
            notes.append(
                "data.tokenizer doesn't name the ids' tokenizer, so no id ends a document, and none is text."
            )
            tokenizer = copy.copy(tokenizer)
            tokenizer.eos_id = -1
        notes = dict.fromkeys([*notes, *self._reports.values()])
        packed = not self.examples or self.examples.packs
        return Corpus(tokenizer, self._vocab_size, train, evaluation, self.width, (*notes,), packed)

    def stored(self, text: OpenSource, shard: tuple[int, int] = (0, 1)) -> Stored | list[bool]:
        if text not in self._opened:
            found = text.tokens(self.tokenizer, self.examples, self._vocab_size, shard)
            if isinstance(found, list):
                return found
            self._opened[text] = found
        return self._opened[text]

    def train(self) -> dict[str, Tokens]:
        data = self._data
        sets = {
            s.label: self._open("train", s.label, False, SYNTHETIC_TRAIN_TOKENS) for s in data.train_sources
        }
        for label, tokens in sets.items():
            if self.width and not len(tokens):
                raise InputError(
                    f"data.train: {self._reports[label]} None is left. Add some, or raise data.seq_len."
                )
            if not self.width and len(tokens) <= data.seq_len:
                raise InputError(
                    f"data.train: {label} has {len(tokens):,} tokens to train on, and one row needs data.seq_len + 1 "
                    f"= {data.seq_len + 1}. Add text or lower data.seq_len."
                )
        return sets

    def eval(self) -> dict[str, Tokens]:
        data = self._data
        length = (self._eval_tokens or SYNTHETIC_EVAL_BATCHES * data.stretches()[0].tokens_per_step) + 1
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
        while isinstance(
            tokens := self.stored(text), list
        ):  # Another job has found a pack damaged meanwhile.
            pass
        if tokens.largest >= self._vocab_size:
            way_out = "Name the tokenizer that made it in data.tokenizer, and check the source's `format`"
            if tokens.largest < self.tokenizer.vocab_size:
                way_out = f"Remove {self.tokenizer.token(tokens.largest)} from the text"
            raise InputError(
                f"data.{key}: {label} holds the id {tokens.largest}, but the model has {self._vocab_size} tokens. "
                f"{way_out}."
            )
        if self.examples:
            try:
                self._reports[label] = f"{label}: {self.examples.report(tokens.counts)}."
            except InputError as error:
                raise InputError(f"data.{key}: {label}: {error}") from None
        return self._part(tokens, evaluating)

    def _keep_format1(self, seen: Mapping[str, str]) -> None:
        """A run that began on caches of format 1 stays on them, as its files may now be read differently."""

        def keep(text: OpenSource, fits: Callable[[Tokens], bool]) -> None:
            if (found := text.as_first_released(self.tokenizer, self.examples, fits)) is not None:
                self._opened[text] = found

        train = self.texts.get("train", {})
        for label in (label for label in train if label in seen):
            keep(train[label], lambda tokens, digest=seen[label]: self._part(tokens, False).digest == digest)
        others = [
            *(text for label, text in train.items() if label not in seen),
            *self.texts.get("eval", {}).values(),
        ]
        for text in others if self._opened else ():
            if not text.has_format2(self.tokenizer, self.examples):
                keep(text, lambda _: True)

    def _part(self, tokens: Tokens, evaluating: bool) -> Tokens:
        if not (share := self._data.held_out):
            return tokens
        if self.width:
            return EveryNth(tokens, self.width, math.ceil(len(tokens) // self.width * share), evaluating)
        cut = len(tokens) - round(len(tokens) * share)
        return Excerpt(tokens, cut, len(tokens)) if evaluating else Excerpt(tokens, 0, cut)


def _texts(data: DataConfig, key: str, kind: type[Examples] | None = None) -> dict[str, OpenSource]:
    """The sources of `data.train` or `data.eval` that have files, by label."""
    if key == "train":
        data.require_train()
    cache = as_path(data.cache) if data.cache else user_cache() / "tokens"
    sources: Sequence[Source] = data.train_sources if key == "train" else data.eval_sources
    if kind and any(source.path == SYNTHETIC for source in sources):
        raise InputError(f"data.{key}: this task needs records, and `{SYNTHETIC}` has none. Name some files.")
    # A task that takes whole files, such as images or sounds, knows best which are strays.
    own = kind and any(
        {"whole", "select"} & vars(each).keys() for each in kind.__mro__[: kind.__mro__.index(Examples)]
    )
    select = kind.select if kind and own else None
    return {
        source.label: OpenSource(source, f"data.{key}", cache, select)
        for source in sources
        if source.path != SYNTHETIC
    }


def training_texts(data: DataConfig, most_bytes: int) -> Iterator[str]:
    """A sample of `data.train`: as much from each source as from any other."""
    sources = sorted(_texts(data, "train").values(), key=lambda text: sum(file.size for file in text.files))
    for done, source in enumerate(sources):  # The smallest first, so that others make up what it lacks.
        for text in sample_texts(source.source, source.files, most_bytes // (len(sources) - done)):
            most_bytes -= len(text.encode())
            yield text
