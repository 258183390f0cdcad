"""Moving a weight before it is rounded, to make up for the rounding errors of earlier layers.

The float model and the quantized model run side by side, and their activations drift apart. Each
weight is moved by a ridge regression, toward giving the float model's outputs from the quantized
model's inputs. A weight that adds to the residual stream corrects that stream's drift too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gizquant_jax._core import blas
from gizquant_jax._core.matrix_view import View
from gizquant_jax._encoding.hessian import OuterProducts
from gizquant_jax._transforms import shrinkage
from gizquant_jax._transforms.taps import Block, run_tapped
from gizquant_jax._trees import sum_over

# The ridge keeps a move from fitting the sample's noise. For each input it is a share of that
# input's entry on the hessian's diagonal, and a share of the diagonal's mean.
_DIAGONAL_RIDGE = 0.5
_MEAN_RIDGE = 0.05


class Shortfall(NamedTuple):
    """Moments of the float model's outputs of a matrix, minus the quantized model's."""

    cross_moment: Array
    """The outer product of the quantized model's inputs with it: `[inputs, outputs]`."""
    energy: Array
    """Its squared norm."""


class Statistics(NamedTuple):
    """Weighted means over tokens, for some matrices that share their inputs."""

    hessian: Array
    """The hessian of the quantized model's inputs: `[inputs, inputs]`."""
    shortfalls: dict[str, Shortfall]
    tokens: Array


@jax.jit(static_argnums=0)
def _sums(
    names: tuple[str, ...],
    exact: Block,
    rounded: Block,
    exact_x: Any,
    drifted_x: Any,
    token_weights: Array | None,
) -> tuple[OuterProducts, dict[str, Shortfall]]:
    _, exact_taps = run_tapped(exact, exact_x)
    _, drifted_taps = run_tapped(rounded, drifted_x)
    factors = 1 if token_weights is None else jnp.sqrt(token_weights)[:, None]
    inputs = drifted_taps[names[0]].inputs * factors
    shortfalls = {}
    for name in names:
        tap = drifted_taps[name]
        shortfall = exact_taps[name].total.astype(jnp.float32) - tap.total.astype(jnp.float32)
        # Matrices whose results are added together share one shortfall, so each corrects a part.
        shortfall /= sum(drifted_taps[other].total is tap.total for other in names)
        rows = tap.product.result_rows(shortfall) * factors
        shortfalls[name] = Shortfall(OuterProducts.of(inputs, rows).total, jnp.square(rows).sum())
    return OuterProducts.of(inputs), shortfalls


def gather_statistics(
    names: tuple[str, ...],
    exact: Block,
    rounded: Block,
    exact_batches: Sequence[Any],
    drifted_batches: Sequence[Any],
    token_weights: Sequence[Array | None],
) -> Statistics:
    """The statistics of some tapped matrices, which `rounded` still has in float."""
    batches = zip(exact_batches, drifted_batches, token_weights, strict=True)
    of_inputs, shortfalls = sum_over(_sums(names, exact, rounded, *batch) for batch in batches)
    means = jax.tree.map(lambda total: total / of_inputs.tokens, shortfalls)
    return Statistics(of_inputs.mean(), means, of_inputs.tokens)


@blas.single_threaded
@jax.jit(static_argnums=1)
def corrected_weight(
    weight: Array, view: View, hessian: Array, shortfall: Shortfall, tokens: Array
) -> Array:
    """The weight in float32, moved by the regression of its shortfall on its inputs.

    The ridge grows if `tokens` are few. A move that would not help on unseen tokens is not made.
    """
    diagonal, samples = jnp.diagonal(hessian), shrinkage.independent_tokens(tokens)
    usual_ridge = _DIAGONAL_RIDGE * diagonal + _MEAN_RIDGE * diagonal.mean() + 1e-30

    def trial_at(strength: Array) -> shrinkage.Trial:
        ridge = strength * usual_ridge
        cholesky = jnp.linalg.cholesky(hessian + jnp.diag(ridge))
        move = jax.scipy.linalg.cho_solve((cholesky, True), shortfall.cross_moment)
        explained = (move * (shortfall.cross_moment + ridge[:, None] * move)).sum()
        # Generalized cross-validation turns the residual on the sample into that on unseen tokens.
        unfitted_share = jnp.maximum(1 - shrinkage.degrees_of_freedom(cholesky, ridge) / samples, 0)
        residual = jnp.maximum(1 - explained / shortfall.energy, 0)
        return shrinkage.Trial(residual / jnp.square(unfitted_share), move)

    loss, move = shrinkage.best_trial(trial_at, jnp.zeros_like(shortfall.cross_moment))
    return weight.astype(jnp.float32) + view.from_matrix(jnp.where(loss < 1, move, 0).T)
