"""Error feedback across all inputs, with the native encoder rounding one block at a time.

The hessian's block LDL factors split the loss into a term for each block of inputs. A term has the
block's distance from a target, which the errors of earlier blocks have moved, under a small hessian
of its own. That is the problem of `block_feedback`, which the native encoder solves. Matrices here
are `[inputs, rows]`, in the layer's own basis.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax._backends import xla
from gizquant_jax._backends.native import encode as native_encode
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._encoding import error_feedback, ldl
from gizquant_jax._encoding.ldl import dot
from gizquant_jax._encoding.nearest import Leaves
from gizquant_jax._formats.rotated_codebook import Codebook
from gizquant_jax._formats.scale_search import divide

_TRIAL_SCALES = np.linspace(0.92, 1.12, 12, dtype=np.float32).reshape(-1, 4)
"""Multiples of plain rounding's scale. The native encoder tries four at a time."""


class Feedback(NamedTuple):
    """The factors of a hessian, which are computed once and serve all rows of the matrix."""

    block_order: Array
    across_blocks: Array
    """`[blocks, 128, inputs]`, in that order: how much of each error moves a block's targets."""
    within_blocks: tuple[Array, Array, Array]
    """For each block in that order, the arrays of `native_encode.Feedback`."""
    loss_hessian: Array
    """The undamped hessian. It judges whether feedback helped a row."""


def prepare(hessian: Array, scheme: Codebook) -> Feedback:
    def factor(upper: Array) -> tuple[Array, Array, Array]:
        of_block = error_feedback.in_basis(dot(upper, upper.T), scheme, BLOCK_SIZE)
        factors = ldl.block_ldl(ldl.upper_cholesky(of_block, jnp.arange(BLOCK_SIZE)), 1)
        return *factors, of_block

    hessian, padding = ldl.normalized(hessian), (0, -len(hessian) % BLOCK_SIZE)
    damped = ldl.with_ridge(jnp.pad(ldl.damped(hessian), padding))
    block_order = ldl.block_order(damped, BLOCK_SIZE)
    upper = ldl.upper_cholesky(damped, ldl.spread(block_order, BLOCK_SIZE))
    across_blocks, _ = ldl.block_ldl(upper, BLOCK_SIZE)
    return Feedback(
        block_order,
        across_blocks.reshape(-1, BLOCK_SIZE, len(upper)),
        lax.map(factor, ldl.diagonal_blocks(upper, BLOCK_SIZE)),
        # Along directions that the hessian ignores, the ridge makes plain squared error decide.
        hessian + 1e-6 * jnp.eye(len(hessian)),
    )


def _rounded(
    w: Array, codebook: Array, scheme: Codebook, feedback: native_encode.Feedback | None = None
) -> tuple[Leaves, Array]:
    """The leaves of a matrix of whole blocks, and what they decode to."""
    call = native_encode.call(w[None], codebook[None], scheme, View(w.shape, (0,)), feedback)
    codes, scales = (leaf[0] for leaf in call.run())
    levels = scheme.decode_block(codes, xla.factors(scheme, {"scales": scales}, len(w)), codebook)
    return {"codes": codes, "scales": scales}, xla.from_basis(levels.T, scheme, len(w)).T


def _round_at_best_scale(
    targets: Array, codebook: Array, scheme: Codebook, factors: Sequence[Array]
) -> tuple[Leaves, Array]:
    """As `_rounded`, for one block and its `within_blocks`. Each row takes its best attempt."""
    unit = jnp.abs(targets).max(axis=0)  # So that squares stay in range.

    def attempt(trial_scales: Array) -> tuple[Array, tuple[Leaves, Array]]:
        stacked = [array[None, None] for array in factors]
        feedback = native_encode.Feedback._make([*stacked, trial_scales])
        leaves, values = _rounded(targets, codebook, scheme, feedback)
        misses = xla.to_basis(divide(targets - values, unit[None]).T, scheme, BLOCK_SIZE)
        return (misses * dot(misses, feedback.loss_hessians[0, 0])).sum(axis=1), (leaves, values)

    losses, attempts = lax.map(attempt, _TRIAL_SCALES)
    best = jnp.argmin(losses, axis=0)[None, None]
    return jax.tree.map(lambda each: jnp.take_along_axis(each, best, axis=0)[0], attempts)


def encode(w: Array, codebook: Array, feedback: Feedback, scheme: Codebook, view: View) -> Leaves:
    """The leaves. A row keeps its plain rounding if that has the lower loss."""
    rows, columns = scheme.padded(view)
    w = (w if view.inputs_first else w.T).astype(jnp.float32)
    w = jnp.pad(w, ((0, columns - view.inputs), (0, rows - view.outputs)))
    blocks = w.reshape(-1, BLOCK_SIZE, rows)

    def round_block(errors: Array, place: Array) -> tuple[Array, Leaves]:
        block = blocks[feedback.block_order[place]]
        targets = block + dot(feedback.across_blocks[place], errors.reshape(columns, rows))
        factors = [array[place] for array in feedback.within_blocks]
        leaves, values = _round_at_best_scale(targets, codebook, scheme, factors)
        return errors.at[place].set(block - values), leaves

    def in_natural_order(by_place: Array) -> Array:
        return by_place[jnp.argsort(feedback.block_order)].reshape(-1, rows)

    errors, leaves = lax.scan(round_block, jnp.zeros_like(blocks), jnp.arange(len(blocks)))
    plain, plain_values = _rounded(w, codebook, scheme)
    unit = jnp.abs(w).max(axis=0)  # So that squares stay in range.
    fed, unfed = (
        divide(each, unit[None])[: view.inputs]
        for each in (in_natural_order(errors), w - plain_values)
    )
    # This is the difference of the two losses, for the price of one product.
    is_better = ((fed - unfed) * dot(feedback.loss_hessian, fed + unfed)).sum(axis=0) < 0
    return {
        name: jnp.where(is_better, in_natural_order(leaves[name]), plain[name]) for name in plain
    }
