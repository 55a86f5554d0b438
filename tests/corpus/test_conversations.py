"""Records in the layouts of public datasets, and what is said of the fields that go unused."""

import json
import math
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from meshrun.configs import InputError
from tests.corpus.chats import BARE, FULL, TEXT, call, chat, read, reply, say, turns, user, write_csv

pytestmark = pytest.mark.usefixtures("data")

GOOD = chat(user("q"), reply("r"))
SUM = {"name": "add", "arguments": {"x": 1}}
USED = '[u]q[a]«add{"x": 1}$»[t]2[a]«r$»'
LISTED = '{"type": "function", "function": {"name": "add"}}'


def share_gpt(*pairs, **fields):
    return {"conversations": [{"from": role, "value": text} for role, text in pairs], **fields}


def part(text, kind="text", key="text", **more):
    return {"type": kind, key: text, **more}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (share_gpt(("system", "s"), ("human", "q"), ("gpt", "r")), "[s]s[u]q[a]«r$»"),
        (share_gpt(("human", "q"), ("gpt", "r"), system="s"), "[s]s[u]q[a]«r$»"),
        ({"conversations": {"from": ["human", "gpt"], "value": ["q", "r"]}}, "[u]q[a]«r$»"),
        ({"messages": json.dumps(GOOD["messages"]), "tools": "", "system": None}, "[u]q[a]«r$»"),
        (chat(say("developer", "s"), user("q"), reply("r")), "[s]s[u]q[a]«r$»"),
        ({"instruction": "q", "input": "", "output": 4}, "[u]q[a]«4$»"),
        ({"instruction": "q", "input": math.nan, "output": "r", "system": math.nan}, "[u]q[a]«r$»"),
        (chat(user("q"), reply("r", weight=math.nan, tool_calls=math.nan)), "[u]q[a]«r$»"),
        ({"prompt": "q", "response": "quite"}, "q«quite$»"),
        (chat(user("q"), call('{"x": null}')), '[u]q[a]«add{"x": null}$»'),
        ({"instruction": "q", "context": "c", "response": "r"}, "[u]q\n\nc[a]«r$»"),
        (
            {"instruction": "q", "output": "r", "history": [["p", "o"]], "messages": None},
            "[u]p[a]«o$»[u]q[a]«r$»",
        ),
        ({"prompt": "q", "completion": "r", "system": "s"}, "[s]s[u]q[a]«r$»"),
        ({"prompt": "q", "completion": '{"role": "user"}'}, 'q«{"role": "user"}$»'),
        (
            {"prompt": json.dumps([user("p"), reply("o"), user("q")]), "completion": "r"},
            "[u]p[a]o$[u]q[a]«r$»",
        ),
        (chat(user([part("q", key="value")]), reply([part("r", "output_text"), "s"])), "[u]q[a]«rs$»"),
        (chat(user("q"), reply([part("t", "thinking", "thinking"), part("r")])), "[u]q[a]«(t)r$»"),
        (chat(user("q"), reply("r", reasoning_content="t", reasoning="t")), "[u]q[a]«(t)r$»"),
        (chat(user("q"), reply(None, refusal="no")), "[u]q[a]«no$»"),
        (chat(user("q"), call('{"x":1}'), say("tool", "2", tool_call_id="c"), reply("r")), USED),
        (chat(user("q"), reply(None, tool_calls=json.dumps([SUM])), say("tool", 2), reply("r")), USED),
        (
            chat(
                user("q"),
                reply(None, function_call=SUM),
                say("function", "2", name="add"),
                reply("r"),
                functions=[{"name": "add"}],
            ),
            LISTED + USED,
        ),
        (
            share_gpt(
                ("human", "q"),
                ("function_call", json.dumps(SUM)),
                ("observation", "2"),
                ("gpt", "r"),
                tools='[{"name": "add"}]',
            ),
            '{"name": "add"}' + USED,
        ),
        (
            share_gpt(("human", "q"), ("gpt", "so"), ("function_call", json.dumps([SUM, SUM]))),
            '[u]q[a]«soadd{"x": 1}add{"x": 1}$»',
        ),
        (
            chat(
                user("q"),
                reply([{"type": "tool_use", "id": "c", "name": "add", "input": {"x": 1}}]),
                user([{"type": "tool_result", "tool_use_id": "c", "content": [part("2")]}]),
                reply("r"),
            ),
            USED,
        ),
    ],
)
def test_a_layout_is_read_as_it_is_with_nothing_left_over(record, expected):
    assert read([record]) == ([expected], "a.jsonl: 1 examples from 1 records.")


