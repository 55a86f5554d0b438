"""From the `data` section to streams of tokens, building whatever the cache lacks."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..configs.data import SYNTHETIC, DataConfig, Source
from ..configs.errors import InputError
from ..configs.paths import as_path, user_cache
from .build import Text, characters, tokenise
from .cache import open_cached
from .files import find_files
from .tokenizer import ByteTokenizer, CharTokenizer, Tokenizer
from .tokenizer_files import find_tokenizer
from .tokens import Excerpt, Synthetic, Tokens

SYNTHETIC_TRAIN_TOKENS = 1 << 40
SYNTHETIC_EVAL_BATCHES = 4


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    vocab_size: int
    train: dict[str, Tokens]
    """By label, in the config's order."""
    eval: dict[str, Tokens]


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
    if not (texts := _texts(data, _train_sources(data), "data.train")):
        raise InputError("data.tokenizer: `chars` needs text in data.train. Use `bytes` with synthetic data.")
    return CharTokenizer("".join(sorted(set().union(*map(characters, texts.values())))))


def open_corpus(data: DataConfig, vocab_size: int | None, tokenizer: Tokenizer | None = None) -> Corpus:
    """Pass the `tokenizer` of an existing run: the config's may have moved or changed since."""
    train_texts = _texts(data, _train_sources(data), "data.train")
    eval_texts = _texts(data, data.eval_sources, "data.eval")
    tokenizer = _fitting_tokenizer(data, vocab_size, tokenizer, has_text=bool(train_texts or eval_texts))
    vocab_size = vocab_size or tokenizer.vocab_size
    # Evaluation sets are small, so a fault in one shows before hours go into the training set.
    held_out = _open_eval(data, eval_texts, vocab_size, tokenizer) if data.eval_sources else {}
    train: dict[str, Tokens] = {}
    for label in (source.label for source in data.train_sources):
        if label in train_texts:
            tokens = _open_text(train_texts[label], tokenizer)
            train[label] = Excerpt(tokens, 0, _cut(tokens, data)) if data.held_out else tokens
        else:
            train[label] = Synthetic(f"train {label}", SYNTHETIC_TRAIN_TOKENS, vocab_size, tokenizer.eos_id)
        if (length := len(train[label])) <= data.seq_len:
            raise InputError(
                f"data.train: {label} has {length:,} tokens to train on, and one row needs data.seq_len + 1 "
                f"= {data.seq_len + 1}. Add text or lower data.seq_len."
            )
    if data.held_out:
        held_out = _open_eval(data, train_texts, vocab_size, tokenizer)
    return Corpus(tokenizer, vocab_size, train, held_out)


def open_eval(data: DataConfig, vocab_size: int | None, tokenizer: Tokenizer) -> dict[str, Tokens]:
    """The evaluation sets alone. The training files are needed only if `data.eval` is a fraction of them."""
    if data.held_out:
        texts = _texts(data, _train_sources(data), "data.train")
    else:
        texts = _texts(data, data.eval_sources, "data.eval")
    tokenizer = _fitting_tokenizer(data, vocab_size, tokenizer, has_text=bool(texts))
    return _open_eval(data, texts, vocab_size or tokenizer.vocab_size, tokenizer)


def prepare(
    data: DataConfig, shard: tuple[int, int] | None = None, vocab_size: int | None = None
) -> Prepared:
    """Builds the cache, or share `i` of `n` of it. Whichever share ends last also writes the index."""
    index, shares = shard or (0, 1)
    if not 0 <= index < shares:
        raise InputError(f"--shard {index}/{shares} does not exist. Use i/n with i from 0 to n - 1.")
    train_texts = _texts(data, _train_sources(data), "data.train")
    texts = [*_texts(data, data.eval_sources, "data.eval").values(), *train_texts.values()]
    if not texts:
        return Prepared(("Synthetic tokens need no preparation.",), complete=True)
    tokenizer = _fitting_tokenizer(data, vocab_size, None, has_text=True)
    lines, complete = [], True
    for turn, text in enumerate(texts):
        store = text.store(tokenizer.fingerprint)
        # Shares take turns at the first piece, or share 0 would get every small source.
        share = ((index + turn) % shares, shares)
        stored = tokenise(text, tokenizer, store, share) if open_cached(store) is None else []
        if (tokens := open_cached(store)) is not None:
            lines.append(f"{text.label}: {len(tokens):,} tokens in {store.folder}")
            continue
        owing = sorted({(piece - turn) % shares for piece, done in enumerate(stored) if not done})
        names = ", ".join(f"{i}/{shares}" for i in owing[:8]) + ", ..." * (len(owing) > 8)
        lines.append(f"{text.label}: {sum(stored)} of {len(stored)} pieces stored; missing shards: {names}")
        complete = False
    if complete:
        open_corpus(data, vocab_size, tokenizer)  # What training would refuse is better refused now.
    return Prepared(tuple(lines), complete)


def _train_sources(data: DataConfig) -> Sequence[Source]:
    if not data.train_sources:
        raise InputError("data.train is not set. Name a file, a folder or a glob: data.train=corpus/*.jsonl")
    return data.train_sources


def _texts(data: DataConfig, sources: Sequence[Source], key: str) -> dict[str, Text]:
    """The sources that have files, by label."""
    cache = as_path(data.cache) if data.cache else user_cache() / "tokens"
    return {
        source.label: Text(source.label, find_files(source.path, key, cache), source.field, cache)
        for source in sources
        if source.path != SYNTHETIC
    }


def _fitting_tokenizer(
    data: DataConfig, vocab_size: int | None, tokenizer: Tokenizer | None, has_text: bool
) -> Tokenizer:
    if vocab_size and not has_text:  # A benchmark of a large preset shouldn't need its gated tokenizer.
        return tokenizer or ByteTokenizer()
    tokenizer = tokenizer or load_tokenizer(data)
    if vocab_size and (size := tokenizer.vocab_size) > vocab_size:
        detail = f" ({size - 1} and an end token, as data.eos_token names none)" * tokenizer.eos_appended
        raise InputError(
            f"data.tokenizer has {size} tokens{detail}, but model.vocab_size is {vocab_size}. "
            f"Raise model.vocab_size to {size}, or set it to null."
        )
    return tokenizer


def _open_text(text: Text, tokenizer: Tokenizer) -> Tokens:
    store = text.store(tokenizer.fingerprint)
    while (tokens := open_cached(store)) is None:
        tokenise(text, tokenizer, store)
    return tokens


def _open_eval(
    data: DataConfig, texts: dict[str, Text], vocab_size: int, tokenizer: Tokenizer
) -> dict[str, Tokens]:
    sets: dict[str, Tokens] = {}
    for label in (source.label for source in (data.train_sources if data.held_out else data.eval_sources)):
        if label in texts:
            tokens = _open_text(texts[label], tokenizer)
            sets[label] = Excerpt(tokens, _cut(tokens, data), len(tokens)) if data.held_out else tokens
        else:
            length = SYNTHETIC_EVAL_BATCHES * data.tokens_per_step + 1
            sets[label] = Synthetic(f"eval {label}", length, vocab_size, tokenizer.eos_id)
        if (length := len(sets[label])) < 2:
            way_out = "Hold out a larger fraction" if data.held_out else "Add text, or leave the set out"
            raise InputError(f"data.eval: {label} has {length} tokens, and a loss needs 2. {way_out}.")
    return sets


def _cut(tokens: Tokens, data: DataConfig) -> int:
    return len(tokens) - round(len(tokens) * data.held_out)
