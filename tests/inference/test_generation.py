"""Batched generation and scoring, against one row at a time with no cache."""

import csv
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from meshrun.cli.main import run
from meshrun.common.errors import InputError
from meshrun.corpus.chat.prompts import PromptEncoder
from meshrun.corpus.tokenizer import END, ByteTokenizer, CharTokenizer
from meshrun.inference import generate, load
from meshrun.inference.loading import Unloaded
from meshrun.inference.model import Model
from meshrun.inference.prompt_files import read_prompts
from meshrun.inference.sampler import Sampler
from meshrun.inference.served import ServedModel
from meshrun.models.kernels.attention.cached import SLOTS_IN_A_BLOCK
from meshrun.sharding.placement import shardings, stored_shapes, to_live
from tests.support import REFERENCES, logits_of, random_weights, step_of, write_chat_tokenizer, write_records

LENGTH = 96
PROMPTS = [np.random.default_rng(n).integers(255, size=n).tolist() for n in (1, 70, 5, 33, 5, 16, 17)]
PROMPTS += [PROMPTS[3]]


class Subject:
    def __init__(self, *overrides, mesh="{}", devices=1):
        keys = ["model.vocab_size=256", f"data.seq_len={LENGTH}", *overrides]
        self.alone, ours = step_of(*keys), step_of(*keys, f"mesh={mesh}", devices=devices)
        self.weights = jax.tree.map(lambda w: 2 * w, random_weights(self.alone)[0])
        placements, served = ours.model.placements, ServedModel(ours.model)
        live = to_live(placements, jax.device_put(self.weights, shardings(stored_shapes(placements))))
        self.model = Model(served, served.prepare(live), ByteTokenizer())

    def logprobs(self, texts, temperature=1):
        """After each token of each text."""
        rows = np.array([np.pad(text, (0, LENGTH - len(text))) for text in texts])
        return scipy.special.log_softmax(logits_of(self.alone.model, self.weights, rows) / temperature, -1)

    def check(self, prompts, completions, temperature):
        texts = [prompt + each.tokens[:-1] for prompt, each in zip(prompts, completions, strict=True)]
        for prompt, each, rows in zip(
            prompts, completions, self.logprobs(texts, temperature or 1), strict=True
        ):
            rows = rows[len(prompt) - 1 :][: len(each.tokens)]
            np.testing.assert_allclose(each.logprobs, rows[range(len(rows)), each.tokens], atol=1e-4)
            assert temperature or each.tokens == rows.argmax(1).tolist()


@pytest.fixture(scope="module")
def subject():
    return Subject("model.sliding_window=20", "model.full_attention_layers=[1]")


def test_a_prompt_gets_the_same_whatever_its_neighbours_and_however_rows_are_reused(subject, monkeypatch):
    options = {"max_tokens": 24, "temperature": 0.7, "seed": 3}
    together = subject.model.generate(PROMPTS, **options)
    subject.check(PROMPTS, together, 0.7)
    assert together[3].tokens != together[7].tokens
    assert subject.model.generate(PROMPTS, **options | {"seed": 4})[0].tokens != together[0].tokens

    monkeypatch.setitem(generate._MOST_ROWS, "cpu", 2)
    others = [prompt if n % 2 else [*prompt[::-1], 7] for n, prompt in enumerate(PROMPTS)]
    assert [each.tokens for each in subject.model.generate(others, **options)[1::2]] == [
        each.tokens for each in together[1::2]
    ]


def test_text_ends_at_the_end_token_or_before_a_stop_string(subject):
    letters = CharTokenizer("".join(map(chr, range(0x100, 0x100 + 254))))
    model, options = (
        Model(subject.model.served, subject.model.weights, letters),
        {"max_tokens": 60, "seed": 3},
    )
    free = model.generate(PROMPTS, **options)
    assert {(each.finish, each.tokens[-1] == letters.eos_id) for each in free} == {
        ("stop", True),
        ("length", False),
    }
    assert all(each.finish == "stop" or len(each.tokens) == 60 for each in free)
    assert not any(END in each.text or letters.eos_id in each.tokens[:-1] for each in free)
    # It begins in one call of the program, and ends in the next.
    tokens = free[0].tokens
    stopped = model.generate(PROMPTS, stop=["never", letters.decode(tokens[15:17])], **options)[0]
    assert (stopped.tokens, len(stopped.logprobs), stopped.finish) == (tokens[:17], 17, "stop")
    assert stopped.text == letters.decode(tokens[:15])


