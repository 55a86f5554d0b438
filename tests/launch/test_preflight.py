"""What a launch says, and what it gives the hosts, before anything is rented."""

import json
import re
import shlex
from pathlib import Path

import pytest

from meshrun.cli.main import run
from meshrun.journal.faults import without_secrets
from meshrun.launch import LAUNCHERS, launcher_class
from tests.support import TINY, write_chat_tokenizer

TPU = "tpu --name=pod --zone=us-west4-a --on=v5e:8"
K8S = "k8s --nodes=2 --image=trainer"
H100 = "slurm --nodes=1 --gpus=8 --gpu-type=h100 --exclusive"
LLAMA = "llama3-8b data.train=synthetic"


@pytest.fixture
def launch(monkeypatch, capsys):
    """A dry run, which gives what was said. Its `job` is the one that would have been submitted."""

    def launch(words, *more, status=0):
        assert run(["launch", *shlex.split(words), *more, "--dry-run"]) == status
        return capsys.readouterr().err

    def render(_, job):
        launch.job = job
        return ""

    for kind in LAUNCHERS:
        monkeypatch.setattr(launcher_class(kind), "render", render)
    monkeypatch.delenv("JAX_PLATFORMS")
    for opener in ("fsspec.filesystem", "meshrun.common.s3.file_system"):
        monkeypatch.setattr(opener, lambda *_, **__: pytest.fail("A dry run opened a bucket."))
    return launch


@pytest.mark.parametrize(
    ("words", "warned", "variable"),
    [
        ("slurm --nodes=16", True, None),
        (K8S, True, None),
        ("slurm --nodes=2 --cpu-devices=1", False, None),
        ("local --processes=2", False, None),
        ("ssh --hosts=ash,birch", False, None),
        (H100, False, "1"),
        (f"{K8S} --gpus=4", False, "1"),
        (TPU, False, "1"),
    ],
)
def test_a_job_is_warned_of_cpus_or_held_to_its_accelerators(launch, words, warned, variable):
    assert launch(words, *TINY, "data.batch_size=16").count("no accelerator") == warned
    assert launch.job.environment.get("MESHRUN_ACCELERATORS") == variable


