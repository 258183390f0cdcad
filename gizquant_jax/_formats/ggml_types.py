"""The byte layout of each GGUF block type that has float16 scales and a code for each weight."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from gizquant_jax._core.packing import as_signed


class BytePlane(NamedTuple):
    """Bits `start` to `start + width` of each code. A byte's fields are `stride` inputs apart."""

    start: int
    width: int
    stride: int


BitFields = tuple[tuple[int, int], ...]
"""Where the bits of one sub-scale lie, lowest first: (position in the `subs` field, width)."""


class SubScales(NamedTuple):
    """The small whole numbers that multiply a block's scale and minimum for each of its groups."""

    nbytes: int
    scales: tuple[BitFields, ...]
    mins: tuple[BitFields, ...] = ()
    zero: int = 0
    flip: int = 0
    """A sub-scale is `(stored ^ flip) - zero`."""

    @property
    def word_bits(self) -> int:
        """The widest words that the field fills."""
        return 16 if self.nbytes % 4 else 32

    @property
    def words(self) -> int:
        return 8 * self.nbytes // self.word_bits

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest sub-scale."""
        bits = sum(width for _, width in self.scales[0])
        return -self.zero, (1 << bits) - 1 - self.zero

    def value(self, fields: BitFields, read: Callable[[str, int], Array]) -> Array:
        """One sub-scale as a float32. `read("subs", index)` gives a word of the block."""
        parts, bits_read = [], 0
        for position, width in fields:
            word, shift = divmod(position, self.word_bits)
            field = (read("subs", word) >> shift) & ((1 << width) - 1)
            parts.append(field << bits_read)
            bits_read += width
        unsigned = functools.reduce(jnp.bitwise_or, parts) ^ self.flip
        return (as_signed(unsigned) - self.zero).astype(jnp.float32)


class BlockType(NamedTuple):
    """A value is `scale * level`, plus a minimum where there is one; K types subtract theirs."""

    inputs: int
    fields: tuple[str | BytePlane, ...]
    """In the file's order: the float16 "scales" and "mins", the "subs", and the codes' planes."""
    sub_scales: SubScales | None = None
    levels: tuple[int, ...] | None = None
    """A table. Without one, types with a minimum count from 0, and the others are centred on it."""
    twos_complement: bool = False
    """Whether centred codes are stored so, rather than counted from the lowest."""
    fallback: str | None = None
    """What llama.cpp takes for rows that do not fill this type's blocks."""
    encodes: bool = True
    """False for the types that are meant for models which were trained in them."""


# Eight 6-bit scales and mins in 12 bytes. The first four of each have the low 6 bits of a byte.
# The last four have a nibble in bytes 8 to 11, and the top 2 bits that the first four left over.
_K_SUB_SCALES = SubScales(
    nbytes=12,
    scales=(
        *(((8 * byte, 6),) for byte in range(4)),
        *(((8 * (byte + 8), 4), (8 * byte + 6, 2)) for byte in range(4)),
    ),
    mins=(
        *(((8 * (byte + 4), 6),) for byte in range(4)),
        *(((8 * (byte + 8) + 4, 4), (8 * (byte + 4) + 6, 2)) for byte in range(4)),
    ),
)
_INT8_SUB_SCALES = SubScales(
    nbytes=16, scales=tuple(((8 * group, 8),) for group in range(16)), zero=128, flip=128
)
# The high 2 bits of all eight scales come first, and then their nibbles.
_XS_SUB_SCALES = SubScales(
    nbytes=6, scales=tuple(((16 + 4 * group, 4), (2 * group, 2)) for group in range(8)), zero=32
)
# Each group has a byte: its scale in the low nibble, and its min in the high one.
_Q2_SUB_SCALES = SubScales(
    nbytes=16,
    scales=tuple(((8 * group, 4),) for group in range(16)),
    mins=tuple(((8 * group + 4, 4),) for group in range(16)),
)
# Sixteen 6-bit scales: their nibbles fill 8 bytes, and their high 2 bits the other 4.
_Q3_SUB_SCALES = SubScales(
    nbytes=12,
    scales=tuple(
        ((8 * (group % 8) + 4 * (group // 8), 4), (8 * (8 + group % 4) + 2 * (group // 4), 2))
        for group in range(16)
    ),
    zero=32,
)
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_NIBBLES, _FIFTH_BITS = BytePlane(0, 4, 16), BytePlane(4, 1, 1)
_K_NIBBLES, _K_FIFTH_BITS = BytePlane(0, 4, 32), BytePlane(4, 1, 32)
_K_LOW_TWO_BITS, _K_THIRD_BITS = BytePlane(0, 2, 32), BytePlane(2, 1, 32)

TYPES = {
    "Q4_K": BlockType(256, ("scales", "mins", "subs", _K_NIBBLES), _K_SUB_SCALES, fallback="Q5_0"),
    "Q5_K": BlockType(
        256, ("scales", "mins", "subs", _K_FIFTH_BITS, _K_NIBBLES), _K_SUB_SCALES, fallback="Q5_1"
    ),
    "Q6_K": BlockType(
        256,
        (BytePlane(0, 4, 64), BytePlane(4, 2, 32), "subs", "scales"),
        _INT8_SUB_SCALES,
        fallback="Q8_0",
    ),
    "Q4_0": BlockType(32, ("scales", _NIBBLES)),
    "Q5_0": BlockType(32, ("scales", _FIFTH_BITS, _NIBBLES)),
    "Q5_1": BlockType(32, ("scales", "mins", _FIFTH_BITS, _NIBBLES)),
    "Q8_0": BlockType(32, ("scales", BytePlane(0, 8, 1)), twos_complement=True),
    "IQ4_NL": BlockType(32, ("scales", _NIBBLES), levels=_IQ4_LEVELS),
    "IQ4_XS": BlockType(
        256, ("scales", "subs", _NIBBLES), _XS_SUB_SCALES, _IQ4_LEVELS, fallback="IQ4_NL"
    ),
    "Q4_1": BlockType(32, ("scales", "mins", _NIBBLES)),
    "Q2_K": BlockType(
        256, ("subs", _K_LOW_TWO_BITS, "scales", "mins"), _Q2_SUB_SCALES, fallback="Q4_0"
    ),
    "Q3_K": BlockType(
        256, (_K_THIRD_BITS, _K_LOW_TWO_BITS, "subs", "scales"), _Q3_SUB_SCALES, fallback="Q4_0"
    ),
    "TQ2_0": BlockType(256, (_K_LOW_TWO_BITS, "scales"), levels=(-1, 0, 1, 2), encodes=False),
    "Q1_0": BlockType(128, ("scales", BytePlane(0, 1, 1)), levels=(-1, 1), encodes=False),
}
