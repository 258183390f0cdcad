"""The product that sums over the outputs, which a backward pass needs.

A program takes one chunk of inputs, and goes down the rows. A thread decodes neighbouring inputs,
but this product needs it to hold neighbouring rows. So each step's weights are transposed through
shared memory. They are then the left operand, and the tokens are the right one.
"""

import functools
import operator
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from gizquant_jax import tiles
from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._core.token_groups import Groups
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import as_scalar
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block, Ref
from gizquant_jax.pallas.gpu import copies, launch, matrix_cores, per_thread, ragged, schedule
from gizquant_jax.pallas.gpu.decode import decode_columns, side_by_side
from gizquant_jax.pallas.gpu.dequant import Dequantizer
from gizquant_jax.pallas.gpu.inline_mosaic import Threads
from gizquant_jax.pallas.gpu.launch import WGMMA_ROWS
from gizquant_jax.pallas.gpu.matmul import MAX_DECODED_WEIGHTS, stays_fused, weight_operands
from gizquant_jax.pallas.gpu.pipeline import Copy, Pipeline, Scratch, WeightRefs
from gizquant_jax.pallas.gpu.rotate import rotate
from gizquant_jax.pallas.gpu_target import GpuTarget

_MAX_PROGRAM_SUMS = 1 << 14
"""A program accumulates `tokens * inputs` sums. This many fill 128 registers of each thread."""


def linear_transposed(y: Array, q: Quantized, target: GpuTarget, groups: Groups = None) -> Array:
    """float32 `[tokens, columns]` in the original basis, for `y` of `[tokens, rows]`."""
    if not stays_fused(y, groups):
        return _decoded_product(y.astype(jnp.bfloat16), q, target)
    if q.scheme.decoding.multiplies_as_int8:
        y = y * common.row_scales(q, groups, len(y))
    x = _fused_product(y.astype(jnp.bfloat16), q, target, groups)
    rotation = q.scheme.rotation
    return x if rotation is None else rotate(x, rotation.T, jnp.float32, target)


def _fused_kernel(
    pipeline: Pipeline,
    steps: int,
    y_ref: Ref,
    tiling_ref: Ref,
    weight: WeightRefs,
    out_ref: Ref,
    scratch: Scratch,
    y_smem: Ref,
    exchange_smem: Ref,
) -> None:
    threads, target = pipeline.threads, pipeline.threads.target
    splits, _, _, tokens = out_ref.shape
    split, token_program, chunk = (lax.axis_index(axis) for axis in ("splits", "tokens", "chunks"))
    first_step = lax.div(split * steps, splits)
    end_step = lax.div((split + 1) * steps, splits)
    work = ragged.Work.load(tiling_ref, weight, end_step - first_step)

    def fetch_cotangents(first_row: Array, stage: Array, copy: Copy) -> None:
        copy(y_ref, (work.tile * tokens, first_row), y_smem.at[stage], swizzled=True)

    def consume(
        _: Array, stage: Array, dequantizer: Dequantizer, blocks: Iterator[Block], sums: Array
    ) -> Array:
        for block in blocks:
            weights = dequantizer.bfloat16_weights(block)
            per_thread.share(threads, exchange_smem, block.first_input, weights)
        copies.synchronize(target)
        by_input = per_thread.load_transposed(Threads(pipeline.chunk_inputs, target), exchange_smem)
        return matrix_cores.multiply(target, sums, by_input, y_smem.at[stage])

    out_ref[split, token_program, pipeline.chunk_columns(chunk)] = pipeline.run(
        work.weight,
        scratch,
        first_step * threads.rows,
        chunk,
        work.steps,
        consume,
        fetch_cotangents,
        carry=matrix_cores.zeros((pipeline.chunk_inputs, tokens), jnp.float32),
        down_rows=True,
    )


def _fused_product(y: Array, q: Quantized, target: GpuTarget, groups: Groups) -> Array:
    """The product in the format's basis, for bfloat16 cotangents."""
    rows, columns = q.padded
    scheme, threads = as_scalar(q.scheme), Threads(WGMMA_ROWS, target)
    wanted = len(y) if groups is None else groups.aligned_tile(len(y))
    even_share = pl.cdiv(wanted, pl.cdiv(wanted, _MAX_PROGRAM_SUMS // scheme.input_multiple))
    tokens = tiles.round_up(even_share, 16 if len(y) > 8 else 8)
    tiling = ragged.Tiling(len(y), tokens, groups)
    token_programs = tiling.programs
    stages = 3 if tokens <= 16 and scheme.input_multiple == BLOCK_SIZE else 2
    pipeline = Pipeline(scheme, columns, threads, stages, BLOCK_SIZE)
    operands = weight_operands(q, jnp.bfloat16, groups)
    steps = pl.cdiv(rows, threads.rows)
    scratch_types = [
        pipeline.scratch(ragged.one_matrix(operands, groups), other_copies=1),
        launch.swizzled((stages, tokens, threads.rows), y.dtype),
        per_thread.exchange_buffer(threads.rows, pipeline.chunk_inputs, y.dtype),
    ]
    programs = token_programs * pipeline.chunks
    splits = schedule.choose_splits(programs, steps, threads.rows, scratch_types, target)
    # A copy into swizzled memory takes whole tiles.
    padded_y = launch.pad_to_tiles(jnp.pad(y, ((0, 0), (0, -rows % threads.rows))))
    partial_sums = launch.call(
        functools.partial(_fused_kernel, pipeline, steps),
        f"gizquant_transposed_{scheme.name}",
        {"splits": splits, "chunks": pipeline.chunks, "tokens": token_programs},
        target,
        out_type=jax.ShapeDtypeStruct((splits, token_programs, columns, tokens), jnp.float32),
        scratch_types=scratch_types,
    )(padded_y, tiling.operand(), operands)
    sums = functools.reduce(operator.add, partial_sums)
    return tiling.by_token(sums.swapaxes(1, 2).reshape(-1, columns))


def _decoded_product(y: Array, q: Quantized, target: GpuTarget) -> Array:
    """The product with weights decoded into memory, about a quarter of the columns at a time."""
    rows, columns = q.padded
    parts = max(pl.cdiv(rows * columns, MAX_DECODED_WEIGHTS), 4)
    part_columns = tiles.round_up(pl.cdiv(columns, parts), common.MAX_UNROLLED_INPUTS)

    def multiply_part(first_column: Array) -> Array:
        weights = decode_columns(q, first_column, part_columns, y.dtype, target)
        return jnp.dot(y, weights, preferred_element_type=jnp.float32)

    return side_by_side(multiply_part, range(0, columns, part_columns))[:, :columns]
