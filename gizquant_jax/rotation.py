"""The Hadamard rotations that spread a block's outliers over all of its inputs."""

import functools
import hashlib

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gizquant_jax._core.packing import GROUP
from gizquant_jax.errors import GizquantError

__all__ = [
    "GROUP",
    "ROTATED",
    "hadamard",
    "regular_hadamard",
    "regular_rotation",
    "regular_sign",
    "regular_source",
    "rotate",
    "signed_hadamard",
    "signs",
    "unrotate",
]

ROTATED = 256
"""The inputs that W4's regular rotation takes at once."""

_LOW_BITS = 0x5555  # Of each base-4 digit.


def signs() -> np.ndarray:
    """The 128 signs of D, the same for every block of every model. Part of the file format."""
    digest = np.frombuffer(hashlib.sha256(b"gizquant signs 1").digest(), np.uint8)
    return 1 - 2 * np.unpackbits(digest, count=GROUP, bitorder="little").astype(np.float32)


def hadamard(size: int) -> np.ndarray:
    """Sylvester's matrix, `(-1) ** popcount(i & j) / sqrt(size)`."""
    if size < 1 or size & (size - 1):
        raise GizquantError(f"a Hadamard matrix needs a power of two, not {size}")
    index = np.arange(size)
    odd = np.bitwise_count(index[:, None] & index) & 1
    return (np.where(odd, -1, 1) / np.sqrt(size)).astype(np.float32)


@functools.cache
def signed_hadamard() -> np.ndarray:
    """`H D / sqrt(128)`: the rotation of the codebook and float formats."""
    matrix = hadamard(GROUP) * signs()
    matrix.flags.writeable = False
    return matrix


def transform(values: ArrayLike, matrix: ArrayLike) -> Array:
    """`matrix @ block` for each block along the last axis, in float32."""
    values, matrix = jnp.asarray(values, jnp.float32), jnp.asarray(matrix, jnp.float32)
    size = len(matrix)
    if values.shape[-1] % size:
        raise GizquantError(
            f"cannot rotate {values.shape[-1]} values in blocks of {size}; pad them with zeros"
        )
    blocks = values.reshape(values.size // size, size)
    return jnp.dot(blocks, matrix.T, precision=lax.Precision.HIGHEST).reshape(values.shape)


def _with_signs(diagonal: ArrayLike | None) -> Array:
    if diagonal is None:
        return jnp.asarray(signed_hadamard())
    diagonal = jnp.asarray(diagonal)
    return hadamard(len(diagonal)) * diagonal[None]


def rotate(values: ArrayLike, signs: ArrayLike | None = None) -> Array:
    """`H D v / sqrt(n)` for each block `v` of `n = len(signs)` values along the last axis."""
    return transform(values, _with_signs(signs))


def unrotate(values: ArrayLike, signs: ArrayLike | None = None) -> Array:
    """The inverse of `rotate`."""
    return transform(values, _with_signs(signs).T)


def regular_sign(index: ArrayLike) -> np.ndarray:
    """-1 where an index has an odd number of base-4 digits equal to 3, and 1 elsewhere."""
    index = np.asarray(index)
    return np.where(np.bitwise_count(index & (index >> 1) & _LOW_BITS) & 1, -1, 1)


def regular_source(index: ArrayLike) -> np.ndarray:
    """The index with the two bits of each base-4 digit swapped. It is its own inverse."""
    index = np.asarray(index)
    return (index & _LOW_BITS) << 1 | (index >> 1) & _LOW_BITS


@functools.cache
def regular_hadamard(size: int = ROTATED) -> np.ndarray:
    """ConvRot's matrix, which goes with the order of a W4 file. It is its own inverse."""
    if size not in (4, 16, 64, 256, 1024, 4096):
        raise GizquantError(f"a regular rotation takes a power of 4 from 4 to 4096, not {size!r}")
    index = np.arange(size)
    matrix = (regular_sign(index[:, None] ^ index) / np.sqrt(size)).astype(np.float32)
    matrix.flags.writeable = False
    return matrix


def regular_rotation(size: int = ROTATED) -> np.ndarray:
    """The same rotation as signs followed by Sylvester's order, which goes with `host_weights`."""
    return (hadamard(size) * regular_sign(np.arange(size))).astype(np.float32)
