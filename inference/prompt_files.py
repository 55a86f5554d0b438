"""A file of prompts, read as training data is."""

from collections import Counter

from ..common.errors import InputError
from ..configs.data import Source
from ..corpus.examples.layouts import Fields, template_arguments
from ..corpus.files import Span
from ..corpus.listing import find_files
from ..corpus.readers import bad_record, read_records
from ..runtime.console import say
from .requests import Reader

_FIELDS = ("prompt", "messages")


def read_prompts(path: str, reader: Reader, chat: bool) -> list[list[int]]:
    source, prompts, unused = Source(path=path, field="prompt"), [], set()
    for listed in find_files(source, "--prompts").files:
        file = listed._replace(known_format="jsonl") if listed.format == "text" else listed
        for found, place, record in read_records(Span(file, 0, file.size), source, Counter(), lambda _: None):
            field = next((each for each in _FIELDS if record.get(each) is not None), None)
            try:
                if not field:
                    raise ValueError(
                        f"no `prompt` among {[*record]!r:.100}. Add one: text, or a list of messages."
                    )
                variables = {"tools": record.get("tools")} | template_arguments(Fields(record))
                prompts.append(reader.prompt(record[field], chat, **variables))
            except ValueError as error:
                raise bad_record(found, place, str(error)) from None
            unused |= record.keys() - {field, "tools", "chat_template_kwargs"}
    if not prompts:
        raise InputError(f'{path} holds no prompts. Write a line such as {{"prompt": "Hello"}} for each.')
    if unused:
        say(f"These fields of {path} are not used: {', '.join(sorted(unused))}.")
    return prompts
