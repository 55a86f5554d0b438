"""Prompts for a model to complete, each with its record, which rewards get.

A row is the number of tokens and of bytes, then the tokens, then the record as JSON, three bytes in each cell.
"""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...configs import RunConfig
from ...configs.data import Source
from ..chat.prompts import PromptEncoder
from ..readers import Record
from ..tokenizer import Tokenizer
from ..tokens import Ids
from . import layouts
from .answers import right_answers
from .base import Examples, Unusable
from .conversations import Conversations
from .layouts import Fields, is_blank

_RULES = 3
"""Raise it when the same records would give other rows or counts."""


class Prompts(Conversations):
    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self._encoder = PromptEncoder(tokenizer, self.default_template)
        self._longest = config.data.seq_len - config.completion_tokens
        self._columns = sorted({(each.name, each.column) for each in config.task.rewards if each.column})
        self._room = (
            (config.task.record_bytes or 4096 + 8 * config.data.seq_len) if config.task.rewards else 0
        )

    @property
    def width(self) -> int:
        return 2 + self._longest + -(-self._room // 3)

    def settings(self) -> object:
        return _RULES, super().settings(), self._longest, self._room, self._columns

    def encode(self, record: Record, source: Source, counts: Counter[str]) -> Iterator[Ids]:
        fields = Fields(record, source.columns)
        prompt = self._prompt(fields, source)
        tools = None if isinstance(prompt, str) else layouts.tools(fields, prompt)
        tokens = self._encoder.encode(prompt, False, **{"tools": tools} | layouts.template_arguments(fields))
        if len(tokens) > self._longest:
            raise Unusable(
                f"a prompt of over {self._longest:,} tokens", "raise data.seq_len, or lower task.max_tokens"
            )
        for reward, column in self._columns:
            if column not in record:
                raise fields.lacks(
                    f"{column!r}, which a reward compares with", "or set the reward's `column`"
                )
            answers = right_answers(reward, record[column])
            if is_blank(record[column]) or "" in answers:
                raise Unusable(f"an empty {column!r}")
            if None in answers:
                raise Unusable(
                    f"{column!r} not being one number", "write it like -1234.5, or use exact_match"
                )
        kept = {**record, "prompt": prompt}
        stored = json.dumps(kept, ensure_ascii=False, default=str).encode() if self._room else b""
        if len(stored) > self._room:
            raise ValueError(
                f"the record takes {len(stored):,} of {self._room:,} bytes. Raise task.record_bytes."
            )
        counts["conversations"] += not isinstance(prompt, str)
        triples = np.frombuffer(stored + bytes(-len(stored) % 3), np.uint8).reshape(-1, 3)
        yield np.concatenate([[len(tokens), len(stored)], tokens, triples @ [1, 1 << 8, 1 << 16]]).astype(
            np.int32
        )

    packs, rows = False, Examples.rows

    def largest_token(self, example: Ids) -> int:
        return max(unpack_prompt(example, with_record=False)[0])

    def _prompt(self, fields: Fields, source: Source) -> Any:
        """Of a whole conversation, all before the last reply."""
        names = ("prompt", "instruction", *layouts.MESSAGES) if source.field == "text" else (source.field,)
        if not (name := fields.find(*names)):
            raise fields.lacks(
                repr(names[0]),
                "such as {prompt: question} for text as it is, or {instruction: question} for the chat template",
            )
        if is_blank(value := fields.record[name]) or not str(value).strip():
            raise Unusable("an empty prompt")
        if name == "instruction":
            messages = layouts.instruction(fields)
        elif fields.is_plain(name):
            return fields.text(name)
        else:
            messages = layouts.history(fields) + fields.turns(name, "user")
        while name != "prompt" and messages[1:] and messages[-1]["role"] == "assistant":
            messages.pop()
        return layouts.system_prompt(fields, messages) + messages


def unpack_prompt(row: Ids, with_record: bool = True) -> tuple[list[int], Record]:
    """A row of padding has no tokens."""
    count, size = map(int, row[:2])
    cells = row[2 + count :].astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3]
    return row[2 : 2 + count].tolist(), json.loads(cells.tobytes()[:size]) if size and with_record else {}
