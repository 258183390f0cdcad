"""The product. Weights are `wgmma`'s A operand, decoded in registers; tokens are its narrow N."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from gizquant_jax import tiles
from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.w4 import ROW_SCALES, multiplies_as_int8
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block, Ref
from gizquant_jax.pallas.gpu import dequant, launch
from gizquant_jax.pallas.gpu.decode import operand_rows
from gizquant_jax.pallas.gpu.dequant import Dequantizer
from gizquant_jax.pallas.gpu.inline_mosaic import Threads
from gizquant_jax.pallas.gpu.launch import WGMMA_ROWS
from gizquant_jax.pallas.gpu.pipeline import Pipeline, Scratch, WeightRefs, shared_bytes
from gizquant_jax.pallas.gpu.rotate import rotate, rotate_int8

# An H100's multiprocessors, the shared memory of each, and what it reserves for each program.
_MULTIPROCESSORS = 132
_SHARED_BYTES = 227 << 10
_RESERVED_BYTES = 1024
_MAX_RESIDENT_PROGRAMS = 3

_MAX_PROGRAM_TOKENS = 128
_MAX_SPLITS = 16

# Each program's tokens decode the weight again. Beyond this many it is cheaper to decode a part of
# it once, into memory, for XLA's own matmul.
_MAX_FUSED_TOKENS = 512
_MAX_DECODED_WEIGHTS = 1 << 26

# Thread t has inputs 2t, 2t + 1, 2t + 8 and 2t + 9 of each 16, where INT8 `wgmma` expects 4t to
# 4t + 3. The activations are put in that order instead of the weights.
_INT8_ORDER = np.arange(16).reshape(2, 4, 2).transpose(1, 0, 2).ravel()


def linear(x: Array, q: Quantized, interpret: bool) -> Array:
    """float32 `[tokens, rows]` for padded activations `[tokens, columns]`."""
    rotation = q.scheme.rotation
    if rotation is not None:
        x = rotate(x, rotation, jnp.bfloat16, interpret)
    matmul = _fused_matmul if len(x) <= _MAX_FUSED_TOKENS else _decoded_matmul
    y = matmul(x.astype(jnp.bfloat16), q, interpret)
    return y * q.scale_arrays[ROW_SCALES] if multiplies_as_int8(q.scheme) else y


def linear_int8(x: Array, q: Quantized, interpret: bool) -> tuple[Array, Array]:
    """The int32 sums of W4A8 arithmetic, and each token's scale."""
    if len(x) <= _MAX_FUSED_TOKENS:
        matmul, rotation = _fused_matmul, common.reordered_rotation(q.scheme, _INT8_ORDER)
    else:
        matmul, rotation = _decoded_matmul, common.rotation_of(q.scheme)
    codes, token_scales = rotate_int8(x, rotation, interpret)
    return matmul(codes, q, interpret), token_scales


def _sum_dtype(x_dtype: DTypeLike) -> np.dtype:
    return np.dtype(np.int32 if x_dtype == jnp.int8 else np.float32)


def _program_tokens(tokens: int) -> int:
    """The tokens of a program: an even share of them, in a width that `wgmma` takes."""
    programs = pl.cdiv(tokens, _MAX_PROGRAM_TOKENS)
    return tiles.round_up(pl.cdiv(tokens, programs), 16 if tokens > 8 else 8)


