"""Continuous batching: any number of prompts go through a few rows, and a finished row's place goes to the next.

Every host runs this with the same requests, and so takes the same turns.
"""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..common.errors import RunError
from ..models.kernels.attention.cached import SLOTS_IN_A_BLOCK
from ..models.trees import Params
from .decoding import Decoding, Rows
from .requests import Request
from .sampler import Sampler
from .served import ServedModel, power_of_two

# Beyond so many rows on a device, a step gets slower in proportion.
_MOST_ROWS = {"cpu": 64, "gpu": 256, "tpu": 256}
# The tokens of a prompt that are read at once, if most prompts are short and if not.
_CHUNKS = {"cpu": (16, 64), "gpu": (64, 256), "tpu": (64, 256)}
_ROWS_FOR_EACH_PREFILL = 8
_ROOM_AHEAD = 1024


class Generator:
    def __init__(self, served: ServedModel) -> None:
        self.served, self._programs = served, dict[tuple[int, int], Decoding]()
        self._platform = served.model.compute.platform

    def generate(
        self,
        weights: Params,
        requests: Sequence[Request],
        sampler: Sampler,
        stop_ids: Sequence[int],
        seed: Sequence[int],
        on_tokens: Callable[[Request], object] = lambda _: None,
    ) -> None:
        """Fills in the requests. `on_tokens` sees each as it grows, and may cut and finish it.

        `weights` are as `served.prepare` gives them, and `seed` is any numbers of 32 bits.
        """
        for request in (each for each in requests if not each.most):
            request.finish = "length"
            on_tokens(request)
        # One that outgrows its slots is read again into twice as many, so a generous limit costs nothing.
        while requests := [each for each in requests if not each.finish]:
            for slots, group in self._by_slots(requests).items():
                batch = _Batch(self.served, self._program(len(group), slots), weights, group)
                for request in batch.run(sampler, stop_ids, seed):
                    on_tokens(request)

    def _by_slots(self, requests: Sequence[Request]) -> dict[int, list[Request]]:
        by_slots, reach = defaultdict(list), self.served.reach
        fewest = 2 * SLOTS_IN_A_BLOCK.get(self._platform, 256)
        for request in requests:
            needed = len(request.prompt) + min(request.most, len(request.tokens) + _ROOM_AHEAD)
            slots = power_of_two(max(min(needed, reach), fewest))
            by_slots[slots if self.served.has_cache else min(slots, reach)].append(request)
        # A few shorter ones join the longer ones, which spares a program and a half-empty batch.
        for slots, longer in itertools.pairwise(sorted(by_slots)):
            if len(by_slots[slots]) + len(by_slots[longer]) <= self._most_rows(longer):
                by_slots[longer] += by_slots.pop(slots)
        return by_slots

    def _most_rows(self, slots: int) -> int:
        """On each shard of the batch."""
        fitting = max(self.served.rows_that_fit(slots), 1)
        return min(2 ** int(math.log2(fitting)), _MOST_ROWS.get(self._platform, 256)) * self.served.shards

    def _program(self, requests: int, slots: int) -> Decoding:
        shards = self.served.shards
        shape = min(power_of_two(-(-requests // shards)) * shards, self._most_rows(slots)), slots
        if shape not in self._programs:
            self._programs[shape] = Decoding(self.served, *shape)
        return self._programs[shape]


class _Batch:
    def __init__(
        self, served: ServedModel, program: Decoding, weights: Params, requests: list[Request]
    ) -> None:
        self._served, self._program, self._weights, self._memory = served, program, weights, program.empty()
        # Prompts that are read together should be of like length, and equal ones are read once.
        self._waiting = deque(sorted(requests, key=lambda each: (-len(each.prompt), each.prompt)))
        self._running: dict[int, Request] = {}
        counts: Any = np.zeros((4, program.rows), np.int32)
        tokens: Any = np.zeros((program.rows, program.slots), np.int32)
        self._rows: Any = Rows(tokens, *counts)
        self._together = max(program.rows // served.shards // _ROWS_FOR_EACH_PREFILL, 1) * served.shards
        short, long = _CHUNKS.get(served.model.compute.platform, _CHUNKS["gpu"])
        is_short = np.mean([len(each.prompt) for each in requests]) <= long
        self._chunk = (short if is_short else long) if served.has_cache else program.slots

    def run(self, sampler: Sampler, stop_ids: Sequence[int], seed: Sequence[int]) -> Iterator[Request]:
        while self._waiting or self._running:
            while self._waiting and len(self._running) < self._fewest_busy:
                self._admit()
            arguments = np.array(seed, np.uint32), np.array(stop_ids, np.int32), np.int32(self._fewest_busy)
            self._memory, *results = self._program.decode(
                self._weights, self._memory, sampler, self._rows, *arguments
            )
            tokens, logprobs = jax.device_get(results)
            if np.isnan(logprobs[tokens >= 0]).any():
                raise RunError(
                    "The model's logits are not finite. Check its weights, step.precision and the temperature."
                )
            for row, request in list(self._running.items()):
                new = tokens[row] >= 0
                self._extend(row, request, tokens[row, new].tolist(), logprobs[row, new].tolist(), stop_ids)
                yield request
                if request.finish or self._rows.filled[row] == self._rows.stop[row]:
                    self._rows.stop[row] = self._rows.filled[row] = 0
                    del self._running[row]
                    if not request.finish and len(self._window(request)[0]) <= self._program.slots:
                        self._waiting.appendleft(request)

    @property
    def _fewest_busy(self) -> int:
        """With fewer busy rows, it is time to read more prompts, or all is done."""
        return self._program.rows - min(self._together, len(self._waiting)) + 1 if self._waiting else 1

    def _admit(self) -> None:
        rows, prompts, moves = self._rows, list[list[int]](), []
        for row in (row for row in range(self._program.rows) if row not in self._running):
            if not self._waiting:
                break
            known, stop = self._window(self._waiting[0])
            if known not in prompts[-1:]:
                if len(prompts) == self._together:
                    break
                prompts.append(known)
            self._running[row] = request = self._waiting.popleft()
            rows.tokens[row, : len(known)], rows.filled[row], rows.stop[row] = known, len(known), stop
            rows.number[row], rows.drawn[row] = request.number, len(request.tokens)
            moves.append((len(prompts) - 1, row))
        prompts += [[]] * (self._together - len(prompts))
        padded = np.array([each + [0] * (self._program.slots - len(each)) for each in prompts], np.int32)
        moves += [(-1, -1)] * (self._program.rows - len(moves))
        lengths = np.array([*map(len, prompts)], np.int32)
        self._memory = self._program.prefill(
            self._weights, self._memory, self._chunk, padded, lengths, np.array(moves, np.int32)
        )

    def _window(self, request: Request) -> tuple[list[int], int]:
        """What the model reads of the text so far, and the length at which that has to be read anew.

        A model has learnt nothing about distances beyond its rows, so a long text restarts from its latter part.
        """
        text, reach, short = request.prompt + request.tokens, self._served.reach, self._served.short_text
        known = text if len(text) <= reach else text[-(reach // 2 + 1) :]
        longest = short if short and len(known) <= short else reach
        return known, min(
            min(longest, reach, self._program.slots) + 1, len(known) + request.most - len(request.tokens)
        )

    def _extend(
        self, row: int, request: Request, tokens: list[int], logprobs: list[float], stop_ids: Sequence[int]
    ) -> None:
        rows, filled = self._rows, self._rows.filled[row]
        rows.tokens[row, filled : filled + len(tokens)] = tokens[: self._program.slots - filled]
        rows.filled[row] += len(tokens)
        rows.drawn[row] += len(tokens)
        request.tokens += tokens
        request.logprobs += logprobs
        if request.tokens[-1] in stop_ids:
            request.finish = "stop"
        elif len(request.tokens) == request.most:
            request.finish = "length"
