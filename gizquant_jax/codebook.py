"""One-dimensional codebooks: fitting them, finding the nearest value, and looking one up."""

import functools
import math
import operator
from collections.abc import Sequence
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gizquant_jax._core.packing import as_signed
from gizquant_jax.errors import GizquantError

__all__ = ["fit", "gaussian", "lookup", "nearest", "nearest_value", "thresholds"]

# Comparisons and selects vectorize and gathers do not, so selects win up to this many values.
__all__ = ["fit", "gaussian", "lookup", "thresholds"]

_MOST_SELECTS = 16


@functools.cache
def gaussian(bits: int) -> np.ndarray:
    """The `2 ** bits` sorted values of least squared error for a unit Gaussian (Lloyd-Max)."""
    count, normal = 1 << (bits - 1), NormalDist()
    # With many values, their best density is that of a Gaussian sqrt(3) times as wide.
    book = np.array([3**0.5 * normal.inv_cdf(0.5 + (i + 0.5) / count / 2) for i in range(count)])

    def drift(book: np.ndarray) -> np.ndarray:
        edges = np.concatenate([[0], (book[1:] + book[:-1]) / 2, [np.inf]])
        mass = -np.diff([math.erfc(edge / 2**0.5) / 2 for edge in edges])
        return -np.diff([normal.pdf(edge) for edge in edges]) / mass - book

    # Newton's method on Lloyd's step, which alone needs tens of thousands of rounds at 8 bits.
    while np.abs(step := drift(book)).max() > 1e-11:
        slopes = np.stack([(drift(book + nudge) - step) / 1e-6 for nudge in 1e-6 * np.eye(count)])
        book = book - np.linalg.solve(slopes.T, step)
    mirrored = np.concatenate([-book[::-1], book])
    mirrored.flags.writeable = False
    return mirrored


def fit(samples: ArrayLike, bits: int) -> np.ndarray:
    """A sorted book of `2 ** bits` values for the samples, by Lloyd's algorithm on the host.

    It starts evenly spaced over the samples' range, and runs until no sample changes its value.
    """
    ordered = np.sort(np.asarray(samples, np.float64), axis=None)
    if not ordered.size or not np.isfinite(ordered).all():
        raise GizquantError("a codebook needs at least one sample, and all of them finite")
    sums = np.concatenate([[0], np.cumsum(ordered)])
    count = 1 << bits
    book = ordered[0] + (np.arange(count) + 0.5) / count * (ordered[-1] - ordered[0])
    seen = set()  # Rounding could make the last cells cycle instead of rest.
    while True:
        cuts = np.searchsorted(ordered, (book[1:] + book[:-1]) / 2)
        if (state := hash(cuts.tobytes())) in seen:
            return book.astype(np.float32)
        seen.add(state)
        edges = np.concatenate([[0], cuts, [ordered.size]])
        sizes = np.diff(edges)
        book = np.sort(np.where(sizes > 0, np.diff(sums[edges]) / np.maximum(sizes, 1), book))


def checked(book: ArrayLike, bits: int) -> Array:
    """A user's book as float32, once its size and, outside `jit`, its order are checked."""
    if np.shape(book) != (1 << bits,):
        raise GizquantError(
            f"a codebook of {bits} bits has shape ({1 << bits},), not {np.shape(book)}"
        )
    if not isinstance(book, jax.core.Tracer):
        values = np.asarray(book, np.float32)
        if not (np.isfinite(values).all() and (np.diff(values) >= 0).all() and values.any()):
            raise GizquantError("a codebook must be finite, sorted upwards and not all zero")
    return jnp.asarray(book, jnp.float32)


def thresholds(book: ArrayLike) -> Array:
    """The midpoints of a sorted book, padded with infinity to a multiple of 16."""
    book = jnp.asarray(book, jnp.float32)
    midpoints = (book[1:] + book[:-1]) / 2
    return jnp.pad(midpoints, (0, -len(midpoints) % 16), constant_values=jnp.inf)


def nearest(values: Array, book: Array, cut: Array | None = None) -> Array:
    """The uint32 index of the nearest value in a sorted book of `2 ** n`; the lower on a tie.

    With `cut`, a value takes the upper of its two neighbours if it lies more than that share of
    the way there.
    """
    if cut is not None:
        book = book.astype(jnp.float32)
        upper = jnp.clip(jnp.searchsorted(book, values, method="scan_unrolled"), 1, len(book) - 1)
        low, high = _gather(book, upper - 1), _gather(book, upper)
        return (upper - (values - low <= cut * (high - low))).astype(jnp.uint32)
    edges = thresholds(book)
    index = jnp.zeros_like(values, jnp.uint32)
    if len(book) <= _MOST_SELECTS:
        for i in range(len(book) - 1):
            index += values > edges[i]
        return index
    step = len(book)
    while step := step // 2:
        index += jnp.where(values > _gather(edges, index + (step - 1)), jnp.uint32(step), 0)
    return index


