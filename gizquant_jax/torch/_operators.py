"""The operators that torchax lacks, computes otherwise than torch, or spells so that `fuse` cannot.

Each takes and returns JAX's arrays, but for a `weight`, which stays a tensor.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from gizquant_jax.errors import GizquantError
from gizquant_jax.torch import _joined

aten = torch.ops.aten

OPERATORS: dict[Any, Callable[..., Any]] = {}
TAKE_WEIGHTS = (torch.nn.functional.linear, aten._grouped_mm.default)
"""Their second argument is the `weight`."""


def _implements(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OPERATORS.update(dict.fromkeys(operators, function))
        return function

    return register


@_implements(torch.nn.functional.linear)
def _linear(input: Array, weight: Any, bias: Array | None = None) -> Array:
    y = _joined.product(weight, 0, lambda matrix: jnp.inner(input, matrix))
    return y if bias is None else y + jnp.broadcast_to(bias, y.shape[-1:])


@_implements(aten._grouped_mm.default)
def _grouped_mm(
    rows: Array, weight: Any, offs: Array | None = None, bias: None = None, out_dtype: None = None
) -> Array:
    if offs is None or (rows.ndim, weight.ndim) != (2, 3) or bias is not None or out_dtype:
        raise GizquantError("`aten._grouped_mm` runs only on rows, a stack of experts and `offs`")
    group_sizes = jnp.diff(offs, prepend=0).astype(jnp.int32)
    return _joined.product(weight, 2, lambda experts: lax.ragged_dot(rows, experts, group_sizes))


@_implements(aten.add.Tensor, aten.add.Scalar)
def _add(x: Any, y: Any, *, alpha: Any = 1) -> Array:
    """Calibration follows a product into the residual stream, but not through a factor of 1."""
    return jnp.add(x, y if isinstance(alpha, int | float) and alpha == 1 else y * alpha)


@_implements(aten.addmm.default)
def _addmm(bias: Array, x: Array, matrix: Array, *, beta: float = 1, alpha: float = 1) -> Array:
    y = x @ matrix if alpha == 1 else alpha * (x @ matrix)
    return _add(y, bias, alpha=beta) if beta else y


@_implements(aten.searchsorted.Tensor)
def _searchsorted(
    sorted_sequence: Array,
    values: Array,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Array:
    search = functools.partial(jnp.searchsorted, side=side or ("right" if right else "left"))
    if sorted_sequence.ndim > 1:
        search = jnp.vectorize(search, signature="(n),(m)->(m)")  # type: ignore[assignment]
    return search(sorted_sequence, values)


@_implements(torch.nn.functional.scaled_dot_product_attention)
def _attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """A query that sees no key gives zeros, as in torch, where torchax gives NaN."""
    if dropout_p:
        raise GizquantError("its attention has dropout even in `eval()`; set that to 0")
    if enable_gqa:
        key, value = (x.repeat(query.shape[-3] // x.shape[-3], axis=-3) for x in (key, value))
    scores = jnp.matmul(query, key.mT, preferred_element_type=jnp.float32)
    scores *= query.shape[-1] ** -0.5 if scale is None else scale
    if is_causal:
        scores = jnp.where(jnp.tri(query.shape[-2], key.shape[-2], dtype=bool), scores, -jnp.inf)
    if attn_mask is not None and attn_mask.dtype == bool:
        scores = jnp.where(attn_mask, scores, -jnp.inf)
    elif attn_mask is not None:
        scores += attn_mask
    # `jax.nn.softmax` with `where` gives the same, and on a CPU takes up to three times as long.
    peaks = scores.max(axis=-1, keepdims=True, initial=jnp.finfo(scores.dtype).min)
    odds = jnp.exp(scores - lax.stop_gradient(peaks))
    totals = odds.sum(axis=-1, keepdims=True)
    sums = jnp.matmul(odds.astype(value.dtype), value, preferred_element_type=jnp.float32)
    return (sums / jnp.where(totals == 0, 1, totals)).astype(value.dtype)
