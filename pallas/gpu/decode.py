"""Decoding rows of a weight into memory."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block
from gizquant_jax.pallas.gpu import dequant, launch
from gizquant_jax.pallas.gpu.inline_mosaic import Threads
from gizquant_jax.pallas.gpu.pipeline import Pipeline, Refs, Scratch
from gizquant_jax.pallas.gpu.rotate import PIECE, Turn, columns

_CHUNKS = 8  # For each program: enough to pay for its table, and few enough to fill the chip.


def decode(q: Quantized, dtype: DTypeLike, interpret: bool) -> Array:
    """`[outputs, columns]` in the original basis."""
    turn = None if q.scheme.rotation is None else Turn.of(q.scheme.rotation.T)

    def fill(out: Any, step: dequant.Dequantizer, blocks: list[Block], squares: Any) -> None:
        def piece(number: int) -> Array:
            block, first = divmod(PIECE * number, BLOCK_SIZE)
            runs = range(first // 8, (first + PIECE) // 8)
            return step.threads.operand(step.exact(blocks[block], runs, False), jnp.float32)

        def write(number: int, values: Array) -> None:
            out[:, columns(number)] = values.astype(dtype)

        def rotated(at: int, turn: Turn) -> None:
            terms = common.terms_for(dtype)
            turn.apply(squares, lambda n: piece(at + n), terms, lambda n, v: write(at + n, v))

        for at in range(0, BLOCK_SIZE * len(blocks) // PIECE, len(turn.choice) if turn else 1):
            rotated(at, turn) if turn else write(at, piece(at))

    table = dequant.table(q, jnp.float32)
    return _expand(q, jnp.int32(0), q.view.outputs, dtype, table, fill, interpret, turn)


def decode_int8(q: Quantized, interpret: bool) -> Array:
    """The INT8 grid, `[outputs, columns]`."""
    return operand_rows(q, jnp.int32(0), q.view.outputs, jnp.int8, interpret)


def operand_rows(
    q: Quantized, start: Array, count: int, dtype: DTypeLike, interpret: bool
) -> Array:
    """`count` rows of what the fused product would multiply by, in bfloat16 or INT8."""

    def fill(out: Any, step: dequant.Dequantizer, blocks: list[Block], _: None) -> None:
        for block in blocks:
            if dtype == jnp.int8:
                values = step.threads.operand(step.numbers(block, dtype), dtype, width=2)
            else:
                values = step.weights(block)
            out[:, pl.ds(block.first, BLOCK_SIZE)] = values

    return _expand(q, start, count, dtype, dequant.table(q, dtype), fill, interpret)


def _expand(
    q: Quantized,
    start: Array,
    count: int,
    dtype: DTypeLike,
    table: Array | None,
    fill: Callable[[Any, dequant.Dequantizer, list[Block], Any], None],
    interpret: bool,
    turn: Turn | None = None,
) -> Array:
    pipeline = Pipeline(q.scheme, q.padded[1], Threads(PIECE, interpret), stages=2)
    operands = pipeline.operands(q, table)

    def kernel(start_ref: Any, source: Refs, squares_ref: Any, out_ref: Any, *scratch: Any) -> None:
        held: Scratch
        held, out_held, rotation = scratch
        row, first = lax.axis_index("rows") * PIECE, lax.axis_index("chunks") * _CHUNKS
        if turn:
            plgpu.copy_gmem_to_smem(squares_ref, *rotation)
            plgpu.barrier_wait(rotation[1])

        def use(chunk: Array, _: Array, step: dequant.Dequantizer, blocks: Iterator[Block]) -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            fill(out_held, step, list(blocks), rotation and rotation[0])
            plgpu.commit_smem()
            target = out_ref.at[pl.ds(row, PIECE), pl.ds(chunk * pipeline.chunk, pipeline.chunk)]
            plgpu.copy_smem_to_gmem(out_held, target)

        chunks = jnp.minimum(pipeline.chunks - first, _CHUNKS)
        pipeline.run(source, held, start_ref[0] + row, first, chunks, use)
        plgpu.wait_smem_to_gmem(0)

    return launch.call(
        kernel,
        f"gizquant_decode_{q.scheme.name}",
        {"rows": pl.cdiv(count, PIECE), "chunks": pl.cdiv(pipeline.chunks, _CHUNKS)},
        interpret,
        out_type=jax.ShapeDtypeStruct((count, pipeline.columns), dtype),
        scratch_types=[
            pipeline.scratch(operands),
            launch.swizzled((PIECE, pipeline.chunk), dtype),
            turn and (turn.scratch(), plgpu.Barrier()),
        ],
    )(start[None], operands, turn and turn.squares)
