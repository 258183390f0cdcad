"""Rounding with error feedback (GPTQ, LDLQ), for every format, in the format's own basis.

It lowers `e H e.T` for each row's error `e`, where `H` is the hessian. Inputs are rounded one
after another, or `vector_size` at a time, and each error moves the targets of the inputs still to
come. The inputs of a superblock stay together, since they share their scales. Matrices here are
`[inputs, rows]`.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax import tiles
from gizquant_jax._backends import xla
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.numbers import ceil_div
from gizquant_jax._encoding import ldl, nearest
from gizquant_jax._encoding.ldl import dot
from gizquant_jax._encoding.nearest import Leaves
from gizquant_jax._formats import scale_search
from gizquant_jax._formats.base import Format

_BATCH_SIZE = 8
"""Errors are fed back singly within a batch of inputs, and by one product between batches."""


class _Schedule(NamedTuple):
    """The order of rounding, and the hessian's LDL factors in that order."""

    superblock_order: Array
    input_order: Array
    """`[superblocks, superblock_size]`: the order within each, for superblocks in their order."""
    feedback_matrix: Array
    """Entry `[k, j]` is how much of input `j`'s error moves the target of the later input `k`."""
    error_weights: Array
    """The weight in the loss of each input's squared distance from its target."""


def _flat_order(superblock_order: Array, input_order: Array) -> Array:
    return (superblock_order[:, None] * input_order.shape[1] + input_order).reshape(-1)


def in_basis(hessian: Array, scheme: Format, columns: int) -> Array:
    """The hessian, padded to `columns` and rotated to the format's basis."""
    return xla.to_basis(xla.to_basis(hessian, scheme, columns).T, scheme, columns)


def _damped(hessian: Array, scheme: Format, columns: int) -> Array:
    return ldl.with_ridge(in_basis(ldl.damped(hessian), scheme, columns))


