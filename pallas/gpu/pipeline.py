"""Bringing a weight of any format through shared memory, several chunks of inputs ahead."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from gizquant_jax._core.packing import BLOCK_SIZE, SLAB
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block
from gizquant_jax.pallas.gpu import dequant
from gizquant_jax.pallas.gpu.inline_mosaic import LAYOUT, Threads
from gizquant_jax.tiles import ROWS


class Refs(NamedTuple):
    """A weight's operands, in global or in shared memory."""

    codes: Any
    sides: dict[str, Any]
    table: Any


class Scratch(NamedTuple):
    refs: Refs
    arrived: Any
    table_arrived: Any


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A warpgroup takes `threads.rows` rows, and holds `stages` chunks of their inputs."""

    scheme: Format
    columns: int
    threads: Threads
    stages: int

    @property
    def chunk(self) -> int:
        narrow = self.columns % common.LONGEST or self.scheme.bits > 8
        return self.scheme.input_multiple if narrow else common.LONGEST

    @property
    def chunks(self) -> int:
        return self.columns // self.chunk

    @property
    def _slabs(self) -> int:
        return self.chunk // BLOCK_SIZE * self.scheme.bits

    def _height(self, name: str) -> int:
        return (
            self.chunk
            // self.scheme.superblock_size
            * self.scheme.scale_specs[name].values_per_superblock
            or 1
        )

    def operands(self, q: Quantized, table: Array | None) -> Refs:
        sides = {name: common.as_bits(side) for name, side in q.scale_arrays.items()}
        if table is not None:  # A copy moves a multiple of 128 bytes.
            line = 128 // table.dtype.itemsize
            table = jnp.pad(table, (0, -len(table) % line)).reshape(-1, line)
        return Refs(q.codes, sides, table)

    def scratch(self, operands: Refs, other_copies: int = 0) -> Scratch:
        rows, table = self.threads.rows, operands.table
        codes = plgpu.SMEM((self.stages, rows // ROWS, self._slabs, ROWS * SLAB), jnp.uint32)
        # Each stage starts on the 128 bytes that a copy needs.
        sides = {
            name: plgpu.SMEM((self.stages, self._height(name), max(rows, 128)), side.dtype)
            for name, side in operands.sides.items()
        }
        held = Refs(codes, sides, None if table is None else plgpu.SMEM(table.shape, table.dtype))
        copies = 1 + len(sides) + other_copies
        arrived = plgpu.Barrier(num_arrivals=copies, num_barriers=self.stages)
        return Scratch(held, arrived, None if table is None else plgpu.Barrier())

    def run(
        self,
        source: Refs,
        scratch: Scratch,
        row: Array,
        first: Array,
        count: Array,
        use: Callable[[Array, Array, dequant.Dequantizer, Iterator[Block]], None],
        also_fetch: Callable[[Array, Array, Any], None] = lambda *_: None,
    ) -> None:
        """Call `use(chunk, stage, steps, blocks)` for `count` chunks from `first`.

        Rows past the weight's last arrive as zeros.
        """
        held, rows = scratch.refs, self.threads.rows

        def fetch(number: Any) -> None:
            @pl.when(number < count)
            def start() -> None:
                chunk, stage = first + number, number % self.stages
                arrived = scratch.arrived.at[stage]
                slabs = pl.ds(chunk * self._slabs, self._slabs)
                codes = source.codes.at[pl.ds(row // ROWS, rows // ROWS), slabs]
                plgpu.copy_gmem_to_smem(codes, held.codes.at[stage], arrived)
                for name, side in self.scheme.scale_specs.items():
                    _, height, width = held.sides[name].shape
                    values = pl.ds(chunk * height if side.values_per_superblock else 0, height)
                    side_chunk = source.sides[name].at[values, pl.ds(row, width)]
                    plgpu.copy_gmem_to_smem(side_chunk, held.sides[name].at[stage], arrived)
                also_fetch(chunk, stage, arrived)

        lax.fori_loop(0, self.stages, lambda number, _: fetch(number), None)
        if held.table is not None:
            plgpu.copy_gmem_to_smem(source.table, held.table, scratch.table_arrived)
            plgpu.barrier_wait(scratch.table_arrived)
        step, own_row = (
            dequant.Dequantizer.load(self.scheme, self.threads, held.table),
            self.threads.row(),
        )

        def trip(number: Array, _: None) -> None:
            stage = number % self.stages
            plgpu.barrier_wait(scratch.arrived.at[stage])
            use(first + number, stage, step, self._blocks(held, stage, own_row))
            plgpu.commit_smem()  # The copy must not overtake our loads from this stage.
            fetch(number + self.stages)

        lax.fori_loop(0, count, trip, None)

    def _blocks(self, held: Refs, stage: Array, own_row: Array) -> Iterator[Block]:
        scheme = self.scheme

        @functools.cache
        def side(span: int, name: str, value: int) -> Array:
            line = span * scheme.scale_specs[name].values_per_superblock + value
            ref = held.sides[name].at[stage]
            found = self.threads.gather(ref, own_row, line * ref.shape[1])
            if scheme.scale_specs[name].dtype == jnp.float16:
                found = lax.bitcast_convert_type(found, jnp.float16)
            return common.widened(found, scheme.scale_specs[name].dtype)

        # One block is loaded at a time, to spare registers.
        for number in range(self.chunk // BLOCK_SIZE):
            places = range(number * scheme.bits, (number + 1) * scheme.bits)
            slab_refs = [held.codes.at[stage, :, place] for place in places]
            slabs = [plgpu.load(slab, layout=LAYOUT, optimized=False) for slab in slab_refs]
            yield Block(scheme, slabs, side, BLOCK_SIZE * number)


def shared_bytes(scratch: Any) -> int:
    """The shared memory in a tree of scratch types."""
    buffers = [leaf for leaf in jax.tree.leaves(scratch) if hasattr(leaf, "dtype")]
    return sum(
        jax.ShapeDtypeStruct(b.shape, b.dtype).size * jnp.dtype(b.dtype).itemsize for b in buffers
    )
