"""Pairs of a better and a worse reply."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from ...configs.data import Source
from ..chat.marking import Marked, shared
from ..chat.messages import holds_messages
from ..chat.template import Message
from ..chat.tools import from_json
from ..readers import Record
from ..tokens import Ids
from . import layouts
from .base import Unusable
from .conversations import Conversations
from .layouts import Fields
from .notices import add_counts

_SIDES = ("chosen", "rejected")
_SAME = "no difference between 'chosen' and 'rejected'"


class Preferences(Conversations):
    """A row is the prompt with `chosen`, then the prompt with `rejected`."""

    packs = False

    @property
    def width(self) -> int:
        return 2 * self._length

    def encode(self, record: Record, source: Source, counts: Counter[str]) -> Iterator[Ids]:
        record = record if source.columns.keys() & _SIDES else _from_openai(record)
        fields, found = Fields(record, source.columns), Counter[str]()
        if not all(side in record for side in _SIDES):
            raise fields.lacks("'chosen' and 'rejected'", "such as {chosen: better, rejected: worse}")
        if source.field != "text":
            raise ValueError(
                f"a pair has no one `field` such as {source.field!r}. Use `columns`, as in {{prompt: {source.field}}}."
            )
        if any(record[side] is None for side in _SIDES) or layouts.is_blank(record["chosen"]):
            raise Unusable("no reply")
        asked = fields.find("prompt", "instruction", *layouts.MESSAGES)
        if asked and layouts.is_blank(record[asked]):
            asked = None
        if not any(holds_messages(record[side]) for side in _SIDES) and not asked:
            pair = self._implicit(fields, found)
        elif asked == "prompt" and fields.is_plain(asked, *_SIDES):
            pair = self._plain(fields, found)
        else:
            found["repeated"] += asked == "prompt" and any(map(fields.repeats_prompt, _SIDES))
            pair = self._conversations(fields, asked, found)

        (chosen, _), (rejected, _) = pair
        if np.array_equal(chosen, rejected):
            raise Unusable(_SAME)
        if equal := shared(chosen, rejected) >= self._length:
            found["equal"] += 1
        cells = [] if equal else self._cut(pair, found)
        add_counts(found, fields.unused(), counts)
        if cells:
            yield np.concatenate([np.pad(each, (0, self._length - len(each))) for each in cells])

    def rows(self, examples: Sequence[Ids]) -> Iterator[Ids]:
        return iter(examples)

    def _plain(self, fields: Fields, found: Counter[str]) -> list[Marked]:
        """A prompt and two strings. If both begin with it, they are whole texts."""
        prompt, texts = fields.text("prompt"), [fields.text(side) for side in _SIDES]
        repeats = [*map(fields.repeats_prompt, _SIDES)]
        found["plain"] += 1
        if not all(repeats):
            found["repeated"] += any(repeats)
            return [self._joined(prompt, text) for text in texts]
        found["whole texts"] += 1
        # The space around the prompt is the texts' own.
        prompt = prompt if all(text.startswith(prompt) for text in texts) else prompt.strip()
        parts = [text.partition(prompt) for text in texts]
        if not parts[0][2].strip():
            raise Unusable("no reply")
        return [self._joined(space + prompt, reply) for space, _, reply in parts]

    def _implicit(self, fields: Fields, found: Counter[str]) -> list[Marked]:
        """Two whole texts, whose prompt is the beginning that they share."""
        texts = [fields.text(side) for side in _SIDES]
        if texts[0].split()[:1] != texts[1].split()[:1]:
            _check_unasked(fields, found)
        chosen, rejected = (self._joined("", text)[0] for text in texts)
        found["plain"] += 1
        return [(ids, np.arange(len(ids)) >= shared(chosen, rejected)) for ids in (chosen, rejected)]

    def _conversations(self, fields: Fields, asked: str | None, found: Counter[str]) -> list[Marked]:
        sides = [fields.turns(side, "assistant") for side in _SIDES]
        prompt: list[Message] = []
        if asked == "prompt":
            prompt = layouts.history(fields) + fields.turns(asked, "user")
        elif all(side and side[0]["role"] == "assistant" for side in sides) and asked:
            prompt = layouts.instruction(fields) if asked == "instruction" else fields.messages(asked)
        wholes = [layouts.after_prompt(fields, prompt, side)[0] for side in sides]
        if wholes[0] == wholes[1]:
            raise Unusable(_SAME)
        if any(whole and whole[0]["role"] == "assistant" for whole in wholes) and not prompt:
            _check_unasked(fields, found)
        differing = (n for n, (a, b) in enumerate(zip(*wholes, strict=False)) if a != b)
        first = next(differing, min(map(len, wholes)))
        pair, findings = [], Counter[str]()
        for side, whole in zip(_SIDES, wholes, strict=True):
            here = Counter[str]()
            # Of several examples, the shortest holds the reply at which the two part.
            *later, earliest = self._rendered(fields, whole, first, here, side == "rejected")
            here["unscored"] += len(later)
            findings |= here
            pair.append(earliest)
        found["no prompt"] |= findings.pop("bare", 0)
        found.update(findings)
        return pair


def _from_openai(record: Record) -> Record:
    """Its preference files keep the prompt's `messages` and `tools` under `input`."""
    if "preferred_output" not in record or not isinstance(given := from_json(record.get("input")), dict):
        return record
    names = {"preferred_output": "chosen", "non_preferred_output": "rejected"}
    return {names.get(name, name): value for name, value in record.items() if name != "input"} | given


def _check_unasked(fields: Fields, found: Counter[str]) -> None:
    """Two replies to no question. It is then most likely in a field of another name."""
    others = [name for name in fields.unused() if isinstance(fields.record.get(name), str | list)]
    if others and "prompt" not in fields.mapped:
        raise Unusable(
            f"no prompt, with {', '.join(map(repr, others[:8])):.200} unused",
            "name the prompt's field in the source's `columns`, such as {prompt: question}",
        )
    found["no prompt"] += 1
