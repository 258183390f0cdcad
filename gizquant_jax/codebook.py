"""One-dimensional codebooks: fitting them, and looking values up in them."""

import functools
import math
from statistics import NormalDist

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gizquant_jax._core.lookup import lookup_msb_aligned, midpoints
from gizquant_jax.errors import GizquantError

__all__ = ["fit", "gaussian", "lookup", "thresholds"]


@functools.cache
def gaussian(bits: int) -> np.ndarray:
    """The Lloyd-Max codebook, which has the least squared error for a unit Gaussian.

    Args:
        bits: The width of a code.

    Returns:
        Read-only float64 `[2 ** bits]`, sorted upwards and symmetric about 0.

    Example:
        >>> gq.codebook.gaussian(2).round(2)
        array([-1.51, -0.45,  0.45,  1.51])
    """
    count, normal = 1 << (bits - 1), NormalDist()
    # With many values, their best density is that of a Gaussian sqrt(3) times as wide.
    quantiles = 0.5 + (np.arange(count) + 0.5) / count / 2
    magnitudes = np.array([3**0.5 * normal.inv_cdf(quantile) for quantile in quantiles])

    def lloyd_step(magnitudes: np.ndarray) -> np.ndarray:
        """How far the centroid of each cell lies from its present value."""
        edges = np.concatenate([[0], (magnitudes[1:] + magnitudes[:-1]) / 2, [np.inf]])
        mass = -np.diff([math.erfc(edge / 2**0.5) / 2 for edge in edges])
        first_moment = -np.diff([normal.pdf(edge) for edge in edges])
        return first_moment / mass - magnitudes

    # Newton's method finds where the step is 0. Lloyd's alone takes over 10,000 rounds at 8 bits.
    while np.abs(step := lloyd_step(magnitudes)).max() > 1e-11:
        nudges = 1e-6 * np.eye(count)
        jacobian = np.stack([(lloyd_step(magnitudes + nudge) - step) / 1e-6 for nudge in nudges]).T
        magnitudes = magnitudes - np.linalg.solve(jacobian, step)
    book = np.concatenate([-magnitudes[::-1], magnitudes])
    book.flags.writeable = False
    return book


def fit(samples: ArrayLike, bits: int) -> np.ndarray:
    """A codebook for some samples, by Lloyd's algorithm on the host.

    It starts evenly spaced over the samples' range, and runs until no sample changes its cell.

    Args:
        samples: Numbers of any shape, in any order.
        bits: The width of a code.

    Returns:
        float32 `[2 ** bits]`, sorted upwards.

    Raises:
        GizquantError: If there is no sample, or one is not finite.

    Example:
        >>> gq.codebook.fit([0, 1, 10, 11], bits=1)
        array([ 0.5, 10.5], dtype=float32)
    """
    ordered = np.sort(np.asarray(samples, np.float64), axis=None)
    if not ordered.size or not np.isfinite(ordered).all():
        raise GizquantError("a codebook needs at least one sample, and all of them finite")
    prefix_sums = np.concatenate([[0], np.cumsum(ordered)])
    count = 1 << bits
    book = ordered[0] + (np.arange(count) + 0.5) / count * (ordered[-1] - ordered[0])
    seen = set()  # Rounding could make the last cells cycle instead of rest.
    while True:
        boundaries = np.searchsorted(ordered, (book[1:] + book[:-1]) / 2)
        if (state := hash(boundaries.tobytes())) in seen:
            return book.astype(np.float32)
        seen.add(state)
        edges = np.concatenate([[0], boundaries, [ordered.size]])
        cell_sizes = np.diff(edges)
        centroids = np.diff(prefix_sums[edges]) / np.maximum(cell_sizes, 1)
        book = np.sort(np.where(cell_sizes > 0, centroids, book))


def thresholds(book: ArrayLike) -> Array:
    """The decision points between the neighbouring values of a codebook.

    Args:
        book: `[n]`, sorted upwards.

    Returns:
        The `n - 1` midpoints in float32, padded with infinity to a multiple of 16.

    Example:
        >>> gq.codebook.thresholds([-1, 0, 2])[:3].tolist()
        [-0.5, 1.0, inf]
    """
    return midpoints(book)


def lookup(book: ArrayLike, codes: ArrayLike, *, mirrored: bool = False) -> Array:
    """The value of each code.

    Args:
        book: `[2 ** n]` values.
        codes: Unsigned integers of any shape.
        mirrored: Whether `book` holds only magnitudes. Bit `n` of a code is then its sign.

    Returns:
        float32, in the shape of `codes`.

    Example:
        >>> gq.codebook.lookup([0.5, 1.5], [0, 1, 2, 3], mirrored=True).tolist()
        [0.5, 1.5, -0.5, -1.5]
    """
    book = jnp.asarray(book)
    bits = len(book).bit_length() - 1 + mirrored
    return lookup_msb_aligned(book, jnp.asarray(codes, jnp.uint32) << (32 - bits), mirrored)
