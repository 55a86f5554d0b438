"""What lm-evaluation-harness takes for a model. It tokenises, cuts and stops as that library's `hf` back end does."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from ..corpus import Tokenizer
from ..runtime.console import say
from .requests import Reader, Sampling

if TYPE_CHECKING:
    from .model import Model

type Pair = tuple[list[int], list[int]]

# Each call goes to the other hosts as one message.
_IN_A_CALL = 1024
_WITHOUT_EFFECT = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0}


def answer(model: "Model", call: dict[str, Any], on_progress: Callable[[], None]) -> list[Any]:
    """On every host."""
    on_progress()
    if "sampling" not in call:
        return model.score(*zip(*call["inputs"], strict=True))
    sampling = Sampling(**call["sampling"])
    return model.complete(call["inputs"], sampling, [call["first"]], call["progress"], on_progress)


class HarnessModel:
    """With more than one rank the harness would import PyTorch."""

    rank, world_size = 0, 1

    def __init__(self, reader: Reader, tokenizer: Tokenizer, chat: bool) -> None:
        self._encoder, self._tokenizer, self._chat = reader.encoder, tokenizer, chat
        self._start = tokenizer.eos_id if (start := tokenizer.id_of("bos_token")) is None else start
        self._said = set[str]()

    def attach(self, call: Callable[[dict[str, Any]], list[Any]], reach: int, progress: bool) -> None:
        self._call, self._reach, self._progress = call, reach, progress

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        pairs = [self._pair(*each.args) for each in requests]
        self._note_cut(sum(len(before) + len(after) > self._reach + 1 for before, after in pairs))
        return self._score(pairs)

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        texts = (self._tokenizer.encode(each.args[0]).tolist() for each in requests)
        return [logprob for logprob, _ in self._score([([self._start], each) for each in texts])]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        alike, texts = defaultdict[Sampling, list[int]](list), [""] * len(requests)
        for number, each in enumerate(requests):
            alike[self.sampling(each.args[1])].append(number)
        for sampling, numbers in alike.items():
            room = self._reach - sampling.max_tokens if sampling.max_tokens < self._reach else self._reach
            prompts = [self._encode(requests[n].args[0]) or [self._start] for n in numbers]
            self._note_cut(sum(len(each) > room for each in prompts))
            completions = self._ask([each[-room:] for each in prompts], sampling=dataclasses.asdict(sampling))
            for number, each in zip(numbers, completions, strict=True):
                text = self._tokenizer.decode(x for x in each.tokens if x not in self._tokenizer.special_ids)
                texts[number] = min((text.partition(x)[0] for x in sampling.stop), key=len, default=text)
        return texts

    def apply_chat_template(self, messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without `add_generation_prompt`, the last message is the start of the reply."""
        if add_generation_prompt:
            return self._encoder.render(messages)
        return self._encoder.render(messages[:-1]) + messages[-1]["content"]

    def sampling(self, options: dict[str, Any]) -> Sampling:
        from lm_eval.models.utils import normalize_gen_kwargs

        left: dict[str, Any] = {**normalize_gen_kwargs(options)}
        stop, temperature = tuple(filter(None, left.pop("until"))), float(left.pop("temperature", 1))
        sampling = Sampling(
            left.pop("max_gen_toks"),
            temperature if left.pop("do_sample") else 0.0,
            top_k if (top_k := left.pop("top_k", None) or 0) > 0 else None,
            left.pop("top_p", None) or 1.0,
            stop,
        )
        if unused := [f"{key}={value}" for key, value in left.items() if value != _WITHOUT_EFFECT.get(key)]:
            self._say_once(f"A task generates with {', '.join(unused)}, which has no effect here.")
        return sampling

    def _encode(self, text: str) -> list[int]:
        return (
            self._tokenizer.encode_chat([text])[0] if self._chat else self._tokenizer.encode(text)
        ).tolist()

    def _pair(self, context: str, continuation: str) -> Pair:
        """Spaces that end the context count as the continuation's, as a tokenizer joins them to the next word."""
        if context.strip() and (before := self._encode(context.rstrip())):
            return before, self._encode(context + continuation)[len(before) :]
        after = self._tokenizer.encode_chat([context + continuation])[0].tolist()
        return [self._start], after[1:] if after[:1] == [self._start] else after

    def _score(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        pieces = [(number, piece) for number, pair in enumerate(pairs) for piece in self._pieces(*pair)]
        pieces.sort(key=lambda each: -sum(map(len, each[1])))  # A call then has rows of few lengths.
        results = [(0.0, True)] * len(pairs)
        for (number, _), score in zip(pieces, self._ask([piece for _, piece in pieces]), strict=True):
            results[number] = results[number][0] + score.logprob, results[number][1] and score.greedy
        return results

    def _pieces(self, context: list[int], continuation: list[int]) -> Iterator[Pair]:
        """Of a continuation that is longer than the model reads, each with as much before it as fits."""
        whole = context + continuation
        for start in range(len(context), len(whole), self._reach):
            end = min(start + self._reach, len(whole))
            yield whole[max(end - self._reach - 1, 0) : start], whole[start:end]

    def _ask(self, inputs: list[Any], **call: Any) -> list[Any]:
        results, shown = [], self._progress and "sampling" not in call  # Generating has a bar of its own.
        with tqdm(total=len(inputs), unit=" texts", disable=not shown, mininterval=1) as bar:
            for some in itertools.batched(inputs, _IN_A_CALL):
                results += self._call(
                    call | {"inputs": some, "first": len(results), "progress": self._progress}
                )
                bar.update(len(some))
        return results

    def _note_cut(self, count: int) -> None:
        if count:
            self._say_once(
                f"{count:,} of the tasks' prompts lose their start, as the model reads {self._reach:,} tokens."
            )

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            say(text)
