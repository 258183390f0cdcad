"""The byte layout of each GGUF block type that stays packed."""

from typing import NamedTuple


class Plane(NamedTuple):
    """Bits `start` to `start + width` of each code. A byte's fields are `stride` inputs apart."""

    start: int
    width: int
    stride: int


Pieces = tuple[tuple[int, int], ...]
"""Where the bits of one sub-scale lie, lowest first: (position in the `subs` field, width)."""


class Subs(NamedTuple):
    """The small whole numbers that multiply a block's scale and minimum for each of its groups."""

    size: int
    """Bytes in the field."""
    scales: tuple[Pieces, ...]
    mins: tuple[Pieces, ...] = ()
    zero: int = 0
    flip: int = 0
    """A sub-scale is `(stored ^ flip) - zero`."""

    @property
    def word_bits(self) -> int:
        return 16 if self.size % 4 else 32

    @property
    def limits(self) -> tuple[int, int]:
        return -self.zero, (1 << sum(width for _, width in self.scales[0])) - 1 - self.zero


class BlockType(NamedTuple):
    """A value is `scale * level`, plus a minimum where there is one; K types subtract theirs."""

    inputs: int
    fields: tuple[str | Plane, ...]
    """In the file's order: the float16 "scales" and "mins", the "subs", and the codes' planes."""
    subs: Subs | None = None
    levels: tuple[int, ...] | None = None
    """A table. Without one, types with a minimum count from 0, and the others are centred on it."""
    twos_complement: bool = False
    """Whether centred codes are stored so, rather than counted from the lowest."""
    fallback: str | None = None
    """What llama.cpp takes for rows that do not fill this type's blocks."""


_K_SUBS = Subs(
    size=12,
    scales=(
        *(((8 * j, 6),) for j in range(4)),
        *(((8 * (j + 8), 4), (8 * j + 6, 2)) for j in range(4)),
    ),
    mins=(
        *(((8 * (j + 4), 6),) for j in range(4)),
        *(((8 * (j + 8) + 4, 4), (8 * (j + 4) + 6, 2)) for j in range(4)),
    ),
)
_BYTE_SUBS = Subs(16, tuple(((8 * j, 8),) for j in range(16)), zero=128, flip=128)
_XS_SUBS = Subs(6, tuple(((16 + 4 * j, 4), (2 * j, 2)) for j in range(8)), zero=32)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_NIBBLES, _K_NIBBLES = Plane(0, 4, 16), Plane(0, 4, 32)

TYPES = {
    "Q4_K": BlockType(256, ("scales", "mins", "subs", _K_NIBBLES), _K_SUBS, fallback="Q5_0"),
    "Q5_K": BlockType(
        256, ("scales", "mins", "subs", Plane(4, 1, 32), _K_NIBBLES), _K_SUBS, fallback="Q5_1"
    ),
    "Q6_K": BlockType(
        256, (Plane(0, 4, 64), Plane(4, 2, 32), "subs", "scales"), _BYTE_SUBS, fallback="Q8_0"
    ),
    "Q4_0": BlockType(32, ("scales", _NIBBLES)),
    "Q5_0": BlockType(32, ("scales", Plane(4, 1, 1), _NIBBLES)),
    "Q5_1": BlockType(32, ("scales", "mins", Plane(4, 1, 1), _NIBBLES)),
    "Q8_0": BlockType(32, ("scales", Plane(0, 8, 1)), twos_complement=True),
    "IQ4_NL": BlockType(32, ("scales", _NIBBLES), levels=_IQ4),
    "IQ4_XS": BlockType(256, ("scales", "subs", _NIBBLES), _XS_SUBS, _IQ4, fallback="IQ4_NL"),
}
