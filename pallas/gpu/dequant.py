"""From a block's words to a `wgmma` operand, all in each thread's registers.

Values here are thread arrays (see `inline_mosaic`). A thread has one pair of inputs of each run:
`half` is 0 for the even input, and 1 for the odd one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from gizquant_jax._core import packing
from gizquant_jax._core.packing import RUN_SIZE, RUNS
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import ScalarFormat, Shortcut
from gizquant_jax._formats.w4 import multiplies_as_int8
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import BOTH_HALVES, Block, Ref
from gizquant_jax.pallas.gpu.inline_mosaic import Threads

_BFLOAT16_128 = 0x4300
"""The bits of 128.0, whose 7 bits of mantissa count in steps of 1."""

_MAX_PAIR_TABLE_BITS = 4
"""Up to this width, one look-up serves two codes."""

_BYTE_TABLE_WORDS = 4


def _has_byte_table(scheme: ScalarFormat) -> bool:
    """Whether the table has 8 magnitudes, which is as many bytes as `prmt` chooses among."""
    return common.has_mirrored_table(scheme) and scheme.bits == 4


def table(q: Quantized, dtype: DTypeLike) -> Array | None:
    """What a dequantizer looks up, when it is to give bfloat16, int8 or exact float32."""
    scheme = common.scalar_format(q)
    if common.has_grid_table(scheme):
        return common.grid_table(q).astype(jnp.int8 if dtype == jnp.int8 else jnp.bfloat16).ravel()
    if scheme.table(q.codebook) is None:
        return None
    levels = common.level_table(q)
    if dtype != jnp.bfloat16 or scheme.shortcut is not Shortcut.TABLE:
        return levels
    if _has_byte_table(scheme):
        # Two words of the magnitudes' low bytes, then two of their high bytes.
        magnitude_bytes = lax.bitcast_convert_type(levels[:8].astype(jnp.bfloat16), jnp.uint8)
        return lax.bitcast_convert_type(magnitude_bytes.T.reshape(_BYTE_TABLE_WORDS, 4), jnp.uint32)
    if scheme.bits <= _MAX_PAIR_TABLE_BITS:
        return common.to_pairs(levels[None], levels[:, None]).ravel()
    return levels.astype(jnp.bfloat16)


class Dequantizer(NamedTuple):
    """Decodes the blocks of one kernel."""

    threads: Threads
    table_smem: Ref
    """The result of `table`, if there is one."""
    byte_table: list[Array]
    """Its words in registers, if it is a table of bytes."""

    @classmethod
    def load(cls, scheme: ScalarFormat, threads: Threads, table_smem: Ref) -> "Dequantizer":
        byte_table = []
        if _has_byte_table(scheme) and table_smem.dtype == jnp.uint32:
            words = range(_BYTE_TABLE_WORDS)
            byte_table = [threads.gather(table_smem, threads.full(0), word) for word in words]
        return cls(threads, table_smem, byte_table)

    def _look_up(self, block: Block, run: int, half: int) -> Array:
        indices = packing.extract(block.slabs, block.scheme.bits, run, half)
        if common.has_grid_table(block.scheme):
            indices |= block.scale_byte(run) << 4
        return self.threads.gather(self.table_smem, indices)

    def _look_up_block(self, block: Block) -> list[Array]:
        return [self._look_up(block, run, half) for run in range(RUNS) for half in (0, 1)]

    def _exact_value(self, block: Block, run: int, half: int, int8_grid: bool) -> Array:
        scheme = block.scheme
        factors = block.factors(run)
        if common.has_grid_table(scheme):
            number = self._look_up(block, run, half).astype(jnp.float32)
            return number if int8_grid else common.as_int8_grid(scheme).from_grid(number, *factors)
        if self.table_smem is None:
            level = block.computed_levels(run, half)
        else:
            level = self._look_up(block, run, half)
        if int8_grid:
            return common.as_int8_grid(scheme).grid(level, *factors)
        return scheme.apply_factors(level, *factors)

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

    def _magnitude_pairs(self, words: Array) -> list[Array]:
        """The four pairs of words of 4-bit codes, without their signs."""
        permute = self.threads.permute
        low_bytes, high_bytes = self.byte_table[:2], self.byte_table[2:]
        indices = words & np.uint32(0x77777777)
        pairs = []
        for two_bytes in (0x20, 0x31):
            # Its nibbles are the codes of two even inputs, then of their odd partners.
            selector = permute(indices, indices, two_bytes)
            lows = permute(low_bytes[0], low_bytes[1], selector)
            highs = permute(high_bytes[0], high_bytes[1], selector)
            pairs += [permute(lows, highs, 0x6240), permute(lows, highs, 0x7351)]
        return pairs

    def _code_pairs(self, block: Block) -> list[Array]:
        """For each run, words with the even input's code in one half and the odd's in the other."""
        return [packing.extract(block.slabs, block.scheme.bits, run) for run in range(RUNS)]

    def _table_levels(self, block: Block) -> list[Array]:
        """The bfloat16 levels, singly or in pairs, from whichever form `table` has chosen."""
        bits = block.scheme.bits
        if self.byte_table:
            magnitudes = [self._magnitude_pairs(slab) for slab in block.slabs]
            return [
                magnitudes[run % bits][run // bits] ^ common.sign_pairs(block, run)
                for run in range(RUNS)
            ]
        if bits > _MAX_PAIR_TABLE_BITS:
            return self._look_up_block(block)
        # The odd input's code moves down to lie just above the even one's.
        mask = (1 << (2 * bits)) - 1
        indices = [(codes | (codes >> (16 - bits))) & mask for codes in self._code_pairs(block)]
        return [self.threads.gather(self.table_smem, index) for index in indices]

    def _integer_levels(self, block: Block) -> Array | None:
        """Codes become bfloat16 by filling the 7 bits of 128.0's mantissa, if they fit there."""
        scheme = block.scheme
        code_pairs = self._code_pairs(block)
        if scheme.bits > 7:
            return None
        # Flipping the top bit of a number in two's complement adds that bit's value to it.
        bias = 1 << (scheme.bits - 1) if scheme.shortcut is Shortcut.SIGNED_INTEGERS else 0
        flipped_bits = np.uint32((_BFLOAT16_128 + bias) * BOTH_HALVES)
        pairs = [codes ^ flipped_bits for codes in code_pairs]
        return self.threads.operand(pairs, jnp.bfloat16) - (128 + bias)

    def _shortcut_levels(self, block: Block) -> Array | None:
        """The levels as a bfloat16 operand, if the format's shortcut leads to them."""
        operand = self.threads.operand
        match block.scheme.shortcut:
            case Shortcut.FLOAT16:
                return operand(block.slabs, jnp.float16).astype(jnp.float32).astype(jnp.bfloat16)
            case Shortcut.BFLOAT16 | Shortcut.FULL_RANGE_E4M3:
                pairs = [common.float_pairs(block, run) for run in range(RUNS)]
                return operand(pairs, jnp.bfloat16)
            case Shortcut.TABLE:
                return operand(self._table_levels(block), jnp.bfloat16)
            case Shortcut.SIGNED_INTEGERS | Shortcut.UNSIGNED_INTEGERS:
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
        if multiplies_as_int8(scheme):
            return self.threads.operand(self.int8_numbers(block, jnp.bfloat16), jnp.bfloat16)
        levels = self._shortcut_levels(block)
        if levels is None:
            values = self.exact_values(block, range(RUNS), int8_grid=False)
            return self.threads.operand(values, jnp.float32).astype(jnp.bfloat16)
        by_group = [block.factors(run) for run in range(0, RUNS, scheme.group_size // RUN_SIZE)]
        factors = [self._factor_operand(values) for values in zip(*by_group, strict=True)]
        return scheme.apply_factors(levels, *factors)
