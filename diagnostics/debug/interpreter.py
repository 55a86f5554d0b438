"""Runs a jaxpr an operation at a time, and keeps for each value that is not finite where that began.

JAX's own `debug_nans` stops at the first NaN, though many are harmless: a mask's infinity, or the branch of a
`where` that is not taken. Here an origin lives only as long as its value, so what reaches the results did harm.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params
from jaxtyping import Array, Int, PyTree

from ...models.layers.block import Hidden
from ...models.layers.stack import watching_layers

_LIBRARIES = {"jax", "jaxlib", "flax", "optax", "qwix", "numpy", "jaxtyping", *sys.stdlib_module_names}
_BOUNDARY = "layer_boundary"
_OUTSIDE = -1


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    own: bool
    """Whether it is the user's code, not meshrun's."""


@dataclass(eq=False)
class Origin:
    operation: str
    value: str
    frames: list[Frame]
    """Innermost first, without libraries' own."""
    layer: int | None
    born: int
    mask: "Origin | None" = None
    """The intended infinity that went into the operation."""
    intended: bool = False
    """A constant -inf, as long as nothing else comes of it."""
    met_backward: float = math.inf
    """A derivative's factors may be made in the forward pass, but do harm in the order of the backward pass."""


class Value(NamedTuple):
    array: Any
    origin: Origin | None = None
    by_turn: Sequence[Origin | None] = ()
    """Of what a scan has stacked."""


