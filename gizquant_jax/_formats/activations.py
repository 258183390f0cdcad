"""What `activations="int8"` does to the operands of a product."""

import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.rotated_codebook import Codebook

_WIDEST_INT8_CODEBOOK = 4
"""Rounding a finer codebook to INT8 would add noticeably to its error."""


def activation_scale(largest: Array) -> Array:
    """The scale of a row of activations with this largest magnitude."""
    return jnp.maximum(largest / 127, 1e-30)


def activation_codes(rotated: Array, scale: Array) -> Array:
    """float32 activations as INT8."""
    nearest = lax.round(rotated / scale, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.clip(nearest, -128, 127).astype(jnp.int32).astype(jnp.int8)


def int8_rows(rotated: Array) -> tuple[Array, Array]:
    """Rotated activations as INT8 codes, with a float32 scale `[..., 1]` for each row."""
    rotated = rotated.astype(jnp.float32)
    scale = activation_scale(jnp.abs(rotated).max(axis=-1, keepdims=True, initial=0))
    return activation_codes(rotated, scale), scale


def round_blocks(rotated: Array) -> Array:
    """float32 `[tokens, columns]` after rounding to INT8, with a scale for each block of 128."""
    tokens, columns = rotated.shape
    blocks = rotated.reshape(tokens, columns // BLOCK_SIZE, BLOCK_SIZE)
    codes, scales = int8_rows(blocks)
    # A cast to INT8 would hide a NaN, and a CPU's `max` may drop it too.
    rounded = jnp.where(jnp.isfinite(blocks), codes * scales, jnp.nan)
    return rounded.reshape(tokens, columns)


def with_int8_codebook(q: Quantized) -> tuple[Quantized, Array | None]:
    """For q2 to q4, the weight with whole numbers to 127 as its codebook, and what 1 stands for.

    That gain has the shape of the stack. Other weights stay as they are, and have none.
    """
    if not isinstance(q.scheme, Codebook) or q.scheme.bits > _WIDEST_INT8_CODEBOOK:
        return q, None
    codes, gain = int8_rows(q.codebook)
    return q.replace(codebook=codes.astype(q.codebook.dtype)), gain[..., 0]
