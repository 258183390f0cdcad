"""A matrix product whose forward pass and both backward products take 8-bit operands.

Each of the three rotates its two operands along the axis that it sums over, which spreads outliers
and leaves the product as it is. Then every row gets its own scale, which factors out of the sum.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax

from gizquant_jax import rotation
from gizquant_jax._core import jax_compat
from gizquant_jax._core.numbers import ceil_div
from gizquant_jax._tracing.explicit_axes import is_sharded, reshape, with_sharding
from gizquant_jax.training import _stochastic
from gizquant_jax.training._stochastic import Minifloat

OperandFormat = Literal["int8", "fp8"]

SEEDS = 4
"""The number of seeds: one for each operand of the two backward products."""

_ROTATION_SIZES = (128, 64, 32)
_LARGEST = {"int8": 127, "fp8": 448}
_E4M3, _E4M3_STEP = Minifloat(4, 3), 2.0**-9
"""E4M3's magnitudes, and its smallest value above zero."""
_LONGEST_INT32_SUM = 1 << 17
"""A sum of this many products of 127 and 127 still fits in int32."""


def _spec(array: Array) -> list[Any]:
    """The array's `PartitionSpec` over explicit mesh axes, with an entry for every axis."""
    spec = jax.typeof(array).sharding.spec
    return [*spec, *[None] * (array.ndim - len(spec))]