@pytest.mark.parametrize(
    "skipped",
    [reply("o", weight=0), reply("o", train=False), reply("o", masked=True), reply([part("o", weight=0.0)])],
)
def test_a_reply_without_weight_is_only_context(skipped):
    record = chat(user("p", weight=0), skipped, user("q"), reply("r", weight=1))
    assert read([record])[0] == ["[u]p[a]o$[u]q[a]«r$»"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (chat(user("q"), reply("r", weight=0.5)), "message 2 of 'messages' has the `weight` 0.5"),
        (chat(user("q"), reply([part("r", weight=0), part("s", weight=1)])), "`weight` of both 0 and 1"),
        (chat(user("q"), reply([part("r", key="words")])), "a part of type 'text' with no `text`"),
        (GOOD | {"tools": "add, subtract"}, "'tools' must be a list of objects"),
        (chat(user("q"), reply(None, tool_calls=[{"arguments": {}}])), "names no tool"),
        (
            {"question": "q", "answer": "r"},
            "has 'question', 'answer'. Map its fields in the source's `columns`",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_line(record, message):
    with pytest.raises(InputError, match=f"line 2: .*{re.escape(message)}"):
        read([GOOD, record])


def test_an_explicit_field_is_never_passed_over():
    source = "[{path: a.jsonl, field: talk}]"
    assert read([{"talk": GOOD["messages"]}], file=source)[0] == ["[u]q[a]«r$»"]
    with pytest.raises(InputError, match="needs 'talk'"):
        read([{"prompt": "q", "completion": "r"}], file=source)


def test_the_nulls_that_parquet_fills_in_reach_no_template():
    def record(name, key):
        tool = {"name": name, "parameters": {"properties": {key: {"type": "number"}}}}
        return chat(user("q"), call({key: 1}, name=name), tools=[tool])

    records = [record("add", "x"), record("negate", "y"), GOOD]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "a.parquet")
    assert read(records, file="a.parquet")[0] == read(records)[0]


def test_variables_reach_the_template_and_scratch_names_do_not():
    template = turns(TEXT, "{% if x %}{% set note = 1 %}{% endif %}{{ effort }}{{ mood }}{{ note }}")
    record = GOOD | {"effort": "E", "note": "N", "chat_template_kwargs": '{"mood": "M", "other": 1}'}
    examples, report = read([record], template)
    assert examples == ["EM[u]q[a]«r$»"]
    assert "'chat_template_kwargs.other' (1), 'note' (1)." in report


def test_unused_fields_are_named_with_their_counts():
    records = [
        GOOD | {"id": 1, "blank": ""},
        chat(say("system", "s"), user("q", train=True), reply("r", score=3), id=2, system="another"),
    ]
    named = "'id' (2), 'messages.score' (1), 'system' (1), 'weight of a user message' (1)."
    assert named in read(records)[1]
    report = read([GOOD | {f"key{n}": 1} for n in range(100)])[1]
    assert (report.count("'key"), "and others" in report) == (20, True)


def test_tools_and_tags_that_a_record_has_written_out_are_not_written_twice():
    result = "{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}"
    said = (
        ("system", "<tools>add</tools>"),
        ("human", "q"),
        ("gpt", "c"),
        ("tool", "<tool_response>\n2\n</tool_response>"),
    )
    record = share_gpt(*said, ("gpt", "r"), tools='[{"name": "add"}]')
    examples, report = read([record], turns(result, "{{ tools or '' }}"))
    assert examples == ["[s]<tools>add</tools>[u]q[a]«c$»[t]<tool_response>2</tool_response>[a]«r$»"]
    assert "'tools' (1)" in report


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (chat(user("q")), "no reply"),
        (chat(), "no reply"),
        (chat(user("q"), reply(" ")), "an empty reply"),
        ({"instruction": "q", "output": None}, "an empty reply"),
        ({"instruction": "q", "output": math.nan}, "an empty reply"),
        (chat(user("q"), reply(None)), "an empty reply"),
        (chat(user("q"), reply([part(None)])), "an empty reply"),
        ({"messages": json.dumps([user("q"), reply(math.nan)])}, "an empty reply"),
        (chat(user(None), reply("r")), "a user message with no `content`"),
        ({"prompt": "q", "completion": ""}, "an empty reply"),
        (chat(user("q"), reply("r", weight=0)), "a weight of 0 on every reply"),
        (chat(user([{"type": "image_url", "image_url": {"url": "a.png"}}]), reply("r")), "an image"),
        (chat(user("<image>q"), reply("r"), images=["a.png"]), "an image"),
        (chat(user("q"), call('{"x": ')), "a tool call whose arguments are not a JSON object"),
    ],
)
def test_a_record_that_teaches_nothing_is_dropped_and_counted(record, reason):
    examples, report = read([GOOD, record], FULL)
    assert examples == ["[u]q[a]«r$»"]
    assert f"1 examples from 2 records, 1 dropped for {reason}" in report


