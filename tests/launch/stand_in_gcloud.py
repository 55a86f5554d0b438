"""A `gcloud` that keeps queued resources in a folder and runs their workers as local processes.

    FOLDER/NAME.json    a queued resource, as the API describes it
    FOLDER/calls        every command line so far
    FOLDER/full         while it exists, new resources wait for capacity
    FOLDER/refuse-VERB  while it exists, that verb fails with the file's text

It starts hundreds of times in a test, so it imports little.
"""

import json
import os
import sys

FOLDER = os.environ.get("STAND_IN_CLOUD", "")
# What a TPU host would have of its own. As with ssh, nothing else crosses over.
_INHERITED = ("PATH", "STAND_IN_CLOUD", "MESHRUN_PYTHON", "NO_GCE_CHECK", "AWS_EC2_METADATA_DISABLED")


def load(name):
    try:
        with open(f"{FOLDER}/{name}.json") as file:
            return json.load(file)
    except FileNotFoundError:
        sys.exit(f"ERROR: (gcloud.compute.tpus) NOT_FOUND: Resource '{name}' was not found")


def store(name, resource):
    with open(draft := f"{FOLDER}/draft-{os.getpid()}", "w") as file:
        json.dump(resource, file)
    os.replace(draft, f"{FOLDER}/{name}.json")


def create(name, flags):
    if os.path.exists(f"{FOLDER}/{name}.json"):
        sys.exit(f"ERROR: (gcloud.compute.tpus) ALREADY_EXISTS: Resource '{name}' already exists")
    node = {"acceleratorType": flags["accelerator-type"], "runtimeVersion": flags["runtime-version"]}
    if "labels" in flags:
        node["labels"] = dict([flags["labels"].split("=")])
    spec = {"node": node}
    if "node-count" in flags:
        spec["multisliceParams"] = {"nodeCount": int(flags["node-count"])}
    else:
        spec["nodeId"] = flags["node-id"]
    state = {"state": "WAITING_FOR_RESOURCES"}
    store(name, {"name": name, "disks": os.urandom(4).hex(), "state": state, "tpu": {"nodeSpec": [spec]}})


def resource_now(name):
    resource = load(name)
    if resource["state"]["state"] == "WAITING_FOR_RESOURCES" and not os.path.exists(f"{FOLDER}/full"):
        resource["state"] = {"state": "ACTIVE"}
    return resource


def node_now(node):
    for name in [entry.removesuffix(".json") for entry in os.listdir(FOLDER) if entry.endswith(".json")]:
        resource = resource_now(name)
        (spec,) = resource["tpu"]["nodeSpec"]
        count = spec.get("multisliceParams", {}).get("nodeCount", 0)
        if resource["state"]["state"] == "ACTIVE" and node in [
            spec.get("nodeId"),
            *(f"{name}-{i}" for i in range(count)),
        ]:
            hosts = {"v5litepod-4": 1, "v5litepod-16": 4, "v5p-8": 1, "v5p-16": 2}[
                spec["node"]["acceleratorType"]
            ]
            return resource, {"state": "READY", "networkEndpoints": [{"ipAddress": "127.0.0.1"}] * hosts}
    sys.exit(f"ERROR: (gcloud.compute.tpus) NOT_FOUND: Resource '{node}' was not found")


def ssh(node, flags):
    resource, found = node_now(node)
    assert int(flags["worker"]) < len(found["networkEndpoints"])
    os.makedirs(home := f"{FOLDER}/hosts/{resource['disks']}/{node}-{flags['worker']}", exist_ok=True)
    os.chdir(home)
    environment = {key: os.environ[key] for key in _INHERITED if key in os.environ}
    os.execve(
        "/bin/bash", ["bash", "-c", flags["command"]], environment | {"HOME": home, "STAND_IN_HOST": home}
    )


def power_off(hosts):
    """Kills what runs on the hosts under a folder. Agents detach themselves, but keep their environment."""
    mark, found = f"STAND_IN_HOST={hosts}".encode(), True
    while found:
        found = False
        for pid in {int(entry) for entry in os.listdir("/proc") if entry.isdecimal()} - {os.getpid()}:
            try:
                with open(f"/proc/{pid}/environ", "rb") as file:
                    if mark in file.read():
                        os.kill(pid, 9)
                        found = True
            except OSError:
                pass


def show(tree, form):
    if form == "json":
        return print(json.dumps(tree))
    values = []
    for path in form.removeprefix("value(").removesuffix(")").split(","):
        value = tree
        for key in path.replace("[", ".").replace("]", "").split("."):
            value = value[int(key)] if key.isdecimal() else (value or {}).get(key, "")
        values.append(str(value))
    print("\t".join(values))


def main(arguments):
    with open(f"{FOLDER}/calls", "a") as calls:
        calls.write(json.dumps(arguments) + "\n")
    words = [word for word in arguments if not word.startswith("--")]
    flags = dict(word[2:].partition("=")[::2] for word in arguments if word.startswith("--"))
    if len(words) > 3 and os.path.exists(refusal := f"{FOLDER}/refuse-{words[3]}"):
        with open(refusal) as file:
            sys.exit(file.read())
    match words:
        case ["config", "get", "project"]:
            print("default-project")
        case ["compute", "tpus", "queued-resources", "create", name]:
            create(name, flags)
        case ["compute", "tpus", "queued-resources", "describe", name]:
            show(resource_now(name), flags["format"])
        case ["compute", "tpus", "queued-resources", "delete", name]:
            resource = resource_now(name)
            assert "force" in flags or resource["state"]["state"] != "ACTIVE"
            os.remove(f"{FOLDER}/{name}.json")
            power_off(f"{FOLDER}/hosts/{resource['disks']}")
        case ["compute", "tpus", "tpu-vm", "describe", node]:
            show(node_now(node)[1], flags["format"])
        case ["compute", "tpus", "tpu-vm", "ssh", node]:
            ssh(node, flags)
        case ["preempt", name]:
            resource = load(name)
            store(name, resource | {"state": {"state": "SUSPENDED", "stateInitiator": "SERVICE"}})
            power_off(f"{FOLDER}/hosts/{resource['disks']}")
        case _:
            sys.exit(f"ERROR: (gcloud) Invalid choice: {words}")


if __name__ == "__main__":
    main(sys.argv[1:])
