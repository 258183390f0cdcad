"""Naming the leaves of a pytree, with each packed weight as one leaf."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import NoneType
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from gizquant_jax._formats.quantized import Quantized
from gizquant_jax.errors import GizquantError

KeyPath = list[str | int]
"""The dict keys, attribute names and list indices that lead to a leaf."""

_BRANCH_TYPES: dict[str, type] = {"dict": dict, "list": list, "tuple": tuple, "none": NoneType}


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


def unusual_branches(tree: Any, path: Sequence[str | int] = ()) -> list[tuple[str, KeyPath]]:
    """The kind and path of each branch that `nest` could not tell from the leaves' paths."""
    if is_tensor(tree) or jax.tree_util.all_leaves([tree]):
        return []
    pairs = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    children = {_plain_key(keys[0]): child for keys, child in pairs if keys}
    kind = next((name for name, cls in _BRANCH_TYPES.items() if type(tree) is cls), None)
    is_usual = children and kind == ("list" if _counts_from_zero(children) else "dict")
    found = [] if is_usual or kind is None else [(kind, [*path])]
    for key, child in children.items():
        found += unusual_branches(child, [*path, key])
    return found


def nest(leaves: Mapping[str, Any], paths: Mapping[str, KeyPath], branches: Any = ()) -> Any:
    """The tree that holds the leaves. A name without a path is split at its dots.

    `branches` is what `unusual_branches` gave, as read from a file.
    """
    holder: dict[str | int, Any] = {}  # Its one entry is the tree, which may be a bare leaf.

    def place(path: KeyPath, value: Any) -> bool:
        node: Any = holder
        *parents, last = "tree", *path
        for key in parents:
            node = node.setdefault(key, {}) if isinstance(node, dict) else None
        return isinstance(node, dict) and node.setdefault(last, value) is value

    try:
        kinds = {tuple(path): _BRANCH_TYPES[kind] for kind, path in branches}
    except (KeyError, TypeError, ValueError):
        raise GizquantError("its list of branches is malformed; load without `nested`") from None
    for branch in kinds:
        place([*branch], {})
    for name, leaf in leaves.items():
        if not place(paths.get(name, [*name.split(".")]), leaf):
            raise GizquantError(f"{name!r} is both a tensor and a branch; load without `nested`")
    return _with_containers(holder.get("tree", {}), (), kinds)


def _counts_from_zero(keys: Collection[str | int]) -> bool:
    return set(keys) == set(range(len(keys)))


def _with_containers(node: Any, path: tuple[Any, ...], kinds: Mapping[Any, type]) -> Any:
    """A tree of dicts with each as its kind. By default, one whose keys count from 0 is a list."""
    if not isinstance(node, dict):
        return node
    children = {key: _with_containers(child, (*path, key), kinds) for key, child in node.items()}
    kind = kinds.get(path, list if children else dict)
    if kind is NoneType and not children:
        return None
    if kind in (list, tuple) and _counts_from_zero(children):
        return kind(children[index] for index in range(len(children)))
    return children


@jax.jit(donate_argnums=0)
def _add(total: Any, term: Any) -> Any:
    return jax.tree.map(jnp.add, total, term)


def sum_over(trees: Iterable[Any]) -> Any:
    """The sum of some pytrees. Each is waited for, so that only one at a time takes memory."""
    return functools.reduce(lambda total, term: jax.block_until_ready(_add(total, term)), trees)
