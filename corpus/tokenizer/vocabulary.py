"""Whether a tokenizer is the model's."""

from collections.abc import Callable

from ...common.errors import InputError
from ...configs import RunConfig
from . import ByteTokenizer, Tokenizer
from .classes import CONVERT


def fitting_tokenizer(
    config: RunConfig, tokenizer: Tokenizer | None, load: Callable[[], Tokenizer], has_text: bool
) -> Tokenizer:
    vocab_size = config.model.vocab_size
    # A benchmark of a large preset shouldn't need its gated tokenizer.
    if vocab_size and not has_text and (config.data.tokenizer == "bytes" or not config.model.init_from):
        return tokenizer or ByteTokenizer()
    if has_text and not tokenizer:
        require_tokenizer(config)
    tokenizer = tokenizer or load()
    if (
        vocab_size
        and (size := tokenizer.vocab_size) > vocab_size
        and not _fits(tokenizer, vocab_size, config)
    ):
        detail = (
            f" ({size - 1} and an end token, as data.eos_token names none)" if tokenizer.eos_appended else ""
        )
        way_out = (
            "Use the model's own, with an end token that the model has"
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


def require_tokenizer(config: RunConfig) -> None:
    """A published model would take the default, `bytes`, for other tokens."""
    model = config.model
    if (
        model.init_from
        and "tokenizer" not in config.data.model_fields_set
        and not hasattr(model, "image_size")
    ):
        raise InputError(
            f"{model.init_from} has no tokenizer.json, and byte ids would mean other tokens to it. Set data.tokenizer "
            "to the tokenizer that it was trained with, or to `bytes` if you do mean that. For a tokenizer.model "
            f"or tiktoken.model, write a tokenizer.json with {CONVERT}."
        )


def _fits(tokenizer: Tokenizer, vocab_size: int, config: RunConfig) -> bool:
    """Added tokens may lie beyond the table, as Gemma 3's for images does, unless every row would hold one."""
    added = {token["id"] for token in tokenizer.spec.get("added_tokens") or ()}
    in_every_row = {tokenizer.eos_id, *tokenizer.start_ids}
    # Masking draws from all the tokenizer's ids.
    return config.task.name != "mlm" and set(range(vocab_size, tokenizer.vocab_size)) <= added - in_every_row
