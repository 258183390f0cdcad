"""What a product does to its activations: keeping them in range, and rounding them to INT8."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.levels import TableLevels
from gizquant_jax._formats.quantized import Quantized

_WIDEST_INT8_CODEBOOK = 6
"""Rounding a finer codebook to INT8 would add noticeably to its error."""

_SHORTEST_INT8_GROUP = 16
"""The native kernels sum at least this many products before they scale them."""

_SMALLEST_NORMAL = 2.0**-126
_EXTREME = 2.0**64
"""A token is extreme if its largest magnitude is above this, or below its reciprocal."""
_TOWARDS_ONE = 2.0**40
"""The factor that moves an extreme token. `cpp/simd/prepare_token.h` has the same two numbers."""


def within_range(product: Callable[[Array], Array], x: Array) -> Array:
    """`product(x)`, for a float32 product that is linear in each token of `x`.

    A product may sum levels in the hundreds before it applies their scales, so its sums can leave
    float32's range although its result would not. An extreme token is therefore multiplied by a
    power of two, which its result is then divided by. Other tokens keep every bit of their result.
    """
    if float(jnp.finfo(x.dtype).max) < _EXTREME:
        return product(x)
    largest = jnp.abs(x).max(axis=-1, keepdims=True, initial=0)
    factor = jnp.where(largest < 1 / _EXTREME, jnp.float32(_TOWARDS_ONE), 1)
    factor = jnp.where(largest > _EXTREME, 1 / _TOWARDS_ONE, factor)
    return product(x * factor.astype(x.dtype)) / factor


def activation_scale(largest: Array) -> Array:
    """The scale of a row of activations with this largest magnitude."""
    return jnp.maximum(largest / 127, _SMALLEST_NORMAL)


def activation_codes(rotated: Array, scale: Array) -> Array:
    """float32 activations as INT8."""
    nearest = lax.round(rotated / scale, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.clip(nearest, -128, 127).astype(jnp.int32).astype(jnp.int8)


def int8_rows(rotated: Array) -> tuple[Array, Array]:
    """Rotated activations as INT8 codes, with a float32 scale `[..., 1]` for each row."""
    rotated = rotated.astype(jnp.float32)
    scale = activation_scale(jnp.abs(rotated).max(axis=-1, keepdims=True, initial=0))
    return activation_codes(rotated, scale), scale


def inputs_sharing_a_scale(scheme: Format) -> int:
    """A weight's group is summed by itself anyway, so its inputs can have their own scale."""
    size = math.gcd(scheme.group_size, BLOCK_SIZE)
    return size if size >= _SHORTEST_INT8_GROUP else BLOCK_SIZE


def round_blocks(rotated: Array, size: int = BLOCK_SIZE) -> Array:
    """float32 `[tokens, columns]` after rounding to INT8, with a scale for each `size` inputs."""
    tokens, columns = rotated.shape
    blocks = rotated.reshape(tokens, columns // size, size)
    codes, scales = int8_rows(blocks)
    # A cast to INT8 would hide a NaN, and a CPU's `max` may drop it too.
    rounded = jnp.where(jnp.isfinite(blocks), codes * scales, jnp.nan)
    return rounded.reshape(tokens, columns)


def has_int8_codebook(scheme: Format) -> bool:
    """Whether a product with INT8 activations rounds the format's codebook to INT8 too."""
    decoding = scheme.decoding
    is_codebook = decoding.scaled and isinstance(decoding.levels, TableLevels)
    # The native kernels look up 32 numbers at most, which for q5 and q6 are the magnitudes.
    widest = _WIDEST_INT8_CODEBOOK if decoding.levels == TableLevels(mirrored=True) else 4
    return is_codebook and scheme.bits <= widest


def largest_int8_level(scheme: Format) -> int:
    """Up to 4 bits, 63 is fine enough, and lets x86 multiply without its slow handling of signs."""
    return 63 if scheme.bits <= 4 else 127


def keeps_codebook_in_int8(q: Quantized) -> bool:
    """Whether `with_int8_codebook` changes no level. The codebook must not be traced."""
    if not has_int8_codebook(q.scheme):
        return False
    codebook = np.asarray(q.codebook, np.float64)
    scaled, peaks = codebook * largest_int8_level(q.scheme), np.abs(codebook).max(-1, keepdims=True)
    return bool(peaks.all() and not (scaled % peaks).any())


def with_int8_codebook(q: Quantized) -> tuple[Quantized, Array | None]:
    """For q2 to q6, the weight with whole numbers as its codebook, and what 1 stands for.

    That gain has the shape of the stack. Other weights stay as they are, and have none.
    """
    if not has_int8_codebook(q.scheme):
        return q, None
    codebook, largest = q.codebook.astype(jnp.float32), largest_int8_level(q.scheme)
    gain = jnp.maximum(jnp.abs(codebook).max(axis=-1) / largest, _SMALLEST_NORMAL)
    codes = activation_codes(codebook, gain[..., None])
    return q.replace(codebook=codes.astype(q.codebook.dtype)), gain
