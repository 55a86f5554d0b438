"""Each test in this folder runs in a network namespace, as those of `gs://` do, beside a MinIO server of its own.

Fixtures are set up outside the namespace too, so only a test's body may touch `s3://`.
"""

import os
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import pytest

from tests.gcs import namespace
from tests.gcs.conftest import pytest_pyfunc_call  # noqa: F401
from tests.support import wait_for

VERSION = "2025.01.20.14.49.07"
ROOT = Path(tempfile.gettempdir(), f"meshrun-test-minio-{VERSION}")
MINIO = ROOT / "env/bin/minio"
KEY, SECRET, REGION, ADDRESS = "tester-key", "tester-secret", "eu-north-1", "127.0.0.1:9000"


@pytest.fixture(autouse=True)
def _server(tmp_path_factory, monkeypatch):
    """With an empty `s3://bucket`. It checks signatures, and is not in the default region."""
    if not namespace.inside():
        if not MINIO.exists():
            create = ["micromamba", "create", "-qy", "-r", ROOT / "mamba", "-p", ROOT / "env"]
            channel = ["--override-channels", "-c", "conda-forge"]
            subprocess.run([*create, *channel, f"minio-server={VERSION}"], check=True)
        yield
        return
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    ours = {
        "ACCESS_KEY_ID": KEY,
        "SECRET_ACCESS_KEY": SECRET,
        "REGION": REGION,
        "EC2_METADATA_DISABLED": "true",
    }
    for name, value in (ours | {"ENDPOINT_URL": f"http://{ADDRESS}"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    settings = {
        "ROOT_USER": KEY,
        "ROOT_PASSWORD": SECRET,
        "SITE_REGION": REGION,
        "UPDATE": "off",
        "BROWSER": "off",
    }
    environment = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
    (disk := tmp_path_factory.mktemp("minio") / "bucket").mkdir()
    command = [MINIO, "server", "--quiet", "--address", ADDRESS, disk.parent]
    with subprocess.Popen(command, env=environment) as server:
        try:
            wait_for(_ready)
            yield
        finally:
            server.kill()


def _ready():
    try:
        with urllib.request.urlopen(f"http://{ADDRESS}/minio/health/cluster"):
            return True
    except OSError:
        return False
