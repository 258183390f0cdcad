"""The decode steps: from a block's words to a `wgmma` operand, all in each thread's registers."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from gizquant_jax._core import packing
from gizquant_jax._core.packing import RUNS
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import Shortcut
from gizquant_jax._formats.w4 import Int8Grid
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block
from gizquant_jax.pallas.gpu.inline_mosaic import Threads

_PLUS_128 = 0x43004300  # As a pair. Its low 7 bits add whole numbers.


def _by_bytes(scheme: Format) -> bool:
    """Whether the table has 8 magnitudes, which is what `prmt` chooses among."""
    return scheme.mirrored and scheme.bits == 4


def table(q: Quantized, dtype: DTypeLike) -> Array | None:
    """What the steps look up, when they are to give bfloat16, int8 or exact float32."""
    scheme = q.scheme
    if common.has_grid_table(scheme):
        return common.grid_table(q).astype(jnp.int8 if dtype == jnp.int8 else jnp.bfloat16).ravel()
    if scheme.table(q.codebook) is None:
        return None
    levels = scheme.levels(
        q.codebook, jnp.arange(1 << scheme.bits, dtype=jnp.uint32) << 32 - scheme.bits
    )
    if dtype != jnp.bfloat16 or isinstance(scheme, Int8Grid):
        return levels
    if _by_bytes(scheme):
        both = lax.bitcast_convert_type(levels[:8].astype(jnp.bfloat16), jnp.uint8)
        return lax.bitcast_convert_type(both.T.reshape(4, 4), jnp.uint32)
    if scheme.bits <= 4:
        return common.to_pairs(levels[None], levels[:, None]).ravel()
    return levels.astype(jnp.bfloat16)


class Dequantizer(NamedTuple):
    """The steps of one kernel."""

    threads: Threads
    table: Any
    registers: list[Array]
    """A table small enough to stay in registers: its low bytes, then its high bytes."""

    @classmethod
    def load(cls, scheme: Format, threads: Threads, table: Any) -> "Dequantizer":
        small = _by_bytes(scheme) and table.dtype == jnp.uint32
        words = [threads.gather(table, threads.full(0), word) for word in range(4 * small)]
        return cls(threads, table, words)

    def _entry(self, block: Block, run: int, half: int) -> Array:
        index = packing.extract(block.slabs, block.scheme.bits, run, half)
        if common.has_grid_table(block.scheme):
            index |= block.scale_byte(run) << 4
        return self.threads.gather(self.table, index)

    def exact(self, block: Block, runs: range, grid: bool) -> list[Array]:
        """The float32 values or INT8 grid of some runs, even and odd inputs by turns."""
        scheme: Any = block.scheme

        def value(run: int, half: int) -> Array:
            factors = block.factors(run)
            if common.has_grid_table(scheme):
                number = self._entry(block, run, half).astype(jnp.float32)
                return number if grid else scheme.from_grid(number, *factors)
            if self.table is None:
                level = scheme.computed_levels(
                    packing.extract_msb_aligned(block.slabs, scheme.bits, run, half)
                )
            else:
                level = self._entry(block, run, half)
            return (scheme.grid if grid else scheme.apply_factors)(level, *factors)

        return [value(run, half) for run in runs for half in range(2)]

    def numbers(self, block: Block, dtype: DTypeLike) -> list[Array]:
        """The INT8 grid in `dtype`, even and odd inputs by turns."""
        if common.has_grid_table(block.scheme):
            return [self._entry(block, run, half) for run in range(RUNS) for half in range(2)]
        exact = self.exact(block, range(RUNS), grid=True)
        return [(n.astype(jnp.int32) if dtype == jnp.int8 else n).astype(dtype) for n in exact]

    def _magnitude_pairs(self, words: Array) -> list[Array]:
        """The four pairs of a q4 word, without their signs."""
        permute, (*low, high_0, high_1), pairs = self.threads.permute, self.registers, []
        indices = words & np.uint32(0x77777777)
        for bytes_ in (0x20, 0x31):
            selector = permute(indices, indices, bytes_)  # Two even codes, then their partners.
            lows, highs = permute(low[0], low[1], selector), permute(high_0, high_1, selector)
            pairs += [permute(lows, highs, 0x6240), permute(lows, highs, 0x7351)]
        return pairs

    def _levels(self, block: Block) -> Array | None:
        """The levels as a bfloat16 operand, if the format has a short way to them."""
        scheme, runs = block.scheme, range(RUNS)
        operand = functools.partial(self.threads.operand, dtype=jnp.bfloat16)
        if scheme.shortcut is Shortcut.FLOAT16:
            halves = self.threads.operand(block.slabs[:RUNS], jnp.float16)
            return halves.astype(jnp.float32).astype(jnp.bfloat16)
        if scheme.shortcut in (Shortcut.BFLOAT16, Shortcut.FULL_RANGE_E4M3):
            return operand([common.float_pair(block, run) for run in runs])
        if self.registers:
            pairs = [self._magnitude_pairs(words) for words in block.slabs[:4]]
            return operand(
                [pairs[run % 4][run // 4] ^ common.sign_pair(block, run) for run in runs]
            )
        if self.table is not None and self.table.dtype == jnp.bfloat16:
            return operand([self._entry(block, run, half) for run in runs for half in range(2)])
        codes = [packing.extract(block.slabs, scheme.bits, run) for run in runs]
        if self.table is not None:
            mask = (1 << 2 * scheme.bits) - 1
            both = [(pair | pair >> 16 - scheme.bits) & mask for pair in codes]
            return operand([self.threads.gather(self.table, index) for index in both])
        if scheme.bits == 8:
            return None
        zero = 1 << (scheme.bits - 1) if scheme.shortcut is Shortcut.SIGNED_INTEGERS else 0
        return operand([pair ^ np.uint32(_PLUS_128 + zero * 0x10001) for pair in codes]) - (
            128 + zero
        )

    def weights(self, block: Block) -> Array:
        """A block as a bfloat16 operand: its values, or its INT8 grid if that is `row_scaled`."""
        scheme, operand = block.scheme, self.threads.operand
        if common.row_scaled(scheme):
            return operand(self.numbers(block, jnp.bfloat16), jnp.bfloat16)
        levels = None if isinstance(scheme, Int8Grid) else self._levels(block)
        if levels is None:
            return operand(self.exact(block, range(RUNS), False), jnp.float32).astype(jnp.bfloat16)
        spread = []
        for group_factors in zip(
            *(block.factors(run) for run in range(0, RUNS, scheme.group_size // 8)), strict=True
        ):
            parts = [factor.astype(jnp.bfloat16) for factor in group_factors]
            spread.append(
                operand(
                    [p for p in parts for _ in range(2 * RUNS // len(group_factors))], jnp.bfloat16
                )
            )
        return scheme.apply_factors(levels, *spread)
