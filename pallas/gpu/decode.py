"""Decoding rows of a weight into memory."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from gizquant_jax._core.packing import BLOCK_SIZE, RUN_SIZE
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block, Ref
from gizquant_jax.pallas.gpu import dequant, launch
from gizquant_jax.pallas.gpu.dequant import Dequantizer
from gizquant_jax.pallas.gpu.inline_mosaic import Threads
from gizquant_jax.pallas.gpu.launch import WGMMA_ROWS
from gizquant_jax.pallas.gpu.pipeline import Pipeline, Scratch, WeightRefs
from gizquant_jax.pallas.gpu.rotate import PANEL, TiledRotation, panel_columns

# Enough to pay for loading the table, and few enough for the programs to fill the chip.
_CHUNKS_PER_PROGRAM = 8

_ChunkWriter = Callable[[Ref, Dequantizer, list[Block], Ref | None], None]
"""Decodes a chunk's blocks into shared memory. The last argument is any rotation's submatrices."""


def decode(q: Quantized, dtype: DTypeLike, interpret: bool) -> Array:
    """`[outputs, columns]` in the original basis."""
    rotation = None if q.scheme.rotation is None else TiledRotation.of(q.scheme.rotation.T)

    def write_chunk(
        out_smem: Ref, dequantizer: Dequantizer, blocks: list[Block], submatrices_smem: Ref | None
    ) -> None:
        def decode_panel(panel: int) -> Array:
            block, first_input = divmod(PANEL * panel, BLOCK_SIZE)
            runs = range(first_input // RUN_SIZE, (first_input + PANEL) // RUN_SIZE)
            values = dequantizer.exact_values(blocks[block], runs, int8_grid=False)
            return dequantizer.threads.operand(values, jnp.float32)

        def write_panel(panel: int, values: Array) -> None:
            out_smem[:, panel_columns(panel)] = values.astype(dtype)

        panels = BLOCK_SIZE * len(blocks) // PANEL
        if rotation is None:
            for panel in range(panels):
                write_panel(panel, decode_panel(panel))
            return
        terms = common.terms_for(dtype)
        for first_panel in range(0, panels, rotation.panels):
            rotation.apply(submatrices_smem, decode_panel, terms, write_panel, first_panel)

    table = dequant.table(q, jnp.float32)
    first_row = jnp.int32(0)
    return _decode(q, first_row, q.view.outputs, dtype, table, write_chunk, interpret, rotation)


def decode_int8(q: Quantized, interpret: bool) -> Array:
    """The INT8 grid, `[outputs, columns]`."""
    return operand_rows(q, jnp.int32(0), q.view.outputs, jnp.int8, interpret)


def operand_rows(
    q: Quantized, first_row: Array, rows: int, dtype: DTypeLike, interpret: bool
) -> Array:
    """Some rows of what the fused product would multiply by, in bfloat16 or INT8."""

    def write_chunk(out_smem: Ref, dequantizer: Dequantizer, blocks: list[Block], _: Ref) -> None:
        for block in blocks:
            if dtype == jnp.int8:
                values = dequantizer.threads.operand(dequantizer.int8_numbers(block, dtype), dtype)
            else:
                values = dequantizer.bfloat16_weights(block)
            out_smem[:, pl.ds(block.first_input, BLOCK_SIZE)] = values

    return _decode(q, first_row, rows, dtype, dequant.table(q, dtype), write_chunk, interpret)


def _decode(
    q: Quantized,
    first_row: Array,
    rows: int,
    dtype: DTypeLike,
    table: Array | None,
    write_chunk: _ChunkWriter,
    interpret: bool,
    rotation: TiledRotation | None = None,
) -> Array:
    """`[rows, columns]`, of which each program writes a few chunks of 64 rows."""
    _, columns = q.padded
    threads = Threads(WGMMA_ROWS, interpret)
    pipeline = Pipeline(common.scalar_format(q), columns, threads, stages=2)
    operands = pipeline.operands(q, table)

    def kernel(
        first_row_ref: Ref,
        weight: WeightRefs,
        submatrices_ref: Ref,
        out_ref: Ref,
        scratch: Scratch,
        out_smem: Ref,
        rotation_scratch: tuple[Ref, Ref] | None,
    ) -> None:
        out_row = lax.axis_index("rows") * WGMMA_ROWS
        first_chunk = lax.axis_index("chunks") * _CHUNKS_PER_PROGRAM
        submatrices_smem = None
        if rotation_scratch is not None:
            submatrices_smem, barrier = rotation_scratch
            plgpu.copy_gmem_to_smem(submatrices_ref, submatrices_smem, barrier)
            plgpu.barrier_wait(barrier)

        def consume(
            chunk: Array, _: Array, dequantizer: Dequantizer, blocks: Iterator[Block]
        ) -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The last chunk has left `out_smem`.
            write_chunk(out_smem, dequantizer, list(blocks), submatrices_smem)
            plgpu.commit_smem()
            target = out_ref.at[pl.ds(out_row, WGMMA_ROWS), pipeline.chunk_columns(chunk)]
            plgpu.copy_smem_to_gmem(out_smem, target)

        chunks = jnp.minimum(pipeline.chunks - first_chunk, _CHUNKS_PER_PROGRAM)
        pipeline.run(weight, scratch, first_row_ref[0] + out_row, first_chunk, chunks, consume)
        plgpu.wait_smem_to_gmem(0)

    grid = {
        "rows": pl.cdiv(rows, WGMMA_ROWS),
        "chunks": pl.cdiv(pipeline.chunks, _CHUNKS_PER_PROGRAM),
    }
    return launch.call(
        kernel,
        f"gizquant_decode_{q.scheme.name}",
        grid,
        interpret,
        out_type=jax.ShapeDtypeStruct((rows, columns), dtype),
        scratch_types=[
            pipeline.scratch(operands),
            launch.swizzled((WGMMA_ROWS, pipeline.chunk_inputs), dtype),
            None if rotation is None else (rotation.scratch(), plgpu.Barrier()),
        ],
    )(first_row[None], operands, None if rotation is None else rotation.submatrices)
