"""Rotating in a warp's registers.

A *strip* is 256 neighbouring values, seen as a matrix `X` of 16 x 16. A thread has four neighbours
in each half of it, so loads and stores coalesce. Up to the signs of their rows and columns,
Hadamard's matrices are Kronecker products, so a rotation is `outer @ X @ inner.T`: two small
products on the matrix cores, with no shared memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Ref
from gizquant_jax.pallas.gpu import per_thread
from gizquant_jax.pallas.gpu.inline_mosaic import Threads
from gizquant_jax.pallas.gpu.per_thread import MMA_ORDER, QUAD

STRIP = 256
_SIDE = 16


def block_size(rotation: np.ndarray | None) -> int:
    """The values that a kernel rotates together: a strip, or either half of one."""
    return BLOCK_SIZE if rotation is None else max(len(rotation), BLOCK_SIZE)


def positions(threads: Threads, size: int) -> tuple[Array, Array]:
    """The row and the column of each thread's values, when strips fill rows of `size` values."""
    offset = threads.iota(0) * STRIP + threads.iota(1) * QUAD
    return offset >> (size.bit_length() - 1), offset & (size - 1)


def constants(rotation: np.ndarray) -> np.ndarray:
    """A strip of 0 and ±1 for each of: the inputs' signs, `inner`, `outer`, the results' signs."""

    def first_nonzero_of_rows(matrix: np.ndarray) -> np.ndarray:
        return matrix[np.arange(STRIP), (matrix != 0).argmax(axis=1)]

    matrix = np.kron(np.eye(STRIP // len(rotation)), rotation / np.abs(rotation).max())
    result_signs = np.sign(first_nonzero_of_rows(matrix))
    matrix *= result_signs[:, None]
    input_signs = np.sign(first_nonzero_of_rows(matrix.T))
    matrix *= input_signs
    tiles = matrix.reshape(_SIDE, _SIDE, _SIDE, _SIDE).swapaxes(1, 2)
    inner = np.sign(tiles[0, 0])
    outer = np.sign((tiles * inner).sum(axis=(2, 3)))
    assert np.array_equal(np.kron(outer, inner), matrix)  # `common.unsupported` sees to it.
    # Each product leaves its columns in `MMA_ORDER`, which these two orders make up for.
    inner, outer = inner[np.argsort(MMA_ORDER)], outer[:, MMA_ORDER]
    return np.stack([input_signs, inner.ravel(), outer.ravel(), result_signs]).astype(np.int8)


class Rotator(NamedTuple):
    """Rotates the strips of one kernel. It holds the rotation's `constants` in registers."""

    threads: Threads
    size: int
    """The rotation's `block_size`."""
    signs: list[Array]
    inner: list[Array]
    outer: list[Array]
    factors: list[Array]

    @classmethod
    def load(cls, threads: Threads, rotation: np.ndarray, constants_ref: Ref) -> "Rotator":
        def strip(row: int) -> list[Array]:
            quad = per_thread.load(threads, constants_ref, threads.full(row), column)
            return [value.astype(jnp.int32).astype(jnp.float32) for value in quad]

        column = threads.iota(1) * QUAD
        signs, inner, outer, result_signs = map(strip, range(constants_ref.shape[0]))
        factors = [sign * float(np.abs(rotation).max()) for sign in result_signs]
        return cls(threads, block_size(rotation), signs, inner, outer, factors)

    def rotate(self, values: Sequence[Array], dtype: DTypeLike) -> list[Array]:
        """Strips in float32, as precise as a result of `dtype` needs."""
        terms = common.FLOAT32_TERMS if dtype == jnp.int8 else common.terms_for(dtype)
        input_terms = 1 if values[0].dtype == jnp.bfloat16 else terms
        signed = _times([value.astype(jnp.float32) for value in values], self.signs)
        halfway = per_thread.multiply(self.threads, self.inner, signed, input_terms)
        if self.size == STRIP:
            rotated = per_thread.multiply(self.threads, self.outer, halfway, terms)
        else:
            rotated = self._mix_within_halves(halfway, terms)
        return _times(rotated, self.factors)

    def _mix_within_halves(self, halfway: list[Array], terms: int) -> list[Array]:
        """Rotate each half by itself: they may be two tokens, and `0 * NaN` would spoil both."""
        zeros = [self.threads.full(0).astype(jnp.float32)] * 2
        first = per_thread.multiply(self.threads, self.outer, halfway[:2] + zeros, terms)
        second = per_thread.multiply(self.threads, self.outer, zeros + halfway[2:], terms)
        in_first = self.threads.iota(1) < BLOCK_SIZE // QUAD
        return [jnp.where(in_first, *both) for both in zip(first, second, strict=True)]


def _times(values: Sequence[Array], factors: Sequence[Array]) -> list[Array]:
    return [value * factor for value, factor in zip(values, factors, strict=True)]
