"""A convolution with a lazy kernel. It is a product with the patches of its input."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import jax
from jax import Array, P, lax
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from gizquant_jax._backends.dispatch import Chip, Implementation
from gizquant_jax._core import jax_compat
from gizquant_jax._tracing import features_last
from gizquant_jax._tracing.explicit_axes import partitioned_by_compiler
from gizquant_jax._tracing.lazy_weight import AxisFactor, LazyWeight, sizes
from gizquant_jax._tracing.product import Product

GEOMETRY = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
"""The parameters that decide which inputs make up a patch."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convolution(Product):
    equation: JaxprEqn

    @property
    def contracted_factors(self) -> list[AxisFactor]:
        """The input features, and then the window."""
        return self.weight.factors(self.equation.params["dimension_numbers"].rhs_spec[1:])

    @property
    def input_key(self) -> Hashable:
        params = self.equation.params
        return params["dimension_numbers"].lhs_spec, *(params[name] for name in GEOMETRY)

    @property
    def is_transposed(self) -> bool:
        return False  # The kernel is decoded, so it does not matter which way it was packed.

    def contracts(self, stack_dims: int, axes: Sequence[int]) -> bool:
        return not self.factors_of(range(stack_dims)) and super().contracts(stack_dims, axes)

    def rows(self, stack_dims: int, axes: Sequence[int]) -> Array:
        """Each group of features counts as tokens of its own, so all groups share a hessian."""
        params, contracted = self.equation.params, self.contracted_factors
        numbers, inputs = params["dimension_numbers"], self.factors_of(axes)
        window = [self.weight.shape[dim] for dim in numbers.rhs_spec[2:]]
        # With features last, each group's patch lies together: its features, then the window.
        with_features_last = numbers._replace(out_spec=features_last.image_spec(self.x.ndim))

        def patches_of(x: Array) -> Array:
            patches = lax.conv_general_dilated_patches(
                x,
                window,
                dimension_numbers=with_features_last,
                precision=lax.Precision.HIGHEST,
                **{name: params[name] for name in GEOMETRY},
            ).reshape(-1, *sizes(contracted))
            ordered = patches.transpose(0, *(1 + contracted.index(factor) for factor in inputs))
            return ordered.reshape(*[1] * stack_dims, -1, math.prod(sizes(inputs)))

        return partitioned_by_compiler(patches_of, P(), self.x)

    def packed(
        self, implementation: Implementation = None, activations: Literal["int8"] | None = None
    ) -> Array:
        """The kernel is decoded when its input is ready, and again for the backward pass."""

        @jax.checkpoint
        def convolve(x: Array, weight: LazyWeight) -> Array:
            # The native library does not decode.
            kernel = weight.dense(None if implementation == "native" else implementation)
            if Chip.default().platform == "cpu" and self.equation.params["out_sharding"] is None:
                return features_last.convolve(self.equation, x, kernel)
            return jax_compat.bind(self.equation, [x, kernel])[0]

        # XLA would set aside memory for all kernels at once, since none depends on an input. It
        # cannot move work out of a branch whose condition it does not know.
        always = lax.optimization_barrier(True)
        result_type: Any = self.equation.outvars[0].aval
        return lax.cond(
            always, convolve, lambda *_: ad.zeros_like_aval(result_type), self.x, self.weight
        )
