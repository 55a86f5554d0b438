import json
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
import tensorstore as ts

from meshrun.cli.main import run
from meshrun.common import s3, s3_kvstore
from meshrun.common.paths import Path
from meshrun.common.storage import children, create_exclusively, kvstore_spec, write_atomically
from meshrun.corpus.remote import match_remote
from meshrun.diagnostics.doctor import report, storage
from meshrun.journal import RunFolder
from meshrun.launch.agent.board import Board
from tests.gcs.test_data_files import check_patterns
from tests.gcs.test_training import CONFIG

pytestmark = pytest.mark.cluster

BUCKET = Path("s3://bucket")


@pytest.fixture
def meshrun(capfd):
    def meshrun(*arguments, status=0):
        found = run([*map(str, arguments)])
        said = capfd.readouterr()
        assert found == status, said.err
        assert ".aws/" not in said.err.replace("~/.aws/", "")  # TensorStore's own search for credentials.
        return said.err if status else said.out

    return meshrun


def test_a_run_with_everything_in_a_bucket_equals_a_local_one(meshrun, tmp_path, monkeypatch):
    local = Path(tmp_path)
    for root in (local, BUCKET):
        (root / "tiny.yaml").write_text(CONFIG + "mesh: {fsdp: -1}\n")
        for part in (1, 2):
            documents = [{"text": f"{n} times {part} is {n * part}."} for n in range(40)]
            (root / f"part{part}.jsonl").write_text("\n".join(map(json.dumps, documents)))

    def train(root, steps, *more):
        places = f"data.train={root}/part*.jsonl", f"data.cache={root}/cache", f"run.dir={root}/run"
        meshrun("train", root / "tiny.yaml", *places, "data.batch_size=8", f"run.steps={steps}", *more)
        return RunFolder(root / "run")

    first = train(BUCKET, 4, "log.tensorboard=true", "log.profile=[2, 2]")
    assert first.checkpoint_steps() == [3, 4]
    assert children(first.path / "tensorboard")
    assert children(first.profiles_path / "plugins/profile/steps-2-2")
    for file in children(first.checkpoint_path(4) / "ocdbt.process_0/d"):
        file.write_bytes(b"damaged")
    resumed, unbroken = train(BUCKET, 6), train(local, 6)
    assert [child.name[:9] for child in children(resumed.path / "checkpoints")] == ["4.damaged", "5", "6"]
    assert [row["step"] for row in resumed.events() if row["event"] == "restore"] == [3]
    assert [row["loss"] for row in resumed.metrics()] == [row["loss"] for row in unbroken.metrics()]
    assert len(resumed.metrics()) == 6

    evaluated = json.loads(meshrun("eval", resumed.path, "--json"))
    assert evaluated["loss"] == pytest.approx(unbroken.metrics()[-1]["eval_loss"], rel=1e-6)
    meshrun("export", resumed.path, BUCKET / "exported")
    greedy = "--prompt", "3 times", "--max-tokens", 8, "--temperature", 0
    samples = {
        meshrun("sample", model, *greedy) for model in (unbroken.path, resumed.path, BUCKET / "exported")
    }
    assert len(samples) == 1
    assert samples.pop().strip("\n")

    assert json.loads(meshrun("status", resumed.path, "--json"))["step"] == 6
    meshrun("report", resumed.path, "--out", BUCKET / "page.html")
    monkeypatch.setattr(storage, "_BYTES", 1 << 16)
    monkeypatch.setattr(report, "_examine_devices", lambda _: None)
    (host,) = json.loads(meshrun("doctor", resumed.config_path, "--json"))["storage"]
    assert (host["errors"], host["data_mb_per_s"] > 0) == ([], True)
    stored = [s3.file_system().cat_file(path) for path, _, _ in match_remote(str(BUCKET))]
    assert not any(os.environ["AWS_SECRET_ACCESS_KEY"].encode() in content for content in stored)


