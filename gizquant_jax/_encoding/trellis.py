"""Encoding one matrix in t2 to t6, with or without error feedback.

With a hessian, the tiles of a row-block are coded one after another, and the errors of each move
the targets of those still to come (block LDLQ). Matrices here are `[inputs, rows]`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax import tiles
from gizquant_jax._backends import xla
from gizquant_jax._core.matrix_view import View
from gizquant_jax._encoding import block_feedback, ldl, output_feedback, trellis_scales
from gizquant_jax._encoding.nearest import Leaves
from gizquant_jax._formats import trellis_search
from gizquant_jax._formats.scale_search import divide, stored_as
from gizquant_jax._formats.trellis import RING_SIZE, TILE_SIZE, Trellis, from_rings, to_rings

Search = Callable[[Array, Array, int], Array]
"""As `trellis_search.search`."""

_DEVIATIONS = {2: 145, 3: 135, 4: 131, 5: 125, 6: 117}
"""The standard deviation, in levels, at which each width codes a Gaussian best."""
_ERROR_OVER_THE_BOUND = 1.25
"""About how far each width's squared error lies above `4 ** -bits`."""
_MOST_SHRINKAGE_UNDONE = 0.01
"""Enlarging the targets by `s` adds `s ** 2` to the relative error, so `_gain` stops here."""
_ROW_BATCHES = 32
"""Feedback across outputs encodes the rows in about this many batches."""
_LARGEST_LEVEL = 512
_STEPS_IN_A_LEVEL = 4
"""Targets are rounded to such steps, so that the search's arithmetic is exact."""
_WEIGHTS_FOR_EACH_RING_AT_ONCE = 1 << 12
"""XLA's search keeps up to 1 MB for a ring, so it takes only a part of a chunk at a time."""


class _Feedback(NamedTuple):
    order: Array
    """The inputs in the order of their rounding. Those of a tile stay together."""
    matrix: Array
    """Entry `[k, j]` is how much the `j`th error of its block moves the target of input `k`."""

    @classmethod
    def of(cls, hessians: Array, column_scales: Array, scheme: Trellis) -> "_Feedback":
        """From the diagonal blocks of a damped hessian. A whole hessian is one block."""
        columns, unit = len(column_scales), scheme.rotation_size
        size = tiles.round_up(hessians.shape[-1], unit)

        def factor(block: tuple[Array, Array]) -> tuple[Array, Array]:
            hessian = ldl.with_ridge(_in_basis(*block, scheme))
            order = ldl.spread(ldl.block_order(hessian, unit), unit)
            return order, ldl.feedback_matrix(hessian, order, TILE_SIZE)

        scales = jnp.pad(column_scales, (0, -columns % size)).reshape(-1, size)
        orders, matrices = lax.map(factor, (hessians, scales))
        # The last block's padding has scales of zero, so it comes last in the order.
        order = orders + jnp.arange(0, columns, size)[:, None]
        return cls(order.ravel()[:columns], matrices.reshape(-1, size)[:columns])


def _damped_blocks(hessian: Array, scheme: Trellis, inputs: int) -> Array:
    """`[blocks, size, size]`, from a hessian's diagonal, all of it, or its diagonal blocks."""
    if hessian.ndim == 3:
        hessians = block_feedback.resized(hessian, inputs, block_feedback.block_size(scheme))
    else:
        hessians = (jnp.diag(hessian) if hessian.ndim == 1 else hessian)[None]
    return jax.vmap(ldl.damped)(divide(hessians, _diagonal(hessians, inputs).mean()))


def _diagonal(hessians: Array, inputs: int) -> Array:
    return jnp.diagonal(hessians, axis1=1, axis2=2).ravel()[:inputs]


def _in_basis(hessian: Array, scales: Array, scheme: Trellis) -> Array:
    """The hessian of the levels, along the axis that has these scales."""
    size, scales = len(scales), scales[: len(hessian)].astype(jnp.float32)
    scales = divide(scales, jnp.abs(scales).max())  # Their squares could vanish.
    hessian *= jnp.outer(scales, scales)
    return ldl.normalized(xla.to_basis(xla.to_basis(hessian, scheme, size).T, scheme, size))


def _widening(feedback_matrices: Sequence[Array], bits: int) -> Array:
    """The factor by which fed-back errors raise the standard deviation of the targets."""
    gains = [1 + jnp.square(matrix).sum(axis=-1).mean() for matrix in feedback_matrices]
    return jnp.sqrt(1 + _ERROR_OVER_THE_BOUND * 4.0**-bits * (math.prod(gains) - 1))


def _gain(bits: int) -> float:
    """The factor by which to enlarge the targets, so that the decoded matrix is not too small.

    The nearest codes shrink a matrix by their relative squared error. Noise averages out over a
    model's layers, but this bias adds up.
    """
    return 1 + min(_ERROR_OVER_THE_BOUND * 4.0**-bits, _MOST_SHRINKAGE_UNDONE)


