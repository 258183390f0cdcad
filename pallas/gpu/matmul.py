"""Fused dequantization and matmul. The weights are the left operand, and the tokens the right one.

A product with few tokens (a GEMV) takes two launches. This kernel rotates and multiplies. XLA then
adds the split-K partial sums in a fixed order, fused with whatever elementwise steps come next.
"""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from gizquant_jax import tiles
from gizquant_jax._core.packing import BLOCK_SIZE, SLAB
from gizquant_jax._core.token_groups import Groups
from gizquant_jax._formats.decoding import SIGNED
from gizquant_jax._formats.levels import TrellisLevels
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block, Ref
from gizquant_jax.pallas.gpu import (
    copies,
    dequant,
    launch,
    matrix_cores,
    ragged,
    schedule,
    staging,
    trellis,
)
from gizquant_jax.pallas.gpu.decode import operand_rows, side_by_side
from gizquant_jax.pallas.gpu.dequant import Dequantizer
from gizquant_jax.pallas.gpu.launch import WGMMA_ROWS
from gizquant_jax.pallas.gpu.per_thread import MMA_ORDER
from gizquant_jax.pallas.gpu.pipeline import Copy, Scratch, WeightRefs
from gizquant_jax.pallas.gpu.rotate import rotate, rotate_int8
from gizquant_jax.pallas.gpu.schedule import Schedule
from gizquant_jax.pallas.gpu.staging import Staging
from gizquant_jax.pallas.gpu_target import GpuTarget

# For each row of a block, a thread holds 32 weights and `tokens / 4` sums. Up to this many tokens,
# scaling the sums is cheaper than scaling the weights.
_MAX_TOKENS_TO_SCALE_SUMS = 32

# The fused kernel decodes the weight again for each tile of tokens. Beyond this many tokens, it is
# cheaper to decode the weight once, a part at a time, into memory for XLA's own matmul.
MAX_FUSED_TOKENS = 512
MAX_DECODED_WEIGHTS = 1 << 26


def stays_fused(x: Array, groups: Groups) -> bool:
    return len(x) <= MAX_FUSED_TOKENS or groups is not None


def linear(x: Array, q: Quantized, target: GpuTarget, groups: Groups = None) -> Array:
    """float32 `[tokens, rows]` for padded activations `[tokens, columns]`."""
    rotation = q.scheme.rotation
    if len(x) <= staging.MAX_TOKENS and q.scheme.decoding.rotation == SIGNED:
        y = _fused_matmul(x, q, target, groups, rotates=True) * (1 / staging.ROTATION_GAIN)
    else:
        if rotation is not None:
            x = rotate(x, rotation, jnp.bfloat16, target)
        if len(x) > staging.MAX_TOKENS:
            x = x.astype(jnp.bfloat16)
        if stays_fused(x, groups):
            y = _fused_matmul(x, q, target, groups)
        else:
            y = _decoded_matmul(x, q, target)
    return y * common.row_scales(q, groups, len(x)) if q.scheme.decoding.multiplies_as_int8 else y


def linear_int8(
    x: Array, q: Quantized, target: GpuTarget, groups: Groups = None
) -> tuple[Array, Array]:
    """The int32 sums of W4A8 arithmetic, and each token's scale."""
    if not stays_fused(x, groups):
        codes, token_scales = rotate_int8(x, common.rotation_of(q.scheme), target)
        return _decoded_matmul(codes, q, target), token_scales
    # Thread t has inputs 2t, 2t + 1, 2t + 8 and 2t + 9 of each 16, where an INT8 product expects
    # 4t to 4t + 3. The activations are put in that order instead of the weights.
    codes, token_scales = rotate_int8(x, common.reordered_rotation(q.scheme, MMA_ORDER), target)
    return _fused_matmul(codes, q, target, groups), token_scales