def trace_origins(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree[Value]:
    """The function's results. An argument that is not finite is blamed on the first operation that passes it on."""
    with watching_layers(_watch):
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
    values = _Interpreter().run(jaxpr, [*map(Value, jax.tree.leaves(arguments))], ())
    return jax.tree.unflatten(jax.tree.structure(results), values)


class _Interpreter:
    def __init__(self) -> None:
        self._layer: int | None = None
        self._clock = itertools.count()

    def run(self, jaxpr: Any, inputs: Sequence[Value], callers: tuple[JaxprEqn, ...]) -> list[Value]:
        inner = getattr(jaxpr, "jaxpr", jaxpr)
        constants = map(Value, getattr(jaxpr, "consts", ()))
        values = dict(zip([*inner.constvars, *inner.invars], [*constants, *inputs], strict=True))
        last_use = {id(var): eqn for eqn in inner.eqns for var in eqn.invars} | dict.fromkeys(
            map(id, inner.outvars)
        )

        def read(var: Any) -> Value:
            return Value(var.val) if isinstance(var, Literal) else values[var]

        for eqn in inner.eqns:
            values.update(
                zip(eqn.outvars, self._step(eqn, [*map(read, eqn.invars)], (eqn, *callers)), strict=True)
            )
            for var in eqn.invars:
                if last_use[id(var)] is eqn and not isinstance(var, Literal):
                    values.pop(var, None)
        return [*map(read, inner.outvars)]

    def _step(self, eqn: JaxprEqn, inputs: list[Value], stack: tuple[JaxprEqn, ...]) -> list[Value]:
        params = eqn.params
        match eqn.primitive.name:
            case "scan":
                return self._scan(eqn, inputs, stack)
            case "cond":
                return self.run(params["branches"][int(inputs[0].array)], inputs[1:], stack)
            case "while":
                split, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
                carry = inputs[start:]
                while self.run(params["cond_jaxpr"], inputs[:split] + carry, stack)[0].array:
                    carry = self.run(params["body_jaxpr"], inputs[split:start] + carry, stack)
                return carry
            case "optimization_barrier" | "sharding_constraint" | "name":
                if str(eqn.source_info.name_stack).rstrip(")").endswith(_BOUNDARY):
                    layer = int(np.ravel(inputs[1].array)[0])
                    self._layer = None if layer == _OUTSIDE else layer
                return inputs
        if (called := _called(eqn)) is not None:
            return self.run(called, inputs, stack)
        bind = getattr(eqn.primitive, "get_bind_params", dict)(params)
        with eqn.ctx.manager:
            results = eqn.primitive.bind(
                *(each.array for each in inputs), **bind[-1] if type(bind) is tuple else bind
            )
        results = results if eqn.primitive.multiple_results else [results]
        return [Value(x, self._origin(x, inputs, stack)) for x in results]

    def _scan(self, eqn: JaxprEqn, inputs: list[Value], stack: tuple[JaxprEqn, ...]) -> list[Value]:
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        # By their shapes, as versions of JAX state these counts in different ways.
        whole, carried = (
            sum(var.aval.shape == aval.shape for var, aval in zip(outer, inner, strict=True))  # pyright: ignore[reportAttributeAccessIssue]
            for outer, inner in ((eqn.invars, body.in_avals), (eqn.outvars, body.out_avals))
        )
        constants, carry, turns = inputs[: whole - carried], inputs[whole - carried : whole], {}
        for turn in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            slices = [
                Value(x.array[turn], x.by_turn[turn] if x.by_turn else x.origin) for x in inputs[whole:]
            ]
            results = self.run(body, constants + carry + slices, stack)
            carry, turns[turn] = results[:carried], results[carried:]

        def stacked(n: int, aval: Any) -> Value:
            each = [turns[turn][n] for turn in range(length)]
            origins = [x.origin for x in each]
            array = jnp.stack([x.array for x in each]) if each else jnp.zeros((0, *aval.shape), aval.dtype)
            return Value(array, min(filter(None, origins), key=_precedence, default=None), origins)

        return carry + [stacked(n, aval) for n, aval in enumerate(body.out_avals[carried:])]

    def _origin(self, result: Any, inputs: list[Value], stack: tuple[JaxprEqn, ...]) -> Origin | None:
        if not (kinds := _kinds(result)):
            return None
        now, nan = next(self._clock), "nan" in kinds
        operation = _operation(stack[0])
        seen = [(x.origin, _kinds(x.array)) for x in _chosen(operation, inputs)]
        suspects = [(origin, found) for origin, found in seen if origin and found]
        if any("transpose(" in str(each.source_info.name_stack) for each in stack):
            for origin, _ in suspects:
                origin.met_backward = min(origin.met_backward, now)
        # A NaN comes of a NaN or an infinity, but an infinity only of an infinity.
        nans = [origin for origin, found in suspects if nan and "nan" in found]
        infinities = [origin for origin, found in suspects if found != {"nan"} and not origin.intended]
        if causes := nans or infinities:
            return min(causes, key=_precedence)
        mask = next((origin for origin, _ in suspects if origin.intended), None)
        if mask and kinds == {"-inf"}:
            return mask
        constant = any(not origin and "-inf" in found for origin, found in seen)
        return Origin(
            operation,
            "nan" if nan else max(kinds),
            [frame for eqn in stack for frame in _frames(eqn)],
            self._layer,
            now,
            mask,
            intended=constant and kinds == {"-inf"},
        )


def _precedence(origin: Origin) -> tuple[bool, float, int]:
    return origin.intended, origin.met_backward, origin.born


def _kinds(x: Any) -> set[str]:
    """Of the elements that are not finite."""
    if not isinstance(x, float) and not jnp.issubdtype(getattr(x, "dtype", int), jnp.floating):
        return set()
    numpy: Any = np if jax.default_backend() == "cpu" else jnp  # JAX would compile these for every shape.
    if numpy.isfinite(x := numpy.asarray(x[...] if isinstance(x, jax.Ref) else x)).all():
        return set()
    tests = {"nan": numpy.isnan(x), "inf": x == math.inf, "-inf": x == -math.inf}
    return {kind for kind, found in tests.items() if found.any()}


def _operation(eqn: JaxprEqn) -> str:
    return (eqn.params["name"] if eqn.primitive.name == "jit" else eqn.primitive.name).strip("_")


def _chosen(operation: str, inputs: list[Value]) -> list[Value]:
    """Without the elements that a `where` leaves behind."""
    which = inputs[0].array if len(inputs) == 3 else None
    if operation not in ("where", "select_n") or not jnp.issubdtype(getattr(which, "dtype", int), bool):
        return inputs
    cases = zip(inputs[1:], (operation == "where", operation != "where"), strict=True)
    return [x._replace(array=jnp.where(which == taken, x.array, 0)) for x, taken in cases]


def _called(eqn: JaxprEqn) -> Any:
    """The body of a `jit`, a `checkpoint` or a custom derivative. JAX's own functions count as one operation."""
    bodies = [*jaxprs_in_params(eqn.params)]
    if len(bodies) != 1 or eqn.primitive.name == "shard_map":
        return None
    if eqn.primitive.name == "jit" and _package_of(bodies[0].debug_info.func_filename or "") == "jax":
        return None
    closed = next(
        (each for each in eqn.params.values() if getattr(each, "jaxpr", None) is bodies[0]), bodies[0]
    )
    inner, outer = (
        [getattr(var.aval, "shape", None) for var in (*x.invars, *x.outvars)] for x in (bodies[0], eqn)
    )
    return closed if inner == outer else None


def _frames(eqn: JaxprEqn) -> Iterator[Frame]:
    for frame in eqn.source_info.traceback.frames if eqn.source_info.traceback else ():
        if frame.file_name == __file__:
            return
        if (package := _package_of(frame.file_name)) and package not in _LIBRARIES:
            yield Frame(frame.file_name, frame.line_num, frame.function_name, package != "meshrun")


@functools.cache
def _package_of(file: str) -> str | None:
    modules = (name for name, module in [*sys.modules.items()] if vars(module or sys).get("__file__") == file)
    return next((name.partition(".")[0] for name in modules), None)


def _watch(x: Hidden, layer: Int[Array, ""], leaving: bool) -> Hidden:
    outside = jnp.full_like(layer, _OUTSIDE)
    return _crossing(x, layer, outside) if leaving else _crossing(x, outside, layer)


@jax.custom_vjp
def _crossing(x: Hidden, _before: Int[Array, ""], after: Int[Array, ""]) -> Hidden:
    """Leaves an operation in the jaxpr that says which layer comes next, in either pass."""
    return _entering(x, after)


def _entering(x: Hidden, layer: Int[Array, ""]) -> Hidden:
    with jax.named_scope(_BOUNDARY):
        return jax.lax.optimization_barrier((x, layer))[0]


_crossing.defvjp(
    lambda x, before, after: (_entering(x, after), before),
    lambda before, d_x: (_entering(d_x, before), None, None),
)
