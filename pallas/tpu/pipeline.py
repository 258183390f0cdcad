"""Bringing a weight of any format through VMEM, one block of 128 inputs at a time.

A register holds two slabs, so one field of its words is the even or the odd half of 16 inputs.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from gizquant_jax._core import packing
from gizquant_jax._core.packing import BLOCK_SIZE, SLAB
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block
from gizquant_jax.pallas.tpu.launch import LANES, SUBLANES

_DEPTH = 32 * common.LONGEST  # A block of 8-bit sides needs a multiple of 32 spans.


class Refs(NamedTuple):
    """A weight's operands in VMEM."""

    codes: Any
    sides: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A grid step takes `lanes` rows and `depth` inputs; the grid's last axis is the inputs'."""

    scheme: Format
    columns: int
    lanes: int
    chunk: int
    """The inputs in one trip of the loop: a multiple of 256, to keep loads aligned."""

    @property
    def depth(self) -> int:
        return min(self.columns, _DEPTH)

    @property
    def steps(self) -> int:
        return pl.cdiv(self.columns, self.depth)

    def operands(self, q: Quantized) -> Refs:
        return Refs(q.codes, {name: common.as_bits(side) for name, side in q.scale_arrays.items()})

    def specs(self) -> Refs:
        def spec(height: int) -> pl.BlockSpec:
            if not height:
                return pl.BlockSpec((1, self.lanes), lambda row, *_: (0, row))
            return pl.BlockSpec((height, self.lanes), lambda row, *rest: (rest[-1], row))

        spans = self.depth // self.scheme.superblock_size
        sides = {
            name: spec(spans * side.values_per_superblock)
            for name, side in self.scheme.scale_specs.items()
        }
        return Refs(spec(self.depth * self.scheme.bits // 32), sides)

    def scratch(self) -> dict[str, Any]:
        """Room for the sides in 32 bits, since only those can be loaded a row at a time.

        W4's scales get a buffer for each 128 lanes, from which a load also broadcasts.
        """

        def room(name: str, spec: Any) -> Any:
            dtype = self.scheme.scale_specs[name].dtype
            if dtype == common.E4M3:
                return [pltpu.VMEM((spec.block_shape[0], LANES), jnp.uint32)] * (
                    self.lanes // LANES
                )
            floating = jnp.issubdtype(dtype, jnp.floating)
            return pltpu.VMEM(spec.block_shape, jnp.float32 if floating else jnp.uint32)

        return {name: room(name, spec) for name, spec in self.specs().sides.items()}

    def run(
        self,
        refs: Refs,
        wide: Any,
        axis: int,
        use: Callable[[Any, list[Block]], None],
        only_sign: Array | None = None,
    ) -> None:
        """Call `use(first input, blocks)` for each chunk of a grid step. `axis` is the inputs'.

        With `only_sign`, E4M3 scales that have the other sign bit count as 0.
        """
        for name, side in self.scheme.scale_specs.items():
            values = common.widened(refs.sides[name][...], side.dtype)
            if side.dtype != common.E4M3:
                wide[name][...] = values
                continue
            if only_sign is not None:
                values = jnp.where(values >> 7 == only_sign.astype(jnp.uint32), values, 0)
            for number, column in enumerate(wide[name]):
                column[...] = values[:, LANES * number : LANES * (number + 1)]

        def trip(index: Array, _: None) -> None:
            use(pl.multiple_of(index * self.chunk, self.chunk), blocks(index, self.chunk))

        blocks = functools.partial(self._blocks, refs.codes, wide)
        whole, rest = divmod(self.columns - (self.steps - 1) * self.depth, self.chunk)
        last = pl.program_id(axis) == self.steps - 1
        full = self.depth // self.chunk
        if full:
            lax.fori_loop(0, whole if whole == full else jnp.where(last, whole, full), trip, None)
        if rest:
            pl.when(last)(lambda: use(whole * self.chunk, blocks(whole, rest)))

    def _blocks(self, codes: Any, wide: Any, index: Any, inputs: int) -> list[Block]:
        scheme, height = self.scheme, self.chunk * self.scheme.bits // 32
        start = pl.multiple_of(jnp.int32(index) * height, SUBLANES)
        words = codes.at[pl.ds(start, inputs * scheme.bits // 32)]

        @functools.cache
        def side(span: int, name: str, value: int) -> Array:
            count = scheme.scale_specs[name].values_per_superblock
            row = (
                (index * (self.chunk // scheme.superblock_size) + span) * count + value
                if count
                else 0
            )
            if scheme.scale_specs[name].dtype != common.E4M3:
                return wide[name][pl.ds(row, 1), :]
            rows = [column[pl.ds(row, 1), :] for column in wide[name]]
            return jnp.concatenate([jnp.broadcast_to(row, (SUBLANES, LANES)) for row in rows], 1)

        return [
            Block(scheme, _double_slabs(words, first * scheme.bits // 32, scheme.bits), side, first)
            for first in range(0, inputs, BLOCK_SIZE)
        ]


def _double_slabs(words: Any, start: int, width: int) -> Sequence[Array]:
    """What `packing` takes for slabs: at an even run's place, its words above the next run's."""

    def realigned(upper: Array, lower: Array) -> Array:
        # A roll lands at the top of a register. Other joins are realigned again at every use.
        return pltpu.roll(jnp.concatenate([lower, upper]), SLAB, 0)

    slabs: list[Array] = []
    for plane in packing.planes(width):
        first = start + SLAB * plane.start
        if plane.width == 1:
            both = words[pl.ds(first, SLAB), :]
            slabs.append(realigned(both, both >> 1))
        for at in range(first, first + SLAB * (plane.width - 1), SUBLANES):
            if at % SUBLANES:
                slabs += 2 * [
                    realigned(words[pl.ds(at, SLAB), :], words[pl.ds(at + SLAB, SLAB), :])
                ]
            else:
                slabs += 2 * [words[pl.ds(at, SUBLANES), :]]
    return slabs
