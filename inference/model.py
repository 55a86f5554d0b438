"""A model that is loaded once, and then generates and scores any number of texts."""

import bisect
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tqdm import tqdm

from ..common.errors import InputError
from ..common.process import library_call
from ..corpus import Tokenizer
from ..corpus.chat import stop_ids
from ..models.trees import Params
from ..runtime import hosts
from ..runtime.compile_cache import use_user_compile_cache
from ..runtime.console import say
from .generate import Generator
from .requests import Completion, Prompt, Reader, Request, Sampling, Text
from .sampler import Sampler
from .scoring import Scorer
from .served import ServedModel


class Score(NamedTuple):
    logprob: float
    """Of the whole continuation."""
    greedy: bool
    """Whether each of its tokens was the likeliest."""
    logprobs: list[float]


class Model:
    """In a job of several processes, all must make the same calls from the same lines, and get the same results."""

    def __init__(self, served: ServedModel, weights: Params, tokenizer: Tokenizer) -> None:
        self.served, self.weights, self.tokenizer = served, weights, tokenizer
        self.reader, self._stop_ids = Reader(served.model.config, tokenizer), stop_ids(tokenizer)
        self._generator, self._scorer = Generator(served), Scorer(served)

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        chat: bool = False,
        max_tokens: int = 200,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        stop: str | Sequence[str] = (),
        seed: int = 0,
        progress: bool = False,
    ) -> list[Completion]:
        """A prompt is text, messages or token ids. What it gets depends on the seed and on its place in the list."""
        sampling = Sampling(max_tokens, temperature, top_k, top_p, stop, seed)
        with library_call():
            use_user_compile_cache()
            return self.complete(self.reader.prompts(prompts, chat), sampling, progress=progress)

    def score(
        self,
        contexts: Sequence[Prompt],
        continuations: Sequence[str | Sequence[int]],
        *,
        progress: bool = False,
    ) -> list[Score]:
        texts, most = self.reader.texts(contexts, continuations), self.served.reach
        if (longest := max((each.scored for each in texts), default=0)) > most:
            raise InputError(
                f"A continuation has {longest:,} tokens, but the model reads {most:,} at most. Split it."
            )
        self._note_long("contexts", "start", sum(len(each.tokens) > most + 1 for each in texts))
        scores, numbers = (
            [Score(0.0, True, []) for _ in texts],
            [n for n, each in enumerate(texts) if each.scored],
        )
        within = [Text(texts[n].tokens[-most - 1 :], texts[n].scored) for n in numbers]
        with library_call(), _bar(len(within), "texts", progress) as bar:
            use_user_compile_cache()
            for number, logprobs, greedy in self._scorer.score(self.weights, within):
                scores[numbers[number]] = Score(
                    float(logprobs.sum(dtype=float)), bool(greedy.all()), logprobs.tolist()
                )
                bar.update()
        return scores

    def complete(
        self,
        prompts: Sequence[list[int]],
        sampling: Sampling,
        stream: Sequence[int] = (),
        progress: bool = False,
        on_progress: Callable[[], None] = lambda: None,
    ) -> list[Completion]:
        """For prompts that the `reader` has made. Each `stream` draws otherwise from the same seed."""
        requests = [Request(prompt, sampling.max_tokens, number) for number, prompt in enumerate(prompts)]
        sampler, strings = (
            Sampler(sampling.temperature, sampling.top_k, sampling.top_p),
            sampling.stop_strings,
        )
        self._note_long("prompts", "earlier part", sum(len(each) > self.served.reach for each in prompts))
        counted = [0] * len(requests)

        def on_tokens(request: Request) -> None:
            if strings:
                self._stop_at(strings, request, counted[request.number])
            done = request.most if request.finish else len(request.tokens)
            bar.update(done - counted[request.number])
            counted[request.number] = done
            on_progress()

        with _bar(len(requests) * sampling.max_tokens, "tokens", progress) as bar:
            seed = [sampling.seed, *stream]
            self._generator.generate(self.weights, requests, sampler, self._stop_ids, seed, on_tokens)
        return [self._completion(request, strings) for request in requests]

    def _stop_at(self, strings: Sequence[str], request: Request, searched: int) -> None:
        """Cuts it after the token that completes one of the strings."""
        # No token is shorter than a byte. A few more mend a character or a space that the cut has broken.
        first = max(searched - max(len(each.encode()) for each in strings) - 4, 0)

        def holds_one(length: int, first: int = 0) -> bool:
            text = self.tokenizer.decode(request.tokens[first:length])
            return any(each in text for each in strings)

        if holds_one(len(request.tokens), first) and holds_one(len(request.tokens)):
            length = bisect.bisect_left(range(len(request.tokens)), True, searched, key=holds_one)
            del request.tokens[length:], request.logprobs[length:]
            request.finish = "stop"

    def _completion(self, request: Request, strings: Sequence[str]) -> Completion:
        ended = bool(request.tokens) and request.tokens[-1] in self._stop_ids
        text = self.tokenizer.decode(request.tokens[: len(request.tokens) - ended])
        end = min((at for each in strings if (at := text.find(each)) >= 0), default=len(text))
        return Completion(text[:end], request.tokens, request.logprobs, request.finish or "length")

    def _note_long(self, what: str, part: str, count: int) -> None:
        if count:
            most = f"the {self.served.reach:,} tokens that the model reads"
            say(f"{count:,} of the {what} are longer than {most}, and lose their {part}.")


def _bar(total: int, unit: str, shown: bool) -> tqdm:
    # In a log it is written once in a while.
    pause = 0.1 if sys.stderr.isatty() else 30
    return tqdm(total=total, unit=f" {unit}", disable=not (shown and hosts.is_leader()), mininterval=pause)