def _choose_splits(programs: int, program_bytes: int, chunks: int) -> int:
    """Into how many parts to cut the inputs (split-K), so that the last wave is nearly full."""
    resident = min(_SHARED_BYTES // (program_bytes + _RESERVED_BYTES), _MAX_RESIDENT_PROGRAMS)

    def cost(splits: int) -> int:
        start_up = 2  # About as many chunks pass before a program's first has arrived.
        waves = pl.cdiv(programs * splits, _MULTIPROCESSORS * resident)
        return waves * (pl.cdiv(chunks, splits) + start_up)

    return min(range(1, min(chunks, _MAX_SPLITS) + 1), key=cost)


def _fused_kernel(pipeline: Pipeline, program_tokens: int, splits: int) -> Callable[..., None]:
    threads = pipeline.threads

    def kernel(x_ref: Ref, weight: WeightRefs, out_ref: Ref, scratch: Scratch, x_smem: Ref) -> None:
        first_row = lax.axis_index("rows") * threads.rows
        first_token = lax.axis_index("tokens") * program_tokens
        split = lax.axis_index("splits")
        next_split = split + 1
        first_chunk = lax.div(split * pipeline.chunks, splits)
        end_chunk = lax.div(next_split * pipeline.chunks, splits)

        def fetch_activations(chunk: Array, stage: Array, barrier: Ref) -> None:
            x_chunk = x_ref.at[pl.ds(first_token, program_tokens), pipeline.chunk_columns(chunk)]
            plgpu.copy_gmem_to_smem(x_chunk, x_smem.at[stage], barrier)

        def decode_block(dequantizer: Dequantizer, block: Block) -> Array:
            if x_ref.dtype != jnp.int8:
                return dequantizer.bfloat16_weights(block)
            numbers = dequantizer.int8_numbers(block, jnp.int8)
            return threads.operand(numbers, jnp.int8, neighbours=4)

        def multiply(accumulator: Ref) -> Array:
            def consume(
                _: Array, stage: Array, dequantizer: Dequantizer, blocks: Iterator[Block]
            ) -> None:
                for block in blocks:
                    weights = decode_block(dequantizer, block)
                    x_block = x_smem.at[stage, :, pl.ds(block.first_input, BLOCK_SIZE)]
                    plgpu.wgmma(accumulator, weights, x_block.transpose((1, 0)))
                    plgpu.wgmma_wait(0)

            chunks = end_chunk - first_chunk
            pipeline.run(
                weight, scratch, first_row, first_chunk, chunks, consume, fetch_activations
            )
            return accumulator[...]

        accumulator_type = plgpu.ACC((threads.rows, program_tokens), _sum_dtype(x_ref.dtype))
        sums = pl.run_scoped(multiply, accumulator_type)
        out_ref[split, lax.axis_index("tokens"), pl.ds(first_row, threads.rows)] = sums

    return kernel


def _fused_matmul(x: Array, q: Quantized, interpret: bool) -> Array:
    """The product with bfloat16 or INT8 activations, before any scale for each row."""
    rows, columns = q.padded
    program_tokens = _program_tokens(len(x))
    threads = Threads(2 * WGMMA_ROWS if program_tokens <= 64 else WGMMA_ROWS, interpret)
    stages = 3 if program_tokens <= 16 else 2
    pipeline = Pipeline(common.scalar_format(q), columns, threads, stages)
    operands = pipeline.operands(q, dequant.table(q, x.dtype))
    x_buffer = launch.swizzled((stages, program_tokens, pipeline.chunk_inputs), x.dtype)
    scratch = [pipeline.scratch(operands, other_copies=1), x_buffer]

    token_programs = pl.cdiv(len(x), program_tokens)
    row_programs = pl.cdiv(rows, threads.rows)
    splits = _choose_splits(token_programs * row_programs, shared_bytes(scratch), pipeline.chunks)
    # A program's results lie together, since Mosaic refuses a store that splits a cache line.
    padded_rows = row_programs * threads.rows
    out_shape = (splits, token_programs, padded_rows, program_tokens)
    partial_sums = launch.call(
        _fused_kernel(pipeline, program_tokens, splits),
        f"gizquant_matmul_{q.scheme.name}",
        {"splits": splits, "tokens": token_programs, "rows": row_programs},
        interpret,
        out_type=jax.ShapeDtypeStruct(out_shape, _sum_dtype(x.dtype)),
        scratch_types=scratch,
    )(launch.pad_to_tiles(x), operands)
    y = partial_sums.sum(axis=0).swapaxes(1, 2).reshape(-1, padded_rows)
    return y[: len(x), :rows]


def _decoded_matmul(x: Array, q: Quantized, interpret: bool) -> Array:
    """The same product through memory, a quarter of the rows at a time or less."""
    rows, columns = q.padded
    parts = max(pl.cdiv(rows * columns, _MAX_DECODED_WEIGHTS), 4)
    part_rows = tiles.round_up(pl.cdiv(rows, parts), WGMMA_ROWS)

    def multiply_part(first_row: Array) -> Array:
        weights = operand_rows(q, first_row, part_rows, x.dtype, interpret)
        return jnp.einsum("ti,oi->to", x, weights, preferred_element_type=_sum_dtype(x.dtype))

    products = lax.map(multiply_part, jnp.arange(0, rows, part_rows, dtype=jnp.int32))
    return products.swapaxes(0, 1).reshape(len(x), -1)[:, :rows]
