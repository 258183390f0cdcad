"""The kinds of levels: the ways in which a code stands for an unscaled number."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax._core import narrow_floats
from gizquant_jax._core.packing import as_signed
from gizquant_jax._formats.trellis_levels import TrellisLevels as TrellisLevels


@dataclasses.dataclass(frozen=True)
class IntegerLevels:
    """A level is its code, read as a whole number."""

    encoding: Literal["unsigned", "signed", "biased"]
    """Signed codes are in two's complement. Biased ones count up from the most negative level."""

    def of(self, msb_aligned_codes: Array, bits: int) -> Array:
        if self.encoding == "unsigned":
            return as_signed(msb_aligned_codes >> (32 - bits)).astype(jnp.float32)
        if self.encoding == "biased":  # Flipping the top bit gives two's complement.
            msb_aligned_codes ^= np.uint32(1 << 31)
        return (as_signed(msb_aligned_codes) >> (32 - bits)).astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class FloatLevels:
    """A code is the bits of a floating-point level."""

    dtype: Literal["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
    full_range: bool = False
    """Whether every group reaches the type's largest value, so that subnormals may be inexact."""

    def of(self, msb_aligned_codes: Array, bits: int) -> Array:
        return narrow_floats.widen(msb_aligned_codes, jnp.dtype(self.dtype))


@dataclasses.dataclass(frozen=True)
class TableLevels:
    """A code is an index into a table."""

    values: tuple[float, ...] | None = None
    """The table, which bfloat16 holds exactly. None means that it is the leaf "codebook"."""
    mirrored: bool = False
    """Whether the table holds magnitudes, and a code's top bit is its sign."""


@dataclasses.dataclass(frozen=True)
class CustomLevels:
    """Each weight has its own code, and only the format's `levels` method knows its level."""


@dataclasses.dataclass(frozen=True)
class BlockLevels:
    """Weights share their codes, and only the format's `decode_block` can take them apart."""


ScalarLevels = IntegerLevels | FloatLevels | TableLevels | CustomLevels
Levels = ScalarLevels | TrellisLevels | BlockLevels
