"""Choosing the signs in a trellis's scales, so that its rotations spread a matrix evenly.

Random signs serve a matrix whose rows are independent. If the rows of a block are alike, as in a
matrix of low rank, some rotated rows come out large and others small. The levels then have heavy
tails, which a trellis clips. Other signs even out those variances, and cost no bits.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._formats.scale_search import divide

_MOST_FLIPS = 24
_LEAST_GAIN = 0.004
"""A flip must lower the rotated rows' fourth moment by this share. Gaussian noise offers less."""


def gram_blocks(rows: Array, size: int) -> Array:
    """`[blocks, size, size]`: the inner products of the rows within each block."""
    blocks = rows.reshape(-1, size, rows.shape[1])
    return jnp.matmul(blocks, blocks.mT, precision=lax.Precision.HIGHEST)


def _flips_of_block(gram: Array) -> Array:
    # Let `c[m]` be the sum over `a` of `gram[a, a ^ m] / trace(gram)`. The variances of the rotated
    # rows are the Hadamard transform of `c`, so their spread is the sum of `c[m] ** 2` for `m > 0`.
    size = len(gram)
    rows, masks = jnp.indices((size, size - 1), jnp.int32)
    partners = rows ^ (masks + 1)

    def flip_best_row(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        terms, flips = state
        # Each row is part of two equal terms of every sum, and its flip negates both.
        changes = 4 * terms
        gains = (changes * (2 * terms.sum(axis=0, keepdims=True) - changes)).sum(axis=1)
        best = jnp.where(gains.max() > _LEAST_GAIN, jnp.argmax(gains), -1)
        terms = jnp.where((rows == best) | (partners == best), -terms, terms)
        return terms, jnp.where(rows[:, 0] == best, -flips, flips)

    terms = jnp.take_along_axis(gram, partners, axis=1, mode="promise_in_bounds")
    state = divide(terms, jnp.trace(gram)), jnp.ones_like(terms[:, 0])
    return lax.fori_loop(0, _MOST_FLIPS, flip_best_row, state)[1]


def flips(grams: Array) -> Array:
    """1 or -1 for each row, given `gram_blocks` of the rows with their present signs."""
    return jax.vmap(_flips_of_block)(grams).ravel()
