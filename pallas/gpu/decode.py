"""Decoding rows of a weight into memory.

A thread decodes pairs of inputs that lie 8 apart. So values pass through shared memory, from which
each warp takes whole strips, undoes any rotation, and writes them in one piece.
"""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from gizquant_jax._core.packing import BLOCK_SIZE, RUNS
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import as_scalar
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block, Ref
from gizquant_jax.pallas.gpu import copies, dequant, hadamard, per_thread, schedule
from gizquant_jax.pallas.gpu.dequant import Dequantizer
from gizquant_jax.pallas.gpu.hadamard import STRIP, Rotator
from gizquant_jax.pallas.gpu.inline_mosaic import Threads
from gizquant_jax.pallas.gpu.launch import WGMMA_ROWS
from gizquant_jax.pallas.gpu.pipeline import Pipeline, Scratch, WeightRefs
from gizquant_jax.pallas.gpu_target import GpuTarget
from gizquant_jax.tiles import ROWS

_MAX_PROGRAM_CHUNKS = 8
"""A program loads its table once for this many chunks, or for fewer if the GPU would idle."""

_PROGRAMS_PER_MULTIPROCESSOR = 4

_STRIPS_AT_ONCE = 8
"""Each warp takes two strips, so that it can work on one while the other's loads are in flight."""

_BlockDecoder = Callable[[Dequantizer, Block], Array]
"""Gives a block as a matrix in `wgmma`'s layout."""


def decode(q: Quantized, dtype: DTypeLike, target: GpuTarget) -> Array:
    """`[outputs, columns]` in the original basis."""
    stored_dtype = per_thread.storable(dtype)
    return decode_columns(q, jnp.int32(0), q.padded[1], stored_dtype, target).astype(dtype)


def decode_columns(
    q: Quantized, first_column: Array, columns: int, dtype: DTypeLike, target: GpuTarget
) -> Array:
    """Some columns of `decode`: all, or from a multiple of 256 to another."""
    rotation = None if q.scheme.rotation is None else q.scheme.rotation.T

    def exact_weights(dequantizer: Dequantizer, block: Block) -> Array:
        values = dequantizer.exact_values(block, range(RUNS), int8_grid=False)
        weights = dequantizer.threads.operand(values, jnp.float32)
        return weights.astype(dtype) if rotation is None else weights

    table = dequant.table(q, jnp.float32)
    result = jax.ShapeDtypeStruct((q.view.outputs, columns), dtype)
    return _decode(q, (0, first_column), result, table, exact_weights, target, rotation)


def decode_int8(q: Quantized, target: GpuTarget) -> Array:
    """The INT8 grid, `[outputs, columns]`."""
    return operand_rows(q, jnp.int32(0), q.view.outputs, jnp.int8, target)


def operand_rows(
    q: Quantized, first_row: Array, rows: int, dtype: DTypeLike, target: GpuTarget
) -> Array:
    """Some rows of what the fused product would multiply by, in bfloat16 or INT8."""

    def operand(dequantizer: Dequantizer, block: Block) -> Array:
        if dtype == jnp.int8:
            return dequantizer.threads.operand(dequantizer.int8_numbers(block, dtype), dtype)
        return dequantizer.bfloat16_weights(block)

    result = jax.ShapeDtypeStruct((rows, q.padded[1]), dtype)
    return _decode(q, (first_row, 0), result, dequant.table(q, dtype), operand, target)


def side_by_side(multiply_part: Callable[[Array], Array], starts: range) -> Array:
    """The products with each decoded part of a weight, joined along their columns.

    A part is decoded only once the one before has been used. The loop is unrolled because XLA
    fuses a concatenation with what follows, but would zero a loop's result and then copy into it.
    """
    multiply_part = jax.jit(multiply_part)
    products: list[Array] = []
    for start in map(jnp.int32, starts):
        start, products = lax.optimization_barrier((start, products))
        products.append(multiply_part(start))
    return jnp.concatenate(products, axis=1)


