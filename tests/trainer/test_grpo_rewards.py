"""Reward functions, and the records that they get."""

import asyncio
import math
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from meshrun.common.errors import InputError
from meshrun.configs import load_config
from meshrun.corpus import open_corpus
from meshrun.corpus.examples.prompts import unpack_prompt
from meshrun.trainer.rollouts.rewards import RewardFailed, Rewards
from tests.support import write_records


def scores(reward, texts, tokens=None, seconds=60, **record):
    config = load_config("grpo-digits", [f"task.rewards=[{reward}]", f"recovery.hang_seconds={seconds}"])
    found = Rewards(config)([{"prompt": "?", **record}] * len(texts), texts, tokens or [[1]] * len(texts), 0)
    return [*found.values()][-1]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            1234,
            ["1,234", "So 1234.", "$1,234.00", "1{,}234", "1.234e3", "5 or 1234"],
            ["1,2345", "-1234", "1234 or 5"],
        ),
        (-5, ["-5", "\u22125", "x=-5", "-$5", r"\boxed{-5}", "-10/2"], ["5", "3-5", "(a)-5", ""]),
        (
            0.5,
            [".5", "0.50", "1/2", r"\frac{1}{2}", r"\dfrac{2}{4}"],
            ["5", "1/0", r"-\frac{1}{2}", "Done.5"],
        ),
        ("2 + 70 = 72\n#### 72", ["72", "072", "72%"], ["72.1", "7 2", "72 " + "9" * 5000, "1e999999"]),
        (10**20 + 1, ["100000000000000000001"], ["1e20"]),
        ([1e-7, 0], ["0.0000001", "-0"], ["1", "nan"]),
    ],
)
def test_number_match(answer, right, wrong):
    assert scores("number_match", right + wrong, answer=answer) == [1] * len(right) + [0] * len(wrong)


def test_the_other_built_in_rewards():
    texts, chat = [" 007\n", "7", "007."], [{"role": "user", "content": "?"}]
    assert scores("{name: exact_match, column: column}", texts, column="007", prompt=chat) == [1, 0, 0]
    assert scores("{name: regex, pattern: '7$'}", texts, prompt=chat) == [1, 1, 0]
    assert scores("{name: overlong, tokens: 2}", ["x"] * 4, [[1] * n for n in (1, 2, 3, 4)]) == [
        0,
        0,
        -0.5,
        -1,
    ]


def raises(completions):
    return [{}["key"]]


def exits(**_):
    sys.exit(0)


def wants(completions, solution):
    return []


def sleeps(**_):
    time.sleep(100)


def loops(**_):
    while True:
        pass


def backtracks(**_):
    re.match("(a*)*b", "a" * 100)


def catches(completions):
    for _ in completions:
        try:  # noqa: SIM105
            time.sleep(100)
        except BaseException:
            pass
    return [0, 0]


async def awaits(**_):
    await asyncio.sleep(100)


def returns(value):
    return value[0]


def lazy(completions):
    return (1 / 0 for _ in completions)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("raises", 0, r"raised KeyError: 'key', at .*test_grpo_rewards.py:\d+"),
        ("exits", 0, "raised SystemExit"),
        ("lazy", 0, "raised ZeroDivisionError"),
        ("wants", 0, "'solution'.*keywords value, prompts, completions"),
        ("returns", [0, math.nan], "returned NaN for 'b'"),
        ("returns", [-math.inf, 0], "returned -inf for 'a'"),
        *(
            ("returns", each, "list of 2 numbers")
            for each in ([1], [1, 2, 3], 1, None, "12", [[1], [2]], ["a", 1])
        ),
        *(
            (name, 0, "not returned within 0.1 s")
            for name in ("sleeps", "loops", "backtracks", "catches", "awaits")
        ),
    ],
)
def test_a_failing_reward_is_named_with_its_fault(name, value, message):
    with pytest.raises(RewardFailed, match=f"(?s)The reward test_grpo_rewards:{name} .*{message}"):
        scores(f"'{__name__}:{name}'", ["a", "b"], seconds=0.1 if "within" in message else 60, value=value)
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


