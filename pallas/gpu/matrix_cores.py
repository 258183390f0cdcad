"""Products on the matrix cores: by `wgmma` on Hopper, and by `mma` on other GPUs.

The two instructions keep their left operand and their sums in the same registers, so both are
arrays in `wgmma`'s layouts on every GPU.
"""

from collections.abc import Sequence
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jax.typing import DTypeLike

from gizquant_jax.pallas.common import Ref
from gizquant_jax.pallas.gpu import assembly, launch
from gizquant_jax.pallas.gpu.assembly import THREAD_LAYOUT
from gizquant_jax.pallas.gpu.launch import PIECE_BYTES, SWIZZLE_BYTES, TILE_ROWS, WGMMA_ROWS
from gizquant_jax.pallas.gpu_target import GpuTarget

_MMA_OPERANDS = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
BFLOAT16_MMA = f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {_MMA_OPERANDS}"
"""Four sums, from four registers of the left operand, two of the right, and four earlier sums."""
_MMA_BY_TYPE = {
    "bfloat16": BFLOAT16_MMA,
    "float16": f"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {_MMA_OPERANDS}",
    "int8": f"mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {_MMA_OPERANDS}",
}

_MATRICES = 4
"""`ldmatrix` loads this many matrices of 8 rows and 16 bytes, which is enough for two `mma`."""
_LINE_PIECES = SWIZZLE_BYTES // PIECE_BYTES


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An accumulator of zeros."""
    return plgpu.layout_cast(jnp.zeros(shape, dtype), plgpu.Layout.WGMMA)


def multiply(
    target: GpuTarget, sums: Array, left: Array, right_smem: Ref, paced: bool = False
) -> Array:
    """`sums + left @ right_smem.T`.

    `left` has 16 or 8 bits, in registers. `right_smem` is part of a `launch.swizzled` buffer,
    and is free to be overwritten once all threads have returned. `paced` puts warp barriers between
    the loads. Without them `ptxas` starts all loads at once, and some dequantizers then spill.
    """
    if target.interpret:
        return sums + jnp.dot(left.astype(sums.dtype), right_smem[...].T.astype(sums.dtype))
    if not target.wgmma:
        return _multiply_by_mma(sums, left, right_smem, paced)

    def accumulate(accumulator: Ref) -> None:
        # The product goes in parts, so that one is decoded while the cores multiply the last.
        width = SWIZZLE_BYTES // left.dtype.itemsize
        for first in range(0, left.shape[1], width):
            right = right_smem.at[:, pl.ds(first, width)].transpose((1, 0))
            plgpu.wgmma(accumulator, left[:, first : first + width], right)

    return pl.run_state(accumulate)(plgpu.ACC.init(sums))


def _load_right(memory: ir.Value, lane: ir.Value, tile: int, first_piece: int) -> list[ir.Value]:
    """The right operand for one tile of 8 columns of the sums, and 4 pieces of the summed axis."""
    memory_type = ir.MemRefType(memory.type)
    strides, _ = memory_type.get_strides_and_offset()
    down, right = (stride * mgpu.bytewidth(memory_type.element_type) for stride in strides[:2])

    def constant(value: int) -> ir.Value:
        return mgpu.c(value, lane.type)

    # Lane `8 * matrix + row` gives the address of that row of that matrix.
    row, matrix = arith.remui(lane, constant(TILE_ROWS)), arith.divui(lane, constant(TILE_ROWS))
    piece = arith.xori(arith.addi(matrix, constant(first_piece % _LINE_PIECES)), row)
    start = arith.addi(arith.muli(row, constant(_LINE_PIECES)), piece)
    offset = tile * down + first_piece // _LINE_PIECES * right
    address = assembly.pointer(memory, start, PIECE_BYTES, offset)
    text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
    return assembly.emit(text, [lane.type] * _MATRICES, [address], touches_memory=True)


def _mma(
    text: str, sums: Sequence[ir.Value], left: Sequence[ir.Value], right: Sequence[ir.Value]
) -> list[ir.Value]:
    """One `mma`. `sums` are two registers of two values, for the upper and the lower 8 rows."""
    word = ir.VectorType.get((1,), right[0].type)
    words = [assembly.scalar(vector.bitcast(word, register)) for register in left]
    before = [vector.extract(pair, [], [place]) for pair in sums for place in (0, 1)]
    types = [value.type for value in before]
    after = assembly.emit(text, types, [*words, *right, *before], touches_memory=False)
    return [vector.from_elements(sums[0].type, pair) for pair in (after[:2], after[2:])]


def _multiply_by_mma(sums: Array, left: Array, right_smem: Ref, paced: bool) -> Array:
    text = _MMA_BY_TYPE[left.dtype.name]
    row_tiles = len(sums) // WGMMA_ROWS

    def body(_: Any, sums: Any, left: Any, lanes: Any, memory: ir.Value) -> Any:
        # The axes are: each 64 rows, the tile of columns, and a warp's upper or lower 8 rows.
        totals = sums.registers.reshape(row_tiles, -1, 2).copy()
        pieces = left.registers.reshape(row_tiles, -1, 2)
        lane = assembly.scalar(lanes.registers.item())
        for first_piece in range(0, pieces.shape[1], _MATRICES):
            if paced and first_piece % _LINE_PIECES == 0:
                assembly.emit("bar.warp.sync 0xffffffff;", [], [], touches_memory=True)
            tiles = range(totals.shape[1])
            rights = [_load_right(memory, lane, tile, first_piece) for tile in tiles]
            for step, rows, tile in np.ndindex(_MATRICES // 2, *totals.shape[:2]):
                piece = first_piece + 2 * step
                operands = pieces[rows, piece : piece + 2].ravel(), rights[tile][2 * step :][:2]
                upper, lower = _mma(text, totals[rows, tile], *operands)
                totals[rows, tile, 0], totals[rows, tile, 1] = upper, lower
        return mgpu.FragmentedArray(
            _registers=totals.reshape(sums.registers.shape),
            _layout=sums.layout,
            _is_signed=sums.is_signed,
        )

    layout = plgpu.Layout.WGMMA
    left_layout = plgpu.Layout.WGMMA_8BIT if left.dtype == jnp.int8 else layout
    right_type = plgpu.RefType(launch.swizzle_transforms(right_smem.dtype))
    inline = plgpu.inline_mgpu(
        arg_types=(layout, left_layout, THREAD_LAYOUT, right_type),
        return_type=plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, layout=layout),
    )
    return inline(body)(sums, left, assembly.lane_index(), right_smem)
