"""Moving a weight before it is rounded, to make up for the rounding errors of earlier layers.

The float model and the quantized model run side by side, and their activations drift apart. Each
weight is moved by a ridge regression, toward giving the float model's outputs from the quantized
model's inputs. A weight that adds to the residual stream corrects that stream's drift too.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gizquant_jax import _trees
from gizquant_jax._core import blas
from gizquant_jax._core.matrix_view import View
from gizquant_jax._encoding import ldl
from gizquant_jax._encoding.hessian import OuterProducts
from gizquant_jax._transforms import shrinkage
from gizquant_jax._transforms.batches import joined
from gizquant_jax._transforms.taps import Block, Passage
from gizquant_jax._trees import sum_over

# The ridge keeps a move from fitting the sample's noise. For each input it is a share of that
# input's entry on the hessian's diagonal, and a share of the diagonal's mean.
_DIAGONAL_RIDGE = 0.5
_MEAN_RIDGE = 0.05
_AMPLE_TOKENS_AN_INPUT = 8
"""With fewer tokens than this for each input, the ridge grows in proportion."""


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


class _Rows(NamedTuple):
    """A row for each token, times the root of its weight. One of the last two fields is empty."""

    inputs: Array
    """The quantized model's."""
    shortfalls: dict[str, Array]
    input_shortfalls: Array | None
    """Those of the inputs, if all others follow from them and they are fewer to multiply."""


@jax.jit(static_argnums=0)
def _rows(
    names: tuple[str, ...],
    exact: Block,
    rounded: Block,
    exact_passage: Passage,
    drifted_passage: Passage,
    token_weights: Array | None,
) -> _Rows:
    _, exact_taps = exact_passage.run(exact)
    _, drifted_taps = drifted_passage.run(rounded)
    taps = {name: drifted_taps[name] for name in names}
    factors = 1 if token_weights is None else jnp.sqrt(token_weights)[:, None]
    inputs = taps[names[0]].inputs.astype(jnp.float32)
    is_widening = sum(tap.result.size for tap in taps.values()) > inputs.size
    if is_widening and not any(tap.joins_stream for tap in taps.values()):
        return _Rows(inputs * factors, {}, (exact_taps[names[0]].inputs - inputs) * factors)
    shortfalls = {}
    for name, tap in taps.items():
        shortfall = exact_taps[name].total.astype(jnp.float32) - tap.total.astype(jnp.float32)
        # Matrices whose results are added together share one shortfall, so each corrects a part.
        shortfall /= sum(other.total is tap.total for other in taps.values())
        shortfalls[name] = tap.product.result_rows(shortfall) * factors
    return _Rows(inputs * factors, shortfalls, None)


@jax.jit
def _sums(rows: _Rows) -> tuple[OuterProducts, dict[str, Shortfall], tuple[Array, Array] | None]:
    inputs, of_inputs = rows.inputs, None
    shortfalls = {
        name: Shortfall(OuterProducts.of(inputs, each).total, jnp.square(each).sum())
        for name, each in rows.shortfalls.items()
    }
    if (each := rows.input_shortfalls) is not None:
        of_inputs = OuterProducts.of(inputs, each).total, OuterProducts.of(each).total
    return OuterProducts.of(inputs), shortfalls, of_inputs


@jax.jit(static_argnums=1)
def _through(weight: Array, view: View, cross_moment: Array, second_moment: Array) -> Shortfall:
    """A matrix's shortfall, from the moments of that of its inputs."""
    matrix = view.to_matrix(weight).astype(jnp.float32)
    energy = (ldl.dot(matrix, second_moment) * matrix).sum()
    return Shortfall(ldl.dot(cross_moment, matrix.T), energy)


def gather_statistics(
    views: Mapping[str, View],
    exact: Block,
    rounded: Block,
    exact_passages: Sequence[Passage],
    drifted_passages: Sequence[Passage],
    token_weights: Sequence[Array | None],
) -> Statistics:
    """The statistics of some tapped matrices, which `rounded` still has in float."""
    batches = zip(exact_passages, drifted_passages, token_weights, strict=True)
    rows = joined(_rows(tuple(views), exact, rounded, *batch) for batch in batches)
    hessian, shortfalls, of_inputs = sum_over(map(_sums, rows))
    if of_inputs is not None:
        weights, _ = _trees.flatten(exact.params)
        shortfalls = {name: _through(weights[name], views[name], *of_inputs) for name in views}
    means = jax.tree.map(lambda total: total / hessian.tokens, shortfalls)
    return Statistics(hessian.mean(), means, hessian.tokens)


@blas.single_threaded
@jax.jit(static_argnums=1)
def corrected_weight(
    weight: Array, view: View, hessian: Array, shortfall: Shortfall, tokens: Array
) -> Array:
    """The weight in float32, moved by the regression of its shortfall on its inputs.

    The ridge grows if `tokens` are few. A move that would not help on unseen tokens is not made.
    """
    diagonal, samples = jnp.diagonal(hessian), shrinkage.independent_tokens(tokens)
    strength = jnp.maximum(_AMPLE_TOKENS_AN_INPUT * len(hessian) / samples, 1)
    ridge = strength * (_DIAGONAL_RIDGE * diagonal + _MEAN_RIDGE * diagonal.mean()) + 1e-30
    cholesky = ldl.cholesky(hessian + jnp.diag(ridge))
    move = jax.scipy.linalg.cho_solve((cholesky, True), shortfall.cross_moment)
    explained = (move * (shortfall.cross_moment + ridge[:, None] * move)).sum()
    residual = jnp.maximum(1 - explained / shortfall.energy, 0)
    # Generalized cross-validation turns the residual on the sample into that on unseen tokens.
    unfitted_share = jnp.maximum(1 - shrinkage.degrees_of_freedom(cholesky, ridge) / samples, 0)
    helps = residual < jnp.square(unfitted_share)
    return weight.astype(jnp.float32) + view.from_matrix(jnp.where(helps, move, 0).T)
