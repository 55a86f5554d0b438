"""A `gcloud` that keeps queued resources in a folder and runs their workers as local processes.

    FOLDER/NAME.json    a queued resource, as the API describes it
    FOLDER/calls        every command line so far
    FOLDER/full         while it exists, new resources wait for capacity
    FOLDER/fail         while it exists, new resources fail with the error that it holds
    FOLDER/maintenance  while it exists, nodes say that they are under maintenance
    FOLDER/refuse-VERB  while it exists, that verb fails with the file's text

It starts hundreds of times in a test, so it imports little.
"""

import json
import os
import sys

FOLDER = os.environ.get("STAND_IN_CLOUD", "")
# What a TPU host would have of its own. As with ssh, nothing else crosses over.
_INHERITED = ("PATH", "STAND_IN_CLOUD", "MESHRUN_PYTHON", "NO_GCE_CHECK", "AWS_EC2_METADATA_DISABLED")
_HOSTS = {"v5litepod-4": 1, "v5litepod-16": 4, "v5p-8": 1, "v5p-16": 2, "v5p-128": 16, "2x2x1": 1}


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


def as_served(request, name):
    """A request as the service describes it afterwards: with its full name, and a spec for each slice."""
    (spec,) = request["tpu"]["nodeSpec"]
    several, full_name = spec.get("multisliceParams", {}), f"{spec['parent']}/queuedResources/{name}"
    names = [f"{several.get('nodeIdPrefix', name)}-{index}" for index in range(several.get("nodeCount", 0))]
    node = spec["node"] | {"queuedResource": full_name}
    specs = [{"parent": spec["parent"], "nodeId": each, "node": node} for each in names or [spec["nodeId"]]]
    return request | {
        "name": full_name,
        "state": {"state": "WAITING_FOR_RESOURCES"},
        "tpu": {"nodeSpec": specs},
    }


def node_of(spec, address):
    """`address` gives a worker's."""
    hosts = _HOSTS[spec["node"].get("acceleratorType") or spec["node"]["acceleratorConfig"]["topology"]]
    return spec["node"] | {
        "name": f"{spec['parent']}/nodes/{spec['nodeId']}",
        "id": "1",
        "apiVersion": "V2",
        "state": "READY",
        "health": "HEALTHY",
        "networkEndpoints": [{"ipAddress": address(worker)} for worker in range(hosts)],
    }


def create(name, flags):
    if os.path.exists(f"{FOLDER}/{name}.json"):
        sys.exit(f"ERROR: (gcloud.compute.tpus) ALREADY_EXISTS: Resource '{name}' already exists")
    node = {"runtimeVersion": flags["runtime-version"]}
    if "topology" in flags:
        node["acceleratorConfig"] = {"type": flags["type"].upper(), "topology": flags["topology"]}
    else:
        node["acceleratorType"] = flags["accelerator-type"]
    if "labels" in flags:
        node["labels"] = dict([flags["labels"].split("=")])
    spec = {"parent": f"projects/{flags.get('project')}/locations/{flags.get('zone')}", "node": node}
    if "node-count" in flags:
        prefix = flags.get("node-prefix", name)
        spec["multisliceParams"] = {"nodeCount": int(flags["node-count"]), "nodeIdPrefix": prefix}
    else:
        spec["nodeId"] = flags["node-id"]
    resource = as_served({"tpu": {"nodeSpec": [spec]}}, name) | {"disks": os.urandom(4).hex()}
    if os.path.exists(failure := f"{FOLDER}/fail"):
        with open(failure) as file:
            resource["state"] = {"state": "FAILED", "failedData": {"error": json.load(file)}}
    store(name, resource)


def resource_now(name):
    resource = load(name)
    if resource["state"]["state"] == "WAITING_FOR_RESOURCES" and not os.path.exists(f"{FOLDER}/full"):
        resource["state"] = {"state": "ACTIVE"}
    return resource


def node_now(node):
    for name in [entry.removesuffix(".json") for entry in os.listdir(FOLDER) if entry.endswith(".json")]:
        resource = resource_now(name)
        for spec in resource["tpu"]["nodeSpec"]:
            if resource["state"]["state"] == "ACTIVE" and spec["nodeId"] == node:
                found = node_of(spec, lambda _: "127.0.0.1")
                if os.path.exists(f"{FOLDER}/maintenance"):
                    found["health"] = "UNHEALTHY_MAINTENANCE"
                return resource, found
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


def pick(tree, keys):
    if not keys:
        return str(tree)
    key, *rest = keys
    if not key:
        return ";".join(pick(each, rest) for each in tree)
    return pick(tree[int(key)] if key.isdecimal() else (tree or {}).get(key, ""), rest)


def show(tree, form):
    if form == "json":
        return print(json.dumps(tree))
    paths = form.removeprefix("value(").removesuffix(")").replace("[", ".").replace("]", "").split(",")
    print("\t".join(pick(tree, path.split(".")) for path in paths))


def main(arguments):
    with open(f"{FOLDER}/calls", "a") as calls:
        calls.write(json.dumps(arguments) + "\n")
    words = [word for word in arguments if not word.startswith("--") and word != "alpha"]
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
        case ["grant", name]:
            store(name, load(name) | {"state": {"state": "ACTIVE"}})
        case ["preempt", name]:
            resource = load(name)
            store(name, resource | {"state": {"state": "SUSPENDED", "stateInitiator": "SERVICE"}})
            power_off(f"{FOLDER}/hosts/{resource['disks']}")
        case _:
            sys.exit(f"ERROR: (gcloud) Invalid choice: {words}")


if __name__ == "__main__":
    main(sys.argv[1:])
