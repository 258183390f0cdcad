"""How every GPU kernel is started, and the shared memory that `wgmma` reads."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

TILE_ROWS = 8
"""The rows of a tile of swizzled memory."""

WGMMA_ROWS = 64
"""The rows of the left operand that one `wgmma` instruction takes."""


def call(
    kernel: Callable[..., None], name: str, grid: dict[str, int], interpret: bool, **types: Any
) -> Callable[..., Any]:
    """A kernel with one warpgroup, a *program*, for each point of a grid with named axes."""
    interpreter: Any = False
    if interpret:  # Only jax 0.12 has this class.
        interpreter = plgpu.InterpretGPUParams(detect_races=True, uninitialized_memory="nan")  # type: ignore[attr-defined,unused-ignore]
    return plgpu.kernel(
        kernel,
        kernel_name=name,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpreter,
        **types,
    )


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, slice_columns: int = 128) -> Any:
    """Shared memory that matrix cores and threads both reach without bank conflicts.

    It can be sliced every `slice_columns` columns.
    """
    itemsize = jnp.dtype(dtype).itemsize
    swizzle_bytes = min(slice_columns * itemsize, 128)
    tiling = plgpu.TilingTransform((TILE_ROWS, swizzle_bytes // itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle_bytes)))


def pad_to_tiles(matrix: Array) -> Array:
    """A copy to or from swizzled memory needs a multiple of `TILE_ROWS` rows."""
    return jnp.pad(matrix, ((0, -len(matrix) % TILE_ROWS), (0, 0)))