@pytest.mark.parametrize(
    ("bad", "good", "many"), [(1, 0, True), (3, 1, False), (4, 75, True), (4, 76, False)]
)
def test_many_unusable_records_are_an_error(bad, good, many):
    records = [chat(user("q"))] * bad + [GOOD] * good
    if many:
        with pytest.raises(InputError, match=f"{bad} of {bad + good} records cannot .* {bad} for no reply"):
            read(records, BARE)
    else:
        assert len(read(records, BARE)[0]) == good


def arrays(value):
    """As pandas holds the lists of a Parquet file."""
    if isinstance(value, dict):
        return {key: arrays(item) for key, item in value.items()}
    return np.array([*map(arrays, value)], object) if isinstance(value, list) else value


@pytest.mark.parametrize("held", [dict, arrays])
def test_lists_that_python_or_numpy_printed_give_the_rows_of_json(held):
    awkward = "it's \"so\"} {'a' 'b'}\n\\ é nan"
    tool = {"name": "add", "parameters": {"required": ["x", "y"]}}
    records = [
        chat(user(awkward), call({"x": [-1.5, True]}), say("tool", "2"), reply("r"), tools=[tool, tool]),
        {"prompt": [say("system", "s"), user("q")], "completion": [reply(awkward)]},
        {"instruction": "q", "output": "r", "history": [["p", "o"], ["n", "m"]]},
        {"prompt": "q", "completion": "[{'value': 1}, {'role': 'cook'}]"},
    ]
    examples, _ = read(records, file=write_csv([*map(held, records)]))
    assert examples == read(records)[0]
    assert "q«[{'value': 1}, {'role': 'cook'}]$»" in examples


@pytest.mark.parametrize(
    "cell", ["[{'content': 'r', 'ro", f"[{reply('r')} ... {reply('r')}]", str([say("robot", "r")])]
)
def test_a_repr_that_cannot_be_read_is_refused_by_name(cell):
    with pytest.raises(InputError, match=r"line 2: .*'completion'"):
        read([], file=write_csv([{"prompt": "q", "completion": cell}]))


def test_empty_cells_are_as_absent_fields():
    records = [{"prompt": "q", "completion": "r"}, {"instruction": "q", "completion": "r"}]
    empty = {"system": "", "tools": [], "history": None, "chat_template_kwargs": {}}
    expected = ["q«r$»", "[u]q[a]«r$»"]
    assert read(records)[0] == expected
    assert read([], file=write_csv([each | empty for each in records]))[0] == expected


def test_mapped_names_decide_the_layout():
    def mapped(columns, *records):
        return read(records, file=f"[{{path: a.jsonl, columns: {{{columns}}}}}]")

    record = GOOD | {"ask": "x", "say": "y", "prompt": "p", "completion": "c"}
    examples, report = mapped("prompt: ask, completion: say", record, record | {"say": None})
    assert examples == ["x«y$»"]
    assert "1 dropped for an empty reply" in report
    assert "have them: 'messages' (1)." in report
    assert mapped("instruction: ask, output: say", record)[0] == ["[u]x[a]«y$»"]
    assert mapped("prompt: ask", record)[0] == ["x«c$»"]
    assert mapped("conversation: t", record | {"t": [user("t"), reply("w")]})[0] == ["[u]t[a]«w$»"]
    with pytest.raises(InputError, match="a prompt and its reply, as `columns` maps 'prompt'"):
        mapped("prompt: ask", GOOD | {"ask": "x"})


@pytest.mark.parametrize(
    ("record", "expected", "notice"),
    [
        (chat(user("q"), reply("r"), user("t")), "[u]q[a]«r$»", "1 messages follow the last trained reply"),
        ({"prompt": None, "completion": "rs"}, "r«s$»", "1 records have an empty prompt"),
        ({"instruction": None, "output": "r"}, "[u][a]«r$»", "1 records have an empty prompt"),
        ({"prompt": "q", "completion": "q r"}, "q«q r$»", "1 records have a reply that begins with"),
        (chat(user("q"), call({"x": None})), '[u]q[a]«add{"x": null}$»', "1 tool calls have null arguments"),
    ],
)
def test_what_may_not_be_meant_is_counted(record, expected, notice):
    (example,), report = read([record])
    assert example == expected
    assert notice in report
