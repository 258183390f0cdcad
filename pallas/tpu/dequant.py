"""From a block's words to its weights, in vector registers.

A register has a row of the weight in each lane. Its 8 sublanes hold the words of a *double run*,
which is 16 neighbouring inputs, and is named by its first run. `half` is 0 for the even inputs of
those words and 1 for the odd ones.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from gizquant_jax._core import packing
from gizquant_jax._core.packing import RUNS
from gizquant_jax._formats.levels import FloatLevels, IntegerLevels
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import ScalarFormat, as_scalar, known_factors
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block, Ref
from gizquant_jax.pallas.tpu.launch import LANES, SUBLANES

DOUBLE_RUNS = range(0, RUNS, 2)

INT8_ORDER = np.arange(32).reshape(2, SUBLANES, 2).transpose(1, 0, 2).ravel()
"""The input at each of 32 positions, when a word's four bytes come from two double runs."""

# A table of up to this many entries lies along the sublanes, where a gather is several times as
# fast as along the lanes.
_MAX_SUBLANE_TABLE = 32


def has_bfloat16_levels(scheme: ScalarFormat) -> bool:
    """Whether `Dequantizer.bfloat16_levels` takes this format."""
    match scheme.decoding.levels:
        case FloatLevels("bfloat16") | FloatLevels("float8_e4m3fn", full_range=True):
            return True
    return common.has_bfloat16_table(scheme)


