"""EXL3, the trellis of exllamav3: the rings of t2 to t6, with longer windows and other hashes."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from gizquant_jax._core.packing import as_signed
from gizquant_jax._formats.trellis import Hash, Mixing, RingFormat, sum_of_bytes
from gizquant_jax.errors import GizquantError

_HASHES = {
    "3inst": Hash(Mixing.HALF_FLOATS, 89226354, 64248484),
    "mcg": Hash(Mixing.HALF_FLOATS, 0xCBAC1FED),
    "mul1": Hash(Mixing.SCALED_BYTES, 0x83DCD12D),
}
STEP, OFFSET = np.array([0x1EEE, 0xC931], np.uint16).view(np.float16).astype(np.float32)
"""They standardize 1024 plus a sum of bytes."""
HALF_FLOAT_MASK, HALF_FLOAT_BITS = 0x8FFF8FFF, 0x3B603B60
"""They turn any word into two float16 numbers below 2 in magnitude."""


def _float16_in_low_half(words: Array) -> Array:
    """Its exponent field is from 12 to 15, so it is a whole multiple of `2 ** -13`."""
    magnitude = as_signed(((words & 0x3FF) | 0x400) << ((words >> 10) & 3))
    return jnp.where(words & 0x8000 != 0, -magnitude, magnitude).astype(jnp.float32) * 2.0**-13


@dataclasses.dataclass(frozen=True)
class EXL3(RingFormat):
    """exl3: the layers of an exllamav3 checkpoint. They can be loaded, but not encoded.

    Args:
        width: The bits of code for each weight, from 1 to 8.
        codebook: The hash: "mul1", "mcg", or "3inst", which a file does not mark.

    Raises:
        GizquantError: For any other value.

    Example:
        >>> gq.formats.parse_format("exl3:width=3")
        EXL3(width=3, codebook='mul1')
    """

    width: int = 4
    codebook: str = "mul1"

    rotation_size: ClassVar[int] = 128  # type: ignore[misc]
    scale_dtype: ClassVar[DTypeLike] = jnp.float16  # type: ignore[misc]
    name = "exl3"
    window = 16
    encodes = False

    def __post_init__(self) -> None:
        if self.width not in range(1, 9):
            raise GizquantError(f"exl3 has a width of 1 to 8 bits, not {self.width!r}")
        if self.codebook not in _HASHES:
            raise GizquantError(f"exl3's codebook is {', '.join(_HASHES)}, not {self.codebook!r}")

    @property
    def bits(self) -> int:  # type: ignore[override]
        return self.width

    @property
    def hash(self) -> Hash:
        return _HASHES[self.codebook]

    def unrounded_level(self, windows: Array) -> Array:
        mixing, multiplier, increment = self.hash
        hashed = windows * np.uint32(multiplier) + np.uint32(increment)
        if mixing is Mixing.SCALED_BYTES:
            return (1024 + sum_of_bytes(hashed)).astype(jnp.float32) * STEP + OFFSET
        halves = (hashed & np.uint32(HALF_FLOAT_MASK)) ^ np.uint32(HALF_FLOAT_BITS)
        return _float16_in_low_half(halves) + _float16_in_low_half(halves >> 16)

    def level(self, windows: Array) -> Array:
        # To float16's precision. A level too small for its exponent has few enough digits already.
        return lax.reduce_precision(
            self.unrounded_level(windows), exponent_bits=8, mantissa_bits=10
        )
