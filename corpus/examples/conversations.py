"""Examples in which only some tokens are targets. A cell holds `4 x token + kind`."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from ...common.errors import InputError
from ...common.paths import as_path
from ...configs import RunConfig
from ...configs.data import Source
from ..chat import PLAIN_TEMPLATE
from ..chat.cells import nan_as_null
from ..chat.marking import Marked, mark
from ..chat.template import Message
from ..chat.tools import function_of, without_nulls
from ..files import File
from ..readers import Record
from ..tokenizer import Tokenizer
from ..tokens import Ids
from . import layouts
from .base import Examples, Unusable
from .layouts import Fields
from .notices import add_counts, notices
from .rendering import Renderer

KINDS = 4
PADDING, FIRST, GIVEN, TRAINED = range(KINDS)
_OPEN_ROWS = 32
_RULES = 3
"""Raise it when the same records would give other rows or counts."""


class Conversations(Examples):
    """Messages, an instruction and its output, or a prompt and its completion. Rows split no example."""

    packs = True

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
            tokenizer.settings.pop("chat_templates", None)
        self.default_template = tokenizer.settings.get("chat_template") or PLAIN_TEMPLATE
        self._renderer = Renderer(tokenizer, self.default_template, config.data.seq_len)
        self._length = config.data.seq_len

    @property
    def width(self) -> int:
        return self._length

    def settings(self) -> object:
        return _RULES, self._renderer.settings()

    def whole(self, file: File, record: Record, source: Source) -> Record:
        try:
            record = nan_as_null(super().whole(file, record, source))
        except RecursionError:
            raise ValueError("the record is nested too deeply. Flatten it, or remove it.") from None
        if file.format not in ("parquet", "arrow"):
            return record
        return {name: without_nulls(value) for name, value in record.items()}

    def encode(self, record: Record, source: Source, counts: Counter[str]) -> Iterator[Ids]:
        fields, found = Fields(record, source.columns), Counter[str]()
        examples = self._read(fields, source, found)
        cells = [each for marked in examples for each in self._cut([marked], found)]
        add_counts(found, fields.unused(), counts)
        return iter(cells)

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
        summary = super().report(counts)
        if counts["equal"]:
            summary += (
                f", {counts['equal']:,} dropped as pairs that are equal within data.seq_len={self._length}"
            )
        if counts["conversations"] and self.default_template == PLAIN_TEMPLATE:
            self.tokenizer.settings["chat_template"] = PLAIN_TEMPLATE
            summary += ", in a plain chat template as the tokenizer has none"
        return ".\n  ".join([summary, *notices(counts)])

    def _read(self, fields: Fields, source: Source, found: Counter[str]) -> list[Marked]:
        names = layouts.MESSAGES if source.field == "text" else (source.field,)
        mapped = fields.mapped_among("prompt", "instruction", *layouts.REPLIES)
        if source.field == "text" and mapped and not fields.mapped_among(*names):
            names = ()
        listed = fields.find(*names)
        if source.field != "text" and not listed:
            raise fields.lacks(f"{source.field!r}, the source's `field`", "or correct `field`")
        # In a table, each record has the columns of every layout.
        reply = fields.find(*names, *(layouts.REPLIES if source.field == "text" else ()))
        questions = ("prompt", "instruction") if reply == "completion" else ("instruction", "prompt")
        asked = fields.find(*questions) if reply != listed else None
        if reply and asked == "prompt":
            found["repeated"] += fields.repeats_prompt(reply)
            if fields.is_plain("prompt", reply):
                if not (completion := fields.text(reply)).strip():
                    raise Unusable("an empty reply")
                found["plain"] += 1
                found["bare"] += not fields.text("prompt").strip()
                return [self._joined(fields.text("prompt"), completion)]
            prompt = layouts.history(fields) + fields.turns("prompt", "user")
            messages, first = layouts.after_prompt(fields, prompt, fields.turns(reply, "assistant"))
            if first is None:
                first = max((n for n, each in enumerate(messages) if each["role"] == "assistant"), default=0)
            return self._rendered(fields, messages, first, found)
        if reply and asked:
            return self._rendered(
                fields, layouts.instruction(fields) + fields.turns(reply, "assistant"), 0, found
            )
        if listed:
            return self._rendered(fields, fields.messages(listed), 0, found)
        raise fields.lacks(
            "'messages', or 'prompt' and 'completion'"
            if names
            else f"a prompt and its reply, as `columns` maps {mapped[0]!r}",
            "such as {prompt: question, completion: answer} to join two strings as they are, "
            "or {instruction: question, output: answer} to put them through the chat template",
        )

    def _rendered(
        self,
        fields: Fields,
        messages: list[Message],
        first: int,
        found: Counter[str],
        allow_empty: bool = False,
    ) -> list[Marked]:
        """Also counts what is sound, but may not be meant."""
        examples = self._renderer.examples(fields, messages, first, found, allow_empty)
        replies = [n for n, each in enumerate(messages) if n >= first and each["role"] == "assistant"]
        trained = [n for n in replies if messages[n].get("weight", 1)]
        before = layouts.system_prompt(fields, messages) + messages[: trained[0]]
        found["bare"] += not any(str(each["content"] or "").strip() for each in before)
        found["trailing"] += len(messages) - 1 - trained[-1]
        # Outside Parquet and Arrow, nothing tells a null that a table filled in from one that is meant.
        arguments = [
            function_of(call)["arguments"] for each in messages for call in each.get("tool_calls", ())
        ]
        found["null arguments"] += sum(without_nulls(each) != each for each in arguments)
        return examples

    def _joined(self, prompt: str, completion: str) -> Marked:
        encode, end = self.tokenizer.encode, self.tokenizer.eos_id
        text = prompt + completion
        ids, trained = mark(lambda texts: [*map(encode, texts)], text, [(len(prompt), len(text))], {})
        ended = bool(len(ids)) and ids[-1] == end and trained[-1]
        return (ids, trained) if ended else (np.append(ids, [end]), np.append(trained, True))

    def _cut(self, together: list[Marked], counts: Counter[str]) -> list[Ids]:
        """Their cells, or none if one of them has no target left."""
        length = self._length
        if not all(trained[1:length].any() for _, trained in together):
            counts["dropped"] += 1
            return []
        counts["truncated"] += any(len(ids) > length for ids, _ in together)
        return [KINDS * ids[:length] + np.r_[FIRST, GIVEN + trained[1:length]] for ids, trained in together]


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
