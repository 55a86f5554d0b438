import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshrun.configs import InputError, load_config
from meshrun.configs.loading import PRESETS
from meshrun.configs.reference import render
from tests.support import ROOT


@pytest.fixture
def from_file(tmp_path):
    def load(content, *overrides):
        (tmp_path / "run.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(tmp_path / "run.yaml", overrides)

    return load


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_survives_being_written_and_read(preset, from_file):
    config = load_config(preset, ["data.train=[a, {path: b, weight: {0: 1, 9: 2}}]", "data.eval={x: y}"])
    assert from_file(config.to_yaml()) == config


def test_the_command_line_beats_the_file_and_the_file_the_preset(from_file):
    text = "extends: quickstart\nmodel: {layers: 3}"
    assert (from_file(text).model.layers, from_file(text).model.d_model) == (3, 128)
    assert from_file(text, "model.layers=2").model.layers == 2


def test_extends_is_relative_to_its_file_and_replaces_the_mesh(tmp_path, from_file):
    (tmp_path / "base.yaml").write_text("mesh: {tensor: 2}\nrun: {seed: 7}")
    config = from_file("extends: base.yaml\nmesh: {data: 2}")
    assert (config.run.seed, config.mesh.tensor, config.mesh.data) == (7, 1, 2)


def test_exponents_are_numbers(from_file):
    assert from_file("optimizer: {lr: 1e-4}").optimizer.lr == 0.0001
    config = load_config("quickstart", ["optimizer.lr=1e-4", "run.steps=1e5", "data.eval=1e-2"])
    assert (config.optimizer.lr, config.run.steps, config.data.eval) == (0.0001, 100_000, 0.01)


def test_overrides_may_be_a_mapping(tmp_path):
    config = load_config("quickstart", {"run.dir": tmp_path, "mesh": {"data": -1}, "data.eval": None})
    assert (config.run.dir, config.mesh.fsdp, config.data.eval) == (str(tmp_path), 1, None)


def test_a_mesh_override_replaces_the_section_and_a_key_does_not():
    assert load_config("palm-540b", ["mesh={fsdp: 8}"]).mesh.tensor == 1
    assert load_config("palm-540b", ["mesh.fsdp=8"]).mesh.tensor == 12


@pytest.mark.parametrize("mesh", ["{fsdp: -1}", "{data: 2, fsdp: 1}", "auto"])
@pytest.mark.parametrize("devices", [0, -2])
def test_a_mesh_needs_a_device(mesh, devices):
    with pytest.raises(InputError, match=f"cannot have {devices} devices"):
        load_config("quickstart", [f"mesh={mesh}"]).mesh_on(devices)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.text(min_size=1).filter(lambda text: text[0] not in "[{'\"" and text not in ("null", "~")))
def test_text_stays_text(text):
    assert load_config("quickstart", [f"run.dir={text}"]).run.dir == text


@pytest.mark.parametrize("name", ["2025-01-01", "no", "007", "1e3", "12:30"])
def test_yaml_guesses_no_types(from_file, name):
    assert from_file(f"run:\n  dir: {name}").run.dir == name


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_as_a_clean_one(from_file, encoding):
    text = "run:\n  dir: é\n\nmodel:\n  layers: 3\n"
    assert from_file(text.replace("\n", "\r\n").encode(encoding)) == from_file(text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.layer=2", "Did you mean model.layers?"),
        ("modle.layers=2", "Did you mean model?"),
        ("model.lr=2", "Did you mean optimizer.lr?"),
        ("batch_size=2", "Did you mean data.batch_size?"),
        ("optimizer.learning_rate=2", "lr"),
        ("optimizer.embedding_lr=2", "is not a config key. The keys here are"),
        ("optimizer.warmup=2", "Did you mean optimizer.warmup_steps?"),
        ("data.batchsize=2", "Did you mean data.batch_size?"),
        ("model.n_layers=2", "Did you mean model.layers?"),
        ("model={family: gemma2, layers: 1e9}", "less than or equal to 10000"),
        ("model.experts=9", "needs model.family=mixtral"),
        ("data.train=[{path: a, wieght: 2}]", "Did you mean data.train.0.weight?"),
        ("data.train=[{path: a, weight: -1}]", "data.train.0.weight"),
        ("data.train=[{path: a, weight: {5: 1}}]", "is 0 after step 0"),
        ("data.eval=5", "data.eval: a held-out fraction"),
        ("model.family=lama", "one of llama"),
        ("model.layers=many", "model.layers=many is not valid"),
        ("model.layers=0", "model.layers=0 is not valid"),
        ("model.heads=3", "model.heads=3 does not divide model.d_model=128"),
        ("model.kv_heads=3", "model.kv_heads=3 does not divide"),
        ("model=3", "model takes keys and values"),
        ("optimizer.lr=nan", "optimizer.lr=nan"),
        ("optimizer.name=adam", "one of adamw"),
        ("checkpoint.every=soon", "checkpoint.every: 'soon'"),
        ("mesh={data: -1, fsdp: -1}", "both -1"),
        ("mesh.data=3", "data.batch_size=16"),
        ("step.microbatches=5", "such as 20"),
        ("mesh={data: 2", "the value of mesh, line 1"),
        ("layers", "Write key=value"),
    ],
)
def test_a_bad_override_gets_one_clear_line(override, message):
    with pytest.raises(InputError) as error:
        load_config("quickstart", [override])
    assert message in str(error.value)
    assert "\n" not in str(error.value)


BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("run:\n\tseed: 1", "line 2"),
        ("run: {seed: 1}\nrun: {steps: 2}", "line 2: `run` is set twice"),
        ("extends: run.yaml", "extends itself"),
        ("extends: quickstrat", "Did you mean quickstart"),
        ("# nothing yet\n", "is empty"),
        ("- a", "must hold sections"),
        (b"run: {dir: \xe9t\xe9}", "UTF-8"),
        ("#" * 70_000, "limit of 64 KiB"),
        ("[" * 5000, "nested too deeply"),
        (BOMB, "expands to more than"),
        ("run: &a {dir: *a}", "expands to more than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_gets_one_clear_line(from_file, content, message):
    with pytest.raises(InputError, match=message):
        from_file(content)


def test_a_mesh_must_suit_the_devices():
    assert load_config("quickstart", ["mesh.tensor=2"]).mesh_on(8).fsdp == 4
    with pytest.raises(InputError, match="needs 4 devices, but there are 8"):
        load_config("quickstart", ["mesh={fsdp: 4}"]).mesh_on(8)
    with pytest.raises(InputError, match=r"data.batch_size=16"):
        load_config("quickstart").mesh_on(3)


def test_the_reference_page_is_current():
    assert (ROOT / "docs/config.md").read_text() == render(), "run `make docs`"


@pytest.mark.parametrize(
    ("overrides", "problem", "nearest"),
    [
        (
            ["mesh={fsdp: 1, tensor: 8}"],
            "mesh.tensor=8 does not divide model.heads=4",
            "{fsdp: 2, tensor: 4}",
        ),
        (["mesh.tensor=8"], "mesh.tensor=8 does not divide model.heads=4", "{fsdp: -1, tensor: 4}"),
        (
            ["mesh={fsdp: 2, expert: 4}", "model={family: mixtral, experts: 6}"],
            "model.experts=6",
            "{fsdp: 4, expert: 2}",
        ),
        (["mesh={fsdp: 1, context: 4}", "data.seq_len=20"], "data.seq_len=20", "{fsdp: 2, context: 2}"),
        (["mesh={fsdp: 1, stage: 8}"], "model.layers=4", "{stage: 4, fsdp: 2}"),
        (["mesh={fsdp: 32}"], "data.batch_size=16", "{fsdp: 16, tensor: 2}"),
        (
            ["mesh={fsdp: 1, stage: 4}", "step={interleave: 2, microbatches: 2}"],
            "multiple of",
            "{stage: 2, fsdp: 2}",
        ),
    ],
)
def test_a_mesh_that_cannot_divide_is_refused_with_one_that_can(overrides, problem, nearest):
    with pytest.raises(InputError) as error:
        load_config("quickstart", overrides)
    assert problem in str(error.value)
    assert str(error.value).endswith(f"mesh={nearest}.")
    load_config("quickstart", [*overrides, f"mesh={nearest}"])
