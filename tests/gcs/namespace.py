"""Runs a command beside the test server, in a network namespace that has only loopback.

Cloud clients look for credentials and metadata services by themselves, and TensorStore's cannot be told not
to. In the namespace nothing that they try can leave. By hand: `python -m tests.gcs.namespace COMMAND ...`.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from tests.gcs.server import Server

ROOT = Path(__file__).parents[2]
UNSHARE = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
_NAMESPACE = "MESHRUN_TEST_NAMESPACE"


def available() -> bool:
    return (
        bool(shutil.which("unshare"))
        and not subprocess.run([*UNSHARE, "true"], capture_output=True).returncode
    )


def inside() -> bool:
    return _NAMESPACE in os.environ and os.environ[_NAMESPACE] == os.readlink("/proc/self/ns/net")


def run(command: list[str], **options) -> subprocess.CompletedProcess:
    """`subprocess.run` from the repository's root, with a fresh namespace and an empty server."""
    serve = "import sys; from tests.gcs.namespace import _serve; sys.exit(_serve(sys.argv[1:]))"
    return subprocess.run([*UNSHARE, sys.executable, "-c", serve, *command], cwd=ROOT, **options)


def _serve(command: list[str]) -> int:
    with socket.socket() as handle:  # `ip link set lo up`, for machines without `ip`.
        set_flags, up = 0x8914, 1
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))
    with Server() as server, tempfile.TemporaryDirectory() as home:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return subprocess.run(
            command, env=_environment(f"127.0.0.1:{server.server_address[1]}", home)
        ).returncode


def _environment(address: str, home: str) -> dict[str, str]:
    inherited = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("GOOGLE_", "CLOUDSDK_")) and not key.lower().endswith("_proxy")
    }
    return inherited | {
        _NAMESPACE: os.readlink("/proc/self/ns/net"),
        "HOME": home,  # With no credentials to find, every client goes on anonymously.
        "STORAGE_EMULATOR_HOST": f"http://{address}",
        "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
        # TensorStore always asks a metadata service. Ours answers 404 at once.
        "GCE_METADATA_ROOT": address,
        # These two stop gcsfs and Orbax from asking for the bucket's type over gRPC.
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "NO_GCE_CHECK": "true",
        "TPU_SKIP_MDS_QUERY": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "JAX_PLATFORMS": "cpu",
    }


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]).returncode)
