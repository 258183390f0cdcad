"""A convolution with its axes in the one order that XLA's CPU runs quickly.

XLA brings a convolution into that order itself, except within a branch or a loop. There it takes
twenty times as long in any other.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from gizquant_jax._core import jax_compat


def image_spec(rank: int) -> tuple[int, ...]:
    """NHWC as a spec, which lists the places of the batch, of the features, and of the window."""
    return (0, rank - 1, *range(1, rank - 1))


def _reordered(equation: JaxprEqn, x: Array, kernel: Array, inputs_last: bool = False) -> Array:
    """`x` and the result are NHWC within, and the kernel is HWIO or, with `inputs_last`, HWOI."""
    numbers, rank = equation.params["dimension_numbers"], x.ndim
    outputs_and_inputs = (rank - 2, rank - 1) if inputs_last else (rank - 1, rank - 2)
    of_images, of_kernel = image_spec(rank), (*outputs_and_inputs, *range(rank - 2))
    order = {"dimension_numbers": lax.ConvDimensionNumbers(of_images, of_kernel, of_images)}
    x = jnp.moveaxis(x, numbers.lhs_spec, of_images)
    kernel = jnp.moveaxis(kernel, numbers.rhs_spec, of_kernel)
    [y] = jax_compat.bind(equation.replace(params=equation.params | order), [x, kernel])
    return jnp.moveaxis(y, of_images, numbers.out_spec)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def convolve(equation: JaxprEqn, x: Array, kernel: Array) -> Array:
    """The result of a convolution's equation, which has no `out_sharding`."""
    return _reordered(equation, x, kernel)


@functools.partial(convolve.defjvp, symbolic_zeros=True)
def _convolve_jvp(equation: JaxprEqn, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, kernel), (of_x, of_kernel) = primals, tangents
    terms = []
    if not isinstance(of_x, SymbolicZero):
        # The backward pass exchanges a kernel's inputs and outputs, and so gets the quick order.
        terms.append(_reordered(equation, of_x, kernel, inputs_last=True))
    if not isinstance(of_kernel, SymbolicZero):
        terms.append(_reordered(equation, x, of_kernel))
    return convolve(equation, x, kernel), functools.reduce(lax.add, terms)
