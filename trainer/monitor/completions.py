"""Which of a step's completions are kept and shown."""

import itertools
from collections.abc import Sequence

from ...configs import RunConfig
from ...corpus import Tokenizer
from ...journal.lines import Row
from ..tasks.samples import Sample

_MOST_CHARACTERS = 4000


def examples(samples: Sequence[Sample], config: RunConfig, tokenizer: Tokenizer) -> list[Row]:
    """The best and the worst of the group whose rewards differ most. Without rewards, the step's first."""
    task = config.task

    def reward(sample: Sample) -> float:
        scores = zip(task.rewards, sample.rewards.values(), strict=True)
        return sum(each.weight * (score or 0) for each, score in scores)

    groups = (sorted(group, key=reward, reverse=True) for group in itertools.batched(samples, task.samples))
    group = max(groups, key=lambda each: reward(each[0]) - reward(each[-1]))
    return [
        {
            "prompt": shortened(tokenizer.decode(each.tokens), _MOST_CHARACTERS),
            "completion": shortened(each.completion.text, _MOST_CHARACTERS),
            "finish": each.completion.finish,
            **({"reward": reward(each), "rewards": each.rewards} if task.rewards else {}),
        }
        for each in ([group[0], group[-1]] if task.rewards and group[1:] else group[:1])
    ]


def shortened(text: str, most: int) -> str:
    """An answer is often at the end, so the middle goes."""
    return text if len(text) <= most else f"{text[: most // 2 - 3]} ... {text[2 - most // 2 :]}"
