"""What users ask of a model, as tokens. All is checked here, before JAX is needed."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from ..common.errors import InputError
from ..configs import RunConfig
from ..corpus import Tokenizer
from ..corpus.chat.prompts import PromptEncoder

# Text, messages, or token ids.
type Prompt = str | Sequence[dict[str, Any]] | Sequence[int]


@dataclass
class Request:
    prompt: list[int]
    most: int
    number: int
    """With the seed, it decides what is drawn."""
    tokens: list[int] = field(default_factory=list)
    """What was generated, with the token that ended it."""
    logprobs: list[float] = field(default_factory=list)
    finish: Literal["stop", "length"] | None = None


class Completion(NamedTuple):
    text: str
    """Without the token or the string that ended it."""
    tokens: list[int]
    """With them."""
    logprobs: list[float]
    """Of each token: at the temperature, or at 1 if that is 0, and before `top_k` and `top_p`."""
    finish: Literal["stop", "length"]


class Text(NamedTuple):
    tokens: Sequence[int]
    scored: int
    """How many of the last ones. At least one comes before them."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 200
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    stop: str | Sequence[str] = ()
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        )
        if not all(
            isinstance(each, int | np.integer) for each in (self.max_tokens, self.top_k or 1, self.seed)
        ):
            raise InputError("max_tokens, top_k and seed are whole numbers.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p (--top-p) is a probability above 0 and at most 1, not {self.top_p}.")
        if not (self.max_tokens >= 0 and self.temperature >= 0 and (self.top_k is None or self.top_k >= 1)):
            raise InputError("max_tokens and temperature must be 0 or more, and top_k 1 or more.")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"The seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        if not all(isinstance(each, str) and each for each in self.stop_strings):
            raise InputError(f"A stop string is text that is not empty, unlike one of {self.stop!r:.80}.")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(self.stop)


class Reader:
    """Turns prompts into the tokens of one model."""

    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        if not config.model.causal:
            raise InputError(
                f"model.family={config.model.family} does not generate text. Use `meshrun eval`."
            )
        self._tokenizer, self._vocab = tokenizer, config.model.vocab_size or tokenizer.vocab_size
        self.encoder = PromptEncoder(tokenizer)

    def prompt(self, prompt: Prompt, chat: bool = False, /, **variables: Any) -> list[int]:
        """A ValueError says what is wrong with it."""
        return self._known(_as_ids(prompt) or self.encoder.encode(prompt, chat, **variables))

    def prompts(self, prompts: Sequence[Prompt], chat: bool = False) -> list[list[int]]:
        return _each(prompts, "prompt", lambda prompt: self.prompt(prompt, chat))

    def texts(self, contexts: Sequence[Prompt], continuations: Sequence[str | Sequence[int]]) -> list[Text]:
        contexts, continuations = _listed(contexts, "context"), _listed(continuations, "continuation")
        if len(contexts) != len(continuations):
            raise InputError(
                f"There are {len(contexts):,} contexts and {len(continuations):,} continuations. Give one for each."
            )
        return _each([*zip(contexts, continuations, strict=True)], "pair", lambda pair: self._text(*pair))

    def _text(self, context: Prompt, continuation: str | Sequence[int]) -> Text:
        """Text is tokenised as a whole, and a token that spans the seam counts as the continuation's."""
        before = self.prompt(context)
        if not isinstance(continuation, str):
            if (after := _as_ids(continuation)) is None:
                raise ValueError(f"its continuation is neither text nor token ids, but {continuation!r:.60}.")
            whole = before + after
        elif isinstance(context, str):
            whole = self._tokenizer.encode(context + continuation).tolist()
        elif _as_ids(context):
            whole = before + self._tokenizer.encode_chat([continuation])[0].tolist()
        else:
            whole = self._tokenizer.encode_chat([self.encoder.render(context) + continuation])[0].tolist()
        shared = next(
            (n for n, pair in enumerate(zip(before, whole, strict=False)) if operator.ne(*pair)), len(before)
        )
        if not shared or (
            isinstance(context, str)
            and isinstance(continuation, str)
            and not (context or self._tokenizer.start_ids)
        ):
            return Text([self._tokenizer.eos_id, *self._known(whole)], len(whole))
        return Text(self._known(whole), max(len(whole) - shared, 0))

    def _known(self, ids: list[int]) -> list[int]:
        if odd := [each for each in ids if not 0 <= each < self._vocab]:
            name = (
                self._tokenizer.token(odd[0])
                if odd[0] in self._tokenizer.vocab.values()
                else f"token {odd[0]}"
            )
            raise ValueError(f"it holds {name}, which this model has no row for. Leave it out.")
        return ids


def _as_ids(value: Any) -> list[int] | None:
    is_ids = isinstance(value, list | tuple | np.ndarray) and all(
        isinstance(x, int | np.integer) for x in value
    )
    return [*map(int, value)] if is_ids else None


def _listed[T](values: Sequence[T], what: str) -> Sequence[T]:
    if isinstance(values, str | dict) or dict in map(type, values := [*values]):
        raise InputError(
            f"This takes a list with any number of {what}s. Put a single one into a list of its own."
        )
    return values


def _each(values: Sequence[Any], what: str, convert: Any) -> list[Any]:
    converted, values = [], _listed(values, what)
    for number, value in enumerate(values):
        try:
            converted.append(convert(value))
        except ValueError as error:
            raise InputError(
                f"The {what}{f' at index {number}' if len(values) > 1 else ''}: {error}"
            ) from None
    return converted
