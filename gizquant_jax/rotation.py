"""The Hadamard rotations that spread a block's outliers over all of its inputs."""

import functools
import hashlib

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gizquant_jax._core.packing import BLOCK_SIZE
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

GROUP = BLOCK_SIZE
"""The inputs in a block, which the signed rotation takes at once."""

ROTATED = 256
"""The inputs that W4's regular rotation takes at once."""

REGULAR_SIZES = (4, 16, 64, 256, 1024, 4096)

_LOW_BIT_OF_EACH_BASE_4_DIGIT = 0x5555


def signs() -> np.ndarray:
    """The diagonal `D` of the signed rotation, which is part of the file format.

    Returns:
        float32 `[128]` of 1 and -1, the same for every block of every model.

    Example:
        >>> sorted(set(gq.rotation.signs().tolist()))
        [-1.0, 1.0]
    """
    digest = np.frombuffer(hashlib.sha256(b"gizquant signs 1").digest(), np.uint8)
    return 1 - 2 * np.unpackbits(digest, count=BLOCK_SIZE, bitorder="little").astype(np.float32)


def hadamard(size: int) -> np.ndarray:
    """Sylvester's matrix, `(-1) ** popcount(i & j) / sqrt(size)`.

    Args:
        size: A power of two.

    Returns:
        Orthogonal float32 `[size, size]`.

    Raises:
        GizquantError: For any other size.

    Example:
        >>> gq.rotation.hadamard(4)[1].tolist()
        [0.5, -0.5, 0.5, -0.5]
    """
    if size < 1 or size & (size - 1):
        raise GizquantError(f"a Hadamard matrix needs a power of two, not {size}")
    index = np.arange(size)
    odd = np.bitwise_count(index[:, None] & index) & 1
    return (np.where(odd, -1, 1) / np.sqrt(size)).astype(np.float32)


@functools.cache
def signed_hadamard() -> np.ndarray:
    """`hadamard(128) * signs()`: the rotation of the codebook and float formats.

    Returns:
        Read-only, orthogonal float32 `[128, 128]`.

    Example:
        >>> matrix = gq.rotation.signed_hadamard()
        >>> np.allclose(matrix @ matrix.T, np.eye(128), atol=1e-6)
        True
    """
    matrix = hadamard(BLOCK_SIZE) * signs()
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
    """`H D v / sqrt(n)` for each block `v` of `n` values along the last axis.

    Args:
        values: `[..., blocks * n]`.
        signs: The diagonal `D`, `[n]`. By default, the 128 of `signs()`.

    Returns:
        float32, in the shape of `values`.

    Raises:
        GizquantError: If `n` is no power of two, or does not divide the last axis.

    Example:
        >>> gq.rotation.rotate([8, 0, 0, 0], signs=[1, -1, 1, 1]).tolist()
        [4.0, 4.0, 4.0, 4.0]
    """
    return transform(values, _with_signs(signs))


def unrotate(values: ArrayLike, signs: ArrayLike | None = None) -> Array:
    """The inverse of `rotate`.

    Args:
        values: `[..., blocks * n]`.
        signs: As they were given to `rotate`.

    Returns:
        float32, in the shape of `values`.

    Raises:
        GizquantError: As `rotate` does.

    Example:
        >>> gq.rotation.unrotate([4, 4, 4, 4], signs=[1, -1, 1, 1]).tolist()
        [8.0, 0.0, 0.0, 0.0]
    """
    return transform(values, _with_signs(signs).T)


def regular_sign(index: ArrayLike) -> np.ndarray:
    """The sign that the regular rotation gives to an input.

    Args:
        index: Integers of any shape.

    Returns:
        -1 where an index has an odd number of base-4 digits equal to 3, and 1 elsewhere.

    Example:
        >>> gq.rotation.regular_sign([0, 3, 15]).tolist()
        [1, -1, 1]
    """
    index = np.asarray(index)
    threes = index & (index >> 1) & _LOW_BIT_OF_EACH_BASE_4_DIGIT
    return np.where(np.bitwise_count(threes) & 1, -1, 1)


def regular_source(index: ArrayLike) -> np.ndarray:
    """The permutation between the orders of `regular_hadamard` and `regular_rotation`.

    Args:
        index: Integers of any shape.

    Returns:
        Each index with the two bits of each base-4 digit swapped. Doing so twice changes nothing.

    Example:
        >>> gq.rotation.regular_source([0, 1, 2, 3]).tolist()
        [0, 2, 1, 3]
    """
    index = np.asarray(index)
    low_bits = index & _LOW_BIT_OF_EACH_BASE_4_DIGIT
    high_bits = (index >> 1) & _LOW_BIT_OF_EACH_BASE_4_DIGIT
    return (low_bits << 1) | high_bits


@functools.cache
def regular_hadamard(size: int = ROTATED) -> np.ndarray:
    """ConvRot's matrix, which goes with the order of a W4 file.

    Args:
        size: A power of 4 from 4 to 4096.

    Returns:
        Read-only float32 `[size, size]`. It is symmetric, and its own inverse.

    Raises:
        GizquantError: For any other size.

    Example:
        >>> gq.rotation.regular_hadamard(4)[0].tolist()
        [0.5, 0.5, 0.5, -0.5]
    """
    if size not in REGULAR_SIZES:
        raise GizquantError(f"a regular rotation takes a power of 4 from 4 to 4096, not {size!r}")
    index = np.arange(size)
    matrix = (regular_sign(index[:, None] ^ index) / np.sqrt(size)).astype(np.float32)
    matrix.flags.writeable = False
    return matrix


def regular_rotation(size: int = ROTATED) -> np.ndarray:
    """The regular rotation as signs and then Sylvester's matrix.

    Args:
        size: A power of 4.

    Returns:
        Orthogonal float32 `[size, size]`.

    Example:
        >>> gq.rotation.regular_rotation(4)[1].tolist()
        [0.5, -0.5, 0.5, 0.5]
    """
    return (hadamard(size) * regular_sign(np.arange(size))).astype(np.float32)
