"""Unbiased rounding to small floats, with noise that costs a few integer operations a value."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_FLOAT32_MANTISSA_BITS = 23
_FLOAT32_BIAS = 127


def mixed(words: Array) -> Array:
    """MurmurHash3's last step: a bijection of uint32 in which each bit moves all the others."""
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


def _noise(values: Array, seed: Array) -> Array:
    """uint32 hashes of the seed, each position and the float32 value there.

    So the layers of a `scan` and the shards of a `shard_map`, which all get one seed, still draw
    independently.
    """
    noise = lax.bitcast_convert_type(values, jnp.uint32) ^ seed
    for axis, size in enumerate(values.shape):
        along_axis = [size if other == axis else 1 for other in range(values.ndim)]
        noise += mixed(lax.broadcasted_iota(jnp.uint32, along_axis, axis) + np.uint32(axis << 28))
    return mixed(noise)


def rounded(steps: Array, seed: Array | None) -> Array:
    """float32 values as whole numbers: the nearest, or with a uint32 seed right on average."""
    if seed is None:
        return lax.round(steps, lax.RoundingMethod.TO_NEAREST_EVEN)
    threshold = (_noise(steps, seed) >> 8).astype(jnp.float32) * 2.0**-24
    below = jnp.floor(steps)
    return below + (steps - below > threshold).astype(jnp.float32)


def rounded_to_bfloat16(values: Array, seed: Array) -> Array:
    """float32 values as bfloat16, right on average. One that bfloat16 holds stays as it is."""
    bits = lax.bitcast_convert_type(values, jnp.uint32) + (_noise(values, seed) >> 16)
    upper_half = lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)
    return jnp.where(jnp.isnan(values), jnp.nan, upper_half)


def power_of_two(exponents: Array) -> Array:
    """Exact, unlike `exp2`, for int32 exponents from -126 to 127."""
    bits = (exponents + _FLOAT32_BIAS) << _FLOAT32_MANTISSA_BITS
    return lax.bitcast_convert_type(bits, jnp.float32)


def exponent_of(magnitudes: Array) -> Array:
    """The floor of the binary logarithm, as int32."""
    bits = lax.bitcast_convert_type(magnitudes, jnp.int32)
    return (bits >> _FLOAT32_MANTISSA_BITS) - _FLOAT32_BIAS


@dataclasses.dataclass(frozen=True)
class Minifloat:
    """Magnitudes with subnormals and without infinities. Code 1 is 1.0, and codes count upward."""

    exponent_bits: int
    mantissa_bits: int

    @property
    def bits(self) -> int:
        return self.exponent_bits + self.mantissa_bits

    @property
    def largest(self) -> float:
        significand = (2 << self.mantissa_bits) - 1
        return float(significand << ((1 << self.exponent_bits) - 2))

    def encode(self, magnitudes: Array, seed: Array | None) -> Array:
        """int32 codes for float32 values from 0 to `largest`."""
        shift = jnp.maximum(exponent_of(magnitudes) - self.mantissa_bits, 0)
        significand = rounded(magnitudes * power_of_two(-shift), seed).astype(jnp.int32)
        # A significand that was rounded up to the next power of two carries into the exponent.
        return jnp.minimum((shift << self.mantissa_bits) + significand, (1 << self.bits) - 1)

    def decode(self, codes: Array) -> Array:
        shift = jnp.maximum((codes >> self.mantissa_bits) - 1, 0)
        significand = codes - (shift << self.mantissa_bits)
        return significand.astype(jnp.float32) * power_of_two(shift)
