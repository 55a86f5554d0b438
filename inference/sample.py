"""From a model's name and a prompt to text. All is checked before JAX is imported."""

import os
from collections.abc import Sequence

import numpy as np

from ..common.errors import InputError
from ..common.process import library_call
from ..corpus import Tokenizer
from ..corpus.chat import Chat, stop_ids
from ..corpus.chat.template import Refused
from ..corpus.tokens import Ids
from ..runtime import distributed
from .source import open_model


@library_call()
def sample(
    model: str | os.PathLike[str],
    prompt: str = "",
    *,
    chat: bool = False,
    max_tokens: int = 200,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    overrides: Sequence[str] = (),
) -> str:
    """The continuation alone. `model` is a run, `RUN/checkpoints/STEP`, or a Hugging Face folder or name."""
    if not 0 < top_p <= 1:
        raise InputError(f"top_p (--top-p) is a probability above 0 and at most 1, not {top_p}.")
    if not (max_tokens >= 0 and temperature >= 0 and (top_k is None or top_k >= 1)):
        raise InputError("max_tokens and temperature must be 0 or more, and top_k 1 or more.")
    if not 0 <= seed < 2**32:
        raise InputError(f"The seed must be from 0 to {2**32 - 1}, not {seed}.")
    info, config, tokenizer = open_model(os.fspath(model), overrides)
    if not config.model.causal:
        raise InputError(f"model.family={config.model.family} does not generate text. Use `meshrun eval`.")
    tokens = _as_a_turn(prompt, tokenizer) if chat else tokenizer.encode(prompt)
    tokens = tokens if len(tokens) else np.array([tokenizer.eos_id])
    if (largest := int(tokens.max())) >= (config.model.vocab_size or tokenizer.vocab_size):
        raise InputError(
            f"The prompt holds {tokenizer.token(largest)}, which this model has no row for. Leave it out."
        )
    distributed.join()

    from ..models.trees import overlaid
    from .generate import Sampler, generate
    from .load import load_weights, model_here

    sharded, sampler = model_here(config), Sampler(temperature, top_k, top_p)
    params, frozen = load_weights(info, sharded)
    generated = generate(
        sharded, overlaid(frozen, params), tokens, max_tokens, sampler, stop_ids(tokenizer), seed
    )
    return tokenizer.decode(generated)


def _as_a_turn(prompt: str, tokenizer: Tokenizer) -> Ids:
    if not (template := tokenizer.settings.get("chat_template")):
        raise InputError("A chat needs a chat template, and this model has none. Leave out --chat or `chat`.")
    try:
        text = Chat(tokenizer, template).render([{"role": "user", "content": prompt}], reply=True)
    except Refused as objection:
        raise InputError(f"The prompt meets {objection}. Change it, or leave out --chat or `chat`.") from None
    except ValueError as error:
        raise InputError(f"The prompt: {error}") from None
    return tokenizer.encode_chat([text])[0]
