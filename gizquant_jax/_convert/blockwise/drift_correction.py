"""Moving a weight, before it is rounded, so that it makes up for the error of all before it.

The float model and the quantized model run side by side, and their activations drift apart. Each
weight is moved by a ridge regression, toward giving the float model's outputs from the quantized
model's inputs.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._encoding.hessian import OuterProducts
from gizquant_jax._transforms.linears import inputs_seen
from gizquant_jax.models._config import Config, Params, Sublayer

# The ridge keeps a move from fitting the sample's noise. For each input it is a share of that
# input's entry on the hessian's diagonal, and a share of the diagonal's mean.
_DIAGONAL_RIDGE = 0.5
_MEAN_RIDGE = 0.05

_Sums = tuple[OuterProducts, dict[str, OuterProducts]]
"""`Statistics` before they are divided by the number of tokens."""


class ModelState(NamedTuple):
    """The float or the quantized model, at the start of a sublayer."""

    params: Params
    """The block's, in float32."""
    residual_stream: Array
    """`[windows, tokens, width]`."""


class Statistics(NamedTuple):
    """Means over tokens, for some matrices that share their inputs."""

    hessian: Array
    """Of the quantized model's inputs: `[inputs, inputs]`."""
    cross_moments: dict[str, Array]
    """For each matrix, of those inputs with what its outputs lack: `[inputs, outputs]`."""


@jax.jit(static_argnums=(0, 1, 2))
def gather_statistics(
    config: Config,
    sublayer: Sublayer,
    parts: tuple[str, ...],
    exact: ModelState,
    quantized: ModelState,
) -> Statistics:
    """The statistics of `parts`, which are among the sublayer's `reads` or among its `writes`."""

    def inputs_of(params: Params, window: Array) -> Array:
        return inputs_seen(functools.partial(sublayer.run, config), params, window[None])[parts[0]]

    def sums_over(exact_window: Array, drifted_window: Array) -> _Sums:
        exact_inputs = inputs_of(exact.params, exact_window)
        drifted_inputs = inputs_of(quantized.params, drifted_window)
        cross_sums = {}
        for part in parts:
            matrix = exact.params[part] if config.inputs_first else exact.params[part].T
            shortfall = jnp.matmul(exact_inputs - drifted_inputs, matrix, precision="highest")
            if part in sublayer.writes:  # It adds to the residual stream, and can mend that too.
                shortfall += exact_window - drifted_window
            cross_sums[part] = OuterProducts.of(drifted_inputs, shortfall)
        return OuterProducts.of(drifted_inputs), cross_sums

    def add_window(totals: _Sums, windows: tuple[Array, Array]) -> tuple[_Sums, None]:
        return jax.tree.map(jnp.add, totals, sums_over(*windows)), None

    streams = (exact.residual_stream, quantized.residual_stream)
    shapes = jax.eval_shape(sums_over, exact.residual_stream[0], quantized.residual_stream[0])
    totals, _ = lax.scan(add_window, jax.tree.map(jnp.zeros_like, shapes), streams)
    hessian_sum, cross_sums = totals
    return Statistics(hessian_sum.mean(), {part: cross_sums[part].mean() for part in parts})


@jax.jit(static_argnums=0)
def corrected_weight(config: Config, weight: Array, hessian: Array, cross_moment: Array) -> Array:
    """The weight, moved by the ridge regression of what its outputs lack on its inputs."""
    diagonal = jnp.diagonal(hessian)
    ridge = _DIAGONAL_RIDGE * diagonal + _MEAN_RIDGE * diagonal.mean() + 1e-30
    move = jax.scipy.linalg.solve(hessian + jnp.diag(ridge), cross_moment, assume_a="pos")
    return weight + (move if config.inputs_first else move.T)


@jax.jit(static_argnums=(0, 1))
def advance(
    config: Config,
    run: Callable[[Config, Params, Array], Array],
    params: Params,
    residual_stream: Array,
) -> Array:
    """The residual stream after a sublayer or a block. One window at a time spares memory."""
    return lax.map(lambda window: run(config, params, window[None])[0], residual_stream)