def test_files_locks_and_settings(meshrun, monkeypatch):
    """One test, as each costs a server and a pytest."""
    one_of_many_creates_a_file()
    a_file_is_read_whole_while_rewritten()
    the_board_works()
    check_patterns(BUCKET)
    wrong_settings_get_one_message(meshrun, monkeypatch)
    a_profile_serves_both_clients(monkeypatch)


def one_of_many_creates_a_file():
    with ThreadPoolExecutor(8) as pool:
        tries = [pool.submit(create_exclusively, BUCKET / "claim", bytes([n])) for n in range(8)]
    outcomes = [type(each.exception()) for each in tries]
    assert outcomes.count(FileExistsError) == 7
    assert (BUCKET / "claim").read_bytes() == bytes([outcomes.index(type(None))])


def a_file_is_read_whole_while_rewritten():
    write_atomically(BUCKET / "beat", [b"short"])
    with (BUCKET / "beat").open("rb") as file:
        write_atomically(BUCKET / "beat", [b"much longer"])
        assert file.read() == b"short"


def the_board_works():
    board = Board(f"{BUCKET}/run", "launch", patience=30)
    assert (board.stop_reason(), board.gone()) == (None, set())
    board.request_stop("now")
    board.mark_gone(3)
    assert (board.stop_reason(), board.gone()) == ("now", {3})
    board.mark_back(3)
    assert board.gone() == set()


def wrong_settings_get_one_message(meshrun, monkeypatch):
    def refusal(*arguments, status=2, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            s3._file_system.cache_clear()
            (line,) = meshrun(*arguments, status=status).splitlines()
        return line

    (data := Path("a.txt")).write_text("some text " * 99)
    for arguments in (
        ["train", "run.dir=s3://misspelt/run"],
        ["data", "prepare", "data.train=s3://misspelt/*.txt"],
        ["data", "prepare", f"data.train={data}", "data.cache=s3://misspelt"],
        ["config", "model.init_from=s3://misspelt/model"],
    ):
        assert "s3://misspelt: there is no such bucket" in refusal(*arguments)
    status = "status", BUCKET / "run"
    assert "no AWS credentials" in refusal(*status, AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="")
    assert "refused the request" in refusal(*status, AWS_SECRET_ACCESS_KEY="wrong")
    assert "(absent) could not be found" in refusal(*status, AWS_PROFILE="absent")
    nobody = {"AWS_ENDPOINT_URL_S3": "http://127.0.0.1:9001", "AWS_MAX_ATTEMPTS": "1"}
    assert "cannot be reached" in refusal(*status, status=1, **nobody)

    s3._file_system.cache_clear()
    Path("s3://misspelt/compiled").mkdir(parents=True, exist_ok=True)  # As JAX and Orbax do.
    assert s3.file_system().ls("") == ["bucket"]


def a_profile_serves_both_clients(monkeypatch):
    """Its keys expire, and come from a program, as with single sign-on."""
    key, secret, region, endpoint = (
        os.environ[f"AWS_{name}"] for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION", "ENDPOINT_URL")
    )
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION", "ENDPOINT_URL"):
        monkeypatch.delenv(f"AWS_{name}")
    expiry = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret, "Expiration": expiry}
    Path("keys.json").write_text(json.dumps(keys))
    settings = (
        f"region = {region}\nendpoint_url = {endpoint}\ncredential_process = cat {os.getcwd()}/keys.json"
    )
    Path("config").write_text(f"[profile lab]\n{settings}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.path.abspath("config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    s3._file_system.cache_clear()
    s3_kvstore.resources.cache_clear()

    spec = kvstore_spec(BUCKET)
    assert secret not in json.dumps(spec)
    ts.KvStore.open(spec).result().write("by/tensorstore", b"x").result()
    assert (BUCKET / "by/tensorstore").read_bytes() == b"x"
    with pytest.raises(HTTPError, match="403"):
        urlopen(spec["context"]["aws_credentials"]["endpoint"])
