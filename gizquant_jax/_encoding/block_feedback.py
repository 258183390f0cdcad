"""Error feedback within each block of inputs, from the hessian's diagonal blocks alone.

Blocks do not affect each other, so they can all be rounded at once, and no matrix of all inputs is
ever factored. `error_feedback` explains the method. Matrices here are `[inputs, rows]`.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax._backends import xla
from gizquant_jax._backends.native import encode as native_encode
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.numbers import ceil_div
from gizquant_jax._encoding import error_feedback, ldl, nearest
from gizquant_jax._encoding.ldl import dot
from gizquant_jax._encoding.nearest import Leaves
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.scale_search import divide, stored_as

TRIAL_SCALES = np.array([0.97, 1.0, 1.03, 1.06], np.float32)
"""Where a block has one scale, feedback runs at each of these multiples of plain rounding's."""
_TRELLIS_BLOCK_SIZE = 256
"""A trellis feeds back no error within a tile, so its blocks need many tiles."""


def block_size(scheme: Format) -> int:
    """The inputs within which the format feeds errors back: whole superblocks and rotations."""
    return _TRELLIS_BLOCK_SIZE if scheme.decoding.is_trellis else scheme.input_multiple


def _is_input(inputs: int, size: int) -> Array:
    """`[blocks, size, size]`: which entries of a hessian's blocks are not padding."""
    is_input = jnp.arange(ceil_div(inputs, size) * size).reshape(-1, size) < inputs
    return is_input[:, :, None] & is_input[:, None, :]


def resized(hessians: Array, inputs: int, size: int) -> Array:
    """The diagonal blocks of another size. Entries that the given blocks lack are zero."""
    given_size = hessians.shape[-1]
    if given_size != size:
        indices = jnp.arange(ceil_div(inputs, size) * size).reshape(-1, size)
        block, offset = jnp.divmod(jnp.minimum(indices, inputs - 1), given_size)
        entries = hessians[block[:, :, None], offset[:, :, None], offset[:, None, :]]
        hessians = jnp.where(block[:, :, None] == block[:, None, :], entries, 0)
    return jnp.where(_is_input(inputs, size), hessians, 0)


class Feedback(NamedTuple):
    """The factors of a block's hessian, in the format's basis. `prepare` stacks them."""

    order: Array
    """The inputs in the order of their rounding, which the next two fields follow."""
    feedback_matrix: Array
    """Entry `[k, j]` is how much of input `j`'s error moves the target of the later input `k`."""
    error_weights: Array
    """The weight in the loss of each input's squared distance from its target."""
    loss_hessian: Array
    """The undamped hessian. It judges whether feedback helped a row's block."""


def prepare(hessians: Array, scheme: Format, inputs: int) -> Feedback:
    """From the diagonal blocks `[blocks, size, size]` in the layer's own basis, of any size."""
    size = block_size(scheme)

    def factor(block: tuple[Array, Array]) -> Feedback:
        hessian, is_input = ldl.normalized(block[0]), block[1]
        damped = jnp.where(is_input, ldl.damped(hessian), 0)
        damped = ldl.with_ridge(error_feedback.in_basis(damped, scheme, size))
        # Important inputs go first. A rotation evens them out, and then no order gains anything.
        order = jnp.arange(size)
        if scheme.rotation is None:
            order = ldl.spread(ldl.block_order(damped, scheme.vector_size), scheme.vector_size)
        factors = ldl.block_ldl(ldl.upper_cholesky(damped, order), scheme.vector_size)
        return Feedback(order, *factors, error_feedback.in_basis(hessian, scheme, size))

    return lax.map(factor, (resized(hessians, inputs, size), _is_input(inputs, size)))


def prepare_for_native(stacked: Array, scheme: Format, inputs: int) -> native_encode.Feedback:
    """From `[stack, blocks, size, size]`. The native encoder's formats rotate, so need no order."""
    _, *factors = lax.map(lambda hessians: prepare(hessians, scheme, inputs), stacked)
    return native_encode.Feedback._make([*factors, TRIAL_SCALES])


def _round(
    scheme: Format, codebook: Array | None, scale_arrays: Leaves, w: Array, feedback: Feedback
) -> tuple[Array, Array]:
    """A block's codes in their natural order, and its errors in the order of rounding."""
    codes, errors = error_feedback.round_in_order(
        scheme,
        codebook,
        xla.factors(scheme, scale_arrays, len(w)),
        feedback.order // scheme.group_size,
        w[feedback.order],
        jnp.zeros_like(w),
        feedback.feedback_matrix,
    )
    return codes[jnp.argsort(feedback.order)], errors