def _rounding_order(hessian_block: Array) -> Array:
    """Order a superblock's inputs for rounding, by greedy pivoted Cholesky.

    The order is built from the end. Nothing can absorb the last input's error, so that place goes
    to the smallest diagonal entry. That input is eliminated, and the rest is ordered likewise.
    """

    def eliminate(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        remainder, done = carry
        pivot = jnp.argmin(jnp.where(done, jnp.inf, jnp.diagonal(remainder)))
        remainder -= jnp.outer(remainder[pivot], remainder[pivot]) / remainder[pivot, pivot]
        return (remainder, done.at[pivot].set(True)), pivot

    size = len(hessian_block)
    _, pivots = lax.scan(eliminate, (hessian_block, jnp.zeros(size, bool)), length=size)
    return pivots[::-1]


def _schedule(hessian: Array, scheme: Format) -> _Schedule:
    size = scheme.superblock_size
    superblock_order = ldl.block_order(hessian, size)
    input_order = jnp.broadcast_to(jnp.arange(size), (len(superblock_order), size))
    upper = ldl.upper_cholesky(hessian, _flat_order(superblock_order, input_order))
    if scheme.vector_size == 1:  # Inputs that are coded together have to stay neighbours.
        blocks = ldl.diagonal_blocks(upper, size)
        input_order = lax.map(_rounding_order, dot(blocks, blocks.mT))
        upper = ldl.upper_cholesky(hessian, _flat_order(superblock_order, input_order))
    return _Schedule(superblock_order, input_order, *ldl.block_ldl(upper, scheme.vector_size))


def round_in_order(
    scheme: Format,
    codebook: Array | None,
    factors: Sequence[Array],
    groups: Array,
    w: Array,
    correction: Array,
    feedback_matrix: Array,
) -> tuple[Array, Array]:
    """The codes and errors for the targets `w + correction + feedback_matrix @ errors`.

    `groups` says which of the `factors` each input takes.
    """
    size = scheme.vector_size
    batch_size = math.lcm(_BATCH_SIZE, size)

    def round_vector(targets: Array, step: Sequence[Array]) -> tuple[Array, Any]:
        first, group, originals, feedback = step
        vector = lax.dynamic_slice_in_dim(targets, first, size).T
        group_factors = [factor[group][:, None] for factor in factors]
        codes, values = scheme.quantize_block(vector, group_factors, codebook, None)
        errors = originals - values.T
        moves = (feedback[:, :, None] * errors[:, None]).sum(axis=0)
        return targets + moves, (codes.T, errors)

    def round_batch(errors: Array, start: Array) -> tuple[Array, Array]:
        batch = functools.partial(
            lax.dynamic_slice_in_dim, start_index=start, slice_size=batch_size
        )
        feedback_rows = batch(feedback_matrix)
        targets = batch(w) + batch(correction) + dot(feedback_rows, errors)
        steps = (
            jnp.arange(0, batch_size, size),
            batch(groups)[::size],
            batch(w).reshape(-1, size, w.shape[1]),
            batch(feedback_rows, axis=1).T.reshape(-1, size, batch_size),
        )
        codes, new_errors = lax.scan(round_vector, targets, steps)[1]
        new_errors = new_errors.reshape(batch_size, -1)
        return lax.dynamic_update_slice_in_dim(errors, new_errors, start, 0), codes

    errors, codes = lax.scan(round_batch, jnp.zeros_like(w), jnp.arange(0, len(w), batch_size))
    return codes.reshape(w.shape), errors


def _round_rows(
    scheme: Format, fixed_leaves: Mapping[str, Array], w: Array, schedule: _Schedule
) -> Leaves:
    """The codes and scales of rows `w` in the format's basis, less the `fixed_leaves`."""
    size, (columns, rows) = scheme.superblock_size, w.shape
    order = _flat_order(schedule.superblock_order, schedule.input_order)
    w = w[order]

    def step(errors: Array, place: Sequence[Array]) -> tuple[Array, Any]:
        start, input_order = place
        superblock = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        feedback_rows = superblock(schedule.feedback_matrix)
        inner_feedback = superblock(feedback_rows, axis=1)
        correction = dot(feedback_rows, errors)
        # The scales are fitted to the values that would minimize the loss without any rounding.
        unrounded = superblock(w) + lax.linalg.triangular_solve(
            inner_feedback, correction, left_side=True, lower=True, unit_diagonal=True
        )
        natural_order = jnp.argsort(input_order)
        importance = superblock(schedule.error_weights)[natural_order]
        fitted = scheme.fit_scales(unrounded[natural_order].T, fixed_leaves, importance)
        scale_arrays = {name: array.T for name, array in fitted.items()}
        codes, new_errors = round_in_order(
            scheme,
            fixed_leaves.get("codebook"),
            xla.factors(scheme, scale_arrays, size),
            input_order // scheme.group_size,
            superblock(w),
            correction,
            inner_feedback,
        )
        return lax.dynamic_update_slice_in_dim(errors, new_errors, start, 0), (codes, scale_arrays)

    places = jnp.arange(0, columns, size), schedule.input_order
    codes, scale_arrays = lax.scan(step, jnp.zeros_like(w), places)[1]
    leaves = {"codes": scheme.pack(codes.reshape(columns, rows)[jnp.argsort(order)])}
    for name in scale_arrays.keys() - fixed_leaves.keys():
        leaves[name] = scale_arrays[name][jnp.argsort(schedule.superblock_order)].reshape(-1, rows)
    return leaves


def loss(scheme: Format, codebook: Array | None, leaves: Leaves, w: Array, hessian: Array) -> Array:
    """Each row's `e H e.T`, in units of its largest weight so that it stays in range."""
    factors = xla.factors(scheme, leaves, len(w))
    errors = w - scheme.decode_block(leaves["codes"], factors, codebook)
    errors = scale_search.divide(errors, jnp.abs(w).max(axis=0))
    return (errors * dot(hessian, errors)).sum(axis=0)


class Feedback(NamedTuple):
    """The factors of a hessian, which are computed once and serve all rows of the matrix."""

    schedule: _Schedule
    loss_hessian: Array
    """The undamped hessian in the format's basis. It judges whether feedback helped a row."""


def prepare(hessian: Array, scheme: Format) -> Feedback:
    hessian, columns = ldl.normalized(hessian), tiles.round_up(len(hessian), scheme.input_multiple)
    # Along directions that the hessian ignores, the small ridge makes plain squared error decide.
    loss_hessian = in_basis(hessian + 1e-6 * jnp.eye(len(hessian)), scheme, columns)
    return Feedback(_schedule(_damped(hessian, scheme, columns), scheme), loss_hessian)


def improve(
    plain: Leaves, w: Array, feedback: Feedback, scheme: Format, view: View, budget: int
) -> Leaves:
    """The leaves of plain rounding, with each row replaced where feedback has the lower loss."""
    rows, _ = scheme.padded(view)
    schedule, loss_hessian = feedback
    codebook = plain.get("codebook")
    shared_leaves = {} if codebook is None else {"codebook": codebook}
    of_whole_rows = [
        name for name, spec in scheme.scale_specs.items() if not spec.values_per_superblock
    ]

    def encode_rows(start: Array, count: int) -> Leaves:
        without_feedback = {
            name: lax.dynamic_slice_in_dim(leaf, start, count, axis=1)
            for name, leaf in plain.items()
            if name not in shared_leaves
        }
        originals = nearest.rows_in_basis(w, start, count, scheme, view).T
        fixed_leaves = shared_leaves | {name: without_feedback[name].T for name in of_whole_rows}
        with_feedback = without_feedback | _round_rows(scheme, fixed_leaves, originals, schedule)

        loss_of = functools.partial(loss, scheme, codebook, w=originals, hessian=loss_hessian)
        better = loss_of(with_feedback) < loss_of(without_feedback)
        return jax.tree.map(functools.partial(jnp.where, better), with_feedback, without_feedback)

    most_rows = xla.rows_in_chunk(scheme.superblock_size, budget, nearest.ROW_MULTIPLE)
    chunks = ceil_div(view.outputs, most_rows)
    rows_in_chunk = ceil_div(view.outputs, chunks)  # Equal chunks, so the last repeats few rows.
    return nearest.join_row_chunks(encode_rows, view.outputs, rows_in_chunk, rows) | shared_leaves
