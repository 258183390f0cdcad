"""Rotating activations, alone or on the way to INT8. They are seen as one long list of blocks."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from gizquant_jax._formats import activations
from gizquant_jax.pallas.common import Ref
from gizquant_jax.pallas.gpu import hadamard, per_thread
from gizquant_jax.pallas.gpu.assembly import WARPS
from gizquant_jax.pallas.gpu.hadamard import STRIP, Rotator
from gizquant_jax.pallas.gpu.inline_mosaic import Threads
from gizquant_jax.pallas.gpu_target import GpuTarget
from gizquant_jax.tiles import ROWS

_MAX_WARP_STRIPS = 4
"""The loads of this many strips are in flight at once, which hides the wait for memory."""


def _threads(values: int, target: GpuTarget) -> Threads:
    """Threads that take about so many values at a time, a strip in each row-block."""
    warp_strips = min(pl.cdiv(values, WARPS * STRIP), _MAX_WARP_STRIPS)
    return Threads(warp_strips * WARPS * ROWS, target)


def _as_blocks(x: Array, size: int) -> Array:
    return x.reshape(-1, size).astype(per_thread.storable(x.dtype))


def rotate(x: Array, rotation: np.ndarray, dtype: DTypeLike, target: GpuTarget) -> Array:
    """`rotation @ block` for each block of `[tokens, columns]`."""
    size = hadamard.block_size(rotation)
    blocks = x.size // size
    threads = _threads(pl.cdiv(x.size, target.multiprocessors), target)
    program_blocks = threads.shape[0] * STRIP // size

    def kernel(x_ref: Ref, constants_ref: Ref, out_ref: Ref) -> None:
        block, column = hadamard.positions(threads, size)
        block += lax.axis_index("blocks").astype(jnp.uint32) * program_blocks
        values = per_thread.load(threads, x_ref, jnp.minimum(block, blocks - 1), column)
        rotated = Rotator.load(threads, rotation, constants_ref).rotate(values, out_ref.dtype)
        per_thread.store(threads, out_ref, block, column, rotated)

    rotated = per_thread.call(
        kernel,
        "gizquant_rotate",
        {"blocks": pl.cdiv(blocks, program_blocks)},
        target,
        out_type=ShapeDtypeStruct((blocks, size), per_thread.storable(dtype)),
    )(_as_blocks(x, size), hadamard.constants(rotation))
    return rotated.reshape(x.shape).astype(dtype)


def rotate_int8(x: Array, rotation: np.ndarray, target: GpuTarget) -> tuple[Array, Array]:
    """The rotated rows as INT8 codes, and their scales `[tokens, 1]`.

    A program rotates its token once to find the largest magnitude, and again to round, so that
    the rotated floats are never written.
    """
    tokens, columns = x.shape
    size = hadamard.block_size(rotation)
    token_blocks = columns // size
    blocks = tokens * token_blocks
    threads = _threads(columns, target)
    step_blocks = threads.shape[0] * STRIP // size
    steps = pl.cdiv(token_blocks, step_blocks)

    def kernel(x_ref: Ref, constants_ref: Ref, codes_ref: Ref, scales_ref: Ref) -> None:
        token = lax.axis_index("tokens").astype(jnp.uint32)
        rotator = Rotator.load(threads, rotation, constants_ref)
        row, column = hadamard.positions(threads, size)
        last_block = (token + 1) * token_blocks - 1

        def block_at(step: Array) -> Array:
            return row + (token * token_blocks + step.astype(jnp.uint32) * step_blocks)

        def rotated(step: Array) -> list[Array]:
            block = jnp.minimum(block_at(step), last_block)
            return rotator.rotate(per_thread.load(threads, x_ref, block, column), jnp.int8)

        def measure(step: Array, absmax: Array) -> Array:
            return functools.reduce(jnp.maximum, map(jnp.abs, rotated(step)), absmax)

        absmax = lax.fori_loop(0, steps, measure, threads.full(0).astype(jnp.float32))
        scale = activations.activation_scale(
            threads.full(0).astype(jnp.float32) + absmax.max(axis=1).max()
        )

        def write_codes(step: Array, _: None) -> None:
            codes = [activations.activation_codes(values, scale) for values in rotated(step)]
            block = jnp.where(block_at(step) <= last_block, block_at(step), blocks)
            per_thread.store(threads, codes_ref, block, column, codes)

        lax.fori_loop(0, steps, write_codes, None)
        only_first_thread = jnp.where((row | column) == 0, threads.full(0) + token, tokens)
        per_thread.store(threads, scales_ref, only_first_thread, threads.full(0), [scale])

    out_type = ShapeDtypeStruct((blocks, size), jnp.int8), ShapeDtypeStruct((tokens, 1), "float32")
    codes, scales = per_thread.call(
        kernel, "gizquant_rotate_int8", {"tokens": tokens}, target, out_type=out_type
    )(_as_blocks(x, size), hadamard.constants(rotation))
    return codes.reshape(x.shape), scales
