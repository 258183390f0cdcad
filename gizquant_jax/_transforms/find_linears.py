"""Finding the weights that a model multiplies by, and naming those that cannot be followed."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from gizquant_jax._core import jax_compat
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.tensor_kinds import Kind, kinds_of, words_of, would_grow
from gizquant_jax._encoding import output_feedback
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.registry import FormatLike, parse_format
from gizquant_jax._ops import api as ops
from gizquant_jax._tracing.interpreter import Values, is_lazy, operation_name
from gizquant_jax._tracing.lazy_weight import LazyWeight, NeedsDense
from gizquant_jax._tracing.product import Product
from gizquant_jax._tracing.routers import routing_weights
from gizquant_jax._transforms import shrinkage
from gizquant_jax._transforms.block_shrinkage import shrunk_blocks
from gizquant_jax._transforms.watcher import Watcher, split_off_static
from gizquant_jax.errors import DenseWarning, GizquantError

_LARGE = 128 * 128
"""The elements from which a matrix that stays dense is worth a warning."""
_FEW_OUTPUTS = 4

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
        hessian: The mean of `x x.T` over the weight's inputs, `[*stack, inputs, inputs]`, or its
            diagonal blocks, `[*stack, blocks, size, size]`. It turns on error feedback.
        output_hessian: The mean of `g g.T` over the gradients of the weight's outputs,
            `[*stack, outputs, outputs]`. With `hessian`, it turns on feedback across outputs too.
        tokens: How many distinct tokens each hessian is the mean of, `[*stack]`. Hessians of few
            tokens are then damped more, or ignored. Without it, they are trusted in full.
        is_router: Whether the weight chooses among experts. A small error there sends a token to
            another expert, so it stays dense unless a dict or a rule gives it a format.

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
    is_router: bool = dataclasses.field(default=False, repr=False, kw_only=True)

    @classmethod
    def inputs_last(cls, w: Array) -> "Linear":
        """For a weight of `[..., outputs, inputs]`, which also suits embeddings."""
        return cls(input_axes=(-1,), stack_dims=w.ndim - 2)

    @property
    def statistics(self) -> dict[str, Array | None]:
        """The hessians as arguments of `gq.encode`, damped as far as their `tokens` call for."""
        hessian, output_hessian = self.hessian, self.output_hessian
        # Hessians that a training step closes over are damped once, not at every step.
        with jax.ensure_compile_time_eval():
            if self.tokens is not None and hessian is not None:
                has_blocks = jnp.ndim(hessian) == self.stack_dims + 3
                shrunk = shrunk_blocks if has_blocks else shrinkage.shrunk
                hessian = shrunk(hessian, self.tokens)
            if self.tokens is not None and output_hessian is not None:
                damping = output_feedback.RELATIVE_DAMPING
                output_hessian = shrinkage.shrunk(output_hessian, self.tokens, damping)
            if self.tokens is not None and _says_nothing(output_hessian):
                output_hessian = None
                hessian = None if _says_nothing(hessian) else hessian
        return {"hessian": hessian, "output_hessian": output_hessian}

    def encode(self, w: Array, format: FormatLike) -> Quantized:
        """`gq.encode`, with the fields as its arguments of the same names."""
        return ops.encode(w, format, self.input_axes, stack_dims=self.stack_dims, **self.statistics)


def _says_nothing(hessian: Array | None) -> bool:
    """Whether a hessian is missing or is known to be zero. Plain rounding is then quicker."""
    return hessian is None or not (jax_compat.is_traced(hessian) or hessian.any())


def _view(w: Any, linear: Linear) -> View:
    return View.of(w.shape, linear.input_axes, linear.stack_dims)


def is_packed_by_default(w: Any, linear: Linear, format: FormatLike) -> bool:
    """Whether a format for all weights applies to this one: it is no router, and would not grow."""
    scheme, view = parse_format(format), _view(w, linear)
    # A matrix of so few outputs is mostly padding, so it has to beat 16 bits whatever its dtype.
    dense_bits = 16 if view.outputs <= _FEW_OUTPUTS else 8 * w.dtype.itemsize
    padded_size = math.prod(scheme.padded(view))
    grows = would_grow(view.outputs * view.inputs, dense_bits, padded_size, scheme.bits)
    return not (linear.is_router or grows)


def _routers_by_name(views: Mapping[str, View]) -> set[str]:
    """The weights that `convert` would take for routers."""
    shapes = {}
    for name, view in views.items():
        # `kinds_of` expects Flax's order of axes where a name says "kernel", and otherwise torch's.
        order = -1 if "kernel" in words_of(name) else 1
        shapes[name] = (view.outputs, view.inputs)[::order]
    return {name for name, kind in kinds_of(shapes).items() if kind is Kind.ROUTER}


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
        self._sources: dict[str, Any] = {}
        self._weights_by_equation: dict[int, set[str]] = {}
        self._unplaced_weights: set[str] = set()
        """The weight that `see` has met in the equation that is being evaluated."""

    def lazy(self, name: str, leaf: Any, in_first_argument: bool) -> LazyWeight:
        if in_first_argument:
            self._sources[name] = leaf
        return super().lazy(name, leaf, in_first_argument)

    def multiply(self, product: Product) -> Array:
        if product.weight.packed:
            return product.packed()
        self.see(product)
        raise NeedsDense  # So that `after_equation` hears of it.

    def see(self, product: Product) -> None:
        name, linear = product.weight.name, _linear_for(product)
        self._unplaced_weights.add(name)
        if linear is None or product.weight.derived_from:
            return
        earlier = self.linears.get(name, linear)
        if earlier.input_axes == linear.input_axes:  # Of a tied weight's uses, the first wins.
            self.linears[name] = max(earlier, linear, key=lambda linear: linear.stack_dims)
            self.products.setdefault(name, []).append(product)

    def after_equation(
        self, equation: JaxprEqn, operands: Values, results: Values, by_rule: bool
    ) -> Values:
        self._weights_by_equation.setdefault(id(equation), set()).update(self._unplaced_weights)
        self._unplaced_weights.clear()
        weights = list(filter(is_lazy, operands))
        if by_rule or not _may_multiply(equation):
            return [self._traced_back(result, equation, weights, by_rule) for result in results]
        # What meets a plain weight is an activation, even if a table of positions was added to it.
        plain = [weight for weight in weights if not (weight.derived_from or weight.rows_selected)]
        for weight in plain or weights:
            self.unfollowed = _origins(weight, equation) | self.unfollowed
        return results

    def after_run(self, jaxpr: Any, assigned: set[str]) -> None:
        for name in assigned:  # It is state, such as a recurrent cell's, and no weight.
            self.linears.pop(name, None)
            self.unfollowed.pop(name, None)
        views = {name: _view(self._sources[name], linear) for name, linear in self.linears.items()}
        # A wide layer whose largest outputs are kept, as in a sparse autoencoder, is no router.
        routers = _routers_by_name(views) | {
            name
            for name in routing_weights(jaxpr, self._weights_by_equation) & views.keys()
            if 2 * views[name].outputs <= views[name].inputs
        }
        for name in routers:
            self.linears[name] = dataclasses.replace(self.linears[name], is_router=True)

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


def _is_ragged(node: Any) -> bool:
    """Whether this is a list of lists of integers that differ in length."""
    if not isinstance(node, list) or not all(isinstance(row, list) for row in node):
        return False
    has_only_integers = all(type(item) is int for row in node for item in row)
    return has_only_integers and len(set(map(len, node))) > 1


def find_linears(
    apply: Callable[..., Any], params: Any, /, *args: Any, **kwargs: Any
) -> dict[str, Linear]:
    """Find the dense weights that a model multiplies by, and the axes that it sums over.

    Nothing is computed, so shapes may stand in for arrays. A large matrix that reaches a product
    which `fuse` could not keep packed, such as `w * mask`, is named in a `DenseWarning`. A table
    that is only indexed is not reported. A router is marked, by its name or by how it is used.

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
    try:
        finder = run_finder(apply, (params, *args), kwargs)
    except (AttributeError, TypeError, ValueError) as error:
        if not any(map(_is_ragged, jax.tree.leaves((args, kwargs), is_leaf=_is_ragged))):
            raise
        raise GizquantError(
            "the lists of tokens differ in length; pass one of them, as `np.array([tokens])`"
        ) from error
    finder.warn_of_unfollowed()
    return finder.linears
