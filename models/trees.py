"""Weights as nested dictionaries, and the paths into them."""

from collections.abc import Callable
from typing import Any

import jax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, PyTree

type Params = PyTree[Array]
type TreePath = tuple[Any, ...]


def flat(tree: PyTree) -> dict[TreePath, Any]:
    return flatten_dict(tree)


def select(tree: PyTree, wanted: Callable[[TreePath], bool]) -> PyTree:
    return unflatten_dict({path: leaf for path, leaf in flatten_dict(tree).items() if wanted(path)})


def overlaid(below: PyTree, above: PyTree) -> PyTree:
    return unflatten_dict(flatten_dict(below) | flatten_dict(above))


def dotted(path: TreePath) -> str:
    return ".".join(map(str, path))


def path_names(path: Any) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def by_name(tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
