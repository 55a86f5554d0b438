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

from meshrun.launch.tpu.gcloud import ADDRESS, NODES, PROJECT, STANDING, Pod, described, gcloud
from meshrun.launch.tpu.settings import TpuSettings
from tests.gcs import namespace
from tests.launch.stand_in_gcloud import as_served, node_of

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
SHAPED = Pod(TpuSettings(name="shaped", zone="us-east5-a", on="v4:192", topology="4x4x12"), "run-d")
FLEXIBLE = Pod(
    TpuSettings(
        name="flex",
        zone="us-east5-a",
        on="v5p:4",
        topology="2x2x1",
        iap=True,
        create_flag=("--provisioning-model=flex-start", "--max-run-duration=1h", "--autocheckpoint-enabled"),
    ),
    "run-c",
)
REMOTE = "bash -c 'echo  \"$0\"; cat' '100% $(id)\né'"
DONE = {"name": "projects/my-project/locations/us-east5-a/operations/1", "done": True}


class Api(BaseHTTPRequestHandler):
    def reply(self, body):
        """None if there is no such thing."""
        seen, resources, path = self.server.seen, self.server.resources, self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        if self.command == "POST" and name == "queuedResources":
            name = self.path.partition("queuedResourceId=")[2].partition("&")[0]
            seen[name], resources[name] = body, as_served(body, name) | {"state": {"state": "ACTIVE"}}
        if self.command == "DELETE":
            seen["deleted"] = self.path
            del resources[name]
        if name.endswith(":getGuestAttributes"):
            items = [{"namespace": "deviceInfo", "key": "hostname", "value": "host-w-0"}]
            return {"guestAttributes": [{"queryValue": {"items": items}}]}
        if self.command != "GET":
            self.server.operation = DONE | {"response": {"name": path.split("/", 2)[2]}}
        if self.command != "GET" or "/operations/" in path:
            return self.server.operation
        if "/queuedResources/" in path:
            return resources.get(name)
        if "/nodes/" in path:
            specs = {spec["nodeId"]: spec for each in resources.values() for spec in each["tpu"]["nodeSpec"]}
            slice_number = int(name == "pods-1")
            return specs.get(name) and node_of(specs[name], lambda n: f"127.0.{slice_number}.{n + 1}")
        return {"name": name}  # Compute Engine's project.

    def answer(self):
        reply = self.reply(json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null"))
        self.send_response(404 if reply is None else 200)
        self.end_headers()
        missing = {"error": {"code": 404, "status": "NOT_FOUND", "message": "Resource was not found"}}
        self.wfile.write(json.dumps(missing if reply is None else reply).encode())

    do_GET = do_POST = do_PATCH = do_DELETE = answer


def set_up(sdk):
    assert namespace.inside()
    home, server = Path.home(), ThreadingHTTPServer(("127.0.0.1", 0), Api)
    server.seen = seen = {}
    server.resources = {}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    (home / "token").write_text("none")
    # Like sshd, it joins the words after `--` and gives them to a shell.
    (home / "ssh").write_text(
        '#!/bin/bash\necho "$*" >~/options\n'
        'while [[ $1 != -- ]]; do to=$1; shift; done; shift\necho "${to#*@}"; exec bash -c "$*"'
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
    return seen


def converse(seen):
    seen["project"] = gcloud(PROJECT)
    gcloud(SHAPED.create())
    seen["before"] = described(SPOT.describe())
    gcloud(SPOT.create())
    gcloud(EVERYTHING.create())
    seen["after"] = described(SPOT.describe())
    seen["standing"] = gcloud(SPOT.describe(STANDING))
    seen["node"] = described(EVERYTHING.describe_node("pods-0"))
    seen["address"] = gcloud(EVERYTHING.describe_node("pods-0", ADDRESS))
    seen["ssh"] = gcloud(EVERYTHING.ssh(*EVERYTHING.hosts[18], REMOTE), b"standard input")
    seen["options"] = (Path.home() / "options").read_text()
    seen["found"] = EVERYTHING.as_found(described(EVERYTHING.describe())).found_nodes
    seen["nodes"] = gcloud(EVERYTHING.describe(NODES))
    gcloud(EVERYTHING.delete())
    seen["left"] = described(EVERYTHING.describe())


def converse_in_alpha(seen):
    gcloud(FLEXIBLE.create())
    FLEXIBLE.check_usable(described(FLEXIBLE.describe()))
    gcloud(FLEXIBLE.ssh("flex", 0, "true"))
    seen["options"] = (Path.home() / "options").read_text()


def in_namespace(sdk, conversation):
    command = [sys.executable, "-m", "tests.cluster.test_real_gcloud", str(sdk), conversation.__name__]
    done = namespace.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def seen():
    if not (SDK / "bin/gcloud").exists():
        assert shutil.which("micromamba"), "This test installs gcloud with micromamba."
        subprocess.run(
            [*shlex.split("micromamba create -qy -c conda-forge google-cloud-sdk -p"), SDK], check=True
        )
    return in_namespace(SDK, converse)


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


def test_a_topology_takes_the_place_of_the_accelerator_type(seen):
    (spec,) = seen["shaped"]["tpu"]["nodeSpec"]
    assert spec["node"]["acceleratorConfig"] == {"type": "V4", "topology": "4x4x12"}
    assert "acceleratorType" not in spec["node"]


def test_the_alpha_track_takes_further_flags_and_tunnels():
    sdk = Path(shutil.which("gcloud") or "/bin/gcloud").resolve().parents[1]
    if not (sdk / "lib/surface/alpha").exists():
        pytest.skip("needs a gcloud on the PATH with the alpha component, which conda-forge's lacks")
    seen = in_namespace(sdk, converse_in_alpha)
    (spec,) = seen["flex"]["tpu"]["nodeSpec"]
    assert spec["node"]["acceleratorConfig"] == {"type": "V5P", "topology": "2x2x1"}
    assert (seen["flex"]["provisioningModel"], spec["node"]["autocheckpointEnabled"]) == ("FLEX_START", True)
    assert "start-iap-tunnel" in seen["options"]


def test_answers_have_the_forms_that_the_launcher_reads(seen):
    assert seen["project"] == "default-project\n"
    assert seen["before"] == {}
    assert seen["after"]["state"] == {"state": "ACTIVE"}
    assert seen["standing"] == "ACTIVE\trun-a\n"
    assert seen["node"]["state"] == "READY"
    assert seen["address"] == "127.0.0.1\n"
    assert (seen["found"], seen["nodes"]) == (["pods-0", "pods-1"], "pods-0;pods-1\n")


def test_ssh_reaches_one_worker_with_the_command_and_standard_input_intact(seen):
    # Before that, gcloud has made a key.
    assert seen["ssh"].endswith("\n127.0.1.3\n100% $(id)\né\nstandard input")
    assert {"-oConnectTimeout=15", "-oServerAliveInterval=10"} <= set(seen["options"].split())


def test_deleting_takes_the_nodes_too(seen):
    assert seen["deleted"].startswith("/v2/projects/my-project/locations/us-east5-a/queuedResources/pods?")
    assert "force=True" in seen["deleted"]
    assert seen["left"] == {}


if __name__ == "__main__":
    heard = set_up(sys.argv[1])
    globals()[sys.argv[2]](heard)
    print(json.dumps(heard))
