"""Records to the batches that fine-tuning sees."""

import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from meshrun.cli.main import run
from meshrun.configs import InputError
from meshrun.corpus.tokens import EveryNth
from meshrun.trainer.data.loader import EvalBatches, TrainBatches
from meshrun.trainer.plan import data_of
from meshrun.trainer.tasks import make_task
from tests.support import TINY, tiny, write_chat_tokenizer, write_records

VIT = "model={family: vit, layers: 1, d_model: 8, heads: 1, image_size: 8, patch_size: 4}"


def said(*turns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]}


@pytest.fixture
def keys(tmp_path):
    def of(records, *more, task="sft"):
        file, tokenizer = (
            write_records(tmp_path / "a.jsonl", records),
            write_chat_tokenizer(tmp_path / "tokenizer"),
        )
        return [
            f"task.name={task}",
            f"data.train={file}",
            f"data.eval={file}",
            f"data.tokenizer={tokenizer}",
            *more,
        ]

    return of


def everything(*keys):
    """The whole of `data.eval`, as one batch."""
    config, corpus = data_of(tiny(*keys, "data.batch_size=64"))
    return EvalBatches(make_task(config), corpus, *corpus.eval).read(0, range(64)), corpus


def targets(*keys):
    batch, corpus = everything(*keys)
    return " ".join(map(corpus.tokenizer.token, batch["targets"][batch["weights"] > 0]))


def test_only_replies_and_their_ends_are_targets_after_exactly_one_start_token(keys):
    given = keys([said("a", "b c", "d", "e f g")], "data.seq_len=32")
    assert targets(*given) == "b c <end> e f g <end>"
    batch, corpus = everything(*given)
    assert batch["tokens"][0].tolist().count(corpus.tokenizer.id_of("bos_token")) == 1


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "a b", "completion": " c d"}, "c d </s>"),
        (
            {
                "prompt": said("a", "b", "c")["messages"],
                "completion": [{"role": "assistant", "content": "d"}],
            },
            "d <end>",
        ),
        (said("a", [{"type": "text", "text": "b"}], "c"), "b <end>"),
    ],
)
def test_other_forms_of_record(keys, record, expected):
    assert targets(*keys([record])) == expected


@pytest.mark.parametrize(
    ("turn", "rows"),
    [
        ("{{ m.role }} {% generation %}{{ m.content }} <end>{% endgeneration %} ", 1),
        ("{{ m.role }} {{ m.content if loop.last or m.role == 'user' else 'g' }} <end> ", 2),
    ],
)
def test_templates_that_open_no_reply_or_rewrite_earlier_turns(keys, tmp_path, turn, rows):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}" + turn + "{% endfor %}")
    given = keys([said("a", "b", "c", "d")], f"data.chat_template={tmp_path}/t.jinja", "data.seq_len=12")
    assert sorted(targets(*given).split()) == ["<end>", "<end>", "b", "d"]
    assert (everything(*given)[0]["segments"][:, 0] > 0).sum() == rows


def test_a_template_cannot_leave_its_sandbox(keys, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(InputError, match=r"line 1: the chat template fails .*unsafe"):
        everything(*keys([said("a", "b")], f"data.chat_template={tmp_path}/t.jinja"))


def test_packing_splits_no_example_and_loses_none(keys):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(list("abcdefg"), rng.integers(1, 13))) for _ in range(60)]
    batch, corpus = everything(*keys([{"prompt": "a", "completion": f" {text}"} for text in texts]))
    found = []
    for tokens, segments, positions in zip(
        batch["tokens"], batch["segments"], batch["positions"], strict=True
    ):
        for segment in range(1, segments.max() + 1):
            found.append(" ".join(map(corpus.tokenizer.token, tokens[segments == segment])))
            assert positions[segments == segment].tolist() == list(range(len(found[-1].split())))
    assert sorted(found) == sorted(f"<s> a {text} </s>" for text in texts)
    assert (batch["segments"][:, 0] > 0).sum() < 50


