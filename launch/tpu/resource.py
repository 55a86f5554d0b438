"""What Google's descriptions of a queued resource and of its nodes mean."""

import math
import re
from typing import Any

from ...common.errors import InputError
from ...planner.chips import ACCELERATOR_TYPES

LABEL = "meshrun"
_RESOURCE_EXHAUSTED = 8  # Of google.rpc.Code.
_ON_ITS_WAY_BACK = ("REPAIRING", "RESTARTING", "REIMAGING", "STARTING", "UNHIDING")

type Resource = dict[str, Any]


def state_of(resource: Resource) -> str:
    return resource.get("state", {}).get("state", "deleted")


def owner_of(resource: Resource) -> str | None:
    return resource["tpu"]["nodeSpec"][0]["node"].get("labels", {}).get(LABEL)


def nodes_of(resource: Resource) -> dict[str, str | None]:
    """Each slice's node, and its accelerator type. Google lists them, where a request only counts them."""
    nodes = {}
    for spec in resource["tpu"]["nodeSpec"]:
        several = spec.get("multisliceParams", {})
        prefix = several.get("nodeIdPrefix") or resource["name"].rpartition("/")[2]
        counted = [f"{prefix}-{index}" for index in range(several.get("nodeCount", 0))]
        for name in [spec["nodeId"]] if spec.get("nodeId") else counted or [prefix]:
            if not re.fullmatch(r"\w[\w.~+%-]*", name, re.ASCII):
                raise InputError(f"gcloud would not take {name!r} for a node's name. Choose another --name.")
            nodes[name] = _accelerator_type(spec["node"])
    return {name: nodes[name] for name in sorted(nodes, key=lambda name: (len(name), name))}


def failure_of(resource: Resource) -> tuple[str, bool]:
    """Why a request has failed, and whether that was for want of capacity."""
    error = resource["state"].get("failedData", {}).get("error", {})
    return error.get("message", ""), error.get("code") == _RESOURCE_EXHAUSTED


def is_under_repair(node: Resource) -> bool:
    return node.get("state") in _ON_ITS_WAY_BACK or node.get("health") == "UNHEALTHY_MAINTENANCE"


def _accelerator_type(node: Resource) -> str | None:
    if "acceleratorType" in node:
        return node["acceleratorType"].rpartition("/")[2]
    if not (config := node.get("acceleratorConfig")):
        return None
    name = config["type"].lower().replace("_", "")
    cores = dict(ACCELERATOR_TYPES.values()).get(name, 2)
    return f"{name}-{cores * math.prod(map(int, config['topology'].split('x')))}"
