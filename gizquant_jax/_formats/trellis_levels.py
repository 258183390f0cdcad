"""The levels of a trellis: a hash of the *window*, the last bits of a stream of codes."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax._core.numbers import ceil_div
from gizquant_jax._core.packing import as_signed

STEP, OFFSET = np.array([0x1EEE, 0xC931], np.uint16).view(np.float16).astype(np.float32)
"""`(1024 + a sum of four bytes) * STEP + OFFSET` has a mean of 0 and a variance of 1."""
HALF_FLOAT_MASK, HALF_FLOAT_BITS = 0x8FFF8FFF, 0x3B603B60
"""`(word & HALF_FLOAT_MASK) ^ HALF_FLOAT_BITS` is two float16 numbers below 2 in magnitude."""


class Mixing(enum.IntEnum):
    """How the 32 bits of a hash add up to a level, which is nearly Gaussian."""

    SIGNED_BYTES = 0
    """The sum of four int8 numbers."""
    SCALED_BYTES = 1
    """The sum of four uint8 numbers, standardized and rounded to float16."""
    HALF_FLOATS = 2
    """The float16 sum of two float16 numbers, with their exponents forced into a range."""


class Hash(NamedTuple):
    """A level is the mixing of `window * multiplier + increment`, modulo 2 ** 32."""

    mixing: Mixing
    multiplier: int
    increment: int = 0
    """Signed bytes take none."""


@dataclasses.dataclass(frozen=True)
class TrellisLevels:
    """A level is a hash of the last `window` bits of a stream of codes, at most 16."""

    window: int
    hash: Hash

    def window_at(self, words: Sequence[Array], place: int, bits: int) -> Array:
        """The window of a place in a strand. `words` are the strand's, after the one before it."""
        last, shift = window_end(place, bits)
        window = words[last] >> shift if shift else words[last]
        if shift + self.window > 32:
            window |= words[last - 1] << (32 - shift)
        return window & np.uint32((1 << self.window) - 1)

    def of(self, windows: Array) -> Array:
        """The float32 level of each uint32 window."""
        levels = self.unrounded(windows)
        if self.hash.mixing is Mixing.SIGNED_BYTES:
            return levels
        # This rounds as float16 would. Levels too small for its exponent have few digits already.
        return lax.reduce_precision(levels, exponent_bits=8, mantissa_bits=10)

    def unrounded(self, windows: Array) -> Array:
        """The levels before any rounding to float16, for kernels that round to bfloat16 anyway."""
        mixing, multiplier, increment = self.hash
        hashed = windows * np.uint32(multiplier)
        if mixing is Mixing.SIGNED_BYTES:
            return (_sum_of_bytes(hashed ^ np.uint32(0x80808080)) - 4 * 128).astype(jnp.float32)
        hashed += np.uint32(increment)
        if mixing is Mixing.SCALED_BYTES:
            return (1024 + _sum_of_bytes(hashed)).astype(jnp.float32) * STEP + OFFSET
        halves = (hashed & np.uint32(HALF_FLOAT_MASK)) ^ np.uint32(HALF_FLOAT_BITS)
        return _float16_in_low_half(halves) + _float16_in_low_half(halves >> 16)


def window_end(place: Any, bits: int) -> tuple[Any, Any]:
    """The word in which a window ends, counted from 1, and the bits of it that follow."""
    end = (place + 1) * bits
    return ceil_div(end, 32), -end % 32


def _sum_of_bytes(words: Array) -> Array:
    """int32, from 0 to 1020."""
    low_bytes = np.uint32(0x00FF00FF)
    pairs = (words & low_bytes) + ((words >> 8) & low_bytes)
    return as_signed((pairs + (pairs >> 16)) & np.uint32(0xFFFF))


def _float16_in_low_half(words: Array) -> Array:
    """Its exponent field is from 12 to 15, so it is a whole multiple of `2 ** -13`."""
    magnitude = as_signed(((words & 0x3FF) | 0x400) << ((words >> 10) & 3))
    return jnp.where(words & 0x8000 != 0, -magnitude, magnitude).astype(jnp.float32) * 2.0**-13
