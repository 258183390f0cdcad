"""The permutation between tile order and outputs-last order.

A thread moves the four words of one slab of one row. In tile order they are neighbours, and in the
other order those of a warp's lanes are, so both sides coalesce without shared memory.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from gizquant_jax._core.packing import SLAB
from gizquant_jax.pallas.common import Ref
from gizquant_jax.pallas.gpu import per_thread
from gizquant_jax.pallas.gpu.inline_mosaic import Threads
from gizquant_jax.pallas.gpu_target import GpuTarget
from gizquant_jax.tiles import ROWS

_TILE_WORDS = ROWS * SLAB
"""The words of one slab of one row-block."""

_PROGRAM_SLABS, _PROGRAM_ROWS = 16, 64
"""The shape of a thread array here."""


def _permute(source: Array, rows: int, slabs: int, into_tiles: bool, target: GpuTarget) -> Array:
    """Both orders are matrices here: tile order has a row for each row-block."""
    threads = Threads(_PROGRAM_SLABS * ROWS, target)

    def in_tiles(slab: Array, row: Array) -> tuple[Array, Array]:
        return lax.div(row, jnp.uint32(ROWS)), slab * _TILE_WORDS + (row & (ROWS - 1)) * SLAB

    def kernel(source_ref: Ref, out_ref: Ref) -> None:
        slab = threads.iota(0) + lax.axis_index("slabs").astype(jnp.uint32) * _PROGRAM_SLABS
        row = threads.iota(1) + lax.axis_index("rows").astype(jnp.uint32) * _PROGRAM_ROWS
        inside = (slab < slabs) & (row < rows)
        slab, row = jnp.minimum(slab, slabs - 1), jnp.minimum(row, rows - 1)
        load = functools.partial(per_thread.load, threads, source_ref)

        def store(out_row: Array, out_column: Array, words: list[Array]) -> None:
            out_row = jnp.where(inside, out_row, out_ref.shape[0])
            per_thread.store(threads, out_ref, out_row, out_column, words)

        if into_tiles:
            words = [load(SLAB * slab + index, row, count=1)[0] for index in range(SLAB)]
            store(*in_tiles(slab, row), words)
        else:
            for index, word in enumerate(load(*in_tiles(slab, row))):
                store(SLAB * slab + index, row, [word])

    out_shape = (rows // ROWS, slabs * _TILE_WORDS) if into_tiles else (SLAB * slabs, rows)
    return per_thread.call(
        kernel,
        "gizquant_to_tiles" if into_tiles else "gizquant_from_tiles",
        {"slabs": pl.cdiv(slabs, _PROGRAM_SLABS), "rows": pl.cdiv(rows, _PROGRAM_ROWS)},
        target,
        out_type=jax.ShapeDtypeStruct(out_shape, jnp.uint32),
    )(source)


def to_tiles(words: Array, target: GpuTarget) -> Array:
    """`tiles.to_tiles` for one matrix."""
    slabs, rows = len(words) // SLAB, words.shape[1]
    tiles = _permute(words, rows, slabs, into_tiles=True, target=target)
    return tiles.reshape(rows // ROWS, slabs, _TILE_WORDS)


def from_tiles(tiles: Array, target: GpuTarget) -> Array:
    """`tiles.from_tiles` for one matrix."""
    rows, slabs = len(tiles) * ROWS, tiles.shape[1]
    return _permute(tiles.reshape(len(tiles), -1), rows, slabs, into_tiles=False, target=target)
