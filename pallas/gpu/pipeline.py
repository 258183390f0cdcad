"""Bringing a weight of any format through shared memory, several chunks of inputs ahead.

A *chunk* is the 128 or 256 inputs that one round of copies brings, and a *stage* is the shared
memory for one chunk. While the threads decode one stage, copies fill the others.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from gizquant_jax._core.packing import BLOCK_SIZE, SLAB
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import ScalarFormat
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block, Ref
from gizquant_jax.pallas.gpu.dequant import Dequantizer
from gizquant_jax.pallas.gpu.inline_mosaic import THREAD_LAYOUT, Threads
from gizquant_jax.tiles import ROWS

_COPY_BYTES = 128
"""A copy starts on a multiple of this, and moves a multiple of it."""

ChunkConsumer = Callable[[Array, Array, Dequantizer, Iterator[Block]], None]
"""Takes a chunk's index, its stage, the dequantizer and the chunk's blocks."""


class WeightRefs(NamedTuple):
    """A weight's operands, in global or in shared memory. The same tree holds their types."""

    codes: Ref
    scale_arrays: dict[str, Ref]
    table: Ref


class Scratch(NamedTuple):
    """A pipeline's shared memory, and the barriers on which its copies arrive."""

    smem: WeightRefs
    stage_barriers: Ref
    table_barrier: Ref


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A warpgroup takes `threads.rows` rows, and holds `stages` chunks of their inputs."""

    scheme: ScalarFormat
    columns: int
    threads: Threads
    stages: int

    @property
    def chunk_inputs(self) -> int:
        if self.columns % common.MAX_UNROLLED_INPUTS == 0 and self.scheme.bits <= 8:
            return common.MAX_UNROLLED_INPUTS
        return self.scheme.input_multiple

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

    def operands(self, q: Quantized, table: Array | None) -> WeightRefs:
        scale_arrays = common.loadable_scales(q)
        if table is not None:
            width = _COPY_BYTES // table.dtype.itemsize
            table = jnp.pad(table, (0, -len(table) % width)).reshape(-1, width)
        return WeightRefs(q.codes, scale_arrays, table)

    def scratch(self, operands: WeightRefs, other_copies: int = 0) -> Scratch:
        """The types to allocate. `other_copies` is how many `run`'s `also_fetch` starts."""
        rows = self.threads.rows
        codes = plgpu.SMEM((self.stages, rows // ROWS, self._chunk_slabs, ROWS * SLAB), jnp.uint32)
        width = max(rows, _COPY_BYTES)  # So that each stage is aligned even for 8-bit scales.
        scale_arrays = {
            name: plgpu.SMEM((self.stages, self._chunk_scales(name), width), scales.dtype)
            for name, scales in operands.scale_arrays.items()
        }
        copies = 1 + len(scale_arrays) + other_copies
        stage_barriers = plgpu.Barrier(num_arrivals=copies, num_barriers=self.stages)
        if operands.table is None:
            return Scratch(WeightRefs(codes, scale_arrays, None), stage_barriers, None)
        table = plgpu.SMEM(operands.table.shape, operands.table.dtype)
        return Scratch(WeightRefs(codes, scale_arrays, table), stage_barriers, plgpu.Barrier())

    def run(
        self,
        weight: WeightRefs,
        scratch: Scratch,
        first_row: Array,
        first_chunk: Array,
        chunks: Array,
        consume: ChunkConsumer,
        also_fetch: Callable[[Array, Array, Ref], None] = lambda *_: None,
    ) -> None:
        """Call `consume` for each of some chunks. Rows past the weight's last arrive as zeros.

        `also_fetch(chunk, stage, barrier)` may start more copies to arrive with each chunk.
        """
        smem = scratch.smem

        def fetch(iteration: Array) -> None:
            @pl.when(iteration < chunks)
            def start_copies() -> None:
                chunk = first_chunk + iteration
                stage = iteration % self.stages
                barrier = scratch.stage_barriers.at[stage]
                self._copy_chunk(weight, smem, first_row, chunk, stage, barrier)
                also_fetch(chunk, stage, barrier)

        lax.fori_loop(0, self.stages, lambda iteration, _: fetch(iteration), None)
        if smem.table is not None:
            plgpu.copy_gmem_to_smem(weight.table, smem.table, scratch.table_barrier)
            plgpu.barrier_wait(scratch.table_barrier)
        dequantizer = Dequantizer.load(self.scheme, self.threads, smem.table)
        row_indices = self.threads.row_indices()

        def consume_and_refill(iteration: Array, _: None) -> None:
            stage = iteration % self.stages
            plgpu.barrier_wait(scratch.stage_barriers.at[stage])
            blocks = self._load_blocks(smem, stage, row_indices)
            consume(first_chunk + iteration, stage, dequantizer, blocks)
            plgpu.commit_smem()  # The copy must not overtake our loads from this stage.
            fetch(iteration + self.stages)

        lax.fori_loop(0, chunks, consume_and_refill, None)

    def _copy_chunk(
        self,
        weight: WeightRefs,
        smem: WeightRefs,
        first_row: Array,
        chunk: Array,
        stage: Array,
        barrier: Ref,
    ) -> None:
        slabs = pl.ds(chunk * self._chunk_slabs, self._chunk_slabs)
        row_blocks = pl.ds(first_row // ROWS, self.threads.rows // ROWS)
        plgpu.copy_gmem_to_smem(weight.codes.at[row_blocks, slabs], smem.codes.at[stage], barrier)
        for name, spec in self.scheme.scale_specs.items():
            _, count, width = smem.scale_arrays[name].shape
            first_value = chunk * count if spec.values_per_superblock else 0
            scales = weight.scale_arrays[name].at[
                pl.ds(first_value, count), pl.ds(first_row, width)
            ]
            plgpu.copy_gmem_to_smem(scales, smem.scale_arrays[name].at[stage], barrier)

    def _load_blocks(self, smem: WeightRefs, stage: Array, row_indices: Array) -> Iterator[Block]:
        """A stage's blocks. Each is loaded only when it is asked for, to spare registers."""
        scheme = self.scheme

        @functools.cache
        def read_scale(superblock: int, name: str, index: int) -> Array:
            spec = scheme.scale_specs[name]
            scales_smem = smem.scale_arrays[name].at[stage]
            offset = (superblock * spec.values_per_superblock + index) * scales_smem.shape[1]
            scales = self.threads.gather(scales_smem, row_indices, offset)
            if spec.dtype == jnp.float16:  # Unlike a TPU, a GPU can convert these itself.
                scales = lax.bitcast_convert_type(scales, jnp.float16)
            return common.widen_scales(scales, spec.dtype)

        for block in range(self.chunk_inputs // BLOCK_SIZE):
            slab_indices = range(block * scheme.bits, (block + 1) * scheme.bits)
            slab_refs = [smem.codes.at[stage, :, slab] for slab in slab_indices]
            slabs = [plgpu.load(ref, layout=THREAD_LAYOUT, optimized=False) for ref in slab_refs]
            yield Block(scheme, slabs, read_scale, BLOCK_SIZE * block)


def shared_bytes(scratch_types: Any) -> int:
    """The shared memory in a tree of scratch types, without its barriers."""
    buffers = [leaf for leaf in jax.tree.leaves(scratch_types) if hasattr(leaf, "dtype")]
    return sum(math.prod(buffer.shape) * jnp.dtype(buffer.dtype).itemsize for buffer in buffers)