def test_the_time_limit_holds_on_another_thread():
    with ThreadPoolExecutor() as pool, pytest.raises(RewardFailed, match="not returned"):
        pool.submit(scores, f"'{__name__}:loops'", ["a"], seconds=0.1).result()


def spoils(completions):
    completions.clear()
    return np.zeros(2)


async def loop_and_none(completions):
    return [id(asyncio.get_running_loop()), None][: len(completions)]


def test_an_async_reward_keeps_its_loop_even_in_a_notebook_and_has_its_own_arguments():
    async def cell():
        return scores(f"'{__name__}:spoils', '{__name__}:loop_and_none'", ["a", "b"])

    assert (first := asyncio.run(cell())) == asyncio.run(cell())
    assert first[1] is None


def test_rewards_are_checked_without_jax():
    script = "import sys, meshrun.trainer.rollouts.rewards; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", script], check=True)


def stored(path, *keys, columns="{}"):
    data = f"data={{train: {{path: {path}, columns: {columns}}}, eval: null, seq_len: 128}}"
    task = "task={name: grpo, rewards: number_match, max_tokens: 8}"
    corpus = open_corpus(load_config("quickstart", [data, task, *keys]))
    (tokens,) = corpus.train.values()
    pairs = map(unpack_prompt, tokens.request(0, len(tokens))().reshape(-1, corpus.width))
    return [(corpus.tokenizer.decode(ids), record) for ids, record in pairs]


USER, SYSTEM = {"role": "user", "content": "1+1?"}, {"role": "system", "content": "Add."}


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": "1+1?", "tools": "[]", "system": ""}, "1+1?"),
        ({"prompt": [SYSTEM, USER]}, [SYSTEM, USER]),
        ({"prompt": "1+1?", "system": "Add."}, [SYSTEM, USER]),
        ({"instruction": "1+1?"}, [USER]),
        ({"messages": [USER, {"role": "assistant", "content": "Two"}]}, [USER]),
        ({"prompt": "1+1?", "history": [["1+1?", "2"]]}, [USER, {"role": "assistant", "content": "2"}, USER]),
    ],
)
def test_a_prompt_is_stored_with_its_record(record, prompt, tmp_path):
    record = record | {"answer": 2, "notes": ["é\0🙂", {"a": None}]}
    ((text, kept),) = stored(write_records(tmp_path / "a.jsonl", [record]))
    assert kept == record | {"prompt": prompt}
    assert ("1+1?" in text, "Two" in text, text == "1+1?") == (True, False, isinstance(prompt, str))


def test_a_tables_columns_are_mapped_and_keep_their_zeros(tmp_path):
    (tmp_path / "a.csv").write_text("question,gold\n007,0700\n")
    ((text, kept),) = stored(tmp_path / "a.csv", columns="{prompt: question, answer: gold}")
    assert (text, kept["answer"]) == ("007", "0700")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "a", "answer": 1}, "needs 'prompt', but has 'question'"),
        ({"prompt": "a"}, "needs 'answer'"),
        ({"prompt": " ", "answer": 1}, "an empty prompt"),
        ({"prompt": "a", "answer": None}, "an empty 'answer'"),
        *(
            ({"prompt": "a", "answer": x}, "not being one number")
            for x in ("many", "1234,5", "#DIV/0!", "(5)", "2x+3")
        ),
        ({"prompt": "a" * 121, "answer": 1}, "a prompt of over 120 tokens"),
        ({"prompt": "a", "answer": 1, "tests": "x" * 6000}, "Raise task.record_bytes"),
        ({"prompt": [USER], "answer": 1, "chat_template_kwargs": {"think": False}}, "has no think"),
    ],
)
def test_a_record_is_refused_before_training(record, message, tmp_path):
    with pytest.raises(InputError, match=message):
        stored(write_records(tmp_path / "a.jsonl", [record]))