def linear_levels(x: Array, q: Quantized, target: GpuTarget, groups: Groups = None) -> Array:
    """float32 `[tokens, rows]`: the product of float32 activations with a trellis's levels."""
    # The matrix cores take float16 here, so each token is brought into its range.
    token_scales = jnp.maximum(jnp.abs(x).max(axis=1, keepdims=True), jnp.finfo(x.dtype).tiny)
    halves = trellis.in_operand_order(x / token_scales).astype(jnp.float16)
    return _fused_matmul(halves, q, target, groups) * token_scales


def operand_dtype(q: Quantized, x_dtype: DTypeLike) -> np.dtype:
    """The type in which the matrix cores multiply this weight."""
    if q.scheme.decoding.is_trellis:
        return jnp.dtype(jnp.float16)
    return jnp.dtype(jnp.int8 if x_dtype == jnp.int8 else jnp.bfloat16)


def weight_operands(q: Quantized, dtype: DTypeLike, groups: Groups = None) -> WeightRefs:
    """What the fused kernel needs of a weight, when the matrix cores take `dtype`."""
    if q.scheme.decoding.is_trellis:
        return WeightRefs(q.codes, {}, None)
    table = common.of_each_expert(lambda q: dequant.table(q, dtype), q, groups)
    return WeightRefs(q.codes, common.loadable_scales(q), table)


def _sum_dtype(x_dtype: DTypeLike) -> np.dtype:
    return np.dtype(np.int32 if x_dtype == jnp.int8 else np.float32)


