"""Searching and reading small sorted tables, in forms that a CPU vectorizes."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gizquant_jax._core.packing import as_signed

_MOST_SELECTS = 16
"""Comparisons and selects vectorize and gathers do not, so selects win up to this many values."""

_HIGH_HALF = np.uint32(0xFFFF0000)
_SIGN_BIT = np.uint32(1 << 31)


def _gather(table: Array, index: Array) -> Array:
    return table.at[index].get(mode="promise_in_bounds")


def midpoints(table: ArrayLike) -> Array:
    """The points between neighbouring values, padded with infinity to a multiple of 16."""
    table = jnp.asarray(table, jnp.float32)
    between = (table[1:] + table[:-1]) / 2
    return jnp.pad(between, (0, -len(between) % 16), constant_values=jnp.inf)


def nearest_index(values: Array, table: Array, threshold: Array | None = None) -> Array:
    """The uint32 index of the nearest value in a sorted table of `2 ** n`; the lower on a tie.

    With a `threshold`, a value takes the upper of its two neighbours if it lies more than that
    fraction of the way there.
    """
    if threshold is not None:
        table = table.astype(jnp.float32)
        upper = jnp.searchsorted(table, values, method="scan_unrolled")
        upper = jnp.clip(upper, 1, len(table) - 1)
        low, high = _gather(table, upper - 1), _gather(table, upper)
        stays_low = values - low <= threshold * (high - low)
        return (upper - stays_low).astype(jnp.uint32)
    edges = midpoints(table)
    index = jnp.zeros_like(values, jnp.uint32)
    if len(table) <= _MOST_SELECTS:
        for edge in range(len(table) - 1):
            index += values > edges[edge]
        return index
    step = len(table) // 2
    while step:  # A binary search.
        above = values > _gather(edges, index + (step - 1))
        index += jnp.where(above, jnp.uint32(step), 0)
        step //= 2
    return index


def nearest_value(values: Array, table: Array) -> Array:
    """`table[nearest_index(values, table)]`, in float32."""
    table = table.astype(jnp.float32)
    if len(table) > _MOST_SELECTS:
        return _gather(table, nearest_index(values, table))
    edges, nearest = midpoints(table), table[0]
    for edge in range(len(table) - 1):
        nearest = jnp.where(values > edges[edge], table[edge + 1], nearest)
    return nearest


def _select(options: list[Array], words: Array, lowest_bit: int) -> Array:
    """Choose among `2 ** n` scalars by the `n` bits of each word from `lowest_bit` up.

    Each option overrides those before it where all the bits of its index are set. Unlike in a
    tree, every condition is then a sign bit used once, which a CPU's blend reads for free.
    """
    chosen = options[0]
    for index, option in enumerate(options[1:], 1):
        as_signs = [words << (31 - lowest_bit - bit) for bit in range(8) if (index >> bit) & 1]
        all_set = as_signed(functools.reduce(operator.and_, as_signs)) < 0
        chosen = jnp.where(all_set, option, chosen)
    return chosen


def lookup_four(magnitudes: Array, code_bits: Sequence[Array]) -> list[Array]:
    """The float32 values of a mirrored bfloat16 table for the four codes in each word's bytes.

    `code_bits` are as `packing.extract_bits` gives them. One bitwise select then serves a byte of
    all four values.
    """
    *index_bits, sign = code_bits
    byte_masks = [(bit << 8) - bit for bit in index_bits]

    def select_bytes(table: Array) -> Array:
        options = list(table * 0x01010101)
        for mask in byte_masks:
            pairs = zip(options[::2], options[1::2], strict=True)
            options = [if_clear ^ ((if_clear ^ if_set) & mask) for if_clear, if_set in pairs]
        return options[0]

    table_bits = lax.bitcast_convert_type(magnitudes, jnp.uint16).astype(jnp.uint32)
    high_bytes = select_bytes(table_bits >> 8) ^ (sign << 7)
    low_bytes = select_bytes(table_bits & 0xFF)
    odd_bytes = np.uint32(0xFF00FF00)
    pairs = [
        ((high_bytes << 8) & odd_bytes) | (low_bytes & ~odd_bytes),
        (high_bytes & odd_bytes) | ((low_bytes >> 8) & ~odd_bytes),
    ]
    values = [pair << 16 for pair in pairs] + [pair & _HIGH_HALF for pair in pairs]
    return [lax.bitcast_convert_type(value, jnp.float32) for value in values]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def lookup_msb_aligned(table: Array, msb_aligned_codes: Array, mirrored: bool) -> Array:
    """The float32 value of each code. For a mirrored table, a code's top bit is its sign."""
    index_bits = len(table).bit_length() - 1
    lowest_bit = 32 - index_bits - mirrored
    if table.dtype == jnp.bfloat16 and len(table) <= 2 * _MOST_SELECTS:
        # Two values share a word and a shift picks one, which halves the selects.
        halves = lax.bitcast_convert_type(table, jnp.uint16).astype(jnp.uint32)
        pairs = (halves[0::2] << 16) | halves[1::2]
        pair = _select(list(pairs), msb_aligned_codes, lowest_bit + 1)
        shift = (msb_aligned_codes >> (lowest_bit - 4)) & 16
        value_bits = (pair << shift) & _HIGH_HALF
    else:
        table_bits = lax.bitcast_convert_type(table.astype(jnp.float32), jnp.uint32)
        if len(table) <= _MOST_SELECTS:
            value_bits = _select(list(table_bits), msb_aligned_codes, lowest_bit)
        else:
            value_bits = _gather(table_bits, (msb_aligned_codes >> lowest_bit) & (len(table) - 1))
    if mirrored:
        value_bits ^= msb_aligned_codes & _SIGN_BIT
    return lax.bitcast_convert_type(value_bits, jnp.float32)


@lookup_msb_aligned.defjvp
def _lookup_jvp(
    mirrored: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    table, msb_aligned_codes = primals
    tangent = tangents[0].astype(jnp.float32)
    if mirrored:
        tangent = jnp.concatenate([tangent, -tangent])
    bits = len(tangent).bit_length() - 1
    codes = msb_aligned_codes >> (32 - bits)
    return lookup_msb_aligned(table, msb_aligned_codes, mirrored), _gather(tangent, codes)
