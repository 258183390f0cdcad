"""Naming the leaves of a pytree, with each packed weight as one leaf."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gizquant_jax._formats.base import Quantized
from gizquant_jax.errors import GizquantError

Steps = list[str | int]
"""The keys that lead to a leaf."""


def is_packed(leaf: Any) -> bool:
    return isinstance(leaf, Quantized)


def is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Quantized | jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_matrix(leaf: Any) -> bool:
    """Whether a leaf is a dense floating-point tensor of two or more axes, fit to be packed."""
    dense = is_tensor(leaf) and not is_packed(leaf)
    return dense and leaf.ndim > 1 and leaf.size > 0 and jnp.issubdtype(leaf.dtype, jnp.floating)


def _step(key: Any) -> str | int:
    name = getattr(key, "key", getattr(key, "idx", None))
    return name if type(name) is int else jax.tree_util.keystr((key,), simple=True)


def name_of(path: Sequence[Any]) -> str:
    """A key path as in checkpoints: `layers.0.weight`."""
    return ".".join(str(_step(key)) for key in path)


def flatten(tree: Any) -> tuple[dict[str, Any], Any]:
    """The leaves by name, and the structure that takes them back."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=is_packed)
    leaves: dict[str, Any] = {}
    for path, leaf in pairs:
        if (name := name_of(path)) in leaves:
            raise GizquantError(f"two leaves are both named {name!r}; rename a key of one")
        leaves[name] = leaf
    return leaves, structure


def steps_of(tree: Any) -> dict[str, Steps]:
    """The keys behind each name."""
    pairs, _ = jax.tree.flatten_with_path(tree, is_leaf=is_packed)
    return {name_of(path): [_step(key) for key in path] for path, _ in pairs}


def nest(leaves: Mapping[str, Any], steps: Mapping[str, Steps]) -> Any:
    """Dicts and lists that hold the leaves. A name without steps is split at its dots."""
    root: dict[str | int, Any] = {}
    for name, leaf in leaves.items():
        keys: Steps = ["root", *steps.get(name, [*name.split(".")])]
        *parents, last = keys
        node: Any = root
        for key in parents:
            node = node.setdefault(key, {}) if isinstance(node, dict) else None
        if not isinstance(node, dict) or last in node:
            raise GizquantError(f"{name!r} is both a tensor and a branch; load without `nested`")
        node[last] = leaf
    return _with_lists(root.get("root", {}))


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and set(node) == set(range(len(node))):
        return [_with_lists(node[index]) for index in range(len(node))]
    return {key: _with_lists(child) for key, child in node.items()}
