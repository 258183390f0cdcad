"""The bits of floats narrower than float32."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from gizquant_jax._core.packing import as_signed

E4M3 = np.dtype(jnp.float8_e4m3fn)
E4M3_MAX = 448.0
E5M2 = np.dtype(jnp.float8_e5m2)

E8M0_NAN = 255
E8M0_LEAST_BITS = np.uint32(1 << 22)
"""The float32 of E8M0's byte 0. It is the subnormal 2 ** -127, which arithmetic takes for zero."""

_SIGN_BIT = np.uint32(1 << 31)
_FLOAT32_EXPONENT = 0x7F800000
_FLOAT16_INFINITY = 0x7C00 << 16


def widen(msb_aligned_bits: Array, dtype: DTypeLike) -> Array:
    """The float32 value of a narrow float in the top bits of a uint32.

    It takes only 32-bit operations, which every backend vectorizes, and meets no subnormal.
    """
    info = jnp.finfo(dtype)
    bits = msb_aligned_bits & np.uint32((0xFFFFFFFF << (32 - info.bits)) & 0xFFFFFFFF)
    if info.nexp == 8:
        return lax.bitcast_convert_type(bits, jnp.float32)
    magnitude = as_signed(bits & ~_SIGN_BIT)
    rebiased = (magnitude >> (8 - info.nexp)) + ((126 + info.minexp) << 23)
    value = lax.bitcast_convert_type(rebiased, jnp.float32)
    # A subnormal has been read as if it had a leading 1, which this takes away again.
    subnormal = magnitude < 1 << (31 - info.nexp)
    value = jnp.where(subnormal, 2 * value - float(info.tiny), value)
    not_finite: Array | float = jnp.nan
    if dtype in (jnp.float16, E5M2):
        not_finite = jnp.where(magnitude == _FLOAT16_INFINITY, jnp.inf, jnp.nan)
    value = jnp.where(value > float(info.max), not_finite, value)
    signed = lax.bitcast_convert_type(value, jnp.uint32) | (msb_aligned_bits & _SIGN_BIT)
    return lax.bitcast_convert_type(signed, jnp.float32)


def widen_e8m0(exponents: Array) -> Array:
    """The float32 `2 ** (exponent - 127)` of each uint32 below 255, and NaN for 255."""
    # The same bit of the mantissa turns zero into 2 ** -127, and infinity into NaN.
    is_extreme = ((exponents + 1) & 0xFE) == 0
    shifted = exponents << 23
    return lax.bitcast_convert_type(
        jnp.where(is_extreme, shifted | E8M0_LEAST_BITS, shifted), jnp.float32
    )


def exponent_above(values: Array) -> Array:
    """The biased exponent, as uint32, of the least power of two that is no less than each value."""
    return (lax.bitcast_convert_type(jnp.abs(values), jnp.uint32) + ((1 << 23) - 1)) >> 23


def round_to_grid(values: Array, dtype: DTypeLike, threshold: Array | float) -> Array:
    """float32 values that a narrow float holds exactly.

    Each is the upper of its two neighbours if it lies more than `threshold` of the way there.
    """
    info = jnp.finfo(dtype)
    exponent = lax.bitcast_convert_type(values, jnp.int32) & _FLOAT32_EXPONENT
    power_of_two = lax.bitcast_convert_type(exponent, jnp.float32)
    spacing = jnp.maximum(power_of_two, float(info.tiny)) * float(info.eps)
    return jnp.where(spacing == 0, values, jnp.ceil(values / spacing - threshold) * spacing)


def narrow(values: Array, dtype: DTypeLike, threshold: Array | None) -> Array:
    """The bits of the values in a narrow float, as uint32. No threshold rounds to nearest."""
    if threshold is not None:
        values = round_to_grid(values, dtype, threshold)
    unsigned = f"uint{jnp.finfo(dtype).bits}"
    return lax.bitcast_convert_type(values.astype(dtype), unsigned).astype(jnp.uint32)
