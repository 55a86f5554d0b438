"""Conversations, templates, and their rows as text with the trained tokens in «»."""

import csv
import itertools
import json
from pathlib import Path

from meshrun.configs import load_config
from meshrun.corpus import open_corpus
from meshrun.corpus.examples.conversations import FIRST, KINDS, TRAINED


def turns(body, head=""):
    """A template that writes `body` for each message, and `$` for the end token."""
    turn = "[{{ m.role[0] }}]" + body + "{{ eos_token if m.role == 'assistant' }}"
    return head + "{% for m in messages %}" + turn + "{% endfor %}{{ '[a]' if add_generation_prompt }}"


def calls(each="{{ c.function.name }}{{ c.function.arguments | tojson }}"):
    return "{% for c in m.tool_calls or [] %}" + each + "{% endfor %}"


TEXT = "{{ m.content }}"
LISTING = "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
BARE = turns(TEXT)
FULL = turns("{{ '(' + m.thinking + ')' if m.thinking }}" + TEXT + calls(), LISTING)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def user(content, **more):
    return say("user", content, **more)


def reply(content, **more):
    return say("assistant", content, **more)


def call(arguments, content=None, name="add", **more):
    function = {"name": name, "arguments": arguments}
    return reply(content, tool_calls=[{"type": "function", "function": function, **more}])


def chat(*messages, **fields):
    return {"messages": [*messages], **fields}


def read(records, template: str | None = FULL, *keys, file="a.jsonl"):
    """The examples and the report, from files in the working directory. The tokenizer is `bytes`."""
    Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    if template:
        Path("t.jinja").write_text(template)
        keys = ("data.chat_template=t.jinja", *keys)
    data = [f"data.train={file}", "data.eval=null", "data.cache=cache", "data.tokenizer=bytes"]
    corpus = open_corpus(load_config("quickstart", ["task.name=sft", "data.seq_len=256", *data, *keys]))
    (rows,) = corpus.train.values()
    examples = []
    for cell in filter(None, rows.read(0, len(rows)).tolist()):
        if cell % KINDS == FIRST:
            examples.append([])
        examples[-1].append(cell)
    return [_as_text(cells, corpus.tokenizer) for cells in examples], corpus.notes[-1]


def _as_text(cells, tokenizer):
    runs = itertools.groupby(cells, lambda cell: cell % KINDS == TRAINED)
    texts = ((trained, tokenizer.decode(cell // KINDS for cell in run)) for trained, run in runs)
    return "".join(f"«{text}»" if trained else text for trained, text in texts).replace("<|endoftext|>", "$")


def write_csv(records):
    """As pandas does: a cell is `str` of its value, and empty if there is none."""
    with Path("a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [*dict.fromkeys(name for record in records for name in record)])
        writer.writeheader()
        writer.writerows(records)
    return "a.csv"
