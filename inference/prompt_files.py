"""A file of prompts, read as training data is."""

from collections import Counter

from ..common.errors import InputError
from ..configs.data import Source
from ..corpus.chat.messages import holds_messages
from ..corpus.examples.layouts import Fields, template_arguments
from ..corpus.files import Span
from ..corpus.listing import find_files
from ..corpus.readers import bad_record, read_records
from ..runtime.console import say
from .requests import Reader


def read_prompts(path: str, reader: Reader, chat: bool) -> list[list[int]]:
    source, prompts, unused = Source(path=path, field="prompt"), [], set[str]()
    listing = find_files(source, "--prompts")
    for listed in listing.files:
        file = listed._replace(known_format="jsonl") if listed.format == "text" else listed
        for found, place, record in read_records(Span(file, 0, file.size), source, Counter(), lambda _: None):
            try:
                prompts.append(_encoded(fields := Fields(record), reader, chat))
            except ValueError as error:
                raise bad_record(found, place, str(error)) from None
            unused.update(fields.unused())
    if not prompts:
        raise InputError(f'{path} holds no prompts. Write a line such as {{"prompt": "Hello"}} for each.')
    for note in listing.notes:
        say(note)
    if unused:
        say(f"These fields of {path} are not used: {', '.join(sorted(unused))}.")
    return prompts


def _encoded(fields: Fields, reader: Reader, chat: bool) -> list[int]:
    if not (name := fields.find("prompt", "messages")):
        raise ValueError(
            f"no `prompt` among {[*fields.record]!r:.100}. Add one: text, or a list of messages."
        )
    # A table has messages as the text of their JSON.
    spelt = isinstance(prompt := fields.take(name), str) and holds_messages(prompt)
    variables = {"tools": fields.take("tools")} | template_arguments(fields)
    return reader.prompt(fields.messages(name) if spelt else prompt, chat, **variables)
