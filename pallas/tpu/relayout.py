"""The permutation between tile order and outputs-last order.

Seen along a slab, tile order interleaves the slab's four words: place `4 * row + word`. Lanes
cannot be interleaved directly, so the kernels transpose, stride over sublanes and transpose back.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from gizquant_jax._core.packing import SLAB
from gizquant_jax.pallas.tpu import launch
from gizquant_jax.pallas.tpu.launch import LANES
from gizquant_jax.tiles import ROWS

_WIDTH = ROWS * SLAB
_WORDS = pl.BlockSpec((SLAB * LANES, LANES), lambda row, slab: (slab, row))
_TILES = pl.BlockSpec((LANES // ROWS, LANES, _WIDTH), lambda row, slab: (row, slab, 0))


def _every_fourth(word: int) -> Any:
    return pl.ds(word, LANES, SLAB)


def _to_tiles(words: Any, tiles: Any, places: Any) -> None:
    for word in range(SLAB):
        places[_every_fourth(word), :] = words[_every_fourth(word), :].T
    for pair in range(SLAB):
        two = places[pl.ds(LANES * pair, LANES), :].T
        tiles[2 * pair], tiles[2 * pair + 1] = two[:, :_WIDTH], two[:, _WIDTH:]


def _from_tiles(tiles: Any, words: Any, places: Any) -> None:
    for pair in range(SLAB):
        two = jnp.concatenate([tiles[2 * pair], tiles[2 * pair + 1]], axis=1)
        places[pl.ds(LANES * pair, LANES), :] = two.T
    for word in range(SLAB):
        words[_every_fourth(word), :] = places[_every_fourth(word), :].T


def _permute(kernel: Callable[..., None], rows: int, slabs: int, interpret: bool) -> Any:
    forward = kernel is _to_tiles
    shape = (rows // ROWS, slabs, _WIDTH) if forward else (SLAB * slabs, rows)
    return launch.call(
        kernel,
        f"gizquant{kernel.__name__}",
        (pl.cdiv(rows, LANES), pl.cdiv(slabs, LANES)),
        interpret,
        in_specs=[_WORDS if forward else _TILES],
        out_specs=_TILES if forward else _WORDS,
        out_shape=jax.ShapeDtypeStruct(shape, jnp.uint32),
        scratch_shapes=[pltpu.VMEM((SLAB * LANES, LANES), jnp.uint32)],
    )


def to_tiles(words: Array, interpret: bool) -> Array:
    """`tiles.to_tiles` for one matrix."""
    return _permute(_to_tiles, words.shape[1], len(words) // SLAB, interpret)(words)


def from_tiles(tiles: Array, interpret: bool) -> Array:
    """`tiles.from_tiles` for one matrix."""
    return _permute(_from_tiles, len(tiles) * ROWS, tiles.shape[1], interpret)(tiles)
