"""A `dot_general` with a lazy weight, as a product of stacked matrices."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._backends.dispatch import Implementation
from gizquant_jax._ops import api as ops
from gizquant_jax._tracing.explicit_axes import reshape
from gizquant_jax._tracing.lazy_weight import AxisFactor, LazyWeight, NeedsDense, sizes

_TOKENS = AxisFactor(-1, 1, 1)
"""Among a weight's factors, the label of the axis into which all free dims of `x` are merged."""


class DimPairs(NamedTuple):
    """Dims of `x`, and the dims of the weight that they are paired with."""

    x: tuple[int, ...]
    weight: tuple[int, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DotGeneral:
    x: Array
    x_operand: Array | LazyWeight
    """`x` as the program holds it: the same object for all products with the same input."""
    weight: LazyWeight
    contracting: DimPairs
    batch: DimPairs
    weight_first: bool
    precision: lax.PrecisionLike

    @property
    def contracted_factors(self) -> list[AxisFactor]:
        return self.weight.factors(self.contracting.weight)

    @property
    def batch_factors(self) -> list[AxisFactor]:
        return self.weight.factors(self.batch.weight)

    @property
    def contracted_axes(self) -> tuple[int, ...]:
        """The contracted axes of the weight's source, or none if one is contracted in part."""
        axes = sorted({factor.axis for factor in self.contracted_factors})
        in_full = set(self._factors_of(axes)) == set(self.contracted_factors)
        return tuple(axes) if in_full else ()

    @property
    def is_transposed(self) -> bool:
        """Whether a packed weight is contracted over anything but its input axes."""
        q = self.weight.source
        return not self.contracts(len(q.stack), q.input_axes)

    def contracts(self, stack_dims: int, axes: Sequence[int]) -> bool:
        """Whether each matrix of the stack is contracted over just these axes of the source."""
        stack = set(self._factors_of(range(stack_dims)))
        within_matrix = set(self.contracted_factors) - stack
        return set(self.batch_factors) <= stack and within_matrix == set(self._factors_of(axes))

    def rows(self, stack_dims: int, axes: Sequence[int]) -> Array:
        """`x` as `[*stack, tokens, inputs]`, given that it `contracts` these axes."""
        stack = self._factors_of(range(stack_dims))
        inputs = self._factors_of(axes)
        batch, contracted = self.batch_factors, self.contracted_factors
        broadcast = [factor for factor in stack if factor not in batch + contracted]
        tokens = math.prod(self._token_shape)

        x = self.x.transpose([*self.batch.x, *self._token_dims, *self.contracting.x])
        x = reshape(x, [*sizes(batch), tokens, *sizes(contracted), *[1] * len(broadcast)])
        labels = [*batch, _TOKENS, *contracted, *broadcast]
        x = x.transpose([labels.index(label) for label in [*stack, _TOKENS, *inputs]])
        x = jnp.broadcast_to(x, (*sizes(stack), tokens, *sizes(inputs)))
        return reshape(
            x, [*self.weight.source.shape[:stack_dims], tokens, math.prod(sizes(inputs))]
        )

    def result_rows(self, result: Array) -> Array:
        """`[tokens, outputs]` of an array like the result, for a weight that is one matrix."""
        free = [factor for factor in self.weight.factors() if factor not in self.contracted_factors]
        tokens, outputs = math.prod(self._token_shape), math.prod(sizes(free))
        rows = result.reshape(outputs, tokens).T if self.weight_first else result
        by_factor = rows.reshape(tokens, *sizes(free))
        source_order = [1 + free.index(factor) for factor in sorted(free)]
        return by_factor.transpose(0, *source_order).reshape(tokens, outputs)

    def packed(
        self, implementation: Implementation = None, activations: Literal["int8"] | None = None
    ) -> Array:
        """The float32 result, from a packed weight that is contracted over inputs or outputs."""
        q, fill = self.weight.source, self.weight.fill
        stack_dims = len(q.stack)
        output_axes = [stack_dims + axis for axis in q.view.output_axes]
        if self.is_transposed:
            contracted_axes, kept_axes = output_axes, q.input_axes
        else:
            contracted_axes, kept_axes = q.input_axes, output_axes
        if not self.contracts(stack_dims, contracted_axes):
            raise NeedsDense(
                f"a product that does not sum over its `input_axes` {q.input_axes} alone"
            )
        if fill is not None and math.prod(fill.mask.shape[stack_dims:]) > 1:
            raise NeedsDense("a product with rows that may be out of range")
        rows = self.rows(stack_dims, contracted_axes)
        y = ops.multiply(
            rows,
            q,
            transposed=self.is_transposed,
            precision=self.precision,
            implementation=implementation,
            activations=activations,
        )
        if fill is not None:
            # A matrix that was read out of range is a constant.
            per_matrix = (*fill.mask.shape[:stack_dims], 1, 1)
            mask = fill.mask.reshape(per_matrix)
            constants = jnp.where(mask, fill.values.reshape(per_matrix), 0)
            filled = (rows.astype(jnp.float32) * constants).sum(-1, keepdims=True)
            y = jnp.where(mask, filled, y)
        return self._as_result(y, self._factors_of(range(stack_dims)), self._factors_of(kept_axes))

    @property
    def _token_dims(self) -> list[int]:
        paired = (*self.contracting.x, *self.batch.x)
        return [dim for dim in range(self.x.ndim) if dim not in paired]

    @property
    def _token_shape(self) -> list[int]:
        return [self.x.shape[dim] for dim in self._token_dims]

    def _factors_of(self, axes: Iterable[int]) -> list[AxisFactor]:
        """The factors of some axes of the source."""
        factors = sorted(self.weight.factors())
        return [factor for axis in axes for factor in factors if factor.axis == axis]

    def _as_result(self, y: Array, stack: list[AxisFactor], kept: list[AxisFactor]) -> Array:
        """`[*stack, tokens, kept]` in the order of `dot_general`: batch, left and right dims."""
        weight, contracted = self.weight, self.contracted_factors
        y = reshape(y, [*sizes(stack), y.shape[-2], *sizes(kept)])
        if contracted_stack := [dim for dim, factor in enumerate(stack) if factor in contracted]:
            y = y.sum(axis=contracted_stack)
        labels = [label for label in [*stack, _TOKENS, *kept] if label not in contracted]

        paired = (*self.contracting.weight, *self.batch.weight)
        free_dims = [dim for dim in range(len(weight.dims)) if dim not in paired]
        free_shape = [weight.shape[dim] for dim in free_dims]
        batch_shape = [weight.shape[dim] for dim in self.batch.weight]
        if self.weight_first:
            order = [*self.batch_factors, *weight.factors(free_dims), _TOKENS]
            shape = [*batch_shape, *free_shape, *self._token_shape]
        else:
            order = [*self.batch_factors, _TOKENS, *weight.factors(free_dims)]
            shape = [*batch_shape, *self._token_shape, *free_shape]
        return reshape(y.transpose([labels.index(label) for label in order]), shape)