def search_by_xla(budget: int) -> Search:
    """The search in XLA, in batches of rings that fit a chip's `budget` of weights in memory."""

    def search(targets: Array, levels: Array, bits: int) -> Array:
        rings = len(targets)
        at_once = min(rings, budget // _WEIGHTS_FOR_EACH_RING_AT_ONCE)
        batches = jnp.pad(targets, ((0, -rings % at_once), (0, 0))).reshape(-1, at_once, RING_SIZE)
        codes = lax.map(lambda batch: trellis_search.search(batch, levels, bits), batches)
        return codes.reshape(-1, RING_SIZE)[:rings]

    return search


def _codes_for(targets: Array, scheme: Trellis, search: Search) -> Array:
    """The codes of rings `[..., 256]`."""
    steps = jnp.round(targets.clip(-_LARGEST_LEVEL, _LARGEST_LEVEL) * _STEPS_IN_A_LEVEL)
    rings = steps.reshape(math.prod(targets.shape[:-1]), RING_SIZE)
    levels = scheme.every_level() * _STEPS_IN_A_LEVEL
    return search(rings, levels, scheme.bits).reshape(targets.shape)


def _encode_rows(
    w: Array, feedback: _Feedback | None, scheme: Trellis, search: Search
) -> tuple[Leaves, Array]:
    """The codes of whole row-blocks in the rotated bases, and their levels."""

    def encode_tiles(targets: Array) -> tuple[Array, Array]:
        by_tile = targets.reshape(-1, TILE_SIZE, w.shape[1])
        codes = _codes_for(jax.vmap(to_rings)(by_tile), scheme, search)
        return codes, jax.vmap(from_rings)(scheme.ring_levels(codes)).reshape(targets.shape)

    if feedback is None:
        codes, levels = encode_tiles(w)
        return {"codes": scheme.pack_rings(codes)}, levels
    ordered, natural_order = w[feedback.order], jnp.argsort(feedback.order)
    size = feedback.matrix.shape[1]

    def step(errors: Array, start: Array) -> tuple[Array, Array]:
        tile = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=TILE_SIZE)
        of_block = lax.dynamic_slice_in_dim(errors, start - start % size, size)
        codes, levels = encode_tiles(tile(ordered) + ldl.dot(tile(feedback.matrix), of_block))
        return lax.dynamic_update_slice_in_dim(errors, tile(ordered) - levels, start, 0), codes[0]

    zeros = jnp.zeros_like(w, shape=(tiles.round_up(len(w), size), w.shape[1]))
    errors, codes = lax.scan(step, zeros, jnp.arange(0, len(w), TILE_SIZE))
    words = scheme.pack_rings(codes[natural_order[::TILE_SIZE] // TILE_SIZE])
    return {"codes": words}, w - errors[natural_order]


def encode(
    w: Array,
    hessian: Array | None,
    output_hessian: Array | None,
    scheme: Trellis,
    view: View,
    budget: int,
    search: Search,
) -> Leaves:
    """The leaves, with outputs as their last axis. `hessian` is as in `Guides`."""
    rows, _ = scheme.padded(view)
    importance, output_importance = None, None
    if hessian is not None:
        hessian = _damped_blocks(hessian, scheme, view.inputs)
        importance = _diagonal(hessian, view.inputs)
    if output_hessian is not None:
        output_hessian = output_feedback.damped(output_hessian)
        output_importance = jnp.diagonal(output_hessian)
    chunks = trellis_scales.Chunks(w, scheme, view, budget)
    scales = trellis_scales.fit(chunks, importance, output_importance)

    feedback, schedule, feedback_matrices = None, None, []
    if hessian is not None:
        feedback = _Feedback.of(hessian, scales.columns, scheme)
        feedback_matrices.append(feedback.matrix)
    if output_hessian is not None:
        of_levels = _in_basis(output_hessian, scales.rows.ravel()[:rows], scheme)
        schedule = output_feedback.Schedule.of(of_levels, TILE_SIZE, _ROW_BATCHES)
        feedback_matrices.append(schedule.feedback_matrix)
    level_unit = _widening(feedback_matrices, scheme.bits) / _DEVIATIONS[scheme.bits]
    row_scales = stored_as(scales.rows * level_unit, scheme.scale_dtype)
    column_scales = stored_as(scales.columns, scheme.scale_dtype)

    def rotated(rows: Array, row_scales: Array) -> Array:
        targets = trellis_scales.rotated(rows, row_scales, column_scales, scheme)
        return targets * _gain(scheme.bits)

    encode_rows = functools.partial(_encode_rows, feedback=feedback, scheme=scheme, search=search)
    if schedule is None:
        words = chunks.map(lambda *chunk: encode_rows(rotated(*chunk))[0]["codes"], row_scales)
        words = _side_by_side(words, rows // scheme.rows_in_word)
    else:
        targets = _side_by_side(chunks.map(rotated, row_scales), rows)
        words = schedule.run(targets, encode_rows, rows)["codes"]
    return {
        "codes": words,
        "row_scales": _side_by_side(row_scales[:, None], rows),
        "column_scales": column_scales,
    }


def _side_by_side(chunks: Array, width: int) -> Array:
    return lax.collapse(chunks.swapaxes(0, 1), 1)[:, :width]
