"""A `dot_general` with a lazy weight, as a product of stacked matrices."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from gizquant_jax._backends.dispatch import Implementation
from gizquant_jax._ops import api as ops
from gizquant_jax._tracing.explicit_axes import partitioned_by_compiler, reshape
from gizquant_jax._tracing.lazy_weight import AxisFactor, NeedsDense, sizes
from gizquant_jax._tracing.product import Product

_TOKENS = AxisFactor(-1, 1, 1)
"""Among a weight's factors, the label of the axis into which all free dims of `x` are merged."""


class DimPairs(NamedTuple):
    """Dims of `x`, and the dims of the weight that they are paired with."""

    x: tuple[int, ...]
    weight: tuple[int, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DotGeneral(Product):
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
    def input_key(self) -> Hashable:
        return self.batch.x, self.contracting.x

    def rows(self, stack_dims: int, axes: Sequence[int]) -> Array:
        stack = self.factors_of(range(stack_dims))
        inputs = self.factors_of(axes)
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
        rows = self.packed_rows()
        y = ops.multiply(
            rows,
            self.weight.source,
            transposed=self.is_transposed,
            precision=self.precision,
            implementation=implementation,
            activations=activations,
        )
        return self.packed_result(rows, y)

    @property
    def rows_key(self) -> Hashable:
        """For one `x` and weights without a stack, it is equal if their `packed_rows` are."""
        contracted = self.contracted_factors
        inputs = self.factors_of(self.packed_axes()[0])
        return self.input_key, *((contracted.index(factor), factor.size) for factor in inputs)

    def packed_rows(self) -> Array:
        """`x` as the packed weight's product takes it."""
        return self.rows(len(self.weight.source.stack), self.packed_axes()[0])

    def packed_result(self, rows: Array, y: Array) -> Array:
        """The result, given `packed_rows` and their product with the weight's source."""
        stack_dims, fill = len(self.weight.source.stack), self.weight.fill
        _, kept_axes = self.packed_axes()
        if adapter := self.weight.adapter_matrices(self.is_transposed):
            y += _low_rank_product(rows, *adapter)
        if fill is not None:
            # A matrix that was read out of range is a constant.
            per_matrix = (*fill.mask.shape[:stack_dims], 1, 1)
            mask = fill.mask.reshape(per_matrix)
            constants = jnp.where(mask, fill.values.reshape(per_matrix), 0)
            filled = (rows.astype(jnp.float32) * constants).sum(-1, keepdims=True)
            y = jnp.where(mask, filled, y)
        return self._as_result(y, self.factors_of(range(stack_dims)), self.factors_of(kept_axes))

    def narrow_dense(self) -> Array:
        """The result for float32 activations and a dense 16-bit `[outputs, inputs]` matrix."""
        weight = self.weight
        is_narrow = weight.source.dtype in (jnp.bfloat16, jnp.float16) and not weight.is_rounded
        is_matrix = weight.source.ndim == 2 and weight.fill is None and self.contracts(0, (1,))
        if not (is_narrow and is_matrix and self.x.dtype == jnp.float32):
            raise NeedsDense
        y = ops.multiply_dense(self.rows(0, (1,)), weight.source)
        return self._as_result(y, [], self.factors_of((0,)))

    @property
    def _token_dims(self) -> list[int]:
        paired = (*self.contracting.x, *self.batch.x)
        return [dim for dim in range(self.x.ndim) if dim not in paired]

    @property
    def _token_shape(self) -> list[int]:
        return [self.x.shape[dim] for dim in self._token_dims]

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


def _low_rank_product(rows: Array, first: Array, second: Array) -> Array:
    def product(rows: Array, first: Array, second: Array) -> Array:
        narrow = jnp.matmul(rows, first.astype(rows.dtype))
        return jnp.matmul(narrow, second.astype(rows.dtype), preferred_element_type=jnp.float32)

    spec = jax.typeof(rows).sharding.spec
    return partitioned_by_compiler(product, P(*spec[: rows.ndim - 1]), rows, first, second)
