"""How every GPU kernel is started, and the shared memory that the matrix cores read."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from gizquant_jax.pallas.gpu_target import GpuTarget

TILE_ROWS = 8
"""The rows of a tile of swizzled memory."""

SWIZZLE_BYTES = 128
"""The width of such a tile, unless the memory is to be sliced more finely."""

PIECE_BYTES = 16
"""Swizzling permutes the pieces of this size within each row of a tile."""

WGMMA_ROWS = 64
"""The rows of the left operand that one `wgmma` instruction takes."""

_MAX_OUTER_PROGRAMS = 65_535
"""CUDA's limit on the y and z axes of a launch grid. Its x axis takes `2 ** 31 - 1` programs."""


def _within_cuda_limits(grid: dict[str, int]) -> dict[str, int]:
    """Mosaic maps the last axis to x, so one that is too long for y or z moves there.

    Kernels find their axes by name. No grid has two such axes, since the results of `2 ** 32`
    programs would not fit in any GPU's memory.
    """
    return dict(sorted(grid.items(), key=lambda axis: axis[1] > _MAX_OUTER_PROGRAMS))


def call(
    kernel: Callable[..., None],
    name: str,
    grid: dict[str, int],
    target: GpuTarget,
    detect_races: bool = True,
    **types: Any,
) -> Callable[..., Any]:
    """A kernel with one warpgroup, a *program*, for each point of a grid with named axes.

    `detect_races` is for the interpreter.
    """
    interpreter: Any = False
    if target.interpret:  # Only jax 0.12 has this class.
        parameters = plgpu.InterpretGPUParams  # type: ignore[attr-defined,unused-ignore]
        interpreter = parameters(detect_races=detect_races, uninitialized_memory="nan")

    def with_32_bit_indices(*refs: Any) -> None:
        with jax.enable_x64(False):
            kernel(*refs)

    grid = _within_cuda_limits(grid)
    return plgpu.kernel(
        with_32_bit_indices,
        kernel_name=name,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpreter,
        **types,
    )


def swizzle_transforms(dtype: DTypeLike, swizzle_bytes: int = SWIZZLE_BYTES) -> tuple[Any, ...]:
    """How a swizzled matrix lies in memory."""
    tiling = plgpu.TilingTransform((TILE_ROWS, swizzle_bytes // jnp.dtype(dtype).itemsize))
    return tiling, plgpu.SwizzleTransform(swizzle_bytes)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, slice_columns: int = 128) -> Any:
    """Shared memory that matrix cores and threads both reach without bank conflicts.

    It can be sliced every `slice_columns` columns.
    """
    swizzle_bytes = min(slice_columns * jnp.dtype(dtype).itemsize, SWIZZLE_BYTES)
    return plgpu.SMEM(shape, dtype, transforms=swizzle_transforms(dtype, swizzle_bytes))


def swizzled_offset(row: Array, piece: Array, row_bytes: int) -> Array:
    """Where a piece of a row lies in a swizzled matrix, in bytes."""
    tile_pieces = SWIZZLE_BYTES // PIECE_BYTES
    tile = (row // TILE_ROWS * row_bytes + piece // tile_pieces * SWIZZLE_BYTES) * TILE_ROWS
    row, piece = row % TILE_ROWS, piece % tile_pieces
    return tile + row * SWIZZLE_BYTES + (piece ^ row) * PIECE_BYTES


def pad_to_tiles(matrix: Array) -> Array:
    """A copy to or from swizzled memory needs a multiple of `TILE_ROWS` rows."""
    return jnp.pad(matrix, ((0, -len(matrix) % TILE_ROWS), (0, 0)))
