"""Copies from global into shared memory: by TMA on Hopper, and by `cp.async` on other GPUs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from gizquant_jax.pallas.common import Ref
from gizquant_jax.pallas.gpu import assembly, launch
from gizquant_jax.pallas.gpu.assembly import LANES, THREADS, Address
from gizquant_jax.pallas.gpu.launch import PIECE_BYTES, SWIZZLE_BYTES, TILE_ROWS
from gizquant_jax.pallas.gpu_target import GpuTarget

COPY_BYTES = 128
"""A copy arrives on a multiple of this in shared memory."""


class Window(NamedTuple):
    """The part of `source` that starts at `corner` and has the shape of `smem`.

    Whatever lies past the source's edges arrives as zeros. The window takes all of any axis after
    the second, and its rows, like the source's, start and end on multiples of 16 bytes.
    """

    source: Ref
    corner: Sequence[Array | int]
    smem: Ref
    swizzled: bool = False
    """Whether `smem` is a matrix from `launch.swizzled`."""


def has_tma(target: GpuTarget) -> bool:
    """Whether copies go by TMA, which is also the only kind that the interpreter knows."""
    return target.wgmma or target.interpret


def synchronize(target: GpuTarget) -> None:
    """Order every thread's use of shared memory before that of other threads, TMA or `wgmma`."""
    if has_tma(target):
        plgpu.commit_smem()
    else:
        assembly.statement("bar.sync 0;")


def start_tma(window: Window, barrier: Ref) -> None:
    """Start a copy that arrives on a barrier."""
    slices = tuple(map(pl.ds, window.corner, window.smem.shape))
    plgpu.copy_gmem_to_smem(window.source.at[slices], window.smem, barrier)


def start_cp_async(window: Window) -> None:
    """Start a copy in which each thread moves pieces of 16 bytes. It joins the open group."""
    source, smem = window.source, window.smem
    shapes = [(1, *ref.shape) if len(ref.shape) == 1 else ref.shape for ref in (source, smem)]
    corner = (0, *window.corner) if len(source.shape) == 1 else window.corner
    column_bytes = math.prod(shapes[0][2:]) * source.dtype.itemsize
    (source_rows, source_pieces), (rows, pieces) = (
        (shape[0], shape[1] * column_bytes // PIECE_BYTES) for shape in shapes
    )
    first_row, first_column = (jnp.asarray(index).astype(jnp.uint32) for index in corner[:2])
    if column_bytes < PIECE_BYTES:
        first_piece = first_column // (PIECE_BYTES // column_bytes)
    else:
        first_piece = first_column * (column_bytes // PIECE_BYTES)

    # The threads form a rectangle that steps over the window, so that a thread's addresses differ
    # only by constants.
    width = SWIZZLE_BYTES // PIECE_BYTES if window.swizzled else math.gcd(pieces, THREADS)
    height = THREADS // width
    thread = assembly.warp_index() * LANES + assembly.lane_index()
    row, piece = thread // width, thread % width
    source_row, source_piece = first_row + row, first_piece + piece
    source_start = source_row * source_pieces + source_piece
    smem_start = (row * pieces + piece) * PIECE_BYTES
    step_right = width * PIECE_BYTES
    if window.swizzled:
        smem_start = launch.swizzled_offset(row, piece, pieces * PIECE_BYTES)
        step_right *= TILE_ROWS

    for down in range(0, rows, height):
        in_window = (row < rows - down).astype(jnp.uint32)
        for across in range(0, pieces, width):
            in_source = (source_row + down < source_rows) & (source_piece + across < source_pieces)
            smem_offset = down * pieces * PIECE_BYTES + across // width * step_right
            source_offset = (down * source_pieces + across) * PIECE_BYTES
            _copy_piece(
                Address(smem, smem_start, 1, smem_offset, window.swizzled),
                Address(source, source_start, PIECE_BYTES, source_offset),
                in_source.astype(jnp.uint32) * PIECE_BYTES,
                in_window if down + height > rows else None,
            )


def _copy_piece(smem: Address, source: Address, size: Array, takes_part: Array | None) -> None:
    """`size` bytes are read, and the rest of the piece is filled with zeros."""
    copy = f"cp.async.cg.shared.global [$0], [$1], {PIECE_BYTES}, $2;"
    if takes_part is None:
        assembly.instruction(copy, [], smem, source, size)
    else:
        guarded = f"{{ .reg .pred p; setp.ne.u32 p, $3, 0; @p {copy} }}"
        assembly.instruction(guarded, [], smem, source, size, takes_part)


def close_group() -> None:
    """End the open group of `cp.async` copies, which may be empty."""
    assembly.statement("cp.async.commit_group;")


def wait_for_groups(target: GpuTarget, may_be_pending: int) -> None:
    """Wait until all threads' groups have arrived, but for some of the latest."""
    assembly.statement(f"cp.async.wait_group {may_be_pending};")
    synchronize(target)


def load(target: GpuTarget, windows: Sequence[Window]) -> None:
    """Copy some windows, and wait for them."""
    windows = [Window(*window) for window in windows]
    if not has_tma(target):
        for window in windows:
            start_cp_async(window)
        close_group()
        wait_for_groups(target, 0)
        return

    def copy_and_wait(barrier: Ref) -> None:
        for window in windows:
            start_tma(window, barrier)
        plgpu.barrier_wait(barrier)

    pl.run_scoped(copy_and_wait, plgpu.Barrier(num_arrivals=len(windows)))
