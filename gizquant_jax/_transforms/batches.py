"""Checking and joining the batches of a calibration, and counting how much of them is repeated."""

import collections
import dataclasses
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gizquant_jax import _trees
from gizquant_jax._core import jax_compat
from gizquant_jax._transforms.find_linears import Linear
from gizquant_jax.errors import GizquantError

_TOKENS_IN_A_RUN = 16
"""A run of this many tokens hardly ever comes twice in a text, unless a passage was copied."""
_FEWEST_TOKENS_IN_A_RUN = 4
_FLOATS_IN_A_ROW = 64
_TOKENS_AT_ONCE = 3072


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and bool(node) and isinstance(node[0], numbers.Number)


def _check_batch(batch: Any) -> None:
    if isinstance(batch, str):
        raise GizquantError("a batch is a string; tokenize each text, and pass a list of arrays")
    for leaf in jax.tree.leaves(batch, is_leaf=_is_list_of_numbers):
        if _is_list_of_numbers(leaf) or (isinstance(leaf, np.ndarray) and leaf.dtype == object):
            raise GizquantError(
                "a batch holds Python lists in place of an array; texts of different lengths go in "
                "batches of their own, as in `[np.array([tokens]) for tokens in texts]`"
            )


def checked_batches(batches: Iterable[Any]) -> Iterator[Any]:
    """The batches one by one, of which there is at least one."""
    remedy = "pass a list of one or more batches, such as `[x]`"
    if _trees.is_tensor(batches):
        raise GizquantError(f"`batches` is one array; {remedy}")
    is_empty = True
    for batch in batches:
        _check_batch(batch)
        is_empty = False
        yield batch
    if is_empty:
        raise GizquantError(f"`batches` is empty; {remedy}")


def joined(batches: Iterable[Any]) -> Iterator[Any]:
    """Pytrees of rows `[tokens, ...]`, with neighbours joined until they have many tokens.

    For a short batch, adding to a hessian would take as long as the product itself.
    """
    waiting, tokens = [], 0
    for batch in batches:
        waiting.append(batch)
        tokens += len(jax.tree.leaves(batch)[0])
        if tokens >= _TOKENS_AT_ONCE:
            rows, waiting, tokens = _concatenated(waiting), [], 0
            yield rows
    if waiting:
        yield _concatenated(waiting)


def _concatenated(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *trees)


def _pieces(leaf: Any) -> Iterable[np.ndarray]:
    """The parts of an array that are compared: runs of tokens, or rows of floats."""
    is_local = isinstance(leaf, jax.Array) and not jax_compat.is_traced(leaf)
    if not (isinstance(leaf, np.ndarray) or (is_local and leaf.is_fully_addressable)):
        return ()
    if not leaf.ndim or not leaf.size or not jnp.issubdtype(leaf.dtype, jnp.number):
        return ()
    array = np.asarray(leaf)
    if np.issubdtype(array.dtype, np.integer):
        length = min(_TOKENS_IN_A_RUN, array.shape[-1])
        if length < _FEWEST_TOKENS_IN_A_RUN:
            return ()
        return np.lib.stride_tricks.sliding_window_view(array, length, -1).reshape(-1, length)
    row_axis = array.ndim - 1
    while row_axis > 1 and math.prod(array.shape[row_axis:]) < _FLOATS_IN_A_ROW:
        row_axis -= 1
    return array.reshape(-1, math.prod(array.shape[row_axis:]))


class Repeats:
    """Counts the distinct parts of some batches. A sentence says no more for being repeated."""

    def __init__(self, batches: Iterable[Any] = ()) -> None:
        self._hashes: dict[int, set[int]] = collections.defaultdict(set)
        self._totals: collections.Counter[int] = collections.Counter()
        for batch in batches:
            self.add(batch)

    def add(self, batch: Any) -> Any:
        """Count a batch, and hand it on."""
        for index, leaf in enumerate(jax.tree.leaves(batch)):
            for piece in _pieces(leaf):
                self._hashes[index].add(hash(piece.tobytes()))
                self._totals[index] += 1
        return batch

    @property
    def distinct_share(self) -> float:
        """The share in the most varied leaf, since masks and positions are alike in every batch."""
        shares = (len(self._hashes[index]) / total for index, total in self._totals.items())
        return max(shares, default=1.0)

    def discounted(self, linear: Linear) -> Linear:
        """The linear, with only the distinct ones among its `tokens`."""
        assert linear.tokens is not None
        return dataclasses.replace(linear, tokens=linear.tokens * self.distinct_share)
