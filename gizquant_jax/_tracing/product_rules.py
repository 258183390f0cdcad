"""Rules for the primitives that multiply by a weight."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from gizquant_jax._core import jax_compat
from gizquant_jax._tracing import explicit_axes
from gizquant_jax._tracing.convolution import GEOMETRY, Convolution
from gizquant_jax._tracing.dot_general import DimPairs, DotGeneral
from gizquant_jax._tracing.interpreter import Interpreter, Rule, Rules, is_lazy
from gizquant_jax._tracing.lazy_weight import LazyWeight, NeedsDense
from gizquant_jax._tracing.product import Product, check_types, precision_of
from gizquant_jax._tracing.ragged_dot import RaggedDot

_OTHER_WEIGHT = "a product with another weight"


def _claim_to_be_weight(operand: Any) -> tuple[bool, ...]:
    """Of a product's two operands, the one with the greater claim is taken for the weight."""
    if not is_lazy(operand):
        return ()
    return (not operand.rows_selected, not operand.derived_from, operand.packed)


def _activations(
    interpreter: Interpreter, equation: JaxprEqn, x_operand: Any, weight: LazyWeight
) -> Array:
    """`x` as floats, for a product whose types a packed weight could serve."""
    result_type: Any = equation.outvars[0].aval
    check_types(x_operand.dtype, weight, result_type)
    x = jnp.asarray(interpreter.as_array(x_operand, _OTHER_WEIGHT))
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(result_type.dtype)


def _result(interpreter: Interpreter, equation: JaxprEqn, product: Product) -> Array:
    result_type: Any = equation.outvars[0].aval
    y = interpreter.multiply(product).astype(result_type.dtype)
    return explicit_axes.with_sharding(y, result_type.sharding)


def dot_product(interpreter: Interpreter, equation: JaxprEqn, left: Any, right: Any) -> DotGeneral:
    """The product that a `dot_general` with a lazy operand makes. It may raise `NeedsDense`."""
    contracting, batch = equation.params["dimension_numbers"]
    weight_first = _claim_to_be_weight(left) > _claim_to_be_weight(right)
    if weight_first:
        weight, x_operand = left, right
        contracting, batch = contracting[::-1], batch[::-1]
    else:
        weight, x_operand = right, left
    return DotGeneral(
        precision=precision_of(equation),
        x=_activations(interpreter, equation, x_operand, weight),
        x_operand=x_operand,
        weight=weight,
        contracting=DimPairs(*map(tuple, contracting)),
        batch=DimPairs(*map(tuple, batch)),
        weight_first=weight_first,
    )


def _dot_general(interpreter: Interpreter, equation: JaxprEqn, left: Any, right: Any) -> Array:
    return _result(interpreter, equation, dot_product(interpreter, equation, left, right))


def _ragged_dot(
    interpreter: Interpreter, equation: JaxprEqn, x_operand: Any, weight: Any, group_sizes: Array
) -> Array:
    numbers = equation.params["ragged_dot_dimension_numbers"]
    if not is_lazy(weight) or not numbers.rhs_group_dimensions:
        raise NeedsDense("a ragged product in which it is no stack of experts")
    contracting, batch = numbers.dot_dimension_numbers
    product = RaggedDot(
        precision=precision_of(equation),
        x=_activations(interpreter, equation, x_operand, weight),
        x_operand=x_operand,
        weight=weight,
        contracting=DimPairs(*map(tuple, contracting)),
        batch=DimPairs(*map(tuple, batch)),
        ragged_dim=numbers.lhs_ragged_dimensions[0],
        expert_dim=numbers.rhs_group_dimensions[0],
        group_sizes=group_sizes,
    )
    return _result(interpreter, equation, product)


def _convolution(
    interpreter: Interpreter, equation: JaxprEqn, x_operand: Any, weight: Any
) -> Array:
    if not is_lazy(weight):
        raise NeedsDense("a convolution in which it is not the kernel")
    x = jnp.asarray(interpreter.as_array(x_operand, _OTHER_WEIGHT))
    product = Convolution(x=x, x_operand=x_operand, weight=weight, equation=equation)
    return _result(interpreter, equation, product)


# An `out_sharding` shows in the result's type, which the rules follow.
_OF_ANY_PRODUCT = "precision preferred_element_type out_sharding"

RULES: Rules = {
    lax.dot_general_p: Rule(_dot_general, f"dimension_numbers {_OF_ANY_PRODUCT}"),
    jax_compat.RAGGED_DOT: Rule(_ragged_dot, f"ragged_dot_dimension_numbers {_OF_ANY_PRODUCT}"),
    lax.conv_general_dilated_p: Rule(
        _convolution,
        f"dimension_numbers feature_group_count batch_group_count {' '.join(GEOMETRY)} "
        + _OF_ANY_PRODUCT,
    ),
}