def _in_parts(rows: Array, size: int) -> Array:
    """`[..., values]` as `[..., parts, size]`, padded with zeros."""
    if missing := -rows.shape[-1] % size:
        whole_rows = jax.typeof(rows).sharding.update(spec=P(*_spec(rows)[:-1], None))
        rows = jnp.pad(with_sharding(rows, whole_rows), [(0, 0)] * (rows.ndim - 1) + [(0, missing)])
    return reshape(rows, [*rows.shape[:-1], rows.shape[-1] // size, size])


def _rotated(rows: Array) -> tuple[Array, int]:
    """Rows times an unnormalized Hadamard matrix, in float32, and the gain of their products."""
    length = rows.shape[-1]
    size = next((size for size in _ROTATION_SIZES if length % size == 0), _ROTATION_SIZES[-1])
    # Without the random signs, a common offset of all values would become one large outlier.
    signs = np.sign(rotation.hadamard(size)) * rotation.signs()[:size, None]

    def rotate(dtype: Any, parts: Array) -> Array:
        operands = parts.astype(dtype), signs.astype(dtype)
        return jnp.matmul(*operands, preferred_element_type=jnp.float32)

    # For some shapes, XLA has no CPU kernel that sums bfloat16 products in float32.
    blocks = lax.platform_dependent(
        _in_parts(rows, size),
        cpu=functools.partial(rotate, jnp.float32),
        default=functools.partial(rotate, rows.dtype),
    )
    return reshape(blocks, [*rows.shape[:-1], blocks.shape[-2] * size]), size


def _narrowed(rows: Array, format: OperandFormat, seed: Array | None) -> tuple[Array, Array]:
    """8-bit rows, and their float32 scales. No value is clipped."""
    largest = _LARGEST[format]
    scales = jnp.maximum(jnp.abs(rows).max(axis=-1, initial=0) / largest, 1e-36)
    # A cast to INT8 would hide a NaN, and a CPU's `max` may drop it too.
    scales = jnp.where(jnp.isfinite(rows).all(axis=-1), scales, jnp.nan)
    values = jnp.clip(rows / scales[..., None], -largest, largest)
    if format == "int8":
        return _stochastic.rounded(values, seed).astype(jnp.int8), scales
    if seed is not None:
        magnitudes = _E4M3.decode(_E4M3.encode(jnp.abs(values) / _E4M3_STEP, seed)) * _E4M3_STEP
        values = jnp.where(values < 0, -magnitudes, magnitudes)
    return values.astype(jnp.float8_e4m3fn), scales


def _sums(left: Array, right: Array, spec: Sequence[Any]) -> Array:
    """float32 `[stack, left rows, right rows]`, split as `spec` says."""
    mesh = jax.typeof(left if is_sharded(left) else right).sharding.mesh
    sum_type = jnp.int32 if left.dtype == jnp.int8 else jnp.float32

    def einsum(subscripts: str, left: Array, right: Array, spec: Sequence[Any]) -> Array:
        return jnp.einsum(
            subscripts,
            left,
            right,
            precision=lax.Precision.DEFAULT,
            preferred_element_type=sum_type,
            out_sharding=jax.NamedSharding(mesh, P(*spec)) if is_sharded((left, right)) else None,
        ).astype(jnp.float32)

    length = left.shape[-1]
    if sum_type == jnp.int32 and length > _LONGEST_INT32_SUM:
        size = ceil_div(length, ceil_div(length, _LONGEST_INT32_SUM))
        parts = _in_parts(left, size), _in_parts(right, size)
        return einsum("smpk,snpk->spmn", *parts, [spec[0], None, *spec[1:]]).sum(axis=1)
    if len(left) == 1:  # GPUs have 8-bit kernels for more shapes without a batch.
        return einsum("mk,nk->mn", left.squeeze(0), right.squeeze(0), spec[1:])[None]
    return einsum("smk,snk->smn", left, right, spec)


def _product(
    left: Array, right: Array, spec: Sequence[Any], format: OperandFormat, seeds: Array | None
) -> Array:
    """`left @ right.mT` in float32, for `[stack, rows, values]`."""
    (left, gain), (right, _) = _rotated(left), _rotated(right)
    left, left_scales = _narrowed(left, format, None if seeds is None else seeds[0])
    right, right_scales = _narrowed(right, format, None if seeds is None else seeds[1])
    sums = _sums(left, right, spec)

    def along(scales: Array, axis: int) -> Array:
        wanted = jax.typeof(sums).sharding.update(spec=P(_spec(sums)[0], _spec(sums)[axis]))
        return jnp.expand_dims(with_sharding(scales, wanted), 3 - axis)

    return sums * along(left_scales / gain, 1) * along(right_scales, 2)


def _result_spec(x: Array, w: Array) -> list[Any]:
    """The result is split as the tokens are, and as the outputs are if those use other axes."""
    (stack, tokens, _), outputs = _spec(x), _spec(w)[1]
    taken = set(jax.tree.leaves((stack, tokens)))
    return [stack, tokens, None if taken & set(jax.tree.leaves(outputs)) else outputs]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _linear(x: Array, w: Array, seeds: Array | None, format: OperandFormat) -> Array:
    return _product(x, w, _result_spec(x, w), format, None)


def _forward(x: Array, w: Array, seeds: Array | None, format: OperandFormat) -> tuple[Array, Any]:
    return _linear(x, w, seeds, format), (x, w, seeds)


def _backward(format: OperandFormat, residuals: Any, cotangent: Array) -> tuple[Array, Array, None]:
    """With seeds, both operands round stochastically, as one rounded to nearest adds a bias."""
    x, w, seeds = residuals
    for_x, for_w = (None, None) if seeds is None else (seeds[:2], seeds[2:])
    cotangent = cotangent.astype(jnp.result_type(x, w))
    by_x = _product(cotangent, w.mT, _spec(x), format, for_x)
    by_w = _product(cotangent.mT, x.mT, _spec(w), format, for_w)
    return _as_type_of(x, by_x), _as_type_of(w, by_w), None


def _as_type_of(primal: Array, cotangent: Array) -> Array:
    return with_sharding(cotangent.astype(primal.dtype), jax.typeof(primal).sharding)


_linear.defvjp(_forward, _backward)


def linear(x: Array, w: Array, format: OperandFormat, seeds: Array | None) -> Array:
    """float32 `x @ w.mT`, for `[stack, tokens, inputs]` and `[stack, outputs, inputs]`.

    `seeds` is uint32 `[SEEDS]`, or None to round the backward products' operands to nearest.
    """
    # Within `shard_map`, these casts are what add up the gradients of the shards.
    x, w = jax_compat.varying_like(x, w, seeds), jax_compat.varying_like(w, x, seeds)
    return _linear(x, w, seeds, format)
