"""The permutation between tile order and outputs-last order.

Copies of whole tiles do the reading and the writing; the threads permute in shared memory.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from gizquant_jax._core.packing import SLAB
from gizquant_jax.pallas.common import Ref
from gizquant_jax.pallas.gpu import launch
from gizquant_jax.pallas.gpu.inline_mosaic import Threads
from gizquant_jax.tiles import ROWS

_TILE_WORDS = ROWS * SLAB
"""The words of one slab of one row-block."""

_PROGRAM_ROWS = 64
"""With this many, a thread array is `[4, 64]`, which is one slab in either order."""

_PROGRAM_SLABS = 16


def _gather_tiles(threads: Threads, source_smem: Ref, out_smem: Ref) -> None:
    _, position = threads.iota(0), threads.iota(1)
    for slab in range(_PROGRAM_SLABS):
        word = position & 3
        indices = word * _PROGRAM_ROWS + threads.row_indices()
        out_smem[:, slab] = threads.gather(source_smem, indices, slab * SLAB * _PROGRAM_ROWS)


def _gather_words(threads: Threads, source_smem: Ref, out_smem: Ref) -> None:
    word, row = threads.iota(0), threads.iota(1)
    for slab in range(_PROGRAM_SLABS):
        row_block_start = (row >> 4) * (_PROGRAM_SLABS * _TILE_WORDS)
        indices = row_block_start + (row & 15) * SLAB + word
        words = threads.gather(source_smem, indices, slab * _TILE_WORDS)
        out_smem[pl.ds(SLAB * slab, SLAB)] = words


def _permute(source: Array, rows: int, slabs: int, into_tiles: bool, interpret: bool) -> Array:
    threads = Threads(_PROGRAM_ROWS, interpret)
    words_buffer = plgpu.SMEM((SLAB * _PROGRAM_SLABS, _PROGRAM_ROWS), jnp.uint32)
    tiles_buffer = plgpu.SMEM((_PROGRAM_ROWS // ROWS, _PROGRAM_SLABS, _TILE_WORDS), jnp.uint32)
    out_shape: tuple[int, ...]
    if into_tiles:
        name = "gizquant_to_tiles"
        gather = _gather_tiles
        buffers = [words_buffer, tiles_buffer]
        out_shape = (rows // ROWS, slabs, _TILE_WORDS)
    else:
        name = "gizquant_from_tiles"
        gather = _gather_words
        buffers = [tiles_buffer, words_buffer]
        out_shape = (SLAB * slabs, rows)

    def kernel(
        source_ref: Ref, out_ref: Ref, source_smem: Ref, out_smem: Ref, barrier: Ref
    ) -> None:
        row = lax.axis_index("rows") * _PROGRAM_ROWS
        slab = lax.axis_index("slabs") * _PROGRAM_SLABS
        in_words = (pl.ds(SLAB * slab, SLAB * _PROGRAM_SLABS), pl.ds(row, _PROGRAM_ROWS))
        in_tiles = (pl.ds(row // ROWS, _PROGRAM_ROWS // ROWS), pl.ds(slab, _PROGRAM_SLABS))
        source_window, out_window = (in_words, in_tiles) if into_tiles else (in_tiles, in_words)
        plgpu.copy_gmem_to_smem(source_ref.at[source_window], source_smem, barrier)
        plgpu.barrier_wait(barrier)
        gather(threads, source_smem, out_smem)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_smem, out_ref.at[out_window])
        plgpu.wait_smem_to_gmem(0)

    return launch.call(
        kernel,
        name,
        {"slabs": pl.cdiv(slabs, _PROGRAM_SLABS), "rows": pl.cdiv(rows, _PROGRAM_ROWS)},
        interpret,
        out_type=jax.ShapeDtypeStruct(out_shape, jnp.uint32),
        scratch_types=[*buffers, plgpu.Barrier()],
    )(source)


def to_tiles(words: Array, interpret: bool) -> Array:
    """`tiles.to_tiles` for one matrix."""
    slabs, rows = len(words) // SLAB, words.shape[1]
    return _permute(words, rows, slabs, into_tiles=True, interpret=interpret)


def from_tiles(tiles: Array, interpret: bool) -> Array:
    """`tiles.from_tiles` for one matrix."""
    rows, slabs = len(tiles) * ROWS, tiles.shape[1]
    return _permute(tiles, rows, slabs, into_tiles=False, interpret=interpret)