def test_plain_hosts_are_not_kept_on_their_cpus_in_silence(launch, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert "JAX_PLATFORMS" in launch("ssh --hosts=ash", *TINY)
    assert launch("ssh --hosts=ash --cpu-devices=1", *TINY) == ""


def test_hosts_get_what_s3_needs_only_if_the_config_names_it(launch, monkeypatch):
    settings = {"AWS_REGION": "eu-north-1", "AWS_ENDPOINT_URL_S3": "http://storage.invalid"}
    keys = {
        "AWS_ACCESS_KEY_ID": "the-id",
        "AWS_SECRET_ACCESS_KEY": "the-key",
        "AWS_SESSION_TOKEN": "the-token",
    }
    for name, value in (settings | keys).items():
        monkeypatch.setenv(name, value)

    def shipped(*more):
        said, job = launch("ssh --hosts=ash", *TINY, *more), launch.job
        plain, secret = (
            {k: given[k] for k in settings | keys if k in given} for given in (job.environment, job.secrets)
        )
        return plain, secret, b"s3fs" in job.snapshot.files["requirements.txt"], "expire" in said

    assert shipped() == ({}, {}, False, False)
    assert shipped("run.dir=s3://bucket/run") == (settings, keys, True, True)
    Path("site.yaml").write_text("secrets: [HF_TOKEN]")
    assert shipped("data.train=s3://bucket/*.txt", "--site=site.yaml") == (settings, {}, True, False)
    assert without_secrets("refused the-token") == "refused $AWS_SESSION_TOKEN"


def test_a_job_far_too_large_is_refused_with_the_planners_figures_and_a_layout_that_fits(launch, capsys):
    config = f"{LLAMA} mesh.fsdp=8 step.remat=none"
    run(["plan", *config.split(), "--on=h100:8", "--keep-layout", "--json"])
    plan = json.loads(capsys.readouterr().out)
    figures = (
        f"{plan['memory_gib']:,.1f} GiB on each chip of h100:8, which has {plan['capacity_gib']:.1f} GiB"
    )
    said = launch(f"{H100} {config}", status=2)
    assert figures in said
    assert f"warning: By the planner, the job needs {figures}" in launch(f"{H100} {config} --ignore-memory")
    assert launch(f"{H100} {config} {re.search(r'It fits with (.*)\. --ignore-memory', said)[1]}") == ""


def test_a_model_that_fits_no_layout_is_told_how_many_chips_it_needs(launch):
    assert re.search(r"They need \d+ chips", launch(f"{TPU} {LLAMA}", status=2))


def test_near_the_limit_it_only_warns(launch):
    said = launch(f"{H100} {LLAMA} mesh.fsdp=8 data.batch_size=144")
    need, room = map(float, re.findall(r"([\d.]+) GiB", said))
    assert room < need < 1.5 * room


@pytest.mark.parametrize(
    "words",
    [
        f"slurm --nodes=1 --gpus=8 --gpu-type=abacus {LLAMA} step.remat=none",
        f"{TPU} {LLAMA} --doctor",
        f"{TPU} {LLAMA} --cpu-devices=1",
        f"{H100} data.train=synthetic model.family=mine:Model task.name=mine:Task",
    ],
)
def test_what_the_planner_cannot_judge_is_launched(launch, words):
    Path("mine.py").write_text("class Model: pass")
    assert "planner" not in launch(words)


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("data.train=text/*.jsonl", "data.train"),
        ("data.train=[synthetic, {path: text/a, name: a}]", "data.train"),
        ("data.eval={wiki: text/a}", "data.eval"),
        ("data.tokenizer=text", "data.tokenizer"),
        ("data.chat_template=text/chat.jinja", "data.chat_template"),
        ("data.cache=text/tokens", "data.cache"),
        ("run.branch_from=text/run", "run.branch_from"),
        ("model.init_from=text", "model.init_from"),
        ("task.options={teacher: HERE/text}", "task.options"),
    ],
)
def test_every_path_that_the_hosts_cannot_see_is_named(launch, override, key):
    write_chat_tokenizer(Path("text"))
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 1}
    Path("text/config.json").write_text(json.dumps(shape | {"model_type": "llama", "vocab_size": 16}))
    words = "data.train=synthetic", override.replace("HERE", str(Path.cwd()))
    assert f"{key} is {Path.cwd()}/text" in launch(TPU, *words)
    assert "cannot see" not in launch(f"{K8S} --volumes={Path.cwd()}=pvc:shared", *words)


@pytest.mark.parametrize(
    ("words", "warned"),
    [
        (TPU, True),
        (K8S, True),
        ("ssh --hosts=ash,birch", True),
        (f"{TPU} data.cache=gs://bucket/tokens", False),
        (f"{TPU} data.train=synthetic checkpoint.local_dir=/dev/shm", False),
        (f"{K8S} --volumes=/mnt/shared=pvc:shared --site=site.yaml", False),
        (H100, False),
    ],
)
def test_data_in_a_bucket_needs_a_cache_that_the_hosts_share(launch, words, warned):
    Path("site.yaml").write_text("env: {XDG_CACHE_HOME: /mnt/shared/cache}")
    kind, _, flags = words.partition(" ")
    said = launch(f"{kind} data.train=gs://bucket/text data.tokenizer=gs://bucket/t {flags}")
    assert ("data.cache is not set" in said, "cannot see" in said) == (warned, False)


@pytest.mark.parametrize(
    ("override", "wanted"),
    [
        ("log.wandb=project", ["wandb"]),
        ("log.tensorboard=true", ["tensorboardx"]),
        ("step.precision=int8", ["qwix"]),
        ("step.precision=bf16", []),
    ],
)
def test_the_hosts_get_the_extras_that_the_config_needs(launch, override, wanted):
    launch(TPU, *TINY, override)
    requirements = launch.job.snapshot.files["requirements.txt"].decode().lower()
    assert re.findall("^(wandb|tensorboardx|qwix)", requirements, re.MULTILINE) == wanted


def test_a_launch_says_what_its_snapshot_left_out_and_takes_the_configs_modules(launch):
    for name, text in {".gitignore": "*.py", "keys.py": "", "mine.py": ""}.items():
        Path(name).write_text(text)
    assert "git ignores: keys.py." in launch("local --processes=1", *TINY, "optimizer.name=mine:make")
    assert {"code/keys.py", "code/mine.py"} & launch.job.snapshot.files.keys() == {"code/mine.py"}
