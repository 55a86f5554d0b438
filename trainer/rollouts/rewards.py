"""Calls reward functions as TRL does, and checks what they return."""

import asyncio
import functools
import inspect
import math
import pickle
import re
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from ...common.errors import InputError
from ...common.plugins import import_plugin, is_plugin_name
from ...common.time_limit import OutOfTime
from ...configs import RunConfig
from ...configs.task import Reward
from ...corpus.examples.answers import READERS, right_answers
from ...corpus.readers import Record
from .deadline import call_within

# None is a function's way to say that it does not apply to a completion.
type Scores = list[float | None]


class RewardFailed(InputError):
    """The same completions would fail again, so a launcher must not start the run anew."""


class Rewards:
    def __init__(self, config: RunConfig) -> None:
        self._config, functions = config, (_function(each, config) for each in config.task.rewards)
        self._functions = dict(zip(config.task.reward_names, functions, strict=True))

    def __call__(
        self, records: Sequence[Record], texts: Sequence[str], tokens: Sequence[list[int]], steps_done: int
    ) -> dict[str, Scores]:
        """By function. Each of the first three has an entry for each completion."""
        fields = dict.fromkeys(name for record in records for name in record)
        arguments = {name: [record.get(name) for record in records] for name in fields}
        prompts = arguments.pop("prompt")
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        state = SimpleNamespace(global_step=steps_done, max_steps=self._config.run.steps)
        arguments |= {
            "prompts": prompts,
            "completions": completions,
            "completion_ids": tokens,
            "trainer_state": state,
        }
        copy = pickle.dumps(arguments)  # One function may change what it is given.
        return {
            name: self._checked(name, self._call(name, function, pickle.loads(copy)), texts)
            for name, function in self._functions.items()
        }

    def _call(self, name: str, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        seconds, parameters = self._config.recovery.hang_seconds, inspect.signature(function).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

        def call() -> Any:
            result = function(**{key: x for key, x in arguments.items() if takes_all or key in parameters})
            if inspect.iscoroutine(result):
                result = asyncio.run_coroutine_threadsafe(result, _event_loop()).result(seconds + 1)
            return [*result] if isinstance(result, Iterator) else result

        try:
            return call_within(seconds, call)
        except OutOfTime as error:
            raise RewardFailed(
                f"The reward {name} has not returned within {seconds:g} s{_place(error, function)}. "
                "Mend it, or raise recovery.hang_seconds."
            ) from None
        except (Exception, SystemExit) as error:
            raise RewardFailed(
                f"The reward {name} raised {type(error).__name__}: {error!s:.300}{_place(error, function)}. Mend it. "
                f"It can take the keywords {', '.join(arguments)}."
            ) from None

    def _checked(self, name: str, result: Any, texts: Sequence[str]) -> Scores:
        try:
            scores = [each if each is None else float(each) for each in result]
        except (TypeError, ValueError, OverflowError):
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
        if reward.tokens > config.completion_tokens:
            raise InputError(
                f"The reward overlong has tokens={reward.tokens}, more than task.max_tokens="
                f"{config.completion_tokens}. Use fewer, such as a fifth of that."
            )
        free, over = config.completion_tokens - reward.tokens, reward.tokens
        return lambda completion_ids: [min((free - len(ids)) / over, 0) for ids in completion_ids]
    if pattern := reward.pattern:
        return lambda completions: [bool(re.search(pattern, _text(each))) for each in completions]
    return functools.partial(_matches, reward.name, reward.column or "")


def _matches(reward: str, column: str, /, completions: list[Any], **columns: Any) -> list[bool]:
    pairs = zip(completions, columns[column], strict=True)
    return [READERS[reward](_text(each)) in right_answers(reward, answers) for each, answers in pairs]


def _text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[0]["content"]


def _place(error: BaseException, function: Callable[..., Any]) -> str:
    """The last line of the function's own file that was running."""
    file = getattr(inspect.getmodule(function), "__file__", None)
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file != __file__
    ]
    return f", at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all steps, as a client belongs to the loop that it first met. A notebook's own is busy with the run."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop
