"""What reading and rendering conversations came across, as counts and then as sentences."""

from collections import Counter
from collections.abc import Iterable, Iterator

from ..chat.chat import EXACT_REPLIES
from ..chat.tracers import Lost
from .base import counted

_MOST_NAMES = 20
_OTHERS = "..."
_PARTS_OF = {Lost.ARGUMENTS: "tool calls", Lost.REASONING: "replies", Lost.NAME: "speakers"}
_WAYS_OUT = {
    Lost.REASONING: "Set data.chat_template to one that keeps it",
    Lost.SYSTEM: "Move their text into the first user message, or set data.chat_template",
    Lost.BESIDE_CALL: "Set data.chat_template to one that writes both",
}
_SENTENCES = {
    "no stop": "{:,} replies end with no stop token, so they don't teach the model to stop. "
    "Set data.chat_template to one that writes `eos_token` after each",
    "rewritten": "{:,} replies are trained as the chat template writes earlier turns, which is not how it "
    f"writes a last one. Split conversations of more than {EXACT_REPLIES} replies to avoid that",
    "unscored": "{:,} later replies are not scored, as the chat template rewrites the turns before them. "
    "End each pair at its first differing reply, or set data.chat_template",
    "no prompt": "{:,} pairs have no prompt and share no beginning. Give them a `prompt`",
    "trailing": "{:,} messages follow the last trained reply, and are left out. Add the reply to them, if there is one",
    "bare": "{:,} records have an empty prompt, so their reply is trained with nothing before it. "
    "Fill it in, or remove them, unless that is meant",
    "repeated": "{:,} records have a reply that begins with their `prompt`, which is then there twice. "
    "Remove it from the reply, unless that is meant",
    "whole texts": "{:,} pairs repeat their `prompt` in both `chosen` and `rejected`. It is read once",
    "null arguments": "{:,} tool calls have null arguments, which are kept. If a table filled them in, "
    "use its Parquet or Arrow files, or remove them. If they are meant, store the arguments as a string",
}


def add_counts(found: Counter[str], unused: Iterable[str], counts: Counter[str]) -> None:
    """Adds one record's. They are stored, so records whose keys all differ must not make them grow without end."""
    counts.update(+found)
    for name in unused:
        key = f"unused: {name!s:.60}"
        if key not in counts and len(counted(counts, "unused")) >= _MOST_NAMES:
            key = f"unused: {_OTHERS}"
        counts[key] += 1


def notices(counts: Counter[str]) -> Iterator[str]:
    for kind, number in counted(counts, "lost").items():
        way_out = _WAYS_OUT.get(Lost(kind), "Set data.chat_template to one that writes them")
        owners = _PARTS_OF.get(Lost(kind))
        what = f"the {kind} of {number:,} {owners}" if owners else f"{number:,} {kind}"
        yield f"The chat template left out {what}. {way_out}"
    yield from (sentence.format(counts[key]) for key, sentence in _SENTENCES.items() if counts[key])
    if counts["plain"] and counts["conversations"]:
        yield (
            f"{counts['plain']:,} records are plain strings, joined with no chat template, unlike the others. "
            "Write them as messages if they are conversations"
        )
    if unused := counted(counts, "unused"):
        more = unused.pop(_OTHERS, 0) or len(unused) > _MOST_NAMES
        names = [f"{name!r} ({number:,})" for name, number in unused.items()][:_MOST_NAMES]
        yield (
            f"Unused fields, and the records that have them: {', '.join(names)}{' and others' if more else ''}. "
            "If one matters, map it in the source's `columns`"
        )
