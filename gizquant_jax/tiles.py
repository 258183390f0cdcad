"""The order of the words of a weight: by tile for matrix cores, or with outputs last.

In tile order, the words of a block of 16 rows lie as the A operand of `mma.m16n8k16` and `wgmma`
wants them: lane `4 * g + q` finds word `q` of rows `g` and `g + 8` at places `lane` and
`32 + lane` of every slab, and those words hold all of its values and no others.
"""

from jax import Array

from gizquant_jax._core.numbers import ceil_div
from gizquant_jax._core.packing import SLAB

__all__ = ["ROWS", "round_up", "tile_col", "tile_row"]

ROWS = 16
"""Rows in a row-block."""


def round_up(count: int, multiple: int) -> int:
    """A size after padding.

    Args:
        count: The size.
        multiple: What it is padded to.

    Returns:
        The least multiple of `multiple` that is at least `count`.

    Example:
        >>> gq.tiles.round_up(576, 128)
        640
    """
    return ceil_div(count, multiple) * multiple


def tile_row(g: int, j: int) -> int:
    """The row of one of a lane's values in a 16 x 16 tile.

    Args:
        g: The lane's number divided by 4, from 0 to 7.
        j: Which of the lane's 8 values.

    Returns:
        From 0 to 15.

    Example:
        >>> [gq.tiles.tile_row(1, j) for j in range(8)]
        [1, 1, 9, 9, 1, 1, 9, 9]
    """
    return g + 8 * ((j >> 1) & 1)


def tile_col(q: int, j: int) -> int:
    """The input of one of a lane's values in a 16 x 16 tile.

    Args:
        q: The lane's number modulo 4.
        j: Which of the lane's 8 values.

    Returns:
        From 0 to 15.

    Example:
        >>> [gq.tiles.tile_col(1, j) for j in range(8)]
        [2, 3, 2, 3, 10, 11, 10, 11]
    """
    return 2 * q + (j & 1) + 8 * (j >> 2)


def to_tiles(words: Array) -> Array:
    """Words `[..., 4 * slabs, rows]` to tile order, `[..., rows / 16, slabs, 64]`."""
    *stack, count, rows = words.shape
    slabs, row_blocks = count // SLAB, rows // ROWS
    slab, word, row_block, row = range(len(stack), len(stack) + 4)
    split = words.reshape(*stack, slabs, SLAB, row_blocks, ROWS)
    tiles = split.transpose(*range(len(stack)), row_block, slab, row, word)
    return tiles.reshape(*stack, row_blocks, slabs, ROWS * SLAB)


def from_tiles(tiles: Array) -> Array:
    """The inverse of `to_tiles`."""
    *stack, row_blocks, slabs, _ = tiles.shape
    row_block, slab, row, word = range(len(stack), len(stack) + 4)
    split = tiles.reshape(*stack, row_blocks, slabs, ROWS, SLAB)
    words = split.transpose(*range(len(stack)), slab, word, row_block, row)
    return words.reshape(*stack, slabs * SLAB, row_blocks * ROWS)