def test_what_is_truncated_or_dropped_is_counted(keys):
    too_long = {"prompt": "a " * 20, "completion": "b"}
    records = [too_long, {"prompt": "a", "completion": " b" * 20}, {"prompt": "a", "completion": " b"}]
    note = everything(*keys(records))[1].notes[-1]
    assert "2 examples from 3 records, 1 truncated to data.seq_len=16, 1 dropped" in note
    with pytest.raises(InputError, match=r"1 dropped with no target.*None is left"):
        data_of(tiny(*keys([too_long]), "data.eval=null"))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"messages": [{"role": "robot", "content": "a"}]},
            "message 1 of 'messages' has the unknown role 'robot'",
        ),
        (said("a", [1]), "message 2 of 'messages' has no text"),
        ({"messages": "a"}, "'messages' must be a list"),
        ({"text": "a"}, "the record needs 'messages', or 'prompt' and 'completion', but has 'text'"),
    ],
)
def test_a_bad_record_is_named(keys, record, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 2: {message}"):
        everything(*keys([said("a", "b"), record]))


def test_parquet_and_a_file_from_windows_give_the_same(keys, tmp_path):
    records = [said("a", "b"), said("c", "d", "e", "f") | {"id": 1}]
    expected = targets(*(given := keys(records)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    (tmp_path / "b.jsonl").write_bytes("\r\n\r\n".join(map(json.dumps, records)).encode("utf-8-sig"))
    for name in ("a.parquet", "b.jsonl"):
        assert targets(*given, f"data.eval={tmp_path / name}") == expected


def test_a_pair_shares_its_prompt_in_any_form(keys):
    whole = {"prompt": "a", "chosen": said("a", "b")["messages"], "rejected": said("a", "c d")["messages"]}
    assert targets(*keys([whole], task="dpo")) == "b <end> c d <end>"
    assert targets(*keys([{"prompt": "a", "chosen": " b", "rejected": " c"}], task="dpo")) == "b </s> c </s>"


def test_data_show_marks_the_trained_tokens(keys, capsys):
    assert (
        run(["data", "show", *TINY, *keys([said("hi", "yo")], "data.tokenizer=bytes", "data.seq_len=32")])
        == 0
    )
    assert r"'user:\nhi\nassistant:\n«yo<|endoftext|>»'" in capsys.readouterr().out


def test_masking_has_berts_proportions_and_depends_only_on_the_row():
    config, corpus = data_of(tiny("model.family=bert", "data.batch_size=256", "data.seq_len=128"))
    batches = TrainBatches(make_task(config), corpus)
    batch = batches.read(0, range(256))
    chosen, changed = batch["weights"] > 0, batch["tokens"] != batch["targets"]
    assert not (changed & ~chosen).any()
    shares = chosen.mean(), (batch["tokens"][chosen] == 254).mean(), changed[chosen].mean()
    assert shares == pytest.approx((0.15, 0.8, 0.9), abs=0.015)
    np.testing.assert_array_equal(batches.read(0, [77])["tokens"], batch["tokens"][77:78])


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


@pytest.fixture
def pictures(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)
    for label, picture in zip(("10", "9", "9"), pixels, strict=True):
        (tmp_path / "images" / label).mkdir(parents=True, exist_ok=True)
        (tmp_path / "images" / label / f"{picture.sum()}.PNG").write_bytes(png(picture))
    (tmp_path / "images/9/Thumbs.db").write_text("not an image")
    records = [
        {"image": {"bytes": png(each)}, "label": n} for n, each in zip((10, 9, 9), pixels, strict=True)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "images.parquet")
    return pixels


@pytest.mark.parametrize("name", ["images", "images.parquet"])
def test_images_arrive_with_their_classes(pictures, tmp_path, name):
    given = VIT, f"data.train={tmp_path / name}", f"data.eval={tmp_path / name}", "task.augment=[flip, shift]"
    batch, _ = everything(*given)
    assert data_of(tiny(*given))[0].model.labels == ("9", "10")
    assert batch["weights"].tolist() == [1] * 3 + [0] * 61
    found = {
        image.tobytes(): label for image, label in zip(batch["images"][:3], batch["labels"], strict=False)
    }
    assert found == {picture.tobytes(): label for picture, label in zip(pictures, (1, 0, 0), strict=True)}


def test_augmentation_varies_and_follows_the_seed(pictures, tmp_path):
    def images(*more):
        config, corpus = data_of(tiny(VIT, f"data.train={tmp_path}/images", "data.batch_size=48", *more))
        return [
            image.tobytes() for image in TrainBatches(make_task(config), corpus).read(0, range(48))["images"]
        ]

    assert set(images("task.augment=[flip]")) == {x.tobytes() for x in (*pictures, *pictures[:, :, ::-1])}
    assert (
        images("task.augment=[shift]")
        == images("task.augment=[shift]")
        != images("task.augment=[shift]", "run.seed=1")
    )
    assert len(set(images("task.augment=[shift]"))) > 15


@pytest.mark.parametrize("content", [b"", b"<html>", png(np.eye(64, dtype=np.uint8))[:60]])
def test_an_unreadable_image_is_named(pictures, tmp_path, content):
    (tmp_path / "images/9/bad.jpg").write_bytes(content)
    with pytest.raises(InputError, match=r"images/9/bad\.jpg: the (image cannot be read|file is empty)"):
        data_of(tiny(VIT, f"data.train={tmp_path}/images"))


class Numbers(list):
    digest = ""

    def request(self, start, stop):
        return lambda: self[start:stop]


@settings(max_examples=50, derandomize=True, database=None)
@given(st.integers(1, 40), st.integers(1, 40))
def test_held_out_rows_and_the_others_are_every_row_once(held, others):
    parts = (EveryNth(Numbers(range(held + others)), 1, held, those) for those in (True, False))
    assert sorted(part.read(n, n + 1)[0] for part in parts for n in range(len(part))) == list(
        range(held + others)
    )
