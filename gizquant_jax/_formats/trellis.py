"""t2 to t6: trellis codes, rotated on both sides. docs/trellis.md specifies the bytes.

A tile of 16 x 16 weights is coded as a *ring* of bits. Each weight adds `bits` of them, and its
level is a hash of the *window* that ends there. A ring has 8 *strands*, each of which codes two
rows of the tile in `bits` words.
"""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from gizquant_jax import rotation
from gizquant_jax._core.packing import SLAB
from gizquant_jax._formats import trellis_search
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.decoding import Decoding, ScaleSpec
from gizquant_jax._formats.trellis_levels import Hash, Mixing, TrellisLevels, window_end
from gizquant_jax._formats.weight_types import TrellisWeight
from gizquant_jax.errors import GizquantError

TILE_SIZE = 16
"""The rows of a tile, and its inputs."""
STRANDS = 8
"""The strands in a ring."""
STRAND_SIZE = 32
RING_SIZE = STRANDS * STRAND_SIZE

_PLACE_SHAPE = (4, 2, 2, 2)
"""A place in a strand, by pair of inputs, half of the rows, half of the inputs, and parity."""

# Each multiplier is the best of 240 drawn at random. Its low `bits` bits are zero, which lets the
# GPU kernel extract two windows with one shift.
_MULTIPLIERS = {2: 0x214B2230, 3: 0x425BA848, 4: 0x07A1B7B0, 5: 0xFB1E4B20, 6: 0x613928C0}


class TwoSidedFormat(Format):
    """A format whose matrix is `diag(row_scales) H levels H diag(column_scales)`.

    Each `H` has Sylvester's matrix along its diagonal. `decode_block` gives just the levels, and
    `_backends/two_sided.py` does the rest.
    """

    rotation_size: int
    scale_dtype: DTypeLike

    weight_type = TrellisWeight

    @property
    def rotation(self) -> np.ndarray:
        return rotation.hadamard(self.rotation_size)

    @functools.cached_property
    def decoding(self) -> Decoding:
        return dataclasses.replace(super().decoding, two_sided=True)

    @property
    def group_size(self) -> int:
        return self.rotation_size

    @property
    def superblock_size(self) -> int:
        return self.rotation_size

    @property
    def scale_specs(self) -> dict[str, ScaleSpec]:
        return {"row_scales": ScaleSpec(self.scale_dtype, 0)}

    def leaf_specs(self, rows: int, columns: int) -> dict[str, ShapeDtypeStruct]:
        column_scales = ShapeDtypeStruct((columns,), self.scale_dtype)
        return super().leaf_specs(rows, columns) | {"column_scales": column_scales}


