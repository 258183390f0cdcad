"""Bringing a weight of any format through shared memory, several chunks of inputs ahead.

A *chunk* is the 128 or 256 inputs that one round of copies brings, and a *stage* is the shared
memory for one chunk. While the threads decode one stage, copies fill the others.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from gizquant_jax._core.narrow_floats import E4M3
from gizquant_jax._core.packing import BLOCK_SIZE, SLAB
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.scalar import ScalarFormat
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block, Ref
from gizquant_jax.pallas.gpu import assembly, copies
from gizquant_jax.pallas.gpu.assembly import THREAD_LAYOUT
from gizquant_jax.pallas.gpu.copies import COPY_BYTES, Window
from gizquant_jax.pallas.gpu.dequant import Dequantizer
from gizquant_jax.pallas.gpu.inline_mosaic import Threads
from gizquant_jax.tiles import ROWS, round_up

_BUFFER_ALIGNMENT = 1024
"""Mosaic starts each buffer in shared memory on a multiple of this."""

_WIDEN_E4M3 = """{
    .reg .b16 bytes, low, high;
    .reg .b32 pair;
    cvt.u16.u32 bytes, $1;
    cvt.rn.f16x2.e4m3x2 pair, bytes;
    mov.b32 {low, high}, pair;
    cvt.f32.f16 $0, low;
}"""

ChunkConsumer = Callable[[Array, Array, Dequantizer, Iterator[Block], Any], Any]
"""Takes a chunk's index, its stage, the dequantizer, its blocks and a carry, and gives the next."""

Copy = Callable[..., None]
"""Starts the copy of a `copies.Window`, whose fields are its arguments."""


class WeightRefs(NamedTuple):
    """A weight's operands, in global or in shared memory. The same tree holds their types."""

    codes: Ref
    scale_arrays: dict[str, Ref]
    table: Ref


