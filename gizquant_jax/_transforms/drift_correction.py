"""Moving a weight, before it is rounded, so that it makes up for the error of all before it.

The float model and the quantized model run side by side, and their activations drift apart. Each
weight is moved by a ridge regression, toward giving the float model's outputs from the quantized
model's inputs. A weight that adds to the residual stream mends that stream's drift too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gizquant_jax._core import blas
from gizquant_jax._core.matrix_view import View
from gizquant_jax._encoding.hessian import OuterProducts
from gizquant_jax._transforms.taps import Block, run_tapped
from gizquant_jax._trees import sum_over

# The ridge keeps a move from fitting the sample's noise. For each input it is a share of that
# input's entry on the hessian's diagonal, and a share of the diagonal's mean.
_DIAGONAL_RIDGE = 0.5
_MEAN_RIDGE = 0.05


class Statistics(NamedTuple):
    """Weighted means over tokens, for some matrices that share their inputs."""

    hessian: Array
    """Of the quantized model's inputs: `[inputs, inputs]`."""
    cross_moments: dict[str, Array]
    """For each matrix, of those inputs with what its outputs lack: `[inputs, outputs]`."""


@jax.jit(static_argnums=0)
def _sums(
    names: tuple[str, ...],
    exact: Block,
    rounded: Block,
    exact_x: Any,
    drifted_x: Any,
    token_weights: Array | None,
) -> tuple[OuterProducts, dict[str, OuterProducts]]:
    _, exact_taps = run_tapped(exact, exact_x)
    _, drifted_taps = run_tapped(rounded, drifted_x)
    factors = 1 if token_weights is None else jnp.sqrt(token_weights)[:, None]
    inputs = drifted_taps[names[0]].inputs * factors
    cross_sums = {}
    for name in names:
        tap = drifted_taps[name]
        shortfall = exact_taps[name].total.astype(jnp.float32) - tap.total.astype(jnp.float32)
        # Matrices that add to the same sum must not each mend all of it.
        shortfall /= sum(drifted_taps[other].total is tap.total for other in names)
        cross_sums[name] = OuterProducts.of(inputs, tap.product.result_rows(shortfall) * factors)
    return OuterProducts.of(inputs), cross_sums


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
    hessian_sum, cross_sums = sum_over(_sums(names, exact, rounded, *batch) for batch in batches)
    return Statistics(hessian_sum.mean(), {name: cross_sums[name].mean() for name in names})


@blas.single_threaded
@jax.jit(static_argnums=1)
def corrected_weight(weight: Array, view: View, hessian: Array, cross_moment: Array) -> Array:
    """The weight in float32, moved by the regression of what its outputs lack on its inputs."""
    diagonal = jnp.diagonal(hessian)
    ridge = _DIAGONAL_RIDGE * diagonal + _MEAN_RIDGE * diagonal.mean() + 1e-30
    move = jax.scipy.linalg.solve(hessian + jnp.diag(ridge), cross_moment, assume_a="pos")
    return weight.astype(jnp.float32) + view.from_matrix(move.T)