class RingFormat(TwoSidedFormat):
    """A format whose codes are rings. A subclass says how a window becomes a level."""

    rows_in_word = 2

    @property
    @abc.abstractmethod
    def level_kind(self) -> TrellisLevels: ...

    @property
    def output_multiple(self) -> int:
        return self.rotation_size

    def decode_block(self, words: Array, factors: Sequence[Array], codebook: Any) -> Array:
        strands = words.shape[1]
        own = words.reshape(-1, self.bits, SLAB, strands // STRANDS, STRANDS)
        stream = jnp.concatenate([jnp.roll(own[:, -1:], 1, axis=-1), own], axis=1)
        # Taking all places at once compiles much faster than `window_at` for each.
        last, shift = window_end(np.arange(STRAND_SIZE), self.bits)
        shift = shift.astype(np.uint32).reshape(1, -1, 1, 1, 1)
        windows = (stream[:, last] >> shift) | (stream[:, last - 1] << 1 << (31 - shift))
        levels = self.level_kind.of(windows & np.uint32((1 << self.level_kind.window) - 1))
        by_place = levels.reshape(len(own), *_PLACE_SHAPE, *own.shape[2:])
        block, pair, row_half, input_half, parity, tile, row_block, strand = range(8)
        inputs, rows = (block, tile, input_half, pair, parity), (row_block, row_half, strand)
        return by_place.transpose(*inputs, *rows).reshape(-1, self.rows_in_word * strands)

    def pack_rings(self, codes: Array) -> Array:
        """The words `[words, strands]` of codes `[input tiles, row-blocks, 256]`."""
        *tiles, _ = codes.shape
        by_strand = codes.astype(jnp.uint32).reshape(*tiles, STRANDS, 1, STRAND_SIZE)
        # How far the end of each word lies beyond the end of each code.
        word_ends = 32 * np.arange(1, self.bits + 1)[:, None]
        distance = (word_ends - self.bits * np.arange(1, STRAND_SIZE + 1))[None, None, None]
        # A shift of 32 or more gives zero, which leaves out the codes of other words.
        parts = by_strand << distance.clip(0).astype(np.uint32)
        parts >>= (-distance).clip(0).astype(np.uint32)
        return words_of_strands(parts.sum(axis=-1, dtype=jnp.uint32))


def position_of(place: int) -> tuple[int, int]:
    """Which of its strand's two rows a place belongs to, and which of its tile's inputs."""
    pair, row_half, input_half, parity = map(int, np.unravel_index(place, _PLACE_SHAPE))
    return row_half, 8 * input_half + 2 * pair + parity


def words_of_strands(words: Array) -> Array:
    """From `[input tiles, row-blocks, 8, bits]` to `[words, strands]`, as the leaf has them."""
    _, row_blocks, _, bits = words.shape
    by_block = words.reshape(-1, SLAB, row_blocks * STRANDS, bits)
    return by_block.transpose(0, 3, 1, 2).reshape(-1, row_blocks * STRANDS)


def to_rings(values: Array) -> Array:
    """From `[16, rows]` to `[row-blocks, 256]`, in the order of a ring's places."""
    input_half, pair, parity, row_block, row_half, strand = range(6)
    split = values.reshape(2, 4, 2, -1, 2, STRANDS)
    by_place = split.transpose(row_block, strand, pair, row_half, input_half, parity)
    return by_place.reshape(-1, RING_SIZE)


def from_rings(rings: Array) -> Array:
    """The inverse of `to_rings`."""
    row_block, strand, pair, row_half, input_half, parity = range(6)
    split = rings.reshape(-1, STRANDS, *_PLACE_SHAPE)
    by_input = split.transpose(input_half, pair, parity, row_block, row_half, strand)
    return by_input.reshape(TILE_SIZE, -1)


@dataclasses.dataclass(frozen=True)
class Trellis(RingFormat):
    """t2 to t6: trellis codes, with a bfloat16 scale for each output and for each input.

    They have the least error for their size, and are slower than q2 to q6 to encode and to run.

    Args:
        bits: The bits of code for each weight, from 2 to 6.

    Raises:
        GizquantError: For another width.

    Example:
        >>> gq.formats.Trellis(3).name
        't3'
    """

    bits: int

    rotation_size: ClassVar[int] = 64  # type: ignore[misc]
    scale_dtype: ClassVar[DTypeLike] = jnp.bfloat16  # type: ignore[misc]

    def __post_init__(self) -> None:
        if self.bits not in _MULTIPLIERS:
            raise GizquantError(f"a trellis has 2 to 6 bits, not {self.bits!r}")

    @property
    def name(self) -> str:
        return f"t{self.bits}"

    @property
    def level_kind(self) -> TrellisLevels:
        window = 12 if self.bits <= 3 else 13
        return TrellisLevels(window, Hash(Mixing.SIGNED_BYTES, _MULTIPLIERS[self.bits]))

    @property
    def smallest_magnitude(self) -> float:
        return 2.0**-100  # Levels are in the hundreds, so the scales lie well below the weights.

    def every_level(self) -> Array:
        """float32 `[2 ** window]`."""
        return self.level_kind.of(jnp.arange(1 << self.level_kind.window, dtype=jnp.uint32))

    def ring_levels(self, codes: Array) -> Array:
        """The levels of rings of codes `[..., 256]`."""
        levels = self.level_kind
        return levels.of(trellis_search.windows_of(codes, self.bits, levels.window))
