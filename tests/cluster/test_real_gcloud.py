"""Every kind of command line that the TPU launcher makes, through the real gcloud, to an API of our own.

gcloud runs only in a network namespace. There this file is the program, and prints what it has seen.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from meshrun.launch.tpu.gcloud import ADDRESS, PROJECT, STANDING, Pod, described, gcloud
from meshrun.launch.tpu.settings import TpuSettings
from tests.gcs import namespace

pytestmark = pytest.mark.cluster

# Found before any test's private cache replaces the user's, so that it is installed once.
SDK = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "meshrun-tests", "google-cloud-sdk")
SPOT = Pod(TpuSettings(name="pod", zone="us-east5-a", on="v5e:16", spot=True), "run-a")
EVERYTHING = Pod(
    TpuSettings(
        name="pods",
        zone="us-east5-a",
        on="v5p:128",
        slices=2,
        project="my-project",
        reserved=True,
        runtime_version="image",
        network="net",
        subnetwork="subnet",
        internal_ips=True,
        service_account="robot@example.invalid",
        create_flag=("--tags=training",),
    ),
    "run-b",
)
REMOTE = "bash -c 'echo  \"$0\"; cat' '100% $(id)\né'"


class Api(BaseHTTPRequestHandler):
    def answer(self):
        seen, path = self.server.seen, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        name, reply = path.rpartition("/")[2], {}
        if self.command == "POST" and name == "queuedResources":
            name = self.path.partition("queuedResourceId=")[2].partition("&")[0]
            seen[name] = body
        if self.command == "DELETE":
            seen["deleted"] = self.path
        if self.command != "GET" or "/operations/" in path:
            place = "projects/my-project/locations/us-east5-a"
            reply = {
                "name": f"{place}/operations/1",
                "done": True,
                "response": {"name": f"{place}/nodes/pods-1"},
            }
        elif "/queuedResources/" in path:
            reply = seen.get(name) and seen[name] | {"state": {"state": "ACTIVE"}}
        elif "/nodes/" in path:
            hosts = [{"ipAddress": f"127.0.{name[-1]}.{worker + 1}"} for worker in range(16)]
            reply = {
                "name": path[4:],
                "id": "1",
                "state": "READY",
                "apiVersion": "V2",
                "networkEndpoints": hosts,
            }
        if name.endswith(":getGuestAttributes"):
            reply = {"guestAttributes": [{"queryValue": {"items": []}}]}
        self.send_response(404 if reply is None else 200)
        self.end_headers()
        missing = {"error": {"code": 404, "status": "NOT_FOUND", "message": "Resource was not found"}}
        self.wfile.write(json.dumps(missing if reply is None else reply).encode())

    do_GET = do_POST = do_PATCH = do_DELETE = answer


def converse(sdk):
    assert namespace.inside()
    home, server = Path.home(), ThreadingHTTPServer(("127.0.0.1", 0), Api)
    server.seen = seen = {}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    (home / "token").write_text("none")
    # Like sshd, it joins the words after `--` and gives them to a shell.
    (home / "ssh").write_text(
        '#!/bin/bash\nwhile [[ $1 != -- ]]; do to=$1; shift; done; shift\necho "${to#*@}"; exec bash -c "$*"'
    )
    (home / "ssh").chmod(0o755)
    os.environ.update(
        PATH=f"{home}:{sdk}/bin:{os.environ['PATH']}",
        CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU=f"http://127.0.0.1:{server.server_port}/",
        CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE=f"http://127.0.0.1:{server.server_port}/compute/v1/",
        CLOUDSDK_AUTH_ACCESS_TOKEN_FILE=str(home / "token"),
        CLOUDSDK_CORE_PROJECT="default-project",
        CLOUDSDK_CORE_ACCOUNT="user@example.invalid",
        CLOUDSDK_CORE_CHECK_GCE_METADATA="false",
        CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK="true",
    )
    seen["project"] = gcloud(PROJECT)
    seen["before"] = described(SPOT.describe())
    gcloud(SPOT.create())
    gcloud(EVERYTHING.create())
    seen["after"] = described(SPOT.describe())
    seen["standing"] = gcloud(SPOT.describe(STANDING))
    seen["node"] = described(EVERYTHING.describe_node("pods-0"))
    seen["address"] = gcloud(EVERYTHING.describe_node("pods-0", ADDRESS))
    seen["ssh"] = gcloud(EVERYTHING.ssh(*EVERYTHING.hosts[18], REMOTE), b"standard input")
    gcloud(EVERYTHING.delete())
    print(json.dumps(seen))


@pytest.fixture(scope="module")
def seen():
    if not (SDK / "bin/gcloud").exists():
        assert shutil.which("micromamba"), "This test installs gcloud with micromamba."
        subprocess.run(
            [*shlex.split("micromamba create -qy -c conda-forge google-cloud-sdk -p"), SDK], check=True
        )
    done = namespace.run(
        [sys.executable, "-m", "tests.cluster.test_real_gcloud", str(SDK)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_spot_slice_is_requested_with_its_runtime_and_its_owner(seen):
    (spec,) = seen["pod"]["tpu"]["nodeSpec"]
    assert "spot" in seen["pod"]
    assert (spec["nodeId"], spec["parent"]) == ("pod", "projects/default-project/locations/us-east5-a")
    assert spec["node"]["acceleratorType"] == "v5litepod-16"
    assert spec["node"]["runtimeVersion"] == "v2-alpha-tpuv5-lite"
    assert spec["node"]["labels"] == {"meshrun": "run-a"}


def test_every_setting_reaches_the_request(seen):
    (spec,) = seen["pods"]["tpu"]["nodeSpec"]
    assert "spot" not in seen["pods"]
    assert spec["node"]["tags"] == ["training"]
    assert (spec["multisliceParams"], spec["parent"]) == (
        {"nodeCount": 2},
        "projects/my-project/locations/us-east5-a",
    )
    assert (spec["node"]["acceleratorType"], spec["node"]["runtimeVersion"]) == ("v5p-128", "image")
    assert seen["pods"]["reservationName"] == "projects/my-project/locations/us-east5-a/reservations/-"
    assert spec["node"]["networkConfig"] == {
        "network": "net",
        "subnetwork": "subnet",
        "enableExternalIps": False,
    }
    assert spec["node"]["serviceAccount"] == {"email": "robot@example.invalid"}


def test_answers_have_the_forms_that_the_launcher_reads(seen):
    assert seen["project"] == "default-project\n"
    assert seen["before"] == {}
    assert seen["after"]["state"] == {"state": "ACTIVE"}
    assert seen["standing"] == "ACTIVE\trun-a\n"
    assert seen["node"]["state"] == "READY"
    assert seen["address"] == "127.0.0.1\n"


def test_ssh_reaches_one_worker_with_the_command_and_standard_input_intact(seen):
    # Before that, gcloud has made a key.
    assert seen["ssh"].endswith("\n127.0.1.3\n100% $(id)\né\nstandard input")


def test_deleting_takes_the_nodes_too(seen):
    assert seen["deleted"].startswith("/v2/projects/my-project/locations/us-east5-a/queuedResources/pods?")
    assert "force=True" in seen["deleted"]


if __name__ == "__main__":
    converse(sys.argv[1])
