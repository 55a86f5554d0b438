"""The batch source of a task that learns from the model's own completions."""

import contextlib
from collections.abc import Callable, Generator

from ...corpus import Tokenizer
from ...corpus.examples.prompts import unpack_prompt
from ...inference.model import Model
from ...inference.requests import Completion, Sampling
from ...inference.served import ServedModel
from ...models.sharded import OTHERS
from ...models.trees import overlaid
from ...runtime import hosts
from ..data.loader import Read, placed, read_ahead
from ..data.source import BatchSource, Weights
from ..objective import Objective, rows_in
from ..tasks import Batch, HostBatch
from ..tasks.samples import Sample
from .rewards import RewardFailed, Rewards


class Rollouts(BatchSource):
    """Batch N is a function of the seed, N, the prompts and the weights of step N, so there is nothing to save."""

    def __init__(self, objective: Objective, tokenizer: Tokenizer) -> None:
        super().__init__(objective)
        self._model, self._rewards = Model(ServedModel(objective.model), {}, tokenizer), Rewards(self.config)
        self._steps_done = self.config.run.steps
        self.on_samples: Callable[[int, list[Sample]], None] = lambda step, samples: None
        """Hears of each training step's."""
        self.waiting: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        """Is entered while the rewards run, which keep their own time limit."""
        self.on_progress: Callable[[], None] = lambda: None

    def batches(
        self, read: Read, numbers: range, weights: Weights, training: bool, like: Batch
    ) -> Generator[Batch]:
        config, served, base = self.config, self._model.served, None
        prompts, rows = range(rows_in(like) // config.task.samples), range(rows_in(like))
        with contextlib.closing(read_ahead(lambda n: read(n, prompts), numbers, config.data)) as stored:
            for number, batch in zip(numbers, stored, strict=True):
                params, frozen = weights()
                if base is None:  # Without adapters, what is frozen is a reference.
                    base = served.prepare(
                        {k: v for k, v in frozen.items() if config.model.lora and k != OTHERS}
                    )
                self._model.weights = overlaid(base, served.prepare(params))
                del params, frozen
                self._steps_done = number if training else self._steps_done
                samples = self._samples(batch, number + 1, training)
                self._model.weights = {}  # The step needs the room.
                if training:
                    self._steps_done += 1
                    self.on_samples(number + 1, samples)
                yield placed(self.objective.task.from_samples(samples, len(rows)), rows, like)

    def _samples(self, stored: HostBatch, step: int, training: bool) -> list[Sample]:
        config, task = self.config, self.config.task
        pairs = [
            pair for pair in map(unpack_prompt, stored["prompt"]) if pair[0] for _ in range(task.samples)
        ]
        prompts, records = zip(*pairs, strict=True)
        sampling = Sampling(config.completion_tokens, task.temperature, seed=config.run.seed % 2**32)
        completions = self._model.complete(prompts, sampling, [training, step], on_progress=self.on_progress)
        texts, tokens = [*map(self._plain_text, completions)], [each.tokens for each in completions]
        scores = self._scores(records, texts, tokens, self._steps_done) if task.rewards else {}
        return [
            Sample(
                prompts[n],
                records[n].get("prompt"),
                completion,
                {name: each[n] for name, each in scores.items()},
            )
            for n, completion in enumerate(completions)
        ]

    def _plain_text(self, completion: Completion) -> str:
        """Without special tokens, as rewards that were written for TRL expect."""
        tokenizer, said = (
            self._model.tokenizer,
            completion.tokens[: -1 if completion.finish == "stop" else None],
        )
        return tokenizer.decode(token for token in said if token not in tokenizer.special_ids)

    def _scores(self, *arguments: object) -> dict[str, list[float | None]]:
        """One host asks, so that all get the same from a function that is slow, costly or random."""
        scores, failure = None, None
        with self.waiting():
            try:
                scores = self._rewards(*arguments) if hosts.is_leader() else None  # pyright: ignore[reportArgumentType]
            except RewardFailed as error:
                failure = str(error)
            scores, failure = hosts.from_leader([scores, failure])
        if failure or not isinstance(scores, dict):
            raise RewardFailed(failure)
        return scores


def make_batch_source(objective: Objective, tokenizer: Tokenizer) -> BatchSource:
    return Rollouts(objective, tokenizer) if objective.model.config.task.on_policy else BatchSource(objective)
