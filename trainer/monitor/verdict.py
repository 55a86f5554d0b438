"""What bounds a step."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ...models.sharded import ShardedModel
from ...runtime.annotations import DATA
from .advice import for_communication, for_compute, for_input, for_memory
from .operations import Operation
from .timeline import IDLE

_LISTED = 10


def judge(
    spent: Mapping[str, float], operations: Mapping[str, Operation], model: ShardedModel
) -> dict[str, Any]:
    total = sum(spent.values())
    waiting = (spent.get(DATA, 0) + spent.get(IDLE, 0)) / total
    shares = {"compute": 0.0, "memory": 0.0, "communication": 0.0, "input": waiting}
    alike, scopes, moving = defaultdict(float), defaultdict(float), defaultdict(float)
    for name in spent.keys() & operations.keys():
        operation, share = operations[name], spent[name] / total
        shares[operation.kind] += share
        alike[operation] += share
        scopes[operation.scope] += share
        if operation.kind == "memory":
            moving[operation.scope] += share

    match bound := next(iter(_largest_first(shares))):
        case "input":
            advice = for_input(model, reading=spent.get(DATA, 0) > spent.get(IDLE, 0))
        case "communication":
            advice = for_communication(model)
        case "memory":
            advice = for_memory(model, scope=next(iter(_largest_first(moving))))
        case _:
            advice = for_compute(model)
    costliest = list(_largest_first(alike).items())[:_LISTED]
    return {
        "seconds": round(total, 6),
        "bound": bound,
        "advice": advice,
        "shares": _largest_first(shares),
        "scopes": _largest_first(scopes),
        "operations": [operation._asdict() | {"share": share} for operation, share in costliest],
    }


def _largest_first[T](shares: Mapping[T, float]) -> dict[T, float]:
    return {key: round(shares[key], 4) for key in sorted(shares, key=lambda key: -shares[key])}
