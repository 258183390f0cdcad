"""Applying a weight's permutation and scales to the last axis of an array."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from gizquant_jax._backends.dispatch import Chip
from gizquant_jax._core.token_groups import TokenGroups
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._ops import primitive
from gizquant_jax._ops.definitions import Operation


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputMapOp(Operation):
    """Rows of inputs in the order of the stored columns, or if `transposed` the other way.

    It is an operation so that the primitive takes care of stacks and meshes.
    """

    transposed: bool

    takes_tokens = True

    def labels(self, x: Array, *input_leaves: Array | None) -> tuple[Any, Any]:
        return ("token -", *jax.tree.map(lambda _: "-", input_leaves)), "token -"

    def result(self, x: Array, *others: Any) -> ShapeDtypeStruct:
        _, scales, _ = others
        return ShapeDtypeStruct(x.shape, x.dtype if scales is None else jnp.float32)

    def by_xla(self, chip: Chip, x: Array, *others: Any) -> Array:
        order, scales = others[:2]
        if order is not None and self.transposed:
            positions = jnp.arange(len(order), dtype=order.dtype)
            x = x[:, jnp.zeros_like(order).at[order].set(positions)]
        if scales is not None:
            x = x.astype(jnp.float32) * scales.astype(jnp.float32)[None]
        if order is not None and not self.transposed:
            x = x[:, order]
        return x


@dataclasses.dataclass(frozen=True, kw_only=True)
class RaggedInputMapOp(InputMapOp):
    """Each token takes the order and the scales of its own expert."""

    takes_tokens = False

    def labels(self, x: Array, *others: Any) -> tuple[Any, Any]:
        return jax.tree.map(lambda _: "- -", (x, *others)), "- -"

    def by_xla(self, chip: Chip, x: Array, *others: Any) -> Array:
        *input_leaves, groups = others
        experts = groups.experts_of(x.shape[0])
        of_tokens = jax.tree.map(lambda leaf: leaf[experts], input_leaves)
        return jax.vmap(functools.partial(super().by_xla, chip))(x[:, None], *of_tokens)[:, 0]


def _mapped(x: Array, q: Quantized, groups: TokenGroups | None, transposed: bool) -> Array:
    if not q.scheme.decoding.maps_inputs:
        return x
    operation = (InputMapOp if groups is None else RaggedInputMapOp)(transposed=transposed)
    order, scales = q.leaves.get("input_order"), q.leaves.get("input_scales")
    return primitive.apply(operation, x.ndim - 2, x, order, scales, groups)


def to_stored_columns(x: Array, q: Quantized, groups: TokenGroups | None = None) -> Array:
    """Activations `[*stack, tokens, columns]`, ready for the weight as it is stored."""
    return _mapped(x, q, groups, transposed=False)


def from_stored_columns(rows: Array, q: Quantized, groups: TokenGroups | None = None) -> Array:
    """Stored rows `[*stack, rows, columns]`, or sums of them, with the map undone."""
    return _mapped(rows, q, groups, transposed=True)
