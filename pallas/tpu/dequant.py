"""The decode steps: from a block's words to its weights, 16 inputs in each register."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from gizquant_jax._core import packing
from gizquant_jax._core.packing import RUNS
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import Shortcut
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block
from gizquant_jax.pallas.tpu.launch import LANES, SUBLANES

DOUBLE_RUNS = range(0, RUNS, 2)

INT8_ORDER = np.arange(32).reshape(2, SUBLANES, 2).transpose(1, 0, 2).ravel()
"""The input at each of 32 places, when a word's four bytes come from two double runs."""

# Up to here a table lies along the sublanes, whose gather is several times as quick as the lanes'.
_MOST_IN_SUBLANES = 32


def table(q: Quantized, lanes: int) -> Array | None:
    """The format's table, laid out for gathers."""
    if common.has_grid_table(q.scheme):
        # A lane for each positive scale, twice over. Word `k` has codes k, k + 8, k + 4, k + 12.
        grid = common.grid_table(q)[:LANES].astype(jnp.int8).reshape(LANES, 2, 2, 4)
        words = _cast(grid.transpose(3, 0, 2, 1).reshape(4, LANES, 4), jnp.uint32)
        return jnp.tile(words, (2, 1))
    levels = q.scheme.table(q.codebook)
    if levels is None:
        return None
    levels = levels.astype(jnp.float32)
    if len(levels) <= _MOST_IN_SUBLANES:
        levels = jnp.tile(levels, max(SUBLANES // len(levels), 1))
        return jnp.broadcast_to(levels[:, None], (len(levels), lanes))
    rows = jnp.tile(levels, max(LANES // len(levels), 1)).reshape(-1, LANES)
    return jnp.repeat(rows, SUBLANES, axis=0)


def whole(operand: Array | np.ndarray | None) -> pl.BlockSpec | None:
    """The spec of a small operand that every grid step takes as it is."""
    return None if operand is None else pl.BlockSpec(operand.shape, lambda *_: (0, 0))


def _cast(values: Array, dtype: Any) -> Array:
    return lax.bitcast_convert_type(values, dtype)


def _gather(register: Array, index: Array, axis: int = 0) -> Array:
    return jnp.take_along_axis(
        register,
        _cast(index, jnp.int32),
        axis,
        mode="promise_in_bounds",
        wrap_negative_indices=False,
    )


def _gather_lanes(register: Array, index: Array) -> Array:
    columns = [index[:, at : at + LANES] for at in range(0, index.shape[1], LANES)]
    return jnp.concatenate([_gather(register, column, 1) for column in columns], axis=1)


def _field(block: Block, run: int, half: int, start: int, count: int, target: int = 0) -> Array:
    """`count` bits of each code from bit `start` up, moved to bit `target`."""
    mask = (1 << count) - 1 << target
    for plane in packing.planes(block.scheme.bits):
        if plane.start <= start and start + count <= plane.start + plane.width:
            index, shift = plane.locate(run)
            source = shift + 16 * half + start - plane.start
            return packing.move(block.slabs[index], source, target, mask)
    return packing.move(
        packing.extract(block.slabs, block.scheme.bits, run, half), start, target, mask
    )


class Dequantizer(NamedTuple):
    """The steps of one kernel."""

    registers: list[Array]
    """The table."""
    interpret: bool

    @classmethod
    def load(cls, table_ref: Any, interpret: bool) -> "Dequantizer":
        rows = range(0, 0 if table_ref is None else table_ref.shape[0], SUBLANES)
        return cls([table_ref[pl.ds(row, SUBLANES), :] for row in rows], interpret)

    def _look_up(self, block: Block, run: int, half: int) -> Array:
        """The table's entry for each code, less any sign."""
        count = block.scheme.bits - block.scheme.mirrored
        in_sublanes = 1 << count <= _MOST_IN_SUBLANES
        low = min(count, 3 if in_sublanes else 7)
        index = _field(block, run, half, 0, low)
        if in_sublanes:
            found = [_gather(register, index) for register in self.registers]
        else:
            found = [_gather_lanes(register, index) for register in self.registers]
        for bit in range(low, count):
            upper = _field(block, run, half, bit, 1, _place(block, run, half, bit)) != 0
            found = [jnp.where(upper, b, a) for a, b in zip(found[::2], found[1::2], strict=True)]
        return found[0]

    def level(self, block: Block, run: int, half: int) -> Array:
        """The exact float32 levels of the even or the odd inputs of a double run."""
        scheme = block.scheme
        if scheme.shortcut is Shortcut.UNSIGNED_INTEGERS:
            codes = packing.extract(block.slabs, scheme.bits, run, half)
            return _cast(codes, jnp.int32).astype(jnp.float32)
        if not self.registers:
            return scheme.computed_levels(
                packing.extract_msb_aligned(block.slabs, scheme.bits, run, half)
            )
        entry = self._look_up(block, run, half)
        if not scheme.mirrored:
            return entry
        sign = _field(block, run, half, scheme.bits - 1, 1, 31)
        return _cast(_cast(entry, jnp.uint32) ^ sign, jnp.float32)

    def _grid_bytes(self, block: Block, run: int) -> list[Array]:
        """W4's INT8 numbers for a scale's magnitude, in the low bytes: even inputs', then odd.

        Gathers along the lanes are slow, so one fetches the 16 numbers of two double runs.
        """
        first, second = (block.scale_byte(run // 4 * 4 + offset) for offset in (0, 2))
        sublane = lax.broadcasted_iota(jnp.uint32, first.shape, 0)
        both = _gather_lanes(self.registers[0], jnp.where(sublane < 4, first, second) & 127)
        # Sublane `k` gets the numbers of codes k and k + 8.
        numbers = _gather(both, sublane & 3 | run % 4 * 2) >> (sublane >> 2 << 4)
        # Unlike a shift by 16, a shift by 8 is the code's top bit where it already lies.
        return [
            _gather(numbers, _field(block, run, half, 0, 3)) >> _field(block, run, half, 3, 1, 3)
            for half in range(2)
        ]

    def values(self, block: Block, run: int, grid: bool) -> list[Array]:
        """The exact float32 values, or INT8 grid, of the even and the odd inputs."""
        scheme: Any = block.scheme
        if common.has_grid_table(scheme):
            signed = [
                _cast(packed << 24, jnp.int32) >> 24 for packed in self._grid_bytes(block, run)
            ]
            sign = jnp.where(block.scale_byte(run) > 127, -1.0, 1.0).astype(jnp.float32)
            numbers = [sign * number.astype(jnp.float32) for number in signed]
            return numbers if grid else [scheme.from_grid(n, *block.factors(run)) for n in numbers]
        finish = scheme.grid if grid else scheme.apply_factors
        return [finish(self.level(block, run, half), *block.factors(run)) for half in range(2)]

    def pack(self, even: Array, odd: Array) -> Array:
        """Pairs of float32 values."""
        if self.interpret:
            return common.to_pairs(even, odd)
        return pltpu.pack_elementwise([even, odd], packed_dtype=jnp.bfloat16)

    def int8_weights(self, block: Block) -> Array:
        """A block's INT8 grid as `[128, lanes]`, with its inputs in `INT8_ORDER`.

        Where a table gives the numbers, they lack the signs of their scales.
        """

        def low_bytes(run: int) -> list[Array]:
            if common.has_grid_table(block.scheme):
                return self._grid_bytes(block, run)
            return [
                _cast(value.astype(jnp.int32), jnp.uint32)
                for value in self.values(block, run, True)
            ]

        def joined(four: list[Array]) -> Array:
            if self.interpret:
                return functools.reduce(
                    jnp.add, (number << 24 >> 24 - 8 * n for n, number in enumerate(four))
                )
            return pltpu.pack_elementwise(four, packed_dtype=jnp.uint8)

        words = [joined(low_bytes(run) + low_bytes(run + 2)) for run in DOUBLE_RUNS[::2]]
        return pltpu.bitcast(jnp.concatenate(words), jnp.int8)

    def level_pairs(self, block: Block, run: int) -> Array:
        """The levels alone, for a product that is scaled afterwards."""
        scheme = block.scheme
        if scheme.shortcut in (Shortcut.BFLOAT16, Shortcut.FULL_RANGE_E4M3):
            return common.float_pair(block, run)
        pairs = self.pack(*(self._look_up(block, run, half) for half in range(2)))
        return pairs ^ common.sign_pair(block, run) if scheme.mirrored else pairs

    def weights(self, block: Block, levels: bool, grid: bool) -> Array:
        """A block as bfloat16 `[128, lanes]`: its levels, its INT8 grid or else its values."""
        if levels or block.scheme.shortcut is Shortcut.BFLOAT16:
            pairs = [self.level_pairs(block, run) for run in DOUBLE_RUNS]
        else:
            pairs = [self.pack(*self.values(block, run, grid)) for run in DOUBLE_RUNS]
        return pltpu.bitcast(jnp.concatenate(pairs), jnp.bfloat16)


def _place(block: Block, run: int, half: int, bit: int) -> int:
    """Where in its word a bit of the codes lies."""
    plane = next(p for p in packing.planes(block.scheme.bits) if bit < p.start + p.width)
    return plane.locate(run)[1] + 16 * half + bit - plane.start
