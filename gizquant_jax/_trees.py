"""Naming the leaves of a pytree, with each packed weight as one leaf."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from gizquant_jax._formats.quantized import Quantized
from gizquant_jax.errors import GizquantError

KeyPath = list[str | int]
"""The dict keys, attribute names and list indices that lead to a leaf."""


def is_packed(leaf: object) -> TypeGuard[Quantized]:
    return isinstance(leaf, Quantized)


def is_tensor(leaf: object) -> bool:
    return isinstance(leaf, Quantized | jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_matrix(leaf: Any) -> bool:
    """Whether a leaf is a dense floating-point tensor of two or more axes, fit to be packed."""
    dense = is_tensor(leaf) and not is_packed(leaf)
    return dense and leaf.ndim > 1 and leaf.size > 0 and jnp.issubdtype(leaf.dtype, jnp.floating)


def _plain_key(key: object) -> str | int:
    """One of JAX's key objects as an index or a name."""
    index = getattr(key, "key", getattr(key, "idx", None))
    return index if type(index) is int else jax.tree_util.keystr((key,), simple=True)


def name_of(path: Sequence[object]) -> str:
    """A path as checkpoints spell it: `layers.0.weight`."""
    return ".".join(str(_plain_key(key)) for key in path)


def flatten(tree: Any) -> tuple[dict[str, Any], PyTreeDef]:
    """The leaves by name, and the structure that takes them back."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=is_packed)
    leaves: dict[str, Any] = {}
    for path, leaf in pairs:
        if (name := name_of(path)) in leaves:
            raise GizquantError(f"two leaves are both named {name!r}; rename a key of one")
        leaves[name] = leaf
    return leaves, structure


def with_leaves(tree: Any, replacements: Mapping[str, Any]) -> Any:
    """The tree with some leaves replaced. Branches without any are shared with it, not copied."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree, is_leaf=is_packed)]
    changed = [path for path in paths if name_of(path) in replacements]
    on_the_way = {name_of(path[:depth]) for path in changed for depth in range(len(path))}
    return jax.tree.map_with_path(
        lambda path, branch: replacements.get(name_of(path), branch),
        tree,
        is_leaf=lambda path, _: name_of(path) not in on_the_way,
        is_leaf_takes_path=True,
    )


def key_paths(tree: Any) -> dict[str, KeyPath]:
    """The keys behind each name."""
    pairs = jax.tree.leaves_with_path(tree, is_leaf=is_packed)
    return {name_of(path): [_plain_key(key) for key in path] for path, _ in pairs}


def partition(
    leaves: Sequence[Any], is_dynamic: Callable[[Any], bool]
) -> tuple[list[Any], Callable[[Sequence[Any]], list[Any]]]:
    """The dynamic leaves, with None for the others, and a function that fills those in again."""
    static = {index: leaf for index, leaf in enumerate(leaves) if not is_dynamic(leaf)}

    def merge(dynamic: Sequence[Any]) -> list[Any]:
        return [static.get(index, leaf) for index, leaf in enumerate(dynamic)]

    return [None if index in static else leaf for index, leaf in enumerate(leaves)], merge


def nest(leaves: Mapping[str, Any], paths: Mapping[str, KeyPath]) -> Any:
    """Dicts and lists that hold the leaves. A name without a path is split at its dots."""
    holder: dict[str | int, Any] = {}  # Its one entry is the tree, which may be a bare leaf.
    for name, leaf in leaves.items():
        path: KeyPath = ["tree", *paths.get(name, [*name.split(".")])]
        node: Any = holder
        for key in path[:-1]:
            node = node.setdefault(key, {}) if isinstance(node, dict) else None
        if not isinstance(node, dict) or path[-1] in node:
            raise GizquantError(f"{name!r} is both a tensor and a branch; load without `nested`")
        node[path[-1]] = leaf
    return _with_lists(holder.get("tree", {}))


def _with_lists(node: Any) -> Any:
    """The tree, with a list for each dict whose keys count from 0."""
    if not isinstance(node, dict):
        return node
    if node and set(node) == set(range(len(node))):
        return [_with_lists(node[index]) for index in range(len(node))]
    return {key: _with_lists(child) for key, child in node.items()}


@jax.jit(donate_argnums=0)
def _add(total: Any, term: Any) -> Any:
    return jax.tree.map(jnp.add, total, term)


def sum_over(trees: Iterable[Any]) -> Any:
    """The sum of some pytrees. Each is waited for, so that only one at a time takes memory."""
    return functools.reduce(lambda total, term: jax.block_until_ready(_add(total, term)), trees)
