"""The product. Weights are `wgmma`'s A operand, decoded in registers; tokens are its narrow N."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from gizquant_jax import tiles
from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block
from gizquant_jax.pallas.gpu import dequant, launch
from gizquant_jax.pallas.gpu.decode import operand_rows
from gizquant_jax.pallas.gpu.inline_mosaic import Threads
from gizquant_jax.pallas.gpu.pipeline import Pipeline, Refs, Scratch, shared_bytes
from gizquant_jax.pallas.gpu.rotate import rotate, rotate_int8

_PROCESSORS, _SHARED_MEMORY = 132, 227 << 10  # An H100's.

# Each 128 tokens decode the weight again. From here on it is cheaper to decode a part of it once,
# into memory, for XLA's own matmul.
_MANY_TOKENS = 512
_MOST_DECODED = 1 << 26

# A thread has inputs 2q, 2q + 1, 2q + 8 and 2q + 9 of each 16, where INT8 `wgmma` expects 4q to
# 4q + 3. The activations are put in that order instead of the weights.
_INT8_ORDER = np.arange(16).reshape(2, 4, 2).transpose(1, 0, 2).ravel()


def linear(x: Array, q: Quantized, interpret: bool) -> Array:
    """float32 `[tokens, rows]` for padded activations `[tokens, columns]`."""
    rotation = q.scheme.rotation
    if rotation is not None:
        x = rotate(x, rotation, jnp.bfloat16, interpret)
    product = matmul if len(x) <= _MANY_TOKENS else _decoded_matmul
    y = product(x.astype(jnp.bfloat16), q, interpret)
    return y * q.scale_arrays["scale"] if common.row_scaled(q.scheme) else y


def linear_int8(x: Array, q: Quantized, interpret: bool) -> tuple[Array, Array]:
    """The int32 sums of W4A8 arithmetic, and each token's scale."""
    rotation = common.rotation_of(q.scheme)
    if len(x) > _MANY_TOKENS:
        codes, scale = rotate_int8(x, rotation, interpret)
        return _decoded_matmul(codes, q, interpret), scale
    rotation = np.kron(np.eye(max(16 // len(rotation), 1)), rotation)
    reordered = rotation.reshape(-1, 16, len(rotation))[:, _INT8_ORDER].reshape(rotation.shape)
    codes, scale = rotate_int8(x, reordered, interpret)
    return matmul(codes, q, interpret), scale


def _splits(programs: int, resident: int, chunks: int) -> int:
    """Into how many parts to cut the inputs, so that the last wave of programs is nearly full."""

    def cost(splits: int) -> int:
        start_up = 2  # About as many chunks pass before a program's first has arrived.
        waves = pl.cdiv(programs * splits, _PROCESSORS * resident)
        return waves * (pl.cdiv(chunks, splits) + start_up)

    return min(range(1, min(chunks, 16) + 1), key=cost)


def matmul(x: Array, q: Quantized, interpret: bool) -> Array:
    """The fused product with bfloat16 or INT8 activations, before any scale for each row."""
    scheme, (rows, columns), tokens = q.scheme, q.padded, len(x)
    integer = x.dtype == jnp.int8
    total_type = jnp.int32 if integer else jnp.float32
    width = tiles.round_up(pl.cdiv(tokens, pl.cdiv(tokens, 128)), 16 if tokens > 8 else 8)
    threads = Threads(128 if width <= 64 else 64, interpret)
    pipeline = Pipeline(scheme, columns, threads, stages=3 if width <= 16 else 2)
    operands = pipeline.operands(q, dequant.table(q, x.dtype))
    x_room = launch.swizzled((pipeline.stages, width, pipeline.chunk), x.dtype)
    scratch = [pipeline.scratch(operands, other_copies=1), x_room]
    grid = {"tokens": pl.cdiv(tokens, width), "rows": pl.cdiv(rows, threads.rows)}
    resident = min(_SHARED_MEMORY // (shared_bytes(scratch) + 1024), 3)
    splits = _splits(grid["tokens"] * grid["rows"], resident, pipeline.chunks)

    def kernel(x_ref: Any, source: Refs, out_ref: Any, held: Scratch, x_held: Any) -> None:
        row, token = lax.axis_index("rows") * threads.rows, lax.axis_index("tokens") * width
        split = lax.axis_index("splits")
        first, end = (lax.div(part * pipeline.chunks, splits) for part in (split, split + 1))

        def fetch(chunk: Array, stage: Array, arrived: Any) -> None:
            x_chunk = x_ref.at[pl.ds(token, width), pl.ds(chunk * pipeline.chunk, pipeline.chunk)]
            plgpu.copy_gmem_to_smem(x_chunk, x_held.at[stage], arrived)

        def accumulate(total: Any) -> Array:
            def use(
                _: Array, stage: Array, step: dequant.Dequantizer, blocks: Iterator[Block]
            ) -> None:
                for block in blocks:
                    if integer:
                        weights = threads.operand(step.numbers(block, jnp.int8), jnp.int8, width=4)
                    else:
                        weights = step.weights(block)
                    inputs = x_held.at[stage, :, pl.ds(block.first, BLOCK_SIZE)]
                    plgpu.wgmma(total, weights, inputs.transpose((1, 0)))
                    plgpu.wgmma_wait(0)

            pipeline.run(source, held, row, first, end - first, use, fetch)
            return total[...]

        total = pl.run_scoped(accumulate, plgpu.ACC((threads.rows, width), total_type))
        out_ref[split, lax.axis_index("tokens"), pl.ds(row, threads.rows)] = total

    # A program's results lie together, since Mosaic refuses a store that splits a cache line.
    shape = (splits, grid["tokens"], grid["rows"] * threads.rows, width)
    parts = launch.call(
        kernel,
        f"gizquant_matmul_{scheme.name}",
        {"splits": splits, **grid},
        interpret,
        out_type=jax.ShapeDtypeStruct(shape, total_type),
        scratch_types=scratch,
    )(launch.whole_tiles(x), operands)
    return parts.sum(axis=0).swapaxes(1, 2).reshape(-1, shape[2])[:tokens, :rows]


def _decoded_matmul(x: Array, q: Quantized, interpret: bool) -> Array:
    """`matmul` through memory, a quarter of the rows at a time or less."""
    rows, columns = q.padded
    count = tiles.round_up(pl.cdiv(rows, max(pl.cdiv(rows * columns, _MOST_DECODED), 4)), 64)
    total_type = jnp.int32 if x.dtype == jnp.int8 else jnp.float32

    def part(start: Array) -> Array:
        weights = operand_rows(q, start, count, x.dtype, interpret)
        return jnp.einsum("ti,oi->to", x, weights, preferred_element_type=total_type)

    parts = lax.map(part, jnp.arange(0, rows, count, dtype=jnp.int32))
    return parts.swapaxes(0, 1).reshape(len(x), -1)[:, :rows]
