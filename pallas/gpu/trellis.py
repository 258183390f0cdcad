"""From a trellis's words to float16 operands, which hold its levels exactly.

The pipeline sees the words as a matrix of half the rows and twice the columns. In a block of that,
a thread finds one whole strand for each of its rows: 16 inputs of two rows of the weight.
`_formats/trellis.py` defines strands, places and windows.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax._core.packing import SLAB
from gizquant_jax._formats.trellis import STRANDS, TILE_SIZE
from gizquant_jax._formats.trellis_levels import (
    HALF_FLOAT_BITS,
    HALF_FLOAT_MASK,
    OFFSET,
    STEP,
    Mixing,
    TrellisLevels,
)
from gizquant_jax.pallas.common import BOTH_HALVES
from gizquant_jax.pallas.gpu import assembly
from gizquant_jax.pallas.gpu.assembly import LANES
from gizquant_jax.pallas.gpu.inline_mosaic import Threads, flip_masked

_FLOAT16_1024 = 0x6400
"""The bits of 1024.0, whose 10 bits of mantissa count in steps of 1."""

_SIGNED_SUM_BIAS = 512
"""With this added, a sum of four int8 numbers fits those 10 bits."""

_UPPER_ROW = (0, 8, 16, 24, 2, 10, 18, 26)
"""The place in a strand of each pair of its upper row, in the order of the inputs."""
_LOWER_ROW = tuple(place + 4 for place in _UPPER_ROW)


def in_operand_order(x: Array) -> Array:
    """Activations in the order of the operands' inputs, where a thread has one pair of each 8."""
    pairs = x.reshape(len(x), -1, SLAB, TILE_SIZE // 2, 2)
    return pairs.swapaxes(2, 3).reshape(x.shape)


def in_row_order(sums: Array) -> Array:
    """From `[tokens, operand, strands]` to `[tokens, rows]`."""
    return sums.reshape(len(sums), 2, -1, STRANDS).swapaxes(1, 2).reshape(len(sums), -1)


def _from_previous_strand(threads: Threads, words: Array) -> Array:
    """The words of the strand before each thread's own. A ring's first strand gets its last."""
    if threads.target.interpret:
        return jnp.roll(words.reshape(-1, LANES), SLAB, axis=1).reshape(words.shape)
    lane = (threads.iota(1) + (LANES - SLAB)) % LANES
    text = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return assembly.instruction(text, [jnp.uint32], words, lane)[0]


def _hashes(levels: TrellisLevels, words: Sequence[Array], place: int, bits: int) -> list[Array]:
    """The hashes of a place's window, and of the next place's."""
    _, multiplier, increment = levels.hash
    mask = (1 << levels.window) - 1
    if multiplier % (1 << bits):
        terms = [(levels.window_at(words, place + step, bits), multiplier) for step in (0, 1)]
    else:
        # The low `bits` bits of the multiplier `m` are zero, so `(w << bits) * (m >> bits)` is
        # `w * m`. The two windows can then share one shift.
        last, shift = divmod(-(place + 2) * bits, 32)
        both = words[-last] >> shift
        if shift + bits + levels.window > 32:
            both |= words[-last - 1] << (32 - shift)
        terms = [(both & (mask << bits), multiplier >> bits), (both & mask, multiplier)]
    return [window * np.uint32(factor) + np.uint32(increment) for window, factor in terms]


def _byte_sums(threads: Threads, hashes: Sequence[Array], kind: str, bias: int) -> Array:
    """A pair of float16 numbers: 1024, plus the bias, plus the bytes of each hash."""
    text = f"dp4a.{kind}.{kind} $0, $1, $2, $3;"
    constants = threads.full(0x01010101), threads.full(_FLOAT16_1024 + bias)
    low, high = (assembly.instruction(text, [jnp.uint32], each, *constants)[0] for each in hashes)
    return low + (high << 16)


def _level_pair(threads: Threads, mixing: Mixing, hashes: Sequence[Array]) -> Array:
    """`TrellisLevels.of` for two hashes, as two float16 numbers in a word."""

    def pair_of(value: float) -> Array:
        return threads.full(int(np.float16(value).view(np.uint16)) * BOTH_HALVES)

    if mixing is Mixing.SIGNED_BYTES:
        sums = _byte_sums(threads, hashes, "s32", _SIGNED_SUM_BIAS)
        text, operands = "sub.f16x2 $0, $1, $2;", [sums, pair_of(1024 + _SIGNED_SUM_BIAS)]
    elif mixing is Mixing.SCALED_BYTES:
        sums = _byte_sums(threads, hashes, "u32", 0)
        text, operands = "fma.rn.f16x2 $0, $1, $2, $3;", [sums, pair_of(STEP), pair_of(OFFSET)]
    else:
        halves = [
            threads.logic(flip_masked, HALF_FLOAT_BITS, each, HALF_FLOAT_MASK) for each in hashes
        ]
        text = "add.f16x2 $0, $1, $2;"
        operands = [threads.permute(*halves, selector) for selector in (0x5410, 0x7632)]
    return assembly.instruction(text, [jnp.uint32], *operands)[0]


def operands(levels: TrellisLevels, threads: Threads, slabs: Sequence[Array]) -> list[Array]:
    """The levels of a block's 64 inputs: of each strand's upper row, and of its lower row."""
    bits = len(slabs)
    words = [_from_previous_strand(threads, slabs[-1]), *slabs]

    def two_levels(place: int) -> list[Array]:
        if not threads.target.interpret:
            return [_level_pair(threads, levels.hash.mixing, _hashes(levels, words, place, bits))]
        windows = [levels.window_at(words, place + step, bits) for step in (0, 1)]
        return [levels.of(window).astype(jnp.float16) for window in windows]

    return [
        threads.operand([part for place in row for part in two_levels(place)], jnp.float16)
        for row in (_UPPER_ROW, _LOWER_ROW)
    ]
