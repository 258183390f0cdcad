"""The permutation between tile order and outputs-last order.

Copies of whole tiles do the reading and the writing; the threads permute in shared memory.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from gizquant_jax._core.packing import SLAB
from gizquant_jax.pallas.gpu import launch
from gizquant_jax.pallas.gpu.inline_mosaic import Threads
from gizquant_jax.tiles import ROWS

_ROWS, _SLABS, _WIDTH = 64, 16, ROWS * SLAB


def _permute(source: Array, rows: int, slabs: int, forward: bool, interpret: bool) -> Array:
    threads = Threads(_ROWS, interpret)  # Its arrays are one slab in either order.
    shapes = [(SLAB * _SLABS, _ROWS), (_ROWS // ROWS, _SLABS, _WIDTH)]

    def kernel(source_ref: Any, out_ref: Any, held: Any, out_held: Any, arrived: Any) -> None:
        row, slab = lax.axis_index("rows") * _ROWS, lax.axis_index("slabs") * _SLABS
        words = (pl.ds(SLAB * slab, SLAB * _SLABS), pl.ds(row, _ROWS))
        tiles = (pl.ds(row // ROWS, _ROWS // ROWS), pl.ds(slab, _SLABS))
        plgpu.copy_gmem_to_smem(source_ref.at[words if forward else tiles], held, arrived)
        plgpu.barrier_wait(arrived)
        major, minor = threads.iota(0), threads.iota(1)
        for number in range(_SLABS):
            if forward:
                index = (minor & 3) * _ROWS + threads.row()
                out_held[:, number] = threads.gather(held, index, number * SLAB * _ROWS)
            else:
                index = (minor >> 4) * (_SLABS * _WIDTH) + (minor & 15) * SLAB + major
                out_held[pl.ds(SLAB * number, SLAB)] = threads.gather(held, index, number * _WIDTH)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_held, out_ref.at[tiles if forward else words])
        plgpu.wait_smem_to_gmem(0)

    shape = (rows // ROWS, slabs, _WIDTH) if forward else (SLAB * slabs, rows)
    buffers = [plgpu.SMEM(shape, jnp.uint32) for shape in shapes[:: 1 if forward else -1]]
    return launch.call(
        kernel,
        "gizquant_to_tiles" if forward else "gizquant_from_tiles",
        {"slabs": pl.cdiv(slabs, _SLABS), "rows": pl.cdiv(rows, _ROWS)},
        interpret,
        out_type=jax.ShapeDtypeStruct(shape, jnp.uint32),
        scratch_types=[*buffers, plgpu.Barrier()],
    )(source)


def to_tiles(words: Array, interpret: bool) -> Array:
    """`tiles.to_tiles` for one matrix."""
    return _permute(words, words.shape[1], len(words) // SLAB, True, interpret)


def from_tiles(tiles: Array, interpret: bool) -> Array:
    """`tiles.from_tiles` for one matrix."""
    return _permute(tiles, len(tiles) * ROWS, tiles.shape[1], False, interpret)