class Scratch(NamedTuple):
    """A pipeline's shared memory, and the barriers on which TMA's copies arrive."""

    smem: WeightRefs
    stage_barriers: Ref


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A warpgroup takes `threads.rows` rows, and holds `stages` chunks of their inputs."""

    scheme: Format
    columns: int
    """The codes in each row of words. A trellis packs two rows together, so it has two an input."""
    threads: Threads
    stages: int
    max_chunk_inputs: int = common.MAX_UNROLLED_INPUTS
    """The longest chunk, unless a superblock is longer."""

    @property
    def chunk_inputs(self) -> int:
        if self.columns % self.max_chunk_inputs == 0 and self.scheme.bits <= 8:
            return max(self.max_chunk_inputs, self.scheme.superblock_size)
        return max(self.scheme.input_multiple, BLOCK_SIZE)

    @property
    def chunks(self) -> int:
        return self.columns // self.chunk_inputs

    def chunk_columns(self, chunk: Array) -> Any:
        return pl.ds(chunk * self.chunk_inputs, self.chunk_inputs)

    @property
    def _chunk_slabs(self) -> int:
        return self.chunk_inputs // BLOCK_SIZE * self.scheme.bits

    def _chunk_scales(self, name: str) -> int:
        """How many values of a scale array a row needs for one chunk."""
        superblocks = self.chunk_inputs // self.scheme.superblock_size
        return max(superblocks * self.scheme.scale_specs[name].values_per_superblock, 1)

    def scratch(self, operands: WeightRefs, other_copies: int = 0) -> Scratch:
        """The types to allocate. `other_copies` is how many `run`'s `also_fetch` starts."""
        rows = self.threads.rows
        codes = plgpu.SMEM((self.stages, rows // ROWS, self._chunk_slabs, ROWS * SLAB), jnp.uint32)
        width = max(rows, COPY_BYTES)  # So that each stage is aligned even for 8-bit scales.
        scale_arrays = {
            name: plgpu.SMEM((self.stages, self._chunk_scales(name), width), scales.dtype)
            for name, scales in operands.scale_arrays.items()
        }
        table = barriers = None
        if operands.table is not None and operands.table.ndim == 2:
            table = plgpu.SMEM(operands.table.shape, operands.table.dtype)
        if copies.has_tma(self.threads.target):
            arrivals = 1 + len(scale_arrays) + other_copies
            barriers = plgpu.Barrier(num_arrivals=arrivals, num_barriers=self.stages)
        return Scratch(WeightRefs(codes, scale_arrays, table), barriers)

    def run(
        self,
        weight: WeightRefs,
        scratch: Scratch,
        first_row: Array,
        first_chunk: Array,
        chunks: Array,
        consume: ChunkConsumer,
        also_fetch: Callable[[Array, Array, Copy], None] = lambda *_: None,
        carry: Any = None,
        down_rows: bool = False,
    ) -> Any:
        """Call `consume` for each of some chunks, and return the last carry.

        Rows past the weight's last arrive as zeros. `also_fetch(chunk, stage, copy)` may start
        more copies to arrive with each chunk. All threads meet after each call of `consume`.

        With `down_rows`, the steps keep to one chunk of inputs and move down the rows. Both
        functions then get a step's first row in place of its chunk.
        """
        smem, barriers, target = scratch.smem, scratch.stage_barriers, self.threads.target

        def position(iteration: Array) -> Array:
            if down_rows:
                return first_row + iteration * self.threads.rows
            return first_chunk + iteration

        def fetch(iteration: Array, stage: Array) -> None:
            def copy(*fields: Any, **named_fields: Any) -> None:
                window = Window(*fields, **named_fields)
                if barriers is None:
                    copies.start_cp_async(window)
                else:
                    copies.start_tma(window, barriers.at[stage])

            @pl.when(iteration < chunks)
            def start_copies() -> None:
                step = position(iteration)
                row, chunk = (step, first_chunk) if down_rows else (first_row, step)
                self._copy_chunk(weight, smem, row, chunk, stage, copy)
                also_fetch(step, stage, copy)

            if barriers is None:  # Empty groups are closed too, so the pending count is constant.
                copies.close_group()

        lax.fori_loop(0, self.stages, lambda stage, _: fetch(stage, stage), None)
        if smem.table is not None:
            copies.load(target, [Window(weight.table, (0, 0), smem.table)])
        table = weight.table if smem.table is None else smem.table
        dequantizer = Dequantizer.load(self.threads, table)
        row_indices = self.threads.row_indices()

        def consume_and_refill(iteration: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
            stage, carry = state
            if barriers is None:
                copies.wait_for_groups(target, may_be_pending=self.stages - 1)
            else:
                plgpu.barrier_wait(barriers.at[stage])
            blocks = self._load_blocks(smem, stage, row_indices)
            carry = consume(position(iteration), stage, dequantizer, blocks, carry)
            copies.synchronize(target)  # The copy must not overtake our loads from this stage.
            fetch(iteration + self.stages, stage)
            return jnp.where(stage == self.stages - 1, 0, stage + 1), carry

        return lax.fori_loop(0, chunks, consume_and_refill, (jnp.int32(0), carry))[1]

    def _copy_chunk(
        self,
        weight: WeightRefs,
        smem: WeightRefs,
        first_row: Array,
        chunk: Array,
        stage: Array,
        copy: Copy,
    ) -> None:
        corner = lax.div(first_row, ROWS), chunk * self._chunk_slabs, 0
        copy(weight.codes, corner, smem.codes.at[stage])
        for name in weight.scale_arrays:
            spec = self.scheme.scale_specs[name]
            first_value = chunk * self._chunk_scales(name) if spec.values_per_superblock else 0
            scales_smem = smem.scale_arrays[name].at[stage]
            copy(weight.scale_arrays[name], (first_value, first_row), scales_smem)

    def _load_blocks(self, smem: WeightRefs, stage: Array, row_indices: Array) -> Iterator[Block]:
        """A stage's blocks. Each is loaded only when it is asked for, to spare registers."""
        scheme = cast(ScalarFormat, self.scheme)  # A trellis uses only a block's slabs.
        target = self.threads.target
        converts_e4m3 = target.capability >= (8, 9) and not target.interpret

        @functools.cache
        def read_scale(superblock: int, name: str, index: int) -> Array:
            spec = scheme.scale_specs[name]
            scales_smem = smem.scale_arrays[name].at[stage]
            offset = (superblock * spec.values_per_superblock + index) * scales_smem.shape[1]
            scales = self.threads.gather(scales_smem, row_indices, offset)
            if spec.dtype == jnp.float16:  # Unlike a TPU, a GPU can convert these itself.
                scales = lax.bitcast_convert_type(scales, jnp.float16)
            scales = common.widen_scales(scales, spec.dtype)
            if spec.dtype == E4M3 and converts_e4m3 and not common.has_grid_table(scheme):
                return assembly.instruction(_WIDEN_E4M3, [jnp.float32], scales)[0]
            return scales

        for block in range(self.chunk_inputs // BLOCK_SIZE):
            slab_indices = range(block * scheme.bits, (block + 1) * scheme.bits)
            slab_refs = [smem.codes.at[stage, :, slab] for slab in slab_indices]
            slabs = [plgpu.load(ref, layout=THREAD_LAYOUT, optimized=False) for ref in slab_refs]
            yield Block(scheme, slabs, read_scale, BLOCK_SIZE * block)


def shared_bytes(scratch_types: Any) -> int:
    """The shared memory in a tree of scratch types, without its barriers."""
    buffers = [leaf for leaf in jax.tree.leaves(scratch_types) if hasattr(leaf, "dtype")]
    sizes = [math.prod(buffer.shape) * jnp.dtype(buffer.dtype).itemsize for buffer in buffers]
    return sum(round_up(size, _BUFFER_ALIGNMENT) for size in sizes)
