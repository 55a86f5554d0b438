"""Examples in which only some tokens are targets. A cell holds `4 x token + kind`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...common.errors import InputError
from ...common.paths import as_path
from ...configs import RunConfig
from ...configs.data import Source
from ..chat import PLAIN_TEMPLATE, Chat, Marked, Message, checked_messages, mark
from ..readers import Record
from ..tokenizer import Tokenizer
from ..tokens import Ids
from .base import Examples

KINDS = 4
PADDING, FIRST, GIVEN, TRAINED = range(KINDS)
_OPEN_ROWS = 32


class Conversations(Examples):
    """`messages`, or `prompt` and `completion`, packed into rows without splitting any."""

    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        if file := config.data.chat_template:
            try:
                tokenizer.settings["chat_template"] = (
                    as_path(file).read_text("utf-8-sig").replace("\r\n", "\n")
                )
            except (OSError, ValueError) as error:
                raise InputError(
                    f"data.chat_template: cannot read {file} ({error}). Name a Jinja file."
                ) from None
        self._template = tokenizer.settings.get("chat_template") or PLAIN_TEMPLATE
        self._chat, self._length = Chat(tokenizer, self._template), config.data.seq_len

    @property
    def width(self) -> int:
        return self._length

    def settings(self) -> object:
        return self._template, self.tokenizer.settings.get("bos_token")

    def encode(self, record: Record, source: Source, counts: Counter[str]) -> Iterator[Ids]:
        field = "messages" if source.field == "text" else source.field
        if record.get(field) is not None:
            found = self._replies([], checked_messages(record[field], field), record, counts)
        elif record.get("prompt") is not None and record.get("completion") is not None:
            found = self._completed(record, "completion", counts)
        else:
            raise ValueError(_lacks(f"{field!r}, or 'prompt' and 'completion'", record))
        for marked in found:
            yield from self._cut([marked], counts)

    def rows(self, examples: Sequence[Ids]) -> Iterator[Ids]:
        """Each example goes into the first of the latest rows that has room."""
        rows: list[Ids] = []
        for example in examples:
            latest = range(max(len(rows) - _OPEN_ROWS, 0), len(rows))
            place = next((n for n in latest if len(rows[n]) + len(example) <= self.width), None)
            if place is None:
                rows.append(example)
            else:
                rows[place] = np.concatenate([rows[place], example])
        return super().rows(rows)

    def largest_token(self, example: Ids) -> int:
        return int(example.max()) // KINDS

    def report(self, counts: Counter[str]) -> str:
        """Also gives a tokenizer that has no template the one that was used, so that an export has it."""
        if counts["conversations"] and self._template == PLAIN_TEMPLATE:
            self.tokenizer.settings["chat_template"] = PLAIN_TEMPLATE
            return f"{super().report(counts)}, in a plain chat template as the tokenizer has none"
        return super().report(counts)

    def _completed(self, record: Record, field: str, counts: Counter[str]) -> list[Marked]:
        prompt, completion = record.get("prompt") or "", record[field]
        if isinstance(prompt, str) and isinstance(completion, str):
            encode, end = self.tokenizer.encode, self.tokenizer.eos_id
            text = prompt + completion
            ids, trained = mark(lambda texts: [*map(encode, texts)], text, [(len(prompt), len(text))])
            ended = bool(len(ids)) and ids[-1] == end and trained[-1]
            return [(ids, trained) if ended else (np.append(ids, end), np.append(trained, True))]
        replies = _as_messages(completion, "assistant", field)
        if replies and replies[0]["role"] != "assistant":  # It repeats the prompt.
            last = max((n for n, message in enumerate(replies) if message["role"] == "assistant"), default=0)
            return self._replies(replies[:last], replies[last:], record, counts)
        return self._replies(_as_messages(prompt, "user", "prompt"), replies, record, counts)

    def _replies(
        self, given: list[Message], rest: list[Message], record: Record, counts: Counter[str]
    ) -> list[Marked]:
        turns = [n for n, message in enumerate(rest, len(given)) if message["role"] == "assistant"]
        if not turns:
            raise ValueError(
                "the conversation has no assistant turn, so nothing to learn. Add one, or remove it."
            )
        counts["conversations"] += 1
        # Every turn takes a token, so later ones cannot be within the row.
        return list(self._chat.marked(given + rest, turns[: self._length], record.get("tools")))

    def _cut(self, together: list[Marked], counts: Counter[str]) -> list[Ids]:
        """Their cells, or none if one of them has no target left."""
        length = self._length
        if not all(trained[1:length].any() for _, trained in together):
            counts["dropped"] += 1
            return []
        counts["truncated"] += any(len(ids) > length for ids, _ in together)
        return [KINDS * ids[:length] + np.r_[FIRST, GIVEN + trained[1:length]] for ids, trained in together]


class Preferences(Conversations):
    """A row is the prompt with `chosen`, then the prompt with `rejected`."""

    @property
    def width(self) -> int:
        return 2 * self._length

    def encode(self, record: Record, source: Source, counts: Counter[str]) -> Iterator[Ids]:
        if record.get("chosen") is None or record.get("rejected") is None:
            raise ValueError(_lacks("'chosen' and 'rejected'", record))
        pair = [self._completed(record, field, counts)[0] for field in ("chosen", "rejected")]
        if cells := self._cut(pair, counts):
            yield np.concatenate([np.pad(each, (0, self._length - len(each))) for each in cells])

    def rows(self, examples: Sequence[Ids]) -> Iterator[Ids]:
        return iter(examples)


def _as_messages(value: Any, role: str, field: str) -> list[Message]:
    return (
        ([{"role": role, "content": value}] if value else [])
        if isinstance(value, str)
        else checked_messages(value, field)
    )


def _lacks(wanted: str, record: Record) -> str:
    return f"the record needs {wanted}, but has {', '.join(map(repr, list(record)[:20])):.400}. Rename its fields."


def unpack(cells: Ids) -> dict[str, np.ndarray]:
    """Stored rows as the arrays of a batch."""
    tokens, kinds = np.divmod(cells, KINDS)
    index, first = np.arange(cells.shape[-1], dtype=np.int32), kinds == FIRST
    return {
        "tokens": tokens,
        "targets": np.roll(tokens, -1, -1),
        "weights": (np.roll(kinds, -1, -1) == TRAINED).astype(np.float32),
        "positions": index - np.maximum.accumulate(first * index, axis=-1),
        "segments": first.cumsum(-1, dtype=np.int32) * (kinds != PADDING),
    }
