"""Calls reward functions as TRL does, and checks what they return."""

import asyncio
import contextlib
import copy
import functools
import inspect
import math
import re
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

from ...common.errors import InputError
from ...common.plugins import import_plugin, is_plugin_name
from ...common.time_limit import OutOfTime, time_limit
from ...configs import RunConfig
from ...configs.task import Reward
from ...corpus.readers import Record
from ...runtime.signals import on_main_thread, raising_in_main_thread

# None is a function's way to say that it does not apply to a completion.
type Scores = list[float | None]

_NUMBER = re.compile(
    r"((?<![\w.])[-\u2212])?(\d{1,3}(,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(\.\d+)?([eE][-+]?\d{1,3}(?!\d)|/[1-9]\d*)?"
)


class RewardFailed(InputError):
    """The same completions would fail again, so a launcher must not start the run anew."""


class Rewards:
    def __init__(self, config: RunConfig) -> None:
        self._config, functions = config, (_function(each, config) for each in config.task.rewards)
        self._functions = dict(zip(config.task.reward_names, functions, strict=True))

    def __call__(
        self, records: Sequence[Record], texts: Sequence[str], tokens: Sequence[list[int]], step: int
    ) -> dict[str, Scores]:
        """By function. Each of the first three has an entry for each completion."""
        fields = dict.fromkeys(name for record in records for name in record)
        arguments = {name: [record.get(name) for record in records] for name in fields}
        prompts = arguments.pop("prompt")
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        state = SimpleNamespace(global_step=step - 1, max_steps=self._config.run.steps)
        arguments |= {
            "prompts": prompts,
            "completions": completions,
            "completion_ids": tokens,
            "trainer_state": state,
        }
        scores = {
            # Copies, as one function may change what it is given.
            name: self._checked(name, self._call(name, function, copy.deepcopy(arguments)), texts)
            for name, function in self._functions.items()
        }
        for text, each in zip(texts, zip(*scores.values(), strict=True), strict=True):
            if all(score is None for score in each):
                raise RewardFailed(
                    f"Every reward returned None for {text!r:.200}. Let one of them return a number."
                )
        return scores

    def _call(self, name: str, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        seconds, parameters = self._config.recovery.hang_seconds, inspect.signature(function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            arguments = {key: value for key, value in arguments.items() if key in parameters}
        try:
            with _within(seconds):
                result = function(**arguments)
                return asyncio.run(result) if inspect.iscoroutine(result) else result
        except OutOfTime as error:
            raise RewardFailed(
                f"The reward {name} has not returned within {seconds:g} s{_place(error, function)}. "
                "Mend it, or raise recovery.hang_seconds."
            ) from None
        except (Exception, SystemExit) as error:
            raise RewardFailed(
                f"The reward {name} raised {type(error).__name__}: {error!s:.300}{_place(error, function)}. Mend it. "
                f"It is called with the keywords {', '.join(arguments)}."
            ) from None

    def _checked(self, name: str, result: Any, texts: Sequence[str]) -> Scores:
        try:
            scores = [each if each is None else float(each) for each in result]
        except (TypeError, ValueError):
            scores = []
        if len(scores) != len(texts) or isinstance(result, str | dict):
            raise RewardFailed(
                f"The reward {name} returned {result!r:.100}. Return a list of {len(texts)} numbers, "
                "one for each completion."
            )
        for score, text in zip(scores, texts, strict=True):
            if score is not None and not math.isfinite(score):
                raise RewardFailed(
                    f"The reward {name} returned {str(score).replace('nan', 'NaN')} for {text!r:.200}. "
                    "Return a finite number, or None where it does not apply."
                )
        return scores


def _function(reward: Reward, config: RunConfig) -> Callable[..., Any]:
    if is_plugin_name(reward.name):
        function = import_plugin(reward.name, "task.rewards")
        if not callable(function):
            raise InputError(
                f"task.rewards: {reward.name} is no function. Name one of (prompts, completions, **columns)."
            )
        return function
    if reward.tokens:
        free, over = config.completion_tokens - reward.tokens, reward.tokens
        return lambda completion_ids: [min((free - len(ids)) / over, 0) for ids in completion_ids]
    if pattern := reward.pattern:
        return lambda completions: [bool(re.search(pattern, _text(each))) for each in completions]
    return functools.partial(
        _matches, _last_number if reward.name == "number_match" else str.strip, reward.column
    )


def _matches(
    read: Callable[[str], object], column: str | None, completions: list[Any], **columns: Any
) -> list[bool]:
    """An answer may be a list of those that are right."""
    results = []
    for completion, answers in zip(completions, columns[str(column)], strict=True):
        right = [read(str(each)) for each in (answers if isinstance(answers, list) else [answers])]
        if None in right:
            raise ValueError(f"{column}={answers!r:.80} holds no number")
        results.append(read(_text(completion)) in right)
    return results


def _last_number(text: str) -> Fraction | None:
    if not (numbers := [match[0] for match in _NUMBER.finditer(text) if len(match[0]) < 1000]):
        return None
    above, _, below = numbers[-1].replace(",", "").replace("\u2212", "-").partition("/")
    return Fraction(above) / int(below or 1)


def _text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[0]["content"]


def _place(error: BaseException, function: Callable[..., Any]) -> str:
    """The last line of the function's own file that was running."""
    file = getattr(inspect.getmodule(function), "__file__", None)
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file != __file__
    ]
    return f", at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""


@contextlib.contextmanager
def _within(seconds: float) -> Iterator[None]:
    """It stays on this thread, since checkers of mathematics set alarms. There a signal can also end a wait."""
    if not on_main_thread():
        with time_limit(seconds):
            yield
        return
    with raising_in_main_thread() as interrupt:
        (timer := threading.Timer(seconds, interrupt, [OutOfTime()])).start()
        try:
            yield
        finally:
            timer.cancel()
