"""What a chat template is given, and what is said when it writes less."""

import json
import re
from pathlib import Path

import pytest

from meshrun.configs import InputError
from meshrun.corpus.chat.template import Template
from meshrun.corpus.tokenizer import ByteTokenizer
from tests.corpus.chats import BARE, LISTING, TEXT, call, calls, chat, read, reply, say, turns, user
from tests.support import write_chat_tokenizer

pytestmark = pytest.mark.usefixtures("data")

NAME = "{{ c.function.name }}"
CALLED = ['[u]q[a]«add{"x": 1}$»']
FORGETS = turns("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")


@pytest.mark.parametrize("arguments", [{"x": 1}, '{"x": 1}', "{'x': 1}"])
@pytest.mark.parametrize(
    "body",
    [
        TEXT + calls(),
        TEXT + calls("{{ c.function.name + c.function.arguments }}"),
        TEXT + calls(NAME + "{{ c.function.arguments }}"),
        "{{ '' + m.content }}" + calls("{{ c.name }}{{ c.arguments | tojson }}"),
        "{% if m.content is none %}" + calls() + "{% else %}{{ m.content }}{% endif %}",
    ],
)
def test_a_call_is_spelt_as_the_template_needs_it(body, arguments):
    assert read([chat(user("q"), call(arguments))], turns(body))[0] == CALLED


def test_a_string_of_arguments_stays_as_it_is_unless_the_template_has_a_syntax_of_its_own():
    def template(otherwise):
        value = "{% set a = c.function.arguments %}{% if a is string %}{{ a }}{% else %}"
        return turns(TEXT + calls(NAME + value + otherwise + "{% endif %}"))

    records = [chat(user("q"), call('{"x":1}'))]
    assert read(records, template("{{ a | tojson }}"))[0] == ['[u]q[a]«add{"x":1}$»']
    assert read(records, template("{% for k in a %} {{ k }}={{ a[k] }}{% endfor %}"))[0] == [
        "[u]q[a]«add x=1$»"
    ]


def test_calls_get_short_ids_and_tools_a_wrapper_where_the_template_insists():
    strict = "{{ raise_exception('ids') if c.id | length != 9 }}" + NAME + "#{{ c.id }}"
    listing = "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
    record = chat(user("q"), call({}, id="call_7"), say("tool", "2"), reply("r"), tools=[{"name": "add"}])
    (text,), _ = read([record], turns(TEXT + calls(strict) + "{{ m.tool_call_id }}", listing))
    id_ = text.partition("#")[2][:9]
    assert text == f"add[u]q[a]«add#{id_}$»[t]2{id_}[a]«r$»"


def test_reasoning_goes_between_the_tags_that_a_template_knows():
    examples, _ = read([chat(user("q"), reply("r", reasoning="t"))], "{# <think> #}" + FORGETS)
    assert examples == ["[u]q[a]«<think>\nt\n</think>\n\nr$»"]


@pytest.mark.parametrize(
    ("record", "template", "lost"),
    [
        (chat(user("q"), reply("r", thinking="t")), BARE, "the reasoning of 2 replies"),
        (
            chat(user("q"), reply("<think>r</think>r")),
            turns("{{ m.content.split('</think>')[-1] }}"),
            "the reasoning of 2 replies",
        ),
        (
            chat(user("q"), reply("r"), system="q"),
            turns("{{ m.content if m.role != 'system' }}"),
            "2 system prompts",
        ),
        (chat(user("q"), reply("r"), tools=[{"name": "q"}]), BARE, "2 tool definitions"),
        (chat(user("q"), call({"x": 1})), turns(TEXT + calls(NAME)), "the arguments of 2 tool calls"),
        (
            chat(user("q"), call({}, "so")),
            turns("{{ m.content if not m.tool_calls }}" + calls()),
            "2 texts beside tool calls",
        ),
        (
            chat(user("q"), say("tool", "q"), reply("r")),
            turns("{{ m.content if m.role != 'tool' }}"),
            "2 tool results",
        ),
        (chat(user("q", name="Ann"), reply("r")), BARE, "the names of 2 speakers"),
    ],
)
def test_what_a_template_leaves_out_is_counted(record, template, lost):
    examples, report = read([record] * 2, template)
    assert (len(examples), report.count("left out")) == (2, 1)
    assert f"The chat template left out {lost}. " in report


def test_text_that_a_template_escapes_or_trims_is_not_taken_for_lost():
    record = chat(
        say("system", ' "é"\n'), user("a\nb"), reply("<think>\n\n</think> r "), tools=[{"name": "add"}]
    )
    template = turns(
        "{{ m.content.split('</think>')[-1] | trim | upper | tojson(ensure_ascii=true) }}", LISTING
    )
    assert read([record], template)[1] == "a.jsonl: 1 examples from 1 records."


@pytest.mark.parametrize(
    ("last", "template", "message"),
    [
        (call({}), BARE, "tool calls that the chat template leaves out"),
        (
            reply("r"),
            turns("{{ m.content if m.role == 'user' }}"),
            "replies that the chat template leaves out",
        ),
        (reply("r"), "{{ raise_exception('No, thanks') }}", "the chat template's objection 'No, thanks'"),
        (
            reply("r"),
            BARE.replace("eos_token", "'<|done|>'"),
            "line 1: the chat template ends a reply with no stop",
        ),
    ],
)
def test_a_template_that_would_teach_silence_or_no_end_is_refused(last, template, message):
    with pytest.raises(InputError, match=f"{message}.*data.chat_template"):
        read([chat(user("q"), last)], template)