def table(q: Quantized, lanes: int) -> Array | None:
    """The format's table, laid out for gathers, or None if its levels are computed."""
    scheme = as_scalar(q.scheme)
    if common.has_grid_table(scheme):
        return _packed_grid_table(q)
    levels = scheme.table(q.codebook)
    if levels is None:
        return None
    if not common.has_bfloat16_table(scheme):
        levels = common.level_table(q)
    levels = levels.astype(jnp.float32)
    if len(levels) <= _MAX_SUBLANE_TABLE:
        levels = jnp.tile(levels, max(SUBLANES // len(levels), 1))
        return jnp.broadcast_to(levels[:, None], (len(levels), lanes))
    rows = jnp.tile(levels, max(LANES // len(levels), 1)).reshape(-1, LANES)
    return jnp.repeat(rows, SUBLANES, axis=0)


def _packed_grid_table(q: Quantized) -> Array:
    """W4's INT8 numbers in one register, with a lane for each positive scale.

    The bytes of sublane `k` belong to codes k, k + 8, k + 4 and k + 12. Sublanes 4 to 7 repeat.
    """
    numbers = common.grid_table(q)[:LANES].astype(jnp.int8).reshape(LANES, 2, 2, 4)
    by_sublane = numbers.transpose(3, 0, 2, 1).reshape(4, LANES, 4)
    return jnp.tile(lax.bitcast_convert_type(by_sublane, jnp.uint32), (2, 1))


def _gather(register: Array, indices: Array, axis: int) -> Array:
    return jnp.take_along_axis(
        register,
        lax.bitcast_convert_type(indices, jnp.int32),
        axis,
        mode="promise_in_bounds",
        wrap_negative_indices=False,
    )


def _gather_sublanes(register: Array, indices: Array) -> Array:
    return _gather(register, indices, axis=0)


def _gather_lanes(register: Array, indices: Array) -> Array:
    """A gather along the lanes takes one register of indices at a time."""
    parts = [indices[:, lane : lane + LANES] for lane in range(0, indices.shape[1], LANES)]
    return jnp.concatenate([_gather(register, part, axis=1) for part in parts], axis=1)


def _code_bits(block: Block, run: int, half: int, start: int, count: int, target: int = 0) -> Array:
    """`count` bits of each code from bit `start` up, moved to bit `target`."""
    mask = ((1 << count) - 1) << target
    for plane in packing.planes(block.scheme.bits):
        if plane.start <= start and start + count <= plane.start + plane.width:
            slab, _ = plane.locate(run)
            source = _position_in_word(block, run, half, start)
            return packing.move(block.slabs[slab], source, target, mask)
    codes = packing.extract(block.slabs, block.scheme.bits, run, half)
    return packing.move(codes, start, target, mask)


def _position_in_word(block: Block, run: int, half: int, bit: int) -> int:
    """Where in its word a bit of the codes is stored."""
    planes = packing.planes(block.scheme.bits)
    plane = next(plane for plane in planes if bit < plane.start + plane.width)
    _, shift = plane.locate(run)
    return shift + 16 * half + bit - plane.start


def _sign_extend_low_byte(words: Array) -> Array:
    return lax.bitcast_convert_type(words << 24, jnp.int32) >> 24


class Dequantizer(NamedTuple):
    """Decodes the blocks of one kernel, with the format's table in registers."""

    table_registers: list[Array]
    interpret: bool

    @classmethod
    def load(cls, table_ref: Ref | None, interpret: bool) -> "Dequantizer":
        if table_ref is None:
            return cls([], interpret)
        rows = range(0, table_ref.shape[0], SUBLANES)
        return cls([table_ref[pl.ds(row, SUBLANES), :] for row in rows], interpret)

    def _look_up(self, block: Block, run: int, half: int) -> Array:
        """The table's entry for each code. In a mirrored table that is its magnitude."""
        index_bits = block.scheme.bits
        if common.has_mirrored_table(block.scheme):
            index_bits -= 1
        # The low bits of an index choose within a register, and the others among the registers.
        if 1 << index_bits <= _MAX_SUBLANE_TABLE:
            gather, low_bits = _gather_sublanes, min(index_bits, 3)
        else:
            gather, low_bits = _gather_lanes, min(index_bits, 7)
        indices = _code_bits(block, run, half, 0, low_bits)
        candidates = [gather(register, indices) for register in self.table_registers]
        for bit in range(low_bits, index_bits):
            unshifted = _position_in_word(block, run, half, bit)
            is_set = _code_bits(block, run, half, bit, 1, target=unshifted) != 0
            neighbours = zip(candidates[::2], candidates[1::2], strict=True)
            candidates = [jnp.where(is_set, upper, lower) for lower, upper in neighbours]
        return candidates[0]

    def _levels(self, block: Block, run: int, half: int) -> Array:
        """The exact float32 levels of the even or the odd inputs of a double run."""
        scheme = block.scheme
        if scheme.decoding.levels == IntegerLevels("unsigned"):
            codes = packing.extract(block.slabs, scheme.bits, run, half)
            return lax.bitcast_convert_type(codes, jnp.int32).astype(jnp.float32)
        if not self.table_registers:
            return block.computed_levels(run, half)
        entries = self._look_up(block, run, half)
        if not common.has_mirrored_table(scheme):
            return entries
        signs = _code_bits(block, run, half, scheme.bits - 1, 1, target=31)
        signed = lax.bitcast_convert_type(entries, jnp.uint32) ^ signs
        return lax.bitcast_convert_type(signed, jnp.float32)

    def _grid_bytes(self, block: Block, run: int) -> list[Array]:
        """W4's INT8 numbers for a scale's magnitude, in the low bytes: even inputs', then odd.

        Gathers along the lanes are slow, so one fetches the 16 numbers of two double runs: the
        first's into sublanes 0 to 3, and the second's into sublanes 4 to 7.
        """
        first_run = run // 4 * 4
        first_scale = block.scale_byte(first_run)
        second_scale = block.scale_byte(first_run + 2)
        sublane = lax.broadcasted_iota(jnp.uint32, first_scale.shape, 0)
        scale_magnitudes = jnp.where(sublane < 4, first_scale, second_scale) & 127
        both_runs = _gather_lanes(self.table_registers[0], scale_magnitudes)
        # Sublane `k` gets the numbers of codes k and k + 8 in its two low bytes.
        words = _gather_sublanes(both_runs, (sublane & 3) | 2 * (run - first_run))
        numbers = words >> ((sublane >> 2) << 4)

        def look_up(half: int) -> Array:
            two_numbers = _gather_sublanes(numbers, _code_bits(block, run, half, 0, 3))
            # A code's top bit is worth 8, which is just the shift to the second byte.
            return two_numbers >> _code_bits(block, run, half, 3, 1, target=3)

        return [look_up(0), look_up(1)]

    def values(self, block: Block, run: int, int8_grid: bool) -> list[Array]:
        """The exact float32 weights, or INT8 numbers, of a double run's even and odd inputs."""
        scheme = block.scheme
        if not common.has_grid_table(scheme):
            combine = known_factors(scheme).grid if int8_grid else scheme.apply_factors
            return [combine(self._levels(block, run, half), *block.factors(run)) for half in (0, 1)]
        numbers = [_sign_extend_low_byte(words) for words in self._grid_bytes(block, run)]
        scale_sign = jnp.where(block.scale_byte(run) > 127, -1.0, 1.0).astype(jnp.float32)
        numbers = [scale_sign * number.astype(jnp.float32) for number in numbers]
        if int8_grid:
            return numbers
        from_grid = known_factors(scheme).from_grid
        return [from_grid(number, *block.factors(run)) for number in numbers]

    def _pack_pairs(self, even: Array, odd: Array) -> Array:
        if self.interpret:
            return common.to_pairs(even, odd)
        return pltpu.pack_elementwise([even, odd], packed_dtype=jnp.bfloat16)

    def _pack_low_bytes(self, words: list[Array]) -> Array:
        if self.interpret:
            moved = ((word << 24) >> (24 - 8 * byte) for byte, word in enumerate(words))
            return functools.reduce(jnp.add, moved)
        return pltpu.pack_elementwise(words, packed_dtype=jnp.uint8)

    def int8_weights(self, block: Block) -> Array:
        """A block's INT8 grid as `[128, lanes]`, with its inputs in `INT8_ORDER`.

        Where a table gives the numbers, they lack the signs of their scales.
        """

        def low_bytes(run: int) -> list[Array]:
            if common.has_grid_table(block.scheme):
                return self._grid_bytes(block, run)
            numbers = self.values(block, run, int8_grid=True)
            return [lax.bitcast_convert_type(n.astype(jnp.int32), jnp.uint32) for n in numbers]

        words = [
            self._pack_low_bytes(low_bytes(run) + low_bytes(run + 2)) for run in DOUBLE_RUNS[::2]
        ]
        return pltpu.bitcast(jnp.concatenate(words), jnp.int8)

    def _level_pairs(self, block: Block, run: int) -> Array:
        if not common.has_bfloat16_table(block.scheme):
            return common.float_pairs(block, run)
        pairs = self._pack_pairs(self._look_up(block, run, 0), self._look_up(block, run, 1))
        if common.has_mirrored_table(block.scheme):
            return pairs ^ common.sign_pairs(block, run)
        return pairs

    def bfloat16_levels(self, block: Block) -> Array:
        """A block's levels as `[128, lanes]`, for a product that is scaled afterwards."""
        pairs = [self._level_pairs(block, run) for run in DOUBLE_RUNS]
        return pltpu.bitcast(jnp.concatenate(pairs), jnp.bfloat16)

    def bfloat16_weights(self, block: Block, int8_grid: bool) -> Array:
        """A block's weights, or its INT8 numbers, as `[128, lanes]`."""
        if block.scheme.decoding.levels == FloatLevels("bfloat16"):
            return self.bfloat16_levels(block)
        pairs = [self._pack_pairs(*self.values(block, run, int8_grid)) for run in DOUBLE_RUNS]
        return pltpu.bitcast(jnp.concatenate(pairs), jnp.bfloat16)
