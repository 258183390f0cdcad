"""An optimizer's moment in 8 or 4 bits: small floats, times a scale along each axis.

The codes have the parameter's shape, and no blocks, so they can be split however it is. Moments are
close to a product of a factor for each row and one for each column, which is what the scales hold.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax._tracing.explicit_axes import reshape
from gizquant_jax.training._stochastic import Minifloat, exponent_of, power_of_two

_MAGNITUDES = {
    # By the bits, and by whether one of them is a sign.
    (8, True): Minifloat(3, 4),
    (8, False): Minifloat(4, 4),
    (4, True): Minifloat(2, 1),
    (4, False): Minifloat(3, 1),
}
_FEWEST_VALUES_FOR_A_SCALE = 16
_SMALLEST_SCALE = 2.0**-100


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Scales:
    """What turns a moment's codes back into its values."""

    by_axis: tuple[Array, ...]
    """bfloat16, each with the codes' rank and at most one axis that is longer than 1."""
    bits: int = jax.tree.static()
    signed: bool = jax.tree.static()
    dtype: np.dtype = jax.tree.static()  # noqa: RUF009


def _scale_axes(shape: tuple[int, ...]) -> list[int | None]:
    """The axes that get scales, the last first. None stands for one scale of all values."""
    size = math.prod(shape)
    axes = [axis for axis, n in enumerate(shape) if 1 < n <= size // _FEWEST_VALUES_FOR_A_SCALE]
    return [*axes[::-1]] or [None]


def _covering_scale(magnitudes: Array, axis: int | None, signed: bool) -> Array:
    others = tuple(other for other in range(magnitudes.ndim) if other != axis)
    peak = jnp.maximum(magnitudes.max(axis=others, keepdims=True), _SMALLEST_SCALE)
    if signed:
        scale = peak * (1 + 2.0**-7)  # So that it is no smaller in bfloat16.
    else:
        # A second moment changes by far less than a code at each step. Under powers of two its
        # codes stay on the grid, where any other new scale would add a fresh error to them all.
        scale = power_of_two(exponent_of(peak * (1 - 2.0**-20)) + 1)
    is_finite = jnp.isfinite(magnitudes).all(axis=others, keepdims=True)
    return jnp.where(is_finite, scale, jnp.nan).astype(jnp.bfloat16)


@jax.jit(static_argnums=(1, 2))
def pack(moment: Array, bits: int, signed: bool, seed: Array) -> tuple[Array, Scales]:
    """uint8 codes. At 4 bits, neighbours along the last axis share one, the first in its low half.

    Rounding is stochastic, so that an average moves even by steps that are far below a code.
    """
    if moment.shape[-1] % 2:
        bits = 8
    grid = _MAGNITUDES[bits, signed]
    magnitudes, scales = jnp.abs(moment.astype(jnp.float32)), []
    for axis in _scale_axes(moment.shape):
        scales.append(_covering_scale(magnitudes, axis, signed))
        magnitudes /= scales[-1].astype(jnp.float32)
    codes = grid.encode(magnitudes * grid.largest, seed)
    if signed:
        codes |= (moment < 0).astype(jnp.int32) << grid.bits
    else:  # A step is divided by this moment, so zero would make it far too large.
        codes = jnp.where(moment > 0, jnp.maximum(codes, 1), 0)
    if bits == 4:
        pairs = reshape(codes, [*codes.shape[:-1], codes.shape[-1] // 2, 2])
        codes = pairs[..., 0] | (pairs[..., 1] << 4)
    described = Scales(by_axis=tuple(scales), bits=bits, signed=signed, dtype=moment.dtype)
    return codes.astype(jnp.uint8), described


@jax.jit
def unpack(codes: Array, scales: Scales) -> Array:
    grid, codes = _MAGNITUDES[scales.bits, scales.signed], codes.astype(jnp.int32)
    if scales.bits == 4:
        pairs = jnp.stack([codes & 15, codes >> 4], axis=-1)
        codes = reshape(pairs, [*codes.shape[:-1], 2 * codes.shape[-1]])
    values = grid.decode(codes & ((1 << grid.bits) - 1)) / grid.largest
    for scale in reversed(scales.by_axis):
        values *= scale.astype(jnp.float32)
    return lax.select(codes >> grid.bits > 0, -values, values).astype(scales.dtype)