def _write_out(
    target: GpuTarget,
    size: int,
    smem: Ref,
    out_ref: Ref,
    corner: tuple[Array, Array],
    rotator: Rotator | None,
) -> None:
    """Copy `size` columns of shared memory to a place in the result."""
    writers = _writers(target)
    step_rows = _STRIPS_AT_ONCE * STRIP // size
    first_row, first_column = (index.astype(jnp.uint32) for index in corner)
    row_in_step, column = hadamard.positions(writers, size)

    def write_strips(step: Array, _: None) -> None:
        row = row_in_step + step.astype(jnp.uint32) * step_rows
        values = per_thread.load(writers, smem, row, column)
        if rotator is not None:
            values = rotator.rotate(values, out_ref.dtype)
        per_thread.store(writers, out_ref, row + first_row, column + first_column, values)

    copies.synchronize(target)
    lax.fori_loop(0, smem.shape[0] // step_rows, write_strips, None)
    copies.synchronize(target)


def _writers(target: GpuTarget) -> Threads:
    return Threads(_STRIPS_AT_ONCE * ROWS, target)


def _decode(
    q: Quantized,
    corner: tuple[Array | int, Array | int],
    result: jax.ShapeDtypeStruct,
    table: Array | None,
    decode_block: _BlockDecoder,
    target: GpuTarget,
    rotation: np.ndarray | None = None,
) -> Array:
    """The part of the weight from `corner` on. A program writes a few chunks of 64 rows."""
    rows, columns = result.shape
    size = hadamard.block_size(rotation)
    threads = Threads(WGMMA_ROWS, target)
    pipeline = Pipeline(as_scalar(q.scheme), columns, threads, stages=2)
    operands = WeightRefs(q.codes, common.loadable_scales(q), table)
    exchanged_dtype = result.dtype if rotation is None else jnp.float32
    exchange = per_thread.exchange_buffer(threads.rows, size, exchanged_dtype)
    if not schedule.resident_programs([pipeline.scratch(operands), exchange], target):
        pipeline = dataclasses.replace(pipeline, stages=1)
    row_programs = pl.cdiv(rows, threads.rows)
    wanted_programs = _PROGRAMS_PER_MULTIPROCESSOR * target.multiprocessors
    even_share = pl.cdiv(row_programs * pipeline.chunks, wanted_programs)
    program_chunks = min(even_share, _MAX_PROGRAM_CHUNKS)

    def kernel(
        corner_ref: Ref,
        weight: WeightRefs,
        constants_ref: Ref,
        out_ref: Ref,
        scratch: Scratch,
        exchange_smem: Ref,
    ) -> None:
        out_row = lax.axis_index("rows") * threads.rows
        out_chunk = lax.axis_index("chunks") * program_chunks
        first_row, first_column = corner_ref[0], corner_ref[1]
        rotator = None
        if rotation is not None:
            rotator = Rotator.load(_writers(target), rotation, constants_ref)

        def consume(
            chunk: Array, _: Array, dequantizer: Dequantizer, blocks: Iterator[Block], __: None
        ) -> None:
            for block in blocks:
                offset = block.first_input % size
                per_thread.share(threads, exchange_smem, offset, decode_block(dequantizer, block))
                if offset + BLOCK_SIZE == size:
                    column = chunk * pipeline.chunk_inputs + block.first_input - offset
                    out_corner = out_row, column - first_column
                    _write_out(target, size, exchange_smem, out_ref, out_corner, rotator)

        first_chunk = lax.div(first_column, pipeline.chunk_inputs) + out_chunk
        chunks = jnp.minimum(pipeline.chunks - out_chunk, program_chunks)
        pipeline.run(weight, scratch, first_row + out_row, first_chunk, chunks, consume)

    constants = None if rotation is None else hadamard.constants(rotation)
    return per_thread.call(
        kernel,
        f"gizquant_decode_{q.scheme.name}",
        {"rows": row_programs, "chunks": pl.cdiv(pipeline.chunks, program_chunks)},
        target,
        out_type=result,
        scratch_types=[pipeline.scratch(operands), exchange],
    )(jnp.array(corner, jnp.int32), operands, constants)