def nearest_value(values: Array, book: Array) -> Array:
    """`book[nearest(values, book)]`, in float32."""
    book = book.astype(jnp.float32)
    if len(book) > _MOST_SELECTS:
        return _gather(book, nearest(values, book))
    edges, level = thresholds(book), book[0]
    for i in range(len(book) - 1):
        level = jnp.where(values > edges[i], book[i + 1], level)
    return level


def _gather(table: Array, index: Array) -> Array:
    return table.at[index].get(mode="promise_in_bounds")


def lookup(book: ArrayLike, codes: ArrayLike, *, mirrored: bool = False) -> Array:
    """The float32 value of each code.

    A mirrored book is given by its magnitudes alone; a code's top bit is then its sign.
    """
    book = jnp.asarray(book)
    bits = len(book).bit_length() - 1 + mirrored
    return lookup_leading(book, jnp.asarray(codes, jnp.uint32) << (32 - bits), mirrored)


def _select(options: list[Array], leading: Array, lowest: int) -> Array:
    """Choose among `2 ** n` scalars by the `n` bits from `lowest` up.

    Each option overrides those before it where all the bits of its number are set. Unlike in a
    tree, every condition is then a sign bit used once, which a CPU's blend reads for free.
    """
    chosen = options[0]
    for number, option in enumerate(options[1:], 1):
        index_bits = [leading << (31 - lowest - bit) for bit in range(8) if number >> bit & 1]
        all_set = as_signed(functools.reduce(operator.and_, index_bits)) < 0
        chosen = jnp.where(all_set, option, chosen)
    return chosen


def lookup_four(book: Array, planes: Sequence[Array]) -> list[Array]:
    """The float32 values of a mirrored bfloat16 book for the four codes in each word's bytes.

    `planes[n]` has bit `n` of the codes. One bitwise select serves a byte of all four values.
    """
    *magnitude, sign = planes
    masks = [(plane << 8) - plane for plane in magnitude]

    def chosen(table: Array) -> Array:
        options = list(table * 0x01010101)
        for mask in masks:
            options = [a ^ (a ^ b) & mask for a, b in zip(options[::2], options[1::2], strict=True)]
        return options[0]

    raw = lax.bitcast_convert_type(book, jnp.uint16).astype(jnp.uint32)
    high, low = chosen(raw >> 8) ^ sign << 7, chosen(raw & 255)
    upper = np.uint32(0xFF00FF00)
    pairs = [high << 8 & upper | low & ~upper, high & upper | low >> 8 & ~upper]
    halves = [pair << 16 for pair in pairs] + [pair & np.uint32(0xFFFF0000) for pair in pairs]
    return [lax.bitcast_convert_type(half, jnp.float32) for half in halves]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def lookup_leading(book: Array, leading: Array, mirrored: bool) -> Array:
    """`lookup` for codes in the top bits of their words."""
    lowest = 33 - len(book).bit_length() - mirrored
    if book.dtype == jnp.bfloat16 and len(book) <= 2 * _MOST_SELECTS:
        # Two values share a word and a shift picks one, which halves the selects.
        halves = lax.bitcast_convert_type(book, jnp.uint16).astype(jnp.uint32)
        pair = _select(list(halves[0::2] << 16 | halves[1::2]), leading, lowest + 1)
        raw = (pair << ((leading >> (lowest - 4)) & 16)) & np.uint32(0xFFFF0000)
    else:
        table = lax.bitcast_convert_type(book.astype(jnp.float32), jnp.uint32)
        if len(book) <= _MOST_SELECTS:
            raw = _select(list(table), leading, lowest)
        else:
            raw = _gather(table, (leading >> lowest) & (len(book) - 1))
    if mirrored:
        raw ^= leading & np.uint32(1 << 31)
    return lax.bitcast_convert_type(raw, jnp.float32)


@lookup_leading.defjvp
def _lookup_jvp(
    mirrored: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    book, leading = primals
    change = tangents[0].astype(jnp.float32)
    table = jnp.concatenate([change, -change]) if mirrored else change
    codes = leading >> (33 - len(table).bit_length())
    return lookup_leading(book, leading, mirrored), _gather(table, codes)
