"""Codes in bytes, as other programs' files hold them."""

import jax.numpy as jnp
import numpy as np
from jax import Array


def _shifts(width: int, rank: int) -> np.ndarray:
    return np.arange(0, 8, width, dtype=np.uint8).reshape(*[1] * (rank - 2), -1, 1)


def unpack(data: Array, width: int, stride: int = 1) -> Array:
    """The `width`-bit fields of bytes along the last axis, lowest bits first.

    The fields of one byte land `stride` places apart.
    """
    *lead, count = data.shape
    chunks = data.reshape(*lead, count // stride, 1, stride)
    fields = (chunks >> _shifts(width, chunks.ndim)) & np.uint8((1 << width) - 1)
    return fields.reshape(*lead, count * 8 // width)


def pack(codes: Array, width: int, stride: int = 1) -> Array:
    """The inverse of `unpack`. It keeps the low bits of each code, and fills up with zeros."""
    per_byte = 8 // width
    fields = codes.astype(jnp.uint8) & np.uint8((1 << width) - 1)
    fields = jnp.pad(fields, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % per_byte)])
    *lead, count = fields.shape
    chunks = fields.reshape(*lead, count // per_byte // stride, per_byte, stride)
    data = (chunks << _shifts(width, chunks.ndim)).sum(axis=-2, dtype=jnp.uint8)
    return data.reshape(*lead, count // per_byte)
