"""From a block's words to an operand of the matrix cores, all in each thread's registers.

Values here are thread arrays (see `inline_mosaic`). A thread has one pair of inputs of each run:
`half` is 0 for the even input, and 1 for the odd one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from gizquant_jax._core import packing
from gizquant_jax._core.packing import BLOCK_SIZE, RUN_SIZE, RUNS
from gizquant_jax._formats.decoding import round_to_int8
from gizquant_jax._formats.levels import FloatLevels, IntegerLevels, TableLevels
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import ScalarFormat, as_scalar, known_factors
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import BOTH_HALVES, Block, Ref
from gizquant_jax.pallas.gpu.copies import COPY_BYTES
from gizquant_jax.pallas.gpu.inline_mosaic import Threads, flip_masked

_BFLOAT16_128 = 0x4300
"""The bits of 128.0, whose 7 bits of mantissa count in steps of 1."""

_MAX_PAIR_TABLE_BITS = 3
"""Up to this code width, the table holds pairs of levels, so one look-up serves two codes."""

_ONE: Any = 1.0
"""A scale of one. It is a Python number, so that a product with it keeps its dtype."""

_ALL_BITS = 0xFFFFFFFF

_SPREAD_SIGNS = 0x8888
"""With this in its selector, `prmt` fills each byte with that byte's top bit."""


def table(q: Quantized, dtype: DTypeLike) -> Array | None:
    """What a dequantizer looks up, when it is to give bfloat16, int8 or exact float32.

    A two-dimensional result is copied to shared memory. A one-dimensional result is the format's
    own table for 4-bit codes. The kernel rearranges that in registers, which saves a launch.
    """
    scheme = as_scalar(q.scheme)
    if scheme.table(q.codebook) is None and not common.has_grid_table(scheme):
        return None
    if dtype == jnp.bfloat16 and common.has_bfloat16_table(scheme) and scheme.bits == 4:
        return scheme.table(q.codebook)
    entries = _shared_table(q, dtype)
    width = COPY_BYTES // entries.dtype.itemsize
    return jnp.pad(entries, (0, -len(entries) % width)).reshape(-1, width)


def _shared_table(q: Quantized, dtype: DTypeLike) -> Array:
    scheme = as_scalar(q.scheme)
    if common.has_grid_table(scheme):
        return common.grid_table(q).astype(jnp.int8 if dtype == jnp.int8 else jnp.bfloat16).ravel()
    levels = common.level_table(q)
    if dtype != jnp.bfloat16 or not common.has_bfloat16_table(scheme):
        return levels
    if scheme.bits <= _MAX_PAIR_TABLE_BITS:
        return common.to_pairs(levels[None], levels[:, None]).ravel()
    return levels.astype(jnp.bfloat16)


def scales_whole_blocks(scheme: ScalarFormat) -> bool:
    """Whether one scale serves a whole block, so that it can be applied to the block's sums."""
    factors = scheme.decoding.factors
    if factors is None or factors.scales is None or factors.offsets or factors.int8_grid:
        return False
    return scheme.group_size % BLOCK_SIZE == 0


class ByteTable(NamedTuple):
    """8 or 16 bfloat16 levels in registers, four bytes to a word, where `prmt` can pick them."""

    low_bytes: list[Array]
    high_bytes: list[Array]

    @classmethod
    def load(cls, threads: Threads, levels_ref: Ref) -> "ByteTable":
        def level_bits(index: int) -> Array:
            level = threads.gather(levels_ref, threads.full(0), index).astype(jnp.bfloat16)
            return lax.bitcast_convert_type(level, jnp.uint16).astype(jnp.uint32)

        indices = range(0, levels_ref.shape[0], 2)
        pairs = [level_bits(index) | (level_bits(index + 1) << 16) for index in indices]
        fours = list(zip(pairs[::2], pairs[1::2], strict=True))
        return cls(
            low_bytes=[threads.permute(*four, 0x6420) for four in fours],
            high_bytes=[threads.permute(*four, 0x7531) for four in fours],
        )

    def look_up(self, threads: Threads, words: Array) -> list[Array]:
        """The four pairs of levels that words of 4-bit codes stand for."""
        permute = threads.permute
        indices = words & np.uint32(0x77777777)
        shifted = words << 4  # Here, the top bit of each byte is that of its lower code.
        pairs = []
        for two_bytes, top_bits in ((0x20, 0x6240), (0x31, 0x7351)):
            # Its nibbles are the codes of two even inputs, then of their odd partners.
            selector = permute(indices, indices, two_bytes)
            lows = permute(*self.low_bytes[:2], selector)
            highs = permute(*self.high_bytes[:2], selector)
            if len(self.low_bytes) == 2:  # The table is mirrored, and the top bit is a sign.
                signs = permute(shifted, words, top_bits)
                highs = threads.logic(flip_masked, highs, signs, 0x80808080)
            else:
                upper = permute(shifted, words, top_bits | _SPREAD_SIGNS)
                lows = threads.logic(_select, upper, permute(*self.low_bytes[2:], selector), lows)
                highs = threads.logic(
                    _select, upper, permute(*self.high_bytes[2:], selector), highs
                )
            pairs += [permute(lows, highs, 0x6240), permute(lows, highs, 0x7351)]
        return pairs


