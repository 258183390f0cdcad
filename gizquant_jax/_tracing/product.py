"""What the interpreters know of any product with a lazy weight, whichever primitive makes it."""

import abc
import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from gizquant_jax._backends.dispatch import Implementation
from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._tracing.lazy_weight import AxisFactor, LazyWeight, NeedsDense

_ALGORITHM_PRECISIONS = {
    lax.DotAlgorithmPreset.DEFAULT: None,
    lax.DotAlgorithmPreset.F32_F32_F32: lax.Precision.HIGHEST,
}
"""The algorithms that prescribe no rounding of the operands."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Product(abc.ABC):
    x: Array
    x_operand: Array | LazyWeight
    """`x` as the program holds it: the same object for all products with the same input."""
    weight: LazyWeight

    @property
    @abc.abstractmethod
    def contracted_factors(self) -> list[AxisFactor]:
        """The factors of the weight that are summed over."""

    @property
    def batch_factors(self) -> list[AxisFactor]:
        """The factors of the weight that count separate matrices, each with inputs of its own."""
        return []

    @property
    @abc.abstractmethod
    def input_key(self) -> Hashable:
        """Equal for products that take the same `x` in the same way."""

    @abc.abstractmethod
    def rows(self, stack_dims: int, axes: Sequence[int]) -> Array:
        """`x` as `[*stack, tokens, inputs]`, given that it `contracts` these axes."""

    @abc.abstractmethod
    def packed(
        self, implementation: Implementation = None, activations: Literal["int8"] | None = None
    ) -> Array:
        """The result, from a packed weight. It may raise `NeedsDense`."""

    def dense(self) -> Array:
        """The result from a dense weight, if there is a better way to it than JAX's own."""
        raise NeedsDense

    @property
    def contracted_axes(self) -> tuple[int, ...]:
        """The contracted axes of the weight's source, or none if one is contracted in part."""
        axes = sorted({factor.axis for factor in self.contracted_factors})
        in_full = set(self.factors_of(axes)) == set(self.contracted_factors)
        return tuple(axes) if in_full else ()

    @property
    def is_transposed(self) -> bool:
        """Whether a packed weight is contracted over anything but its input axes."""
        q = self.weight.source
        return not self.contracts(len(q.stack), q.input_axes)

    def contracts(self, stack_dims: int, axes: Sequence[int]) -> bool:
        """Whether each matrix of the stack is contracted over just these axes of the source."""
        stack = set(self.factors_of(range(stack_dims)))
        within_matrix = set(self.contracted_factors) - stack
        return set(self.batch_factors) <= stack and within_matrix == set(self.factors_of(axes))

    def factors_of(self, axes: Iterable[int]) -> list[AxisFactor]:
        """The factors of some axes of the source."""
        factors = sorted(self.weight.factors())
        return [factor for axis in axes for factor in factors if factor.axis == axis]

    def packed_axes(self) -> tuple[Sequence[int], Sequence[int]]:
        """A packed weight's contracted and kept axes: inputs and outputs, or the reverse."""
        q, fill = self.weight.source, self.weight.fill
        stack_dims = len(q.stack)
        output_axes = tuple(stack_dims + axis for axis in q.view.output_axes)
        sides = (output_axes, q.input_axes) if self.is_transposed else (q.input_axes, output_axes)
        if not self.contracts(stack_dims, sides[0]):
            raise NeedsDense(
                f"a product that does not sum over its `input_axes` {q.input_axes} alone"
            )
        if fill is not None and math.prod(fill.mask.shape[stack_dims:]) > 1:
            raise NeedsDense("a product with rows that may be out of range")
        return sides


def precision_of(equation: JaxprEqn) -> lax.PrecisionLike:
    precision = equation.params["precision"]
    if precision is None or (type(precision) is tuple and len(precision) == 2):
        return precision
    if precision not in _ALGORITHM_PRECISIONS:
        raise NeedsDense(f"a product with the algorithm {precision}")
    return _ALGORITHM_PRECISIONS[precision]


def check_types(x_dtype: np.dtype, weight: LazyWeight, result_type: Any) -> None:
    """A packed product sums in float32, and does not round the weight to its dtype first."""
    if result_type.sharding.spec.unreduced:
        raise NeedsDense("a product whose result is unreduced")
    result_dtype = result_type.dtype
    if not weight.packed and result_dtype == jnp.float64:
        return  # Whoever only watches may have float64 weights, and pack them for use in float32.
    is_narrow_float = jnp.issubdtype(x_dtype, jnp.floating) and x_dtype.itemsize <= 4
    x_fits = is_narrow_float or jnp.isdtype(x_dtype, ("integral", "bool"))
    # That rounding is of no account only beside an `x` that is as coarse.
    rounding_shows = weight.is_rounded and x_dtype == jnp.float32
    if weight.packed and weight.dtype.name not in FLOAT_DTYPES:
        raise NeedsDense(f"a product in {weight.dtype}")
    if not x_fits or rounding_shows or result_dtype.name not in FLOAT_DTYPES:
        raise NeedsDense(f"a product of {x_dtype} with it as {weight.dtype}, into {result_dtype}")
