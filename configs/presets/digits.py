"""The prompts and the reward of the preset `grpo-digits`: write three digits backwards, and stop."""

import operator
import zlib


def prompts() -> list[dict[str, str]]:
    """In no order, so that those held out from the end are like the others."""
    numbers = sorted((f"{n:03}" for n in range(1000)), key=lambda digits: zlib.crc32(digits.encode()))
    return [{"prompt": f"{digits}=", "answer": digits[::-1]} for digits in numbers]


def places(completions: list[str], answer: list[str]) -> list[float]:
    """The share of the four places, the end included, that are right. Random weights seldom get them all."""
    pairs = zip(completions, answer, strict=True)
    return [sum(map(operator.eq, f"{text}.", f"{right}.")) / 4 for text, right in pairs]