def _select(mask: Array, if_set: Array, if_clear: Array) -> Array:
    return (mask & if_set) | (~mask & if_clear)


class Dequantizer(NamedTuple):
    """Decodes the blocks of one kernel."""

    threads: Threads
    table_smem: Ref
    """The result of `table`, if that is a matrix."""
    byte_table: ByteTable | None
    """The same, if it is a vector."""

    @classmethod
    def load(cls, threads: Threads, table_ref: Ref) -> "Dequantizer":
        if table_ref is not None and len(table_ref.shape) == 1:
            return cls(threads, None, ByteTable.load(threads, table_ref))
        return cls(threads, table_ref, None)

    def _merge_codes(
        self, base: Array | int, block: Block, run: int, half: int | None, place: int = 0
    ) -> Array:
        """`base ^ (packing.extract(...) << place)`, in one logical instruction for each plane."""
        copies, half_shift = (BOTH_HALVES, 0) if half is None else (1, 16 * half)
        merged = self.threads.as_array(base)
        for plane in packing.planes(block.scheme.bits):
            slab, shift = plane.locate(run)
            start = plane.start + place
            moved = packing.move(block.slabs[slab], shift + half_shift, start, _ALL_BITS)
            merged = self.threads.logic(flip_masked, merged, moved, (plane.mask * copies) << start)
        return merged

    def _look_up(self, block: Block, run: int, half: int) -> Array:
        # Each code is extracted already multiplied by the entries' size, which saves a shift.
        place = self.table_smem.dtype.itemsize.bit_length() - 1
        row = block.scale_byte(run) << (4 + place) if common.has_grid_table(block.scheme) else 0
        offsets = self._merge_codes(row, block, run, half, place)
        return self.threads.gather(self.table_smem, offsets, in_bytes=True)

    def _look_up_block(self, block: Block) -> list[Array]:
        return [self._look_up(block, run, half) for run in range(RUNS) for half in (0, 1)]

    def _level(self, block: Block, run: int, half: int) -> Array:
        if self.table_smem is None:
            return block.computed_levels(run, half)
        return self._look_up(block, run, half)

    def _exact_value(self, block: Block, run: int, half: int, int8_grid: bool) -> Array:
        scheme = block.scheme
        factors = block.factors(run)
        if not scheme.decoding.on_int8_grid:
            return scheme.apply_factors(self._level(block, run, half), *factors)
        form = known_factors(scheme)
        if common.has_grid_table(scheme):
            number = self._look_up(block, run, half).astype(jnp.float32)
        else:  # The default rounding has a `custom_jvp`, which Mosaic GPU in jax 0.11 refuses.
            number = form.grid(self._level(block, run, half), *factors, rounding=round_to_int8)
        return number if int8_grid else form.from_grid(number, *factors)

    def exact_values(self, block: Block, runs: range, int8_grid: bool) -> list[Array]:
        """The float32 weights or INT8 numbers of some runs, even and odd inputs by turns."""
        return [self._exact_value(block, run, half, int8_grid) for run in runs for half in (0, 1)]

    def int8_numbers(self, block: Block, dtype: DTypeLike) -> list[Array]:
        """A block's INT8 numbers in `dtype`, even and odd inputs by turns."""
        if common.has_grid_table(block.scheme):
            return self._look_up_block(block)
        numbers = self.exact_values(block, range(RUNS), int8_grid=True)
        if dtype == jnp.int8:
            return [number.astype(jnp.int32).astype(dtype) for number in numbers]
        return [number.astype(dtype) for number in numbers]

    def _code_pairs(self, block: Block) -> list[Array]:
        """For each run, words with the even input's code in one half and the odd's in the other."""
        return [packing.extract(block.slabs, block.scheme.bits, run) for run in range(RUNS)]

    def _table_levels(self, block: Block) -> list[Array]:
        """The bfloat16 levels, singly or in pairs, from whichever form `table` has chosen."""
        bits = block.scheme.bits
        if self.byte_table:
            pairs = [self.byte_table.look_up(self.threads, slab) for slab in block.slabs]
            return [pairs[run % bits][run // bits] for run in range(RUNS)]
        if bits > _MAX_PAIR_TABLE_BITS:
            return self._look_up_block(block)
        # The odd input's code moves down to lie just above the even one's.
        mask = (1 << (2 * bits)) - 1
        indices = [(codes | (codes >> (16 - bits))) & mask for codes in self._code_pairs(block)]
        return [self.threads.gather(self.table_smem, index) for index in indices]

    def _integer_levels(self, block: Block) -> Array | None:
        """A code of up to 7 bits, put into the mantissa of 128.0, is the bfloat16 `128 + code`."""
        scheme = block.scheme
        if scheme.bits > 7:
            return None
        # Flipping the top bit of a number in two's complement adds that bit's value to it.
        bias = 1 << (scheme.bits - 1) if scheme.decoding.levels == IntegerLevels("signed") else 0
        flipped_bits = (_BFLOAT16_128 + bias) * BOTH_HALVES
        pairs = [self._merge_codes(flipped_bits, block, run, None) for run in range(RUNS)]
        return self.threads.operand(pairs, jnp.bfloat16) - (128 + bias)

    def _bfloat16_levels(self, block: Block) -> Array | None:
        """The levels as a bfloat16 operand, if their kind has a fast way to one."""
        operand, decoding = self.threads.operand, block.scheme.decoding
        if decoding.on_int8_grid:  # Its rounding to INT8 needs float32.
            return None
        match decoding.levels:
            case FloatLevels("float16"):
                return operand(block.slabs, jnp.float16).astype(jnp.float32).astype(jnp.bfloat16)
            case FloatLevels("bfloat16") | FloatLevels("float8_e4m3fn", full_range=True):
                pairs = [common.float_pairs(block, run) for run in range(RUNS)]
                return operand(pairs, jnp.bfloat16)
            case TableLevels():
                return operand(self._table_levels(block), jnp.bfloat16)
            case IntegerLevels("signed" | "unsigned"):
                return self._integer_levels(block)
        return None

    def _factor_operand(self, group_values: Sequence[Array]) -> Array:
        """One factor of a block's groups, repeated to the shape of its levels."""
        rounded = [value.astype(jnp.bfloat16) for value in group_values]
        repeats = 2 * RUNS // len(rounded)
        repeated = [value for value in rounded for _ in range(repeats)]
        return self.threads.operand(repeated, jnp.bfloat16)

    def bfloat16_weights(self, block: Block) -> Array:
        """A block as an operand: its weights, or its INT8 numbers if it `multiplies_as_int8`."""
        scheme = block.scheme
        if scheme.decoding.multiplies_as_int8:
            return self.threads.operand(self.int8_numbers(block, jnp.bfloat16), jnp.bfloat16)
        levels = self._bfloat16_levels(block)
        if levels is None:
            values = self.exact_values(block, range(RUNS), int8_grid=False)
            return self.threads.operand(values, jnp.float32).astype(jnp.bfloat16)
        by_group = [block.factors(run) for run in range(0, RUNS, scheme.group_size // RUN_SIZE)]
        factors = [self._factor_operand(values) for values in zip(*by_group, strict=True)]
        return scheme.apply_factors(levels, *factors)

    def unscaled_weights(self, block: Block) -> tuple[Array, Array]:
        """A bfloat16 operand, and each row's float32 scale, for `scales_whole_blocks`."""
        scheme = block.scheme
        scale, *other_factors = block.factors(0)
        levels = self._bfloat16_levels(block)
        if levels is None:
            values = [self._level(block, run, half) for run in range(RUNS) for half in (0, 1)]
            values = [scheme.apply_factors(value, _ONE, *other_factors) for value in values]
            return self.threads.operand(values, jnp.float32).astype(jnp.bfloat16), scale
        factors = [self._factor_operand([factor]) for factor in other_factors]
        return scheme.apply_factors(levels, _ONE, *factors), scale
