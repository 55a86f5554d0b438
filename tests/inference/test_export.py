"""Exports a piece at a time, PEFT's adapters as a source, and the base that an exported adapter names."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from meshrun.checkpointing.info import find_info
from meshrun.checkpointing.streamed import StreamedRun
from meshrun.cli.main import run
from meshrun.common.errors import InputError
from meshrun.configs.hub.source_files import files_digest
from meshrun.configs.loading import config_from
from meshrun.journal.folder import FROZEN, RunFolder
from meshrun.trainer import train
from tests.inference.adapted_runs import begun, saved_run
from tests.support import REFERENCES, ROOT, logits_of, opened, tensors

LLAMA, TOKENS = REFERENCES / "llama", np.arange(1, 25).reshape(2, 12)
LORA = "model.lora={rank: 2, targets: [q_proj]}"


def export(source, folder, *flags):
    assert run(["export", str(source), str(folder), *flags]) == 0
    return folder


def refusal(source, capsys, *flags):
    assert run(["export", str(source), f"{source}-out", *flags]) == 2
    assert not source.with_name(f"{source.name}-out").exists()
    return capsys.readouterr().err


def from_source(source, *keys):
    return begun(config_from({}, [f"model.init_from={source}", *keys]))


def assert_same_logits(one, other):
    np.testing.assert_allclose(logits_of(*one, TOKENS), logits_of(*other, TOKENS), atol=1e-4)


def rewritten(source, folder, change):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    save_file(
        {name: change(name, each) for name, each in tensors(source).items()}, folder / "model.safetensors"
    )
    return folder


def write_adapter(folder, module="model.layers.0.self_attn.q_proj", **settings):
    folder.mkdir(exist_ok=True)
    outputs, inputs = tensors(LLAMA)["model.layers.0.self_attn.q_proj.weight"].shape
    halves = {"A": np.ones((2, inputs), np.float32), "B": np.ones((outputs, 2), np.float32)}
    named = {f"base_model.model.{module}.lora_{half}.weight": each for half, each in halves.items()}
    save_file(named, folder / "adapter_model.safetensors")
    stated = {"peft_type": "LORA", "base_model_name_or_path": str(LLAMA), "r": 2, "lora_alpha": 4}
    (folder / "adapter_config.json").write_text(json.dumps(stated | settings))
    return folder


def test_float32_vectors_stay_so_and_leave_the_matrices_in_bfloat16(tmp_path):
    def mixed(name, tensor):
        if name.endswith("dt_bias"):  # bfloat16 would hold it, but those are other bits.
            return np.ones_like(tensor)
        return tensor if name.endswith("A_log") else tensor.astype(jnp.bfloat16)

    source = rewritten(REFERENCES / "qwen3_5", tmp_path / "source", mixed)
    theirs, ours = tensors(source), tensors(export(source, tmp_path / "out"))
    assert {k: (v.dtype, v.tobytes()) for k, v in ours.items()} == {
        k: (v.dtype, v.tobytes()) for k, v in theirs.items()
    }
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"

    ours = tensors(export(saved_run(tmp_path / "run", source, moved=0), tmp_path / "again"))
    assert {k for k, v in ours.items() if v.dtype == np.float32} == {k for k in ours if k.endswith("A_log")}
    assert all(np.array_equal(ours[name], each) for name, each in theirs.items())


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("gpt_oss", "nf4"),
        *(pytest.param("mixtral", b, marks=pytest.mark.integration) for b in ("bf16", "int8")),
    ],
)
def test_a_merged_export_from_small_chunks_gives_the_runs_logits(name, base, tmp_path, monkeypatch):
    monkeypatch.setattr("meshrun.checkpointing.arrays.CHUNK_BYTES", 512)
    monkeypatch.setattr("meshrun.models.hub.pieces.PIECE_ELEMENTS", 100)
    lora = f"model.lora={{rank: 2, targets: [attention, experts], base: {base}}}"
    folder = saved_run(tmp_path / "run", REFERENCES / name, lora, "mesh={data: 4, fsdp: 2}")
    assert_same_logits(opened(export(folder, tmp_path / "out")), opened(folder))
    streamed = StreamedRun(find_info(str(folder)))
    layer = streamed._array(("stack", "block", "mlp", "up", *(() if base == "bf16" else ("codes",))))._chunk
    assert layer[0] == 1


def test_a_wrong_checksum_or_a_lost_file_leaves_no_export(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("meshrun.inference.exporting.export.SHARD_BYTES", 4000)
    shutil.copytree(ROOT / "tests/stored/lora-v1/run", folder := tmp_path / "run")
    record = RunFolder(folder).checkpoint_record(FROZEN)
    record["checksums"][last := max(record["checksums"])] ^= 1
    RunFolder(folder).commit_checkpoint(FROZEN, record)
    assert f"{last} fails its checksum" in refusal(folder, capsys)
    shutil.rmtree(folder / "frozen/ocdbt.process_0")
    assert "frozen is damaged" in refusal(folder, capsys)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "PEFT's IA3 is not implemented"),
        ({"use_dora": True}, "use_dora=True is not implemented"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa' is not implemented"),
        ({"alpha_pattern": {"(": 1}}, "is not as PEFT writes it"),
        ({"base_model_name_or_path": "/no/such/base"}, "/no/such/base .* set base_model_name_or_path"),
        ({"base_model_name_or_path": None}, "names none"),
        (
            {"module": "model.layers.9.self_attn.q_proj"},
            r"layers\.9\.self_attn\.q_proj\.lora_A is not implemented",
        ),
        ({"module": "model.layers.0.mlp.down_proj"}, "do not fit"),
    ],
)
def test_an_adapter_that_cannot_be_honoured_is_refused_by_name(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        from_source(write_adapter(tmp_path, **settings))


def test_the_digest_covers_the_adapter_and_its_scale(tmp_path):
    variants = [{}, {"lora_alpha": 5}, {"module": "model.layers.1.self_attn.q_proj"}]
    digests = {files_digest(str(write_adapter(tmp_path, **each))) for each in variants}
    assert len({*digests, files_digest(str(LLAMA))}) == 4


@pytest.mark.integration
def test_our_adapter_is_trained_further_unless_it_is_the_reference(tmp_path, capsys):
    first = saved_run(tmp_path / "first", REFERENCES / "gpt2", "model.lora.rank=2")
    adapter = export(first, tmp_path / "adapter", "--adapter")
    (adapter / "tokenizer.json").unlink()  # That of bytes, which the base is too small for.
    keys = [
        f"model.init_from={adapter}",
        "model.lora={rank: 2, alpha: 7}",
        "data={train: synthetic, seq_len: 8}",
    ]
    train(
        config_from(
            {}, [*keys, "data.batch_size=8", "optimizer.lr=0", f"run={{steps: 1, dir: {tmp_path}/second}}"]
        )
    )
    assert "is trained further" in capsys.readouterr().err
    assert_same_logits(opened(tmp_path / "second"), opened(first))
    again = export(tmp_path / "second", tmp_path / "again", "--adapter")
    assert {k: v.shape for k, v in tensors(again).items()} == {
        k: v.shape for k, v in tensors(adapter).items()
    }

    (pairs := tmp_path / "pairs.jsonl").write_text("")
    model, weights = from_source(adapter, "model.lora.rank=2", "task.name=dpo", f"data.train={pairs}")
    assert "as it is the reference of the task dpo" in capsys.readouterr().err
    assert not np.any(weights["stack"]["block"]["mlp"]["up"]["adapter"]["up"])
    assert_same_logits((model, weights), opened(first))


@pytest.mark.integration
def test_an_adapter_finds_the_checkpoint_that_it_began_from_or_is_refused(tmp_path, capsys):
    first = saved_run(tmp_path / "first", LLAMA, LORA)
    second = saved_run(tmp_path / "second", first, LORA)
    saved_run(first, LLAMA, LORA, step=2)
    assert_same_logits(from_source(export(second, tmp_path / "out", "--adapter")), opened(second))
    shutil.rmtree(first / "checkpoints/1")
    assert "no longer has the checkpoint" in refusal(second, capsys, "--adapter")


@pytest.mark.integration
def test_a_branch_that_names_its_parent_as_the_source_has_one_adapter(tmp_path):
    parent = saved_run(tmp_path / "parent", LLAMA, LORA)
    shutil.copytree(parent, branch := tmp_path / "branch")
    record = RunFolder(branch).checkpoint_record(1)
    record["config"]["model"]["init_from"] = record["config"]["run"]["branch_from"] = str(parent)
    RunFolder(branch).commit_checkpoint(1, record)
    settings = json.loads((export(branch, tmp_path / "out", "--adapter") / "adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["r"]) == (str(LLAMA), 2)


@pytest.mark.integration
def test_an_adapter_without_a_base_is_refused_and_a_narrow_one_gets_a_notice(tmp_path, capsys):
    def refused(name, source, *keys):
        return refusal(saved_run(tmp_path / name, source, LORA, *keys), capsys, "--adapter")

    assert "which trained all weights" in refused("on-full", saved_run(tmp_path / "full", LLAMA))
    assert "model.rope_theta=77" in refused("stretched", LLAMA, "model.rope_theta=77")
    assert "began at random" in refused(
        "fresh", REFERENCES / "bert", "model.labels=[a, b]", "model.lora.targets=[query]"
    )

    source = rewritten(LLAMA, tmp_path / "source", lambda _, same: same)
    folder = saved_run(tmp_path / "run", source, LORA, "model.lora.base=nf4")
    export(folder, tmp_path / "out", "--adapter")
    assert "rounded to nf4" in capsys.readouterr().err
    rewritten(LLAMA, source, lambda name, each: each * np.float32(1 + 0.001 * (name == "model.norm.weight")))
    assert "norm.scale is not that of" in refusal(folder, capsys, "--adapter")
    rewritten(LLAMA, source, lambda _, each: each * np.float32(1.001))
    assert "has changed since" in refusal(folder, capsys, "--adapter")
    shutil.rmtree(source)
    assert "must be put back" in refusal(folder, capsys, "--adapter")
