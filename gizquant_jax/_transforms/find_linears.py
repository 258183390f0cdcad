"""Finding the weights that a model multiplies by, and naming those that cannot be followed."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from gizquant_jax._core import jax_compat
from gizquant_jax._encoding.hessian import with_prior
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.registry import FormatLike
from gizquant_jax._ops import api as ops
from gizquant_jax._tracing.interpreter import Values, is_lazy, operation_name
from gizquant_jax._tracing.lazy_weight import LazyWeight, NeedsDense
from gizquant_jax._tracing.product import Product
from gizquant_jax._transforms.watcher import Watcher, split_off_static
from gizquant_jax.errors import DenseWarning

_LARGE = 128 * 128
"""The elements from which a matrix that stays dense is worth a warning."""

_PRODUCTS = (
    lax.dot_general_p,
    lax.conv_general_dilated_p,
    jax_compat.RAGGED_DOT,
    jax_compat.FFI_CALL,
    jax_compat.PURE_CALLBACK,
)
"""Primitives that multiply by their operands, or may do so unseen."""


@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """How a weight is multiplied. `find_linears` and `calibrate` make these for `quantize`.

    Args:
        input_axes: The axes of the weight that its products sum over.
        stack_dims: How many leading axes count separate weights, such as layers or experts.
        hessian: The mean of `x x.T` over the weight's inputs, `[*stack, inputs, inputs]`. It turns
            on error feedback.
        output_hessian: The mean of `g g.T` over the gradients of the weight's outputs,
            `[*stack, outputs, outputs]`. With `hessian`, it turns on feedback across outputs too.
        tokens: For experts, how many tokens each hessian is the mean of, `[*stack]`. One of few
            tokens is then trusted less.

    Example:
        >>> linears = {"kernel": gq.Linear(input_axes=(0,))}
        >>> gq.quantize({"kernel": jnp.ones((128, 16))}, "q4", linears)["kernel"].input_axes
        (0,)
    """

    input_axes: tuple[int, ...]
    stack_dims: int = 0
    hessian: Array | None = dataclasses.field(default=None, repr=False)
    output_hessian: Array | None = dataclasses.field(default=None, repr=False, kw_only=True)
    tokens: Array | None = dataclasses.field(default=None, repr=False, kw_only=True)

    @classmethod
    def inputs_last(cls, w: Array) -> "Linear":
        """For a weight of `[..., outputs, inputs]`, which also suits embeddings."""
        return cls(input_axes=(-1,), stack_dims=w.ndim - 2)

    @property
    def statistics(self) -> dict[str, Array | None]:
        """Those arguments of `gq.encode`."""
        hessian = self.hessian
        if hessian is not None and self.tokens is not None:
            hessian = with_prior(hessian, self.tokens)
        return {"hessian": hessian, "output_hessian": self.output_hessian}

    def encode(self, w: Array, format: FormatLike) -> Quantized:
        """`gq.encode`, with the fields as its arguments of the same names."""
        return ops.encode(w, format, self.input_axes, stack_dims=self.stack_dims, **self.statistics)


def _linear_for(product: Product) -> Linear | None:
    """How to pack a weight for one product, or None if no packing would serve."""
    weight, input_axes = product.weight, product.contracted_axes
    if not input_axes or set(input_axes) & weight.indexed_axes:
        return None
    # Stack axes come before the inputs, and must leave one axis for the outputs.
    max_stack_dims = min(input_axes[0], weight.source.ndim - len(input_axes) - 1)
    batch_axes = {factor.axis for factor in product.batch_factors}
    if max_stack_dims < 0 or any(axis >= max_stack_dims for axis in batch_axes):
        return None
    stack_axes = [axis for axis in {*weight.indices, *batch_axes} if axis < max_stack_dims]
    stack_dims = max(stack_axes, default=-1) + 1
    return Linear(input_axes, stack_dims) if product.contracts(stack_dims, input_axes) else None


def _may_multiply(equation: JaxprEqn) -> bool:
    if jax_compat.primitive_of(equation) in _PRODUCTS or jax_compat.is_high_level(equation):
        return True
    bodies = jaxprs_in_params(equation.params)
    return any(_may_multiply(inner) for body in bodies for inner in body.eqns)


def _origins(weight: LazyWeight, equation: JaxprEqn) -> dict[str, str]:
    """The large dense matrices behind an operand, each with the operation where it was lost."""
    if weight.derived_from:
        return dict(weight.derived_from)
    is_matrix = sum(size > 1 for size in weight.shape) > 1
    if weight.packed or weight.rows_selected or not is_matrix or weight.size < _LARGE:
        return {}
    return {weight.name: operation_name(equation)}


class Finder(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.linears: dict[str, Linear] = {}
        self.products: dict[str, list[Product]] = {}
        """The products that each of the `linears` serves."""
        self.unfollowed: dict[str, str] = {}
        """Each large matrix that reaches a product unfollowed, and the operation in its way."""

    def multiply(self, product: Product) -> Array:
        if product.weight.packed:
            return product.packed()
        self.see(product)
        raise NeedsDense  # So that `after_equation` hears of it.

    def see(self, product: Product) -> None:
        name, linear = product.weight.name, _linear_for(product)
        if linear is None or product.weight.derived_from:
            return
        earlier = self.linears.get(name, linear)
        if earlier.input_axes == linear.input_axes:  # Of a tied weight's uses, the first wins.
            self.linears[name] = max(earlier, linear, key=lambda linear: linear.stack_dims)
            self.products.setdefault(name, []).append(product)

    def after_equation(
        self, equation: JaxprEqn, operands: Values, results: Values, by_rule: bool
    ) -> Values:
        weights = list(filter(is_lazy, operands))
        if by_rule or not _may_multiply(equation):
            return [self._traced_back(result, equation, weights, by_rule) for result in results]
        # What meets a plain weight is an activation, even if a table of positions was added to it.
        plain = [weight for weight in weights if not (weight.derived_from or weight.rows_selected)]
        for weight in plain or weights:
            self.unfollowed = _origins(weight, equation) | self.unfollowed
        return results

    def _traced_back(
        self, result: Any, equation: JaxprEqn, weights: Sequence[LazyWeight], by_rule: bool
    ) -> Any:
        """A result that looks like a changed weight, such as `w * c`, marked with its origins."""
        if not isinstance(result, Array) or not jnp.issubdtype(result.dtype, jnp.number):
            return result
        # A weight grows when it is joined or padded, but not by a broadcast against activations.
        operand_shapes = [getattr(var.aval, "shape", None) for var in equation.invars]
        may_grow = not by_rule and result.shape not in operand_shapes
        origins: dict[str, str] = {}
        for weight in weights:
            if result.size == weight.size or (may_grow and result.size > weight.size):
                origins |= _origins(weight, equation)
        derived_from = tuple(origin for origin in origins.items() if origin[0] not in self.linears)
        if not derived_from:
            return result
        return LazyWeight.of(derived_from[0][0], result).replace(derived_from=derived_from)

    def warn_of_unfollowed(self) -> None:
        """One warning for each kind of obstacle, at the line that called the public function."""
        names_by_operation: dict[str, list[str]] = {}
        for name, operation in sorted(self.unfollowed.items()):
            if name not in self.linears:
                names_by_operation.setdefault(operation, []).append(repr(name))
        for operation, names in names_by_operation.items():
            warnings.warn(
                f"{', '.join(names)} will stay dense: the way to a product leads through a "
                f"{operation} that a packed weight cannot take. To pack a weight, multiply by it "
                "with `@` or `einsum`, and apply any other arithmetic to it beforehand",
                DenseWarning,
                stacklevel=3,
            )


def run_finder(apply: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Finder:
    """A finder that has watched the call abstractly."""
    finder = Finder()
    arrays, rebuild = split_off_static((args, kwargs))
    jax.eval_shape(lambda arrays: finder.watch(apply, *rebuild(arrays)), arrays)
    return finder


def find_linears(
    apply: Callable[..., Any], params: Any, /, *args: Any, **kwargs: Any
) -> dict[str, Linear]:
    """Find the dense weights that a model multiplies by, and the axes that it sums over.

    Nothing is computed, so shapes may stand in for arrays. A large matrix that reaches a product
    which `fuse` could not keep packed, such as `w * mask`, is named in a `DenseWarning`. A table
    that is only indexed is not reported.

    Args:
        apply: The model, called as `apply(params, *args, **kwargs)`.
        params: A pytree of weights, or a module.
        *args: Further arguments of `apply`.
        **kwargs: Keyword arguments of `apply`.

    Returns:
        A `Linear` for each such leaf of `params`, by its dotted name.

    Example:
        >>> params = {"dense": {"kernel": jnp.ones((128, 16)), "bias": jnp.ones(16)}}
        >>> def apply(params, x):
        ...     return x @ params["dense"]["kernel"] + params["dense"]["bias"]
        >>> gq.find_linears(apply, params, jnp.ones((2, 128)))
        {'dense.kernel': Linear(input_axes=(0,), stack_dims=0)}
    """
    finder = run_finder(apply, (params, *args), kwargs)
    finder.warn_of_unfollowed()
    return finder.linears
