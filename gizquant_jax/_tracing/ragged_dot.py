"""A `ragged_dot_general` with lazy experts, as a product of each with its own group of tokens."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._backends.dispatch import Chip, Implementation
from gizquant_jax._core.token_groups import TokenGroups, clipped_sizes
from gizquant_jax._ops import api as ops
from gizquant_jax._tracing.dot_general import DimPairs
from gizquant_jax._tracing.explicit_axes import is_sharded, replicated, reshape
from gizquant_jax._tracing.lazy_weight import AxisFactor, NeedsDense, sizes
from gizquant_jax._tracing.product import Product


@dataclasses.dataclass(frozen=True, kw_only=True)
class RaggedDot(Product):
    """Dims of `x` that are neither paired nor ragged make up *sequences* if they come before the
    ragged dim, each with group sizes of its own. Those that come after it multiply its tokens.
    """

    contracting: DimPairs
    batch: DimPairs
    ragged_dim: int
    expert_dim: int
    group_sizes: Array
    precision: lax.PrecisionLike

    @property
    def contracted_factors(self) -> list[AxisFactor]:
        return self.weight.factors(self.contracting.weight)

    @property
    def batch_factors(self) -> list[AxisFactor]:
        return self.weight.factors([*self.batch.weight, self.expert_dim])

    @property
    def input_key(self) -> Hashable:
        return self.batch.x, self.contracting.x, self.ragged_dim, id(self.group_sizes)

    def contracts(self, stack_dims: int, axes: Sequence[int]) -> bool:
        is_whole_stack = set(self.batch_factors) == set(self.factors_of(range(stack_dims)))
        return is_whole_stack and super().contracts(stack_dims, axes)

    def rows(self, stack_dims: int, axes: Sequence[int]) -> Array:
        """`[sequences, batch, tokens, inputs]`, in which `sizes_by_sequence` tells the experts."""
        contracted, inputs = self.contracted_factors, self.factors_of(axes)
        outer, inner = self._free_dims
        groups_of_dims = outer, self.batch.x, inner
        x = self.x.transpose([*outer, *self.batch.x, *inner, *self.contracting.x])
        leading = [math.prod(self._shape_of(dims)) for dims in groups_of_dims]
        x = reshape(x, [*leading, *sizes(contracted)])
        x = x.transpose(0, 1, 2, *(3 + contracted.index(factor) for factor in inputs))
        return reshape(x, [*leading, math.prod(sizes(inputs))])

    @property
    def sizes_by_sequence(self) -> Array:
        """`[sequences, batch, experts]`."""
        outer, (_, *after_ragged) = self._free_dims
        batch, sequences = self._shape_of(self.batch.x), self._shape_of(outer)
        experts = self.weight.shape[self.expert_dim]
        given = clipped_sizes(replicated(self.group_sizes), self.x.shape[self.ragged_dim])
        group_sizes = jnp.broadcast_to(given, (*batch, *sequences, experts))
        group_sizes = group_sizes.reshape(math.prod(batch), math.prod(sequences), experts)
        return group_sizes.swapaxes(0, 1) * math.prod(self._shape_of(after_ragged))

    def by_expert(self, stacked: Array, stack_dims: int) -> Array:
        """An array that starts with the source's stack axes, as `[batch, experts, ...]`."""
        stack, rest = self.factors_of(range(stack_dims)), stacked.shape[stack_dims:]
        order = [stack.index(factor) for factor in self.batch_factors]
        split = reshape(stacked, [*sizes(stack), *rest])
        ordered = split.transpose(*order, *range(len(stack), split.ndim))
        return reshape(ordered, [*self._stack_shape, *rest])

    def by_source(self, of_experts: Array, stack_dims: int) -> Array:
        """The inverse of `by_expert`."""
        factors, rest = self.batch_factors, of_experts.shape[2:]
        order = [factors.index(factor) for factor in self.factors_of(range(stack_dims))]
        split = reshape(of_experts, [*sizes(factors), *rest])
        ordered = split.transpose(*order, *range(len(factors), split.ndim))
        return reshape(ordered, [*self.weight.source.shape[:stack_dims], *rest])

    def packed(
        self, implementation: Implementation = None, activations: Literal["int8"] | None = None
    ) -> Array:
        contracted_axes, kept_axes = self.packed_axes()
        if self.weight.fill is not None:
            raise NeedsDense("a ragged product with experts that may be out of range")
        stack_dims, transposed = len(self.weight.source.stack), self.is_transposed
        by_expert = functools.partial(self.by_expert, stack_dims=stack_dims)
        experts = jax.tree.map(by_expert, self.weight.source)
        adapter = jax.tree.map(by_expert, self.weight.adapter_matrices(transposed))

        def of_sequence(rows: Array, group_sizes: Array) -> Array:
            y = ops.multiply_ragged(
                rows,
                experts,
                group_sizes,
                transposed=transposed,
                precision=self.precision,
                implementation=implementation,
                activations=activations,
            )
            if adapter is not None:
                y += _over_leading_axis(_low_rank_product, rows, group_sizes, *adapter)
            return y

        rows = self.rows(stack_dims, contracted_axes)
        y = _over_leading_axis(of_sequence, rows, self.sizes_by_sequence)
        return self._as_result(y, self.factors_of(kept_axes))

    def dense(self) -> Array:
        """One expert after another. On a CPU, JAX would multiply each token by all of them."""
        on_cpu = Chip.default().platform == "cpu" and not is_sharded((self.x, self.weight))
        if not (on_cpu and self.contracted_axes and self.x.size and self.x.dtype != jnp.float64):
            raise NeedsDense
        contracted, paired = self.contracting.weight, (*self.batch.weight, self.expert_dim)
        free = [dim for dim in range(len(self.weight.dims)) if dim not in (*paired, *contracted)]
        kept = self.weight.factors(free)
        inputs = sorted(self.contracted_factors)
        # The two sides keep their order, since transposing would read every expert.
        inputs_first = inputs < kept
        sides = (inputs, kept) if inputs_first else (kept, inputs)
        dims = tuple(tuple(factors) for factors in (self.batch_factors, *sides))
        # Only the experts that are used are cast.
        dtype = self.weight.dtype if self.weight.is_rounded else self.weight.source.dtype
        matrices = self.weight.replace(dims=dims, sharding=None, dtype=dtype).dense()
        experts = matrices.reshape(*self._stack_shape, *matrices.shape[1:])

        def dot(tile: Array, matrix: Array) -> Array:
            matrix = (matrix if inputs_first else matrix.T).astype(self.weight.dtype)
            return jnp.dot(tile, matrix, precision=self.precision, preferred_element_type="float32")

        def of_stack(rows: Array, group_sizes: Array, matrices: Array) -> Array:
            groups = TokenGroups.of(group_sizes, rows.shape[0])
            return groups.multiply(dot, rows, matrices, math.prod(sizes(kept)))

        def of_sequence(rows: Array, group_sizes: Array) -> Array:
            return _over_leading_axis(of_stack, rows, group_sizes, experts)

        rows = self.rows(0, self.contracted_axes)
        return self._as_result(_over_leading_axis(of_sequence, rows, self.sizes_by_sequence), kept)

    @property
    def _stack_shape(self) -> tuple[int, int]:
        return math.prod(self._shape_of(self.batch.x)), self.weight.shape[self.expert_dim]

    @property
    def _free_dims(self) -> tuple[list[int], list[int]]:
        """The unpaired dims of `x` before the ragged one, and the others."""
        paired = (*self.contracting.x, *self.batch.x)
        free = [dim for dim in range(self.x.ndim) if dim not in paired]
        return free[: free.index(self.ragged_dim)], free[free.index(self.ragged_dim) :]

    def _shape_of(self, dims: Sequence[int]) -> list[int]:
        return [self.x.shape[dim] for dim in dims]

    def _as_result(self, y: Array, kept: list[AxisFactor]) -> Array:
        """`[sequences, batch, tokens, kept]` in the result's order: batch, left and right dims."""
        paired = (*self.contracting.weight, *self.batch.weight, self.expert_dim)
        free_dims = [dim for dim in range(len(self.weight.dims)) if dim not in paired]
        y = reshape(y, [*y.shape[:3], *sizes(kept)])
        y = y.transpose(1, 0, 2, *(3 + kept.index(part) for part in self.weight.factors(free_dims)))
        outer, inner = self._free_dims
        free_shape = [self.weight.shape[dim] for dim in free_dims]
        return reshape(y, [*self._shape_of([*self.batch.x, *outer, *inner]), *free_shape])


def _low_rank_product(rows: Array, group_sizes: Array, first: Array, second: Array) -> Array:
    narrow = lax.ragged_dot(rows.astype(first.dtype), first, group_sizes)
    return lax.ragged_dot(narrow, second, group_sizes, preferred_element_type=jnp.float32)


def _over_leading_axis(function: Callable[..., Any], *arrays: Array) -> Array:
    """That axis is nearly always of size 1, and then needs no loop."""
    if len(arrays[0]) == 1:
        return function(*(array[0] for array in arrays))[None]
    return lax.map(lambda slices: function(*slices), jax.tree.map(replicated, arrays))
