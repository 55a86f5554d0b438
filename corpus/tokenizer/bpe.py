"""Trains a byte-level BPE tokenizer (arXiv:1508.07909). `tokenizers` runs it, but has no trainer from 1.0 on."""

import heapq
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from tqdm import tqdm

from ...common.errors import InputError
from . import END, HuggingFaceTokenizer, Tokenizer, added_token, bare_spec, compile_spec
from .classes import byte_level, qwen_pre_tokenizer

FEWEST_TOKENS = 257  # Every byte, and the end token.
MOST_TOKENS = 1 << 20  # While training, a token is a code point.

# `QWEN_WORDS` for Python, which has no \p{L}. They differ only on numerals such as ½, which count as letters here.
_WORDS = re.compile(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|(?:[^\r\n\w]|_)?[^\W\d_]+|\d| ?(?:[^\s\w]|_)+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LONGEST_WORD = 256  # In bytes. A merge rewrites each word that it occurs in.


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """The same for the same texts in any order. It is smaller than `vocab_size` if they run out of pairs."""
    if not FEWEST_TOKENS <= vocab_size <= MOST_TOKENS:
        raise InputError(
            f"A vocabulary of {vocab_size:,} is out of range. Use a --vocab-size from {FEWEST_TOKENS}, "
            f"for the bytes and an end token, to {MOST_TOKENS:,}."
        )
    if not (words := _count_words(texts)):
        raise InputError("data.train has no text to train a tokenizer on. Name some files of text.")
    tokens, merges, wanted = _byte_tokens(), [], vocab_size - FEWEST_TOKENS
    pairs = itertools.islice(_merges(words), wanted)
    for pair in tqdm(pairs, desc="Merging", total=wanted, delay=0.5, leave=False, disable=None):
        merges.append([tokens[ord(symbol)] for symbol in pair])
        tokens.append("".join(merges[-1]))
    model = {
        "type": "BPE",
        "vocab": {token: id_ for id_, token in enumerate([*tokens, END])},
        "merges": merges,
    }
    spec = bare_spec(model, byte_level())
    spec |= {"pre_tokenizer": qwen_pre_tokenizer(), "added_tokens": [added_token(len(tokens), END)]}
    return HuggingFaceTokenizer(spec, {"eos_token": END}, compile_spec(spec))


def _count_words(texts: Iterable[str]) -> Counter[str]:
    """Each character of a word stands for one of its bytes."""
    found, words = Counter[str](), Counter[str]()
    for text in texts:
        for document in text.split(END):
            found.update(_WORDS.findall(document))
    for word, count in found.items():
        spelt = word.encode().decode("latin-1")
        for start in range(0, len(spelt), _LONGEST_WORD):
            words[spelt[start : start + _LONGEST_WORD]] += count
    return words


def _merges(counted: Mapping[str, int]) -> Iterator[str]:
    """The commonest pair of symbols, again and again. The nth becomes the symbol `chr(256 + n)`."""
    words, weights = [*counted], [*counted.values()]
    counts: dict[str, int] = defaultdict(int)
    holders: dict[str, list[int]] = defaultdict(list)
    for n, word in enumerate(words):
        for pair in map("".join, itertools.pairwise(word)):
            counts[pair] += weights[n]
            holders[pair].append(n)
    queue = sorted((-count, pair) for pair, count in counts.items())
    symbols = map(chr, itertools.count(256))
    while queue:
        queued, pair = heapq.heappop(queue)
        if -queued != counts[pair]:  # Counts only fall, so they can be corrected as they come up.
            if counts[pair]:
                heapq.heappush(queue, (-counts[pair], pair))
            continue
        yield pair
        symbol, new_pairs = next(symbols), set()
        for n in holders.pop(pair):
            word, at = words[n], 0
            while (at := word.find(pair, at)) >= 0:
                word = word[:at] + symbol + word[at + 2 :]
                left, right = word[max(at - 1, 0) : at], word[at + 1 : at + 2]
                for old, new in ((left + pair[0], left + symbol), (pair[1] + right, symbol + right)):
                    if len(new) == 2:
                        counts[old] -= weights[n]
                        counts[new] += weights[n]
                        holders[new].append(n)
                        new_pairs.add(new)
            words[n] = word
        for new in new_pairs:
            if counts[new]:
                heapq.heappush(queue, (-counts[new], new))


def _byte_tokens() -> list[str]:
    """`ByteLevel` spells a byte that is no visible character with the next code point from 256."""
    spare = map(chr, itertools.count(256))
    return [chr(byte) if chr(byte).isprintable() and byte != 32 else next(spare) for byte in range(256)]
