"""Whether a tokenizer is the model's."""

from collections.abc import Callable

from ..common.errors import InputError
from ..configs import RunConfig
from .tokenizer import ByteTokenizer, Tokenizer


def fitting_tokenizer(
    config: RunConfig, tokenizer: Tokenizer | None, load: Callable[[], Tokenizer], has_text: bool
) -> Tokenizer:
    vocab_size = config.model.vocab_size
    # A benchmark of a large preset shouldn't need its gated tokenizer.
    if vocab_size and not has_text and (config.data.tokenizer == "bytes" or not config.model.init_from):
        return tokenizer or ByteTokenizer()
    tokenizer = tokenizer or load()
    if vocab_size and (size := tokenizer.vocab_size) > vocab_size:
        detail = (
            f" ({size - 1} and an end token, as data.eos_token names none)" if tokenizer.eos_appended else ""
        )
        way_out = (
            "Use the model's own"
            if config.model.init_from
            else f"Raise model.vocab_size to {size}, or set it to null"
        )
        raise InputError(
            f"data.tokenizer has {size} tokens{detail}, but model.vocab_size is {vocab_size}. {way_out}."
        )
    if config.task.name == "mlm" and tokenizer.id_of("mask_token") is None:
        raise InputError(
            "task.name=mlm needs a mask token, and data.tokenizer has none. Use BERT's, or `bytes`."
        )
    return tokenizer
