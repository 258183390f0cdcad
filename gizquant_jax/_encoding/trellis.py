"""Encoding one matrix in t2 to t6, with or without error feedback.

With a hessian, the tiles of a row-block are coded one after another, and the errors of each move
the targets of those still to come (block LDLQ). Matrices here are `[inputs, rows]`.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._backends import xla
from gizquant_jax._core.matrix_view import View
from gizquant_jax._encoding import ldl, trellis_scales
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
_LARGEST_LEVEL = 512
_STEPS_IN_A_LEVEL = 4
"""Targets are rounded to such steps, so that the search's arithmetic is exact."""
_WEIGHTS_FOR_EACH_RING_AT_ONCE = 1 << 12
"""XLA's search keeps up to 1 MB for a ring, so it takes only a part of a chunk at a time."""


class _Feedback(NamedTuple):
    order: Array
    """The inputs in the order of their rounding. Those of a tile stay together."""
    matrix: Array
    """Entry `[k, j]` is how much of input `j`'s error moves the target of the later input `k`."""

    @classmethod
    def of(cls, hessian: Array, column_scales: Array, scheme: Trellis) -> "_Feedback":
        size, columns = scheme.rotation_size, len(column_scales)
        hessian = ldl.damped(divide(hessian, jnp.diagonal(hessian).mean()))
        scales = column_scales[: len(hessian)].astype(jnp.float32)
        hessian *= jnp.outer(scales, scales)
        hessian = xla.to_basis(xla.to_basis(hessian, scheme, columns).T, scheme, columns)
        hessian = ldl.with_ridge(divide(hessian, jnp.diagonal(hessian).mean()))
        order = (ldl.block_order(hessian, size)[:, None] * size + jnp.arange(size)[None]).ravel()
        matrix, _ = ldl.block_ldl(ldl.upper_cholesky(hessian, order), TILE_SIZE)
        # A matrix that is no hessian has no such factors, and then gives no feedback.
        return cls(order, jnp.where(jnp.isfinite(matrix).all(), matrix, 0).astype(jnp.float32))

    def growth(self, bits: int) -> Array:
        """By how much the errors that are fed back widen the targets."""
        error = _ERROR_OVER_THE_BOUND * 4.0**-bits
        return jnp.sqrt(1 + error * jnp.square(self.matrix).sum(axis=1).mean())


def search_by_xla(budget: int) -> Search:
    """XLA's search, with as many rings at a time as suit a chip that encodes `budget` weights."""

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


def _codes_with_feedback(w: Array, feedback: _Feedback, scheme: Trellis, search: Search) -> Array:
    """`[input tiles, row-blocks, 256]`."""
    w = w[feedback.order]

    def step(errors: Array, start: Array) -> tuple[Array, Array]:
        tile = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=TILE_SIZE)
        targets = tile(w) + ldl.dot(tile(feedback.matrix), errors)
        codes = _codes_for(to_rings(targets), scheme, search)
        new_errors = tile(w) - from_rings(scheme.ring_levels(codes))
        return lax.dynamic_update_slice_in_dim(errors, new_errors, start, 0), codes

    _, codes = lax.scan(step, jnp.zeros_like(w), jnp.arange(0, len(w), TILE_SIZE))
    return codes[jnp.argsort(feedback.order[::TILE_SIZE])]


def encode(
    w: Array, hessian: Array | None, scheme: Trellis, view: View, budget: int, search: Search
) -> Leaves:
    """The leaves, with outputs as their last axis. `hessian` may be just its diagonal."""
    chunks = trellis_scales.Chunks(w, scheme, view, budget)
    scales = trellis_scales.fit(chunks)
    column_scales = stored_as(scales.columns, scheme.scale_dtype)
    row_scales = scales.rows / _DEVIATIONS[scheme.bits]
    feedback = None
    if hessian is not None:
        hessian = jnp.diag(hessian) if hessian.ndim == 1 else hessian
        feedback = _Feedback.of(hessian, column_scales, scheme)
        row_scales *= feedback.growth(scheme.bits)
    row_scales = stored_as(row_scales, scheme.scale_dtype)

    def encode_rows(rows: Array, of_chunk: Array) -> Array:
        targets = trellis_scales.rotated(
            rows, of_chunk.astype(jnp.float32), column_scales.astype(jnp.float32), scheme
        )
        if feedback is not None:
            return scheme.pack_rings(_codes_with_feedback(targets, feedback, scheme, search))
        rings = jax.vmap(to_rings)(targets.reshape(-1, TILE_SIZE, len(rows)))
        return scheme.pack_rings(_codes_for(rings, scheme, search))

    words = lax.collapse(chunks.map(encode_rows, row_scales).swapaxes(0, 1), 1)
    rows, _ = scheme.padded(view)
    return {
        "codes": words[:, : rows // scheme.rows_in_word],
        "row_scales": row_scales.reshape(1, -1)[:, :rows],
        "column_scales": column_scales,
    }
