"""The permutation between tile order and outputs-last order.

Seen along a slab, tile order interleaves the slab's four words: position `4 * row + word`. Lanes
cannot be interleaved directly, so the kernels transpose, stride over sublanes and transpose back.
A grid step takes 128 slabs of 128 rows.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from gizquant_jax._core.packing import SLAB
from gizquant_jax.pallas.common import Ref
from gizquant_jax.pallas.tpu import launch
from gizquant_jax.pallas.tpu.launch import LANES
from gizquant_jax.pallas.tpu_target import TpuTarget
from gizquant_jax.tiles import ROWS

_TILE_WORDS = ROWS * SLAB
"""The words of one slab of one row-block. Two of these tiles fill the lanes."""

_ROW_BLOCKS = LANES // ROWS
_WORDS_SPEC = pl.BlockSpec((SLAB * LANES, LANES), lambda row, slab: (slab, row))
_TILES_SPEC = pl.BlockSpec((_ROW_BLOCKS, LANES, _TILE_WORDS), lambda row, slab: (row, slab, 0))


def _every_fourth(word: int) -> pl.Slice:
    return pl.Slice(word, LANES, stride=SLAB)


def _to_tiles_kernel(words_ref: Ref, tiles_ref: Ref, interleaved_ref: Ref) -> None:
    for word in range(SLAB):
        interleaved_ref[_every_fourth(word), :] = words_ref[_every_fourth(word), :].T
    for row_block in range(0, _ROW_BLOCKS, 2):
        two_tiles = interleaved_ref[pl.ds(_TILE_WORDS * row_block, LANES), :].T
        first, second = two_tiles[:, :_TILE_WORDS], two_tiles[:, _TILE_WORDS:]
        tiles_ref[row_block] = first
        tiles_ref[row_block + 1] = second


def _from_tiles_kernel(tiles_ref: Ref, words_ref: Ref, interleaved_ref: Ref) -> None:
    for row_block in range(0, _ROW_BLOCKS, 2):
        two_tiles = jnp.concatenate([tiles_ref[row_block], tiles_ref[row_block + 1]], axis=1)
        interleaved_ref[pl.ds(_TILE_WORDS * row_block, LANES), :] = two_tiles.T
    for word in range(SLAB):
        words_ref[_every_fourth(word), :] = interleaved_ref[_every_fourth(word), :].T


def to_tiles(words: Array, target: TpuTarget) -> Array:
    """`tiles.to_tiles` for one matrix."""
    slabs, rows = len(words) // SLAB, words.shape[1]
    return launch.call(
        _to_tiles_kernel,
        "gizquant_to_tiles",
        (pl.cdiv(rows, LANES), pl.cdiv(slabs, LANES)),
        target,
        in_specs=[_WORDS_SPEC],
        out_specs=_TILES_SPEC,
        out_shape=jax.ShapeDtypeStruct((rows // ROWS, slabs, _TILE_WORDS), jnp.uint32),
        scratch_shapes=[pltpu.VMEM((SLAB * LANES, LANES), jnp.uint32)],
    )(words)


def from_tiles(tiles: Array, target: TpuTarget) -> Array:
    """`tiles.from_tiles` for one matrix."""
    rows, slabs = len(tiles) * ROWS, tiles.shape[1]
    return launch.call(
        _from_tiles_kernel,
        "gizquant_from_tiles",
        (pl.cdiv(rows, LANES), pl.cdiv(slabs, LANES)),
        target,
        in_specs=[_TILES_SPEC],
        out_specs=_WORDS_SPEC,
        out_shape=jax.ShapeDtypeStruct((SLAB * slabs, rows), jnp.uint32),
        scratch_shapes=[pltpu.VMEM((SLAB * LANES, LANES), jnp.uint32)],
    )(tiles)
