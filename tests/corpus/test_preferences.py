"""Pairs for DPO: where the prompt ends, and which pairs teach nothing."""

import pytest

from meshrun.configs import InputError
from tests.corpus.chats import BARE, read, reply, say, turns, user, write_csv

pytestmark = pytest.mark.usefixtures("data")

PAIR = ["[u]q[a]«yes$»", "[u]q[a]«no$»"]
GOOD = {"prompt": "q", "chosen": "y", "rejected": "n"}


def pairs(records, *keys, template=BARE):
    return read(records, template, "task.name=dpo", *keys)


def sides(make, **fields):
    return {"chosen": make("yes"), "rejected": make("no"), **fields}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (sides(lambda text: f"Q: q\nA: {text}"), ["Q: q\nA: «yes$»", "Q: q\nA: «no$»"]),
        (sides(lambda text: [user("q"), reply(text)]), PAIR),
        (sides(lambda text: [user("q"), reply(text)], prompt="q"), PAIR),
        (sides(lambda text: [reply(text)], prompt=[user("q")]), PAIR),
        (sides(str, instruction="q", input=""), PAIR),
        (sides(str, prompt="q", system="s"), ["[s]s" + each for each in PAIR]),
        (
            sides(lambda text: [user("q"), reply(text)], prompt=[say("system", "s")]),
            ["[s]s" + each for each in PAIR],
        ),
        (
            sides(
                lambda text: {"from": "gpt", "value": text}, conversations=[{"from": "human", "value": "q"}]
            ),
            PAIR,
        ),
        (
            {
                "input": {"messages": [user("q")]},
                "preferred_output": [reply("yes")],
                "non_preferred_output": [reply("no")],
            },
            PAIR,
        ),
        (
            sides(lambda text: [user("p"), reply("o"), user("q"), reply(text), user("t"), reply("w")]),
            [f"[u]p[a]o${each}[u]t[a]«w$»" for each in PAIR],
        ),
    ],
)
def test_scoring_starts_where_the_two_part(record, expected):
    assert pairs([record]) == (expected, "a.jsonl: 1 examples from 1 records.")


def test_pairs_that_are_equal_or_truncated_to_be_are_dropped_and_counted():
    late = sides(lambda text: "same " * 4 + text)
    examples, report = pairs(
        [GOOD, late, late | {"prompt": "q"}, GOOD | {"rejected": "y"}], "data.seq_len=16"
    )
    assert examples == ["q«y$»", "q«n$»"]
    assert "1 dropped for no difference" in report
    assert "2 dropped as pairs that are equal within data.seq_len=16" in report
    assert "truncated" not in report


def test_a_prompt_in_a_field_of_another_name_is_named():
    with pytest.raises(InputError, match=r"no prompt, with 'system', 'query' unused .*`columns`"):
        pairs([{"system": "s", "query": "q"} | sides(str)])
    assert "1 pairs have no prompt" in pairs([sides(str)])[1]


def test_a_prompt_that_the_two_do_not_repeat_is_named():
    assert "'prompt' (1)" in pairs([sides(lambda text: [user("q"), reply(text)], prompt="other")])[1]


def test_a_template_that_rewrites_turns_has_the_first_differing_reply_scored():
    record = sides(lambda text: [user("q"), reply(text), user("t"), reply("w")])
    examples, report = pairs(
        [record], template=turns("{{ m.content }}{{ '!' if loop.last and loop.index is even }}")
    )
    assert examples == ["[u]q[a]«yes!$»", "[u]q[a]«no!$»"]
    assert "1 later replies are not scored" in report


def test_pairs_that_python_printed_are_read_as_messages():
    file = write_csv([sides(lambda text: [reply(text)], prompt=[user("q")])])
    assert read([], BARE, "task.name=dpo", file=file)[0] == PAIR


def test_a_null_reply_drops_its_pair():
    examples, report = pairs([GOOD, GOOD | {"rejected": [reply(None)]}])
    assert examples == ["q«y$»", "q«n$»"]
    assert "1 dropped for an empty reply" in report


def test_a_mapped_prompt_wins_over_a_field_of_that_name():
    file = "[{path: a.jsonl, columns: {instruction: ask}}]"
    assert read([sides(str, prompt="other", ask="q")], BARE, "task.name=dpo", file=file)[0] == PAIR


@pytest.mark.parametrize("prompt", ["Q: q A:", "Q: q A:\n"])
def test_a_prompt_that_both_strings_repeat_is_read_once(prompt):
    examples, report = pairs([sides(lambda text: f"Q: q A: {text}", prompt=prompt)])
    assert examples == ["Q: q A:« yes$»", "Q: q A:« no$»"]
    assert "1 pairs repeat their `prompt`" in report


@pytest.mark.parametrize("more", [{}, {"system": "s", "rejected": "q n"}])
def test_a_repeated_prompt_that_may_be_meant_is_counted(more):
    assert "1 records have a reply that begins with" in pairs([GOOD | {"chosen": "q y"} | more])[1]