def test_a_text_that_outgrows_the_rows_restarts_from_its_latter_half(subject):
    (long,) = subject.model.generate([PROMPTS[1]], max_tokens=30, temperature=0)
    text, first = PROMPTS[1] + long.tokens, LENGTH + 1 - len(PROMPTS[1])
    before, after = (
        long._replace(tokens=long.tokens[at], logprobs=long.logprobs[at]) for at in np.s_[:first, first:]
    )
    subject.check([PROMPTS[1], text[LENGTH // 2 : LENGTH + 1]], [before, after], 0)


def test_scores_are_those_of_each_text_alone(subject):
    pairs = [(prompt[:-n], prompt[-n:]) for prompt in PROMPTS[1:] for n in (1, 4)] * 6
    likeliest = subject.logprobs([PROMPTS[2]])[0, 4].argmax()
    pairs += [(PROMPTS[2], [int(likeliest)]), (PROMPTS[2], [])]
    scores = subject.model.score(*zip(*pairs, strict=True))
    for (context, continuation), score, rows in zip(
        pairs, scores, subject.logprobs([a + b for a, b in pairs]), strict=True
    ):
        rows = rows[len(context) - 1 :][: len(continuation)]
        np.testing.assert_allclose(score.logprobs, rows[range(len(rows)), continuation], atol=1e-5)
        assert score.logprob == pytest.approx(sum(score.logprobs))
        assert score.greedy == (rows.argmax(1).tolist() == continuation)
    assert scores[-2].greedy
    assert subject.model.score(["ab", ""], ["cd", "e"]) == subject.model.score(
        [[97, 98], [255]], [[99, 100], [101]]
    )


@pytest.mark.parametrize(
    ("keys", "mesh", "devices"),
    [
        pytest.param(
            ["model.family=mixtral"], "{stage: 2, expert: 2, tensor: 2}", 8, marks=pytest.mark.integration
        ),
        *(
            pytest.param(keys, mesh, 4, marks=pytest.mark.slow)
            for keys, mesh in [
                (["model.family=gpt2"], "{fsdp: 4}"),
                (["model.family=qwen3_5", "model.layers=4"], "{context: 2, tensor: 2}"),
                (["model.family=deepseek_v3"], "{data: 2, tensor: 2}"),
                (["model.family=gpt_oss", "model.sliding_window=7"], "{expert: 2, tensor: 2}"),
            ]
        ),
    ],
)
def test_other_families_and_meshes_generate_and_score_as_one_device(keys, mesh, devices, monkeypatch):
    monkeypatch.setitem(generate._MOST_ROWS, "cpu", 1)
    subject = Subject(*keys, mesh=mesh, devices=devices)
    completions = subject.model.generate(PROMPTS, max_tokens=20, temperature=0)
    subject.check(PROMPTS, completions, 0)
    for score, each in zip(
        subject.model.score(PROMPTS, [each.tokens for each in completions]), completions, strict=True
    ):
        np.testing.assert_allclose(score.logprobs, each.logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (Sampler(), [1, 4, 2, 3]),
        (Sampler(temperature=0.5), [1, 16, 4, 9]),
        (Sampler(temperature=0), [0, 1, 0, 0]),
        (Sampler(top_k=2), [0, 4, 0, 3]),
        (Sampler(top_k=5000), [1, 4, 2, 3]),
        (Sampler(top_p=0.75), [0, 4, 2, 3]),
        (Sampler(top_p=0.01), [0, 1, 0, 0]),
    ],
)
def test_samplers_draw_from_the_right_distribution(sampler, weights):
    ids = np.array([0, 255, 256, 299])
    logits = jnp.full(300, -50.0).at[ids].set(jnp.log(jnp.array([0.1, 0.4, 0.2, 0.3])))
    draws, logprobs = jax.jit(jax.vmap(sampler, (0, None)))(
        jax.random.split(jax.random.key(0), 10_000), logits
    )
    shares = np.bincount(draws, minlength=300)[ids] / 10_000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.015)
    np.testing.assert_allclose(
        logprobs, scipy.special.log_softmax(logits / (sampler.temperature or 1))[draws], 1e-5
    )


@pytest.fixture
def chatty(tmp_path):
    folder = write_chat_tokenizer(tmp_path / "model")
    for name in ("config.json", "model.safetensors"):
        (folder / name).write_bytes((REFERENCES / "llama" / name).read_bytes())
    return folder


@pytest.mark.integration
def test_a_file_of_prompts_gives_a_line_for_each_as_the_library_does(chatty, tmp_path, capsys):
    prompts = ["a b c", [{"role": "system", "content": "d"}, {"role": "user", "content": "e"}], ""]
    file = write_records(tmp_path / "prompts.jsonl", [{"prompt": each, "id": 1} for each in prompts])
    assert run(["sample", str(chatty), "--prompts", str(file), "--json", "--max-tokens", "5"]) == 0
    printed, model = capsys.readouterr(), load(chatty)
    assert [*map(json.loads, printed.out.splitlines())] == [
        each._asdict() for each in model.generate(prompts, max_tokens=5)
    ]
    assert model.reader.prompts(prompts) == [[1, 8, 9, 10], [1, 5, 11, 7, 8, 3, 12, 7, 8, 4], [1]]
    assert "not used: id" in printed.err
    with pytest.raises(InputError, match="list of its own"):
        model.generate("a b")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a"}\n{"text": "b"}\n', "line 2.*no `prompt`"),
        ('{"prompt": 5}\n', "line 1.*neither text nor a list of messages"),
        ('{"prompt": [3, 50]}\n', "token 50"),
        ("\n", "no prompts"),
    ],
)
def test_a_bad_file_of_prompts_is_refused_by_its_line(content, message, chatty, tmp_path, capsys):
    (file := tmp_path / "prompts.jsonl").write_text(content)
    assert run(["sample", str(chatty), "--prompts", str(file)]) == 2
    assert re.search(message, capsys.readouterr().err)


