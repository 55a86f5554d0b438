"""Users' files to stored tokens: readers, tokenizers and the cache. See docs/data.md."""

from .sources import Corpus, Prepared, load_tokenizer, open_corpus, open_eval, prepare, with_labels
from .tokenizer import Tokenizer
from .tokenizer.files import load_saved_tokenizer
from .tokens import Tokens

__all__ = [
    "Corpus",
    "Prepared",
    "Tokenizer",
    "Tokens",
    "load_saved_tokenizer",
    "load_tokenizer",
    "open_corpus",
    "open_eval",
    "prepare",
    "with_labels",
]
