"""The order of the words of a weight: by tile for matrix cores, or with outputs last.

In tile order, the words of a block of 16 rows lie as the A operand of `mma.m16n8k16` and `wgmma`
wants them: lane `4 * g + q` finds word `q` of rows `g` and `g + 8` at places `lane` and
`32 + lane` of every slab, and those words hold all of its values and no others.
"""

from jax import Array

from gizquant_jax._core.packing import SLAB

__all__ = ["ROWS", "round_up", "tile_col", "tile_row"]

ROWS = 16
"""Rows in a row-block."""


def round_up(count: int, multiple: int) -> int:
    """The least multiple of `multiple` that is at least `count`."""
    return -(-count // multiple) * multiple


def tile_row(g: int, j: int) -> int:
    """The row, in a 16 x 16 tile, of value `j` (0 to 7) of lane `4 * g + q`."""
    return g + 8 * ((j >> 1) & 1)


def tile_col(q: int, j: int) -> int:
    """The input, in a 16 x 16 tile, of value `j` (0 to 7) of lane `4 * g + q`."""
    return 2 * q + (j & 1) + 8 * (j >> 2)


def to_tiles(words: Array) -> Array:
    """Words `[..., 4 * slabs, rows]` to tile order, `[..., rows / 16, slabs, 64]`."""
    *stack, count, rows = words.shape
    slabs, row_blocks, lead = count // SLAB, rows // ROWS, len(stack)
    split = words.reshape(*stack, slabs, SLAB, row_blocks, ROWS)
    tiles = split.transpose(*range(lead), lead + 2, lead, lead + 3, lead + 1)
    return tiles.reshape(*stack, row_blocks, slabs, ROWS * SLAB)


def from_tiles(tiles: Array) -> Array:
    """The inverse of `to_tiles`."""
    *stack, row_blocks, slabs, _ = tiles.shape
    lead = len(stack)
    split = tiles.reshape(*stack, row_blocks, slabs, ROWS, SLAB)
    words = split.transpose(*range(lead), lead + 1, lead + 3, lead, lead + 2)
    return words.reshape(*stack, slabs * SLAB, row_blocks * ROWS)