def _add_scalar_block(sums: Array, dequantizer: Dequantizer, block: Block, x_block: Ref) -> Array:
    threads, tokens = dequantizer.threads, sums.shape[1]
    paced = dequantizer.byte_table is not None
    if x_block.dtype == jnp.int8:
        weights = threads.operand(dequantizer.int8_numbers(block, jnp.int8), jnp.int8, neighbours=4)
    elif tokens <= _MAX_TOKENS_TO_SCALE_SUMS and dequant.scales_whole_blocks(block.scheme):
        weights, scales = dequantizer.unscaled_weights(block)
        zeros = matrix_cores.zeros(sums.shape, sums.dtype)
        unscaled = matrix_cores.multiply(threads.target, zeros, weights, x_block, paced)
        return sums + unscaled * threads.operand([scales] * (tokens // SLAB), jnp.float32)
    else:
        weights = dequantizer.bfloat16_weights(block)
    return matrix_cores.multiply(threads.target, sums, weights, x_block, paced)


def _add_block(
    sums: list[Array], dequantizer: Dequantizer, block: Block, x_smem: Ref
) -> list[Array]:
    """The sums after one more block of a chunk. There is an array for each row in a word."""
    kind = block.scheme.decoding.levels
    first_input, inputs = (count // len(sums) for count in (block.first_input, BLOCK_SIZE))
    x_block = x_smem.at[:, pl.ds(first_input, inputs)]
    if not isinstance(kind, TrellisLevels):
        return [_add_scalar_block(sums[0], dequantizer, block, x_block)]
    threads = dequantizer.threads
    operands = trellis.operands(kind, threads, block.slabs)
    return [
        matrix_cores.multiply(threads.target, of_rows, levels, x_block)
        for of_rows, levels in zip(sums, operands, strict=True)
    ]


def _fused_kernel(
    plan: Schedule,
    x_ref: Ref,
    rotation_ref: Ref,
    tiling_ref: Ref,
    weight: WeightRefs,
    out_ref: Ref,
    scratch: Scratch,
    x_smem: Ref,
) -> None:
    pipeline = plan.pipeline
    rows, target = pipeline.threads
    first_row = lax.axis_index("rows") * rows
    split, token_program = lax.axis_index("splits"), lax.axis_index("tokens")
    first_chunk = lax.div(split * pipeline.chunks, plan.splits)
    end_chunk = lax.div((split + 1) * pipeline.chunks, plan.splits)
    work = ragged.Work.load(tiling_ref, weight, end_chunk - first_chunk)
    stager = Staging.begin(target, x_ref, x_smem, rotation_ref) if plan.staged else None

    def fetch_activations(chunk: Array, stage: Array, copy: Copy) -> None:
        if stager is None:
            corner = work.tile * plan.tokens, chunk * x_smem.shape[-1]
            copy(x_ref, corner, x_smem.at[stage], swizzled=True)

    def consume(
        chunk: Array, stage: Array, dequantizer: Dequantizer, blocks: Iterator[Block], carry: Any
    ) -> Any:
        sums, loaded = carry
        if stager is not None:
            stager.store(loaded)
            copies.synchronize(target)
            loaded = stager.load(jnp.minimum(chunk + 1, end_chunk - 1))
        x_chunk = x_smem.at[stage] if stager is None else x_smem
        for block in blocks:
            sums = _add_block(sums, dequantizer, block, x_chunk)
        return sums, loaded

    zeros = matrix_cores.zeros((rows, plan.tokens), out_ref.dtype)
    loaded = None if stager is None else stager.load(first_chunk)
    carry = [zeros] * pipeline.scheme.rows_in_word, loaded
    sums, _ = pipeline.run(
        work.weight,
        scratch,
        first_row,
        first_chunk,
        work.steps,
        consume,
        fetch_activations,
        carry,
    )
    for row_in_word, of_rows in enumerate(sums):
        out_ref[split, token_program, row_in_word, pl.ds(first_row, rows)] = of_rows


def _fused_matmul(
    x: Array, q: Quantized, target: GpuTarget, groups: Groups, rotates: bool = False
) -> Array:
    """The product without the rows' scales. Up to `staging.MAX_TOKENS`, `x` may be any float."""
    rows, _ = q.padded
    operand_type = operand_dtype(q, x.dtype)
    operands = weight_operands(q, operand_type, groups)
    plan = schedule.choose(q, operands, len(x), operand_type, target, groups)
    tiling = ragged.Tiling(len(x), plan.tokens, groups)
    # Each program's results are contiguous, since Mosaic refuses a store that splits a cache line.
    padded_rows = plan.grid["rows"] * plan.pipeline.threads.rows
    out_shape = (plan.splits, plan.grid["tokens"], q.scheme.rows_in_word, padded_rows, plan.tokens)
    partial_sums = launch.call(
        functools.partial(_fused_kernel, plan),
        f"gizquant_matmul_{q.scheme.name}",
        plan.grid,
        target,
        out_type=jax.ShapeDtypeStruct(out_shape, _sum_dtype(x.dtype)),
        scratch_types=plan.scratch_types,
    )(
        x if plan.staged else launch.pad_to_tiles(x),
        staging.rotation_constants(target) if rotates else None,
        tiling.operand(),
        operands,
    )
    # XLA fuses a chain of additions with the transposition. A reduction would take another launch.
    sums = jnp.moveaxis(functools.reduce(operator.add, partial_sums), -1, 1)
    sums = sums.reshape(-1, *sums.shape[2:])
    y = trellis.in_row_order(sums) if q.scheme.decoding.is_trellis else sums[:, 0]
    return tiling.by_token(y)[:, :rows]


def _decoded_matmul(x: Array, q: Quantized, target: GpuTarget) -> Array:
    """The product with weights decoded into memory, at most a quarter of the rows at a time."""
    rows, columns = q.padded
    parts = max(pl.cdiv(rows * columns, MAX_DECODED_WEIGHTS), 4)
    part_rows = tiles.round_up(pl.cdiv(rows, parts), WGMMA_ROWS)

    def multiply_part(first_row: Array) -> Array:
        weights = operand_rows(q, first_row, part_rows, x.dtype, target)
        return jnp.einsum("ti,oi->to", x, weights, preferred_element_type=_sum_dtype(x.dtype))

    return side_by_side(multiply_part, range(0, rows, part_rows))[:, :rows]