def test_an_unknown_word_is_no_stop_token():
    folder = write_chat_tokenizer(Path("words"))
    with pytest.raises(InputError, match="no stop token"):
        read(
            [chat(user("a"), reply("b"))], BARE.replace("eos_token", "' <done> '"), f"data.tokenizer={folder}"
        )


def test_calls_alone_without_a_stop_token_are_counted():
    template = turns(TEXT + calls()).replace("== 'assistant'", "== 'assistant' and not m.tool_calls")
    report = read([chat(user("q"), call({}), say("tool", "2"), reply("r"))], template)[1]
    assert "1 replies end with no stop token" in report


def test_the_template_for_tools_serves_records_with_tools_unless_one_is_given():
    folder = write_chat_tokenizer(Path("words"))
    body = "{% for m in messages %} {{ m.role }} {{ m.content }} <end>{% endfor %}"
    named = [{"name": "default", "template": "f" + body}, {"name": "tool_use", "template": "g" + body}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": named}))
    records = [chat(user("a"), reply("b")), chat(user("a"), reply("b"), tools=[{"name": "c"}])]
    for template, firsts in (None, ["f", "g"]), ("e" + body, ["e", "e"]):
        assert [text[0] for text in read(records, template, f"data.tokenizer={folder}")[0]] == firsts


def exchanges(count, thought=""):
    return chat(
        *(each for n in range(count) for each in (user(f"q{n}"), reply(f"{thought}r{n}", weight=n != 3)))
    )


@pytest.mark.parametrize("numbered", [False, True])
def test_a_long_conversation_has_each_reply_marked(numbered):
    template = turns(TEXT + "{{ loop.index }}" * numbered)
    (text,), _ = read([exchanges(40)], template, "data.seq_len=1024")
    numbers = [(2 * n + 1, 2 * n + 2) if numbered else ("", "") for n in range(40)]
    expected = "".join(f"[u]q{n}{a}[a]«r{n}{b}$»" for n, (a, b) in enumerate(numbers))
    assert text == expected.replace(f"«r3{numbers[3][1]}$»", f"r3{numbers[3][1]}$")


def test_rewritten_replies_are_examples_of_their_own_unless_there_are_very_many():
    thought = "<think>t</think>"
    examples, report = read([exchanges(2, thought)], FORGETS)
    assert examples == [f"[u]q0[a]r0$[u]q1[a]«{thought}r1$»", f"[u]q0[a]«{thought}r0$»"]
    assert "left out" not in report
    (text,), report = read([exchanges(40, thought)], FORGETS, "data.seq_len=1024")
    assert text.endswith(f"[u]q38[a]«r38$»[u]q39[a]«{thought}r39$»")
    assert "left out the reasoning of 38 replies" in report
    assert "38 replies are trained as the chat template writes earlier turns" in report


@pytest.mark.parametrize("agent", [False, True])
def test_the_work_is_linear_in_a_conversations_length(agent, monkeypatch):
    work, render, encode = [], Template.render, ByteTokenizer.encode_chat

    def rendering(self, messages, *rest, **more):
        work[-1][0] += len(messages)
        return render(self, messages, *rest, **more)

    def encoding(self, texts):
        work[-1][1] += sum(map(len, texts))
        return encode(self, texts)

    monkeypatch.setattr(Template, "render", rendering)
    monkeypatch.setattr(ByteTokenizer, "encode_chat", encoding)
    for count in (40, 160):
        work.append([0, 0])
        step = [call({"x": 1}), say("tool", "2")] if agent else [reply("r"), user("q")]
        (text,), _ = read([chat(user("q"), *step * count)], turns(TEXT + calls()), "data.seq_len=4096")
        assert text.count("«") == count
    assert all(large <= 4.1 * small for small, large in zip(*work, strict=True))


@pytest.mark.parametrize("count", [2, 40])
def test_the_next_header_ends_a_reply_if_generation_stops_at_it(count):
    folder = write_chat_tokenizer(Path("words"))
    headers = "{{ {'user': '<end>', 'assistant': 'g', 'tool': '</s>'}[m.role] }}"
    template = "{% for m in messages %}" + headers + " {{ m.content }} " + calls(NAME + " ") + "{% endfor %}"
    template += "{{ 'g ' if add_generation_prompt }}"
    records = [chat(*[user("a"), call({}, name="c"), say("tool", "d"), reply("b")] * count)]
    keys = f"data.tokenizer={folder}", "data.seq_len=512"
    with pytest.raises(InputError, match="no stop token"):
        read(records, template, *keys)
    vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [vocab["<end>"]]}))
    (text,), report = read(records, template, *keys)
    assert [each.split() for each in re.findall("«(.*?)»", text)] == [["c", "</s>"], ["b", "<end>"]] * count
    assert report == "a.jsonl: 1 examples from 1 records."