def test_a_template_gets_its_variables():
    encoder = PromptEncoder(ByteTokenizer(), "{{ messages[0].content }}{{ '!' if enable_thinking is false }}")
    assert bytes(encoder.encode("a", True, enable_thinking=False)) == b"a!"
    assert bytes(encoder.encode("a", True)) == b"a"
    with_tools = PromptEncoder(ByteTokenizer(), "{% if tools %}{{ tools | length }}{% endif %}")
    assert bytes(with_tools.encode("a", tools=[{"name": "f"}])) == b"1"
    with pytest.raises(ValueError, match="has no think"):
        encoder.encode("a", True, think=False)


def test_a_row_that_outgrows_its_slots_goes_on_in_more(monkeypatch):
    monkeypatch.setattr(generate, "_ROOM_AHEAD", 4)
    monkeypatch.setitem(SLOTS_IN_A_BLOCK, "cpu", 16)
    subject = Subject("model.layers=1")
    subject.check(PROMPTS[5:6], subject.model.generate(iter(PROMPTS[5:6]), max_tokens=40, temperature=0), 0)
    assert [*subject.model._generator._programs] == [(1, 32), (1, 64)]


def test_an_empty_context_is_the_end_token_however_the_continuation_is_given(subject):
    texts = subject.model.reader.texts(["", "", np.array([255])], ["ab", [97, 98], "ab"])
    assert texts == [([255, 97, 98], 2)] * 3


def test_a_table_of_prompts_reads_as_json_lines_do(chatty, tmp_path):
    messages, reader = [{"role": "user", "content": "a b"}], Unloaded(chatty).reader
    with (tmp_path / "prompts.csv").open("w") as file:
        csv.writer(file).writerows([["prompt", "messages"], ["", json.dumps(messages)], ["c", ""]])
    assert read_prompts(str(tmp_path / "prompts.csv"), reader, False) == reader.prompts([messages, "c"])
    with pytest.raises(ValueError, match="has no tools"):
        reader.prompt(messages, tools=[{"name": "f"}])