def _round_at_best_scale(
    scheme: Format, codebook: Array | None, plain_scales: Array, w: Array, feedback: Feedback
) -> Leaves:
    """Round at each trial scale, refit that scale to the codes, and keep the least loss.

    Feedback moves the targets, which undoes much of a search that was made before it.
    """
    unit = plain_scales.astype(jnp.float32)  # Values in this unit can be squared.
    unit_lower = feedback.feedback_matrix + jnp.eye(len(w))
    root = jnp.sqrt(feedback.error_weights)[:, None] * unit_lower  # The hessian is `root.T @ root`.
    targets = dot(root, divide(w[feedback.order], unit))

    def attempt(multiple: Array) -> tuple[Array, Leaves]:
        trial = stored_as(unit * multiple, plain_scales.dtype)
        codes, errors = _round(scheme, codebook, {"scales": trial}, w, feedback)
        trial = trial.astype(jnp.float32)
        values = targets - dot(root, divide(errors, unit))
        gain = divide((targets * values).sum(axis=0), jnp.square(values).sum(axis=0))
        scales = stored_as(trial * gain[None], plain_scales.dtype)
        misses = targets - values * divide(scales.astype(jnp.float32), trial)
        return jnp.square(misses).sum(axis=0), {"codes": scheme.pack(codes), "scales": scales}

    losses, leaves = jax.vmap(attempt)(jnp.asarray(TRIAL_SCALES))
    best = jnp.argmin(losses, axis=0)[None, None]
    return {name: jnp.take_along_axis(leaf, best, axis=0)[0] for name, leaf in leaves.items()}


def _improve_block(
    scheme: Format,
    codebook: Array | None,
    of_whole_rows: Mapping[str, Array],
    block: tuple[Leaves, Array, Feedback],
) -> Leaves:
    """A block's leaves of plain rounding, with each row replaced where feedback has less loss.

    The block's weights come as `[rows, inputs]`, since a fit is much slower on a transpose.
    """
    plain, rows, feedback = block
    w = rows.T
    if scheme.decoding.scaled:
        with_feedback = _round_at_best_scale(scheme, codebook, plain["scales"], w, feedback)
    else:
        scale_arrays = {name: plain[name] for name in plain.keys() - {"codes"}}
        if scheme.rotation is None:  # A fit that is weighted gains only where inputs differ.
            fixed_leaves = {name: leaf.T for name, leaf in of_whole_rows.items()}
            fixed_leaves |= {} if codebook is None else {"codebook": codebook}
            importance = feedback.error_weights[jnp.argsort(feedback.order)]
            fitted = scheme.fit_scales(rows, fixed_leaves, importance)
            scale_arrays = {name: fitted[name].T for name in scale_arrays}
        codes, _ = _round(scheme, codebook, {**scale_arrays, **of_whole_rows}, w, feedback)
        with_feedback = {"codes": scheme.pack(codes), **scale_arrays}

    def loss(leaves: Leaves) -> Array:
        all_leaves = {**leaves, **of_whole_rows}
        return error_feedback.loss(scheme, codebook, all_leaves, w, feedback.loss_hessian)

    better = loss(with_feedback) < loss(plain)
    return jax.tree.map(functools.partial(jnp.where, better), with_feedback, plain)


def improve(
    plain: Leaves, w: Array, feedback: Feedback, scheme: Format, view: View, budget: int
) -> Leaves:
    """The leaves of plain rounding, with each block of a row replaced where feedback is better."""
    (blocks, size), codebook = feedback.order.shape, plain.get("codebook")
    specs = scheme.scale_specs
    row_names = [name for name, spec in specs.items() if not spec.values_per_superblock]
    block_names = ["codes", *(name for name in specs if name not in row_names)]
    chunks = ceil_div(view.outputs, xla.rows_in_chunk(size, budget, nearest.ROW_MULTIPLE))
    rows_in_chunk = ceil_div(view.outputs, chunks)  # Equal chunks, so the last repeats few rows.
    blocks_at_once = min(blocks, budget // (rows_in_chunk * size))

    def encode_rows(start: Array, count: int) -> Leaves:
        def chunk_of(name: str) -> Array:
            return lax.dynamic_slice_in_dim(plain[name], start, count, axis=1)

        of_whole_rows = {name: chunk_of(name) for name in row_names}
        by_block = {name: chunk_of(name).reshape(blocks, -1, count) for name in block_names}
        originals = nearest.rows_in_basis(w, start, count, scheme, view)
        improved = lax.map(
            functools.partial(_improve_block, scheme, codebook, of_whole_rows),
            (by_block, originals.reshape(count, blocks, size).swapaxes(0, 1), feedback),
            batch_size=blocks_at_once if blocks_at_once > 1 else None,
        )
        return {name: leaf.reshape(-1, count) for name, leaf in improved.items()}

    padded_rows, _ = scheme.padded(view)
    return plain | nearest.join_row_chunks(encode_rows, view.outputs, rows_in_chunk, padded_rows)
