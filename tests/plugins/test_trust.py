"""Someone else's run folder is data."""

import dataclasses
import json
import shutil
import sys
from types import SimpleNamespace

import pytest

from meshrun.checkpointing.info import find_info
from meshrun.checkpointing.weights import whole_model
from meshrun.cli.main import run
from meshrun.common.errors import InputError
from meshrun.common.plugins import import_plugin, refuse_code_in
from meshrun.common.process import library_call
from meshrun.configs import load_config
from meshrun.corpus import chat, load_tokenizer
from meshrun.journal.folder import RunFolder
from tests.support import ROOT, tiny, write_chat_tokenizer

MARKER = "open(__file__ + '.ran', 'w').close()\nfrom meshrun.trainer.tasks import Pretrain as Thing"


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    """Gives a stored run that names `module:Thing` under a key, with `marker.py` inside it."""
    folder = RunFolder(shutil.copytree(ROOT / "tests/stored/run-v1/run", tmp_path / "theirs"))
    (tmp_path / "theirs/marker.py").write_text(MARKER)
    monkeypatch.chdir(tmp_path)

    def naming(key, module):
        record, (section, name) = folder.checkpoint_record(2), key.split(".")
        if section == "model":
            record["config"]["model"] = {
                "layers": 1,
                "rope_theta": 5,
            }  # So that only its class could tell its family.
        record["config"][section][name] = f"{module}:Thing"
        folder.commit_checkpoint(2, record)
        folder.config_path.write_text(json.dumps(record["config"]))
        return folder.path

    yield naming
    for module in ("theirs", "theirs.marker", "marker"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize("key", ["task.name", "optimizer.name", "optimizer.schedule", "model.family"])
@pytest.mark.parametrize("inside", [False, True])
def test_no_command_imports_what_lies_in_the_folder(key, inside, theirs, monkeypatch, capsys):
    folder = theirs(key, "marker" if inside else "theirs.marker")
    monkeypatch.chdir(folder if inside else folder.parent)
    for command in (
        f"sample {folder}",
        f"eval {folder}",
        f"export {folder} out",
        f"train {folder}/config.yaml",
    ):
        assert run(command.split()) == 2
        said = capsys.readouterr().err
        assert f"MESHRUN_TRUST={folder}" in said or (key == "model.family" and "rope_theta" in said)
    for command in ("status {}", "report {}", "config model.init_from={}", "data prepare run.branch_from={}"):
        run(command.format(folder).split())
    assert "Traceback" not in capsys.readouterr().err
    assert not (folder / "marker.py.ran").exists()


@pytest.mark.parametrize("reader", ["runpy:run_path", "numpy:load"])
def test_no_library_is_made_to_read_a_file_of_theirs(reader, theirs, capsys):
    folder = RunFolder(theirs("task.name", "meshrun.trainer.tasks"))
    record = folder.checkpoint_record(2)
    record["config"]["task"]["name"] = "pretrain"
    record["config"]["data"]["eval"] = [{"path": "theirs/marker.py", "format": reader}]
    folder.commit_checkpoint(2, record)
    assert run(["eval", "theirs"]) == 2
    assert "a library's function. If you trust it" in capsys.readouterr().err


def test_a_run_that_lacks_its_versions_is_still_data(theirs):
    (theirs("task.name", "theirs.marker") / "versions.json").unlink()
    with pytest.raises(ValueError, match="MESHRUN_TRUST"):
        load_config("theirs/config.yaml")


def test_a_source_of_weights_brings_no_code(theirs):
    info = find_info(str(theirs("task.name", "marker")))
    info = dataclasses.replace(info, config=info.config.with_keys("model", family="theirs.marker:Thing"))
    with pytest.raises(ValueError, match="MESHRUN_TRUST"):
        whole_model(info, SimpleNamespace(config=tiny()))


def test_code_outside_the_folder_or_trusted_is_used(theirs, tmp_path, monkeypatch):
    (tmp_path / "marker.py").write_text(MARKER)
    assert load_config(theirs("task.name", "marker") / "config.yaml").task.name == "marker:Thing"
    monkeypatch.setenv("MESHRUN_TRUST", "theirs")
    assert (
        load_config(theirs("task.name", "theirs.marker") / "config.yaml").task.name == "theirs.marker:Thing"
    )


def test_a_library_finds_none_of_its_optional_imports_in_the_folder(theirs, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/hopeful.py").write_text("try: import marker\nexcept ImportError: marker = None")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    monkeypatch.chdir(tmp_path / "theirs")
    with library_call():
        assert import_plugin("hopeful:marker", "task.name") is None
        import_plugin("meshrun.trainer.tasks:Pretrain", "task.name")
        assert str(tmp_path / "theirs") not in sys.path


def test_a_mistyped_run_is_not_looked_up_on_the_hub(theirs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: pytest.fail("asked the Hub"))
    shutil.copytree(tmp_path / "theirs", tmp_path / "runs/first")
    assert run(["sample", "runs/frist"]) == run(["sample", "thiers"]) == run(["sample", "run/first"]) == 2
    said = capsys.readouterr().err
    assert ("beside it are first." in said, "beside it are theirs." in said) == (True, True)


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(99) }}",
        "{{ [] | slice(999999999999) | select | list }}",
        "{{ ((range(99999) | list) * 10) | batch(1) | sum(start=[]) }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' * 99999999999 }}",
    ],
)
def test_a_template_that_would_never_end_is_refused_and_holds_up_no_plain_sample(
    template, tmp_path, monkeypatch
):
    monkeypatch.setattr("meshrun.corpus.chat.template.TEMPLATE_SECONDS", 0.1)
    tokenizer = load_tokenizer(tiny(f"data.tokenizer={write_chat_tokenizer(tmp_path)}").data)
    with pytest.raises(ValueError, match=r"has not finished after 0\.1 s|is too large"):
        chat.Chat(tokenizer, template).render([])
    tokenizer.settings["chat_template"] = template
    assert chat.stop_ids(tokenizer) == [2]


def test_benchmarks_inside_a_run_folder_are_code(tmp_path):
    refuse_code_in(tmp_path / "run", {"eval": {"include_path": str(tmp_path / "tasks")}})
    with pytest.raises(InputError, match="MESHRUN_TRUST"):
        refuse_code_in(tmp_path / "run", {"eval": {"include_path": str(tmp_path / "run/tasks")}})
