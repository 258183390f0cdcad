"""Rules for `custom_jvp` and `custom_vjp`.

The user's derivative rules expect dense weights. So the original equation is differentiated on
abstract dense operands, and the jaxpr that results is interpreted with the weights lazy.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import JaxprEqn, primitives
from jax.interpreters import ad

from gizquant_jax._core import jax_compat
from gizquant_jax._tracing.interpreter import Interpreter, Rule, Rules, Values, is_lazy

_RESULT = "a result of a function with a custom derivative"
_DERIVATIVE = "a custom derivative with respect to its scales"


def _operand_types(equation: JaxprEqn) -> list[Any]:
    return [var.aval for var in equation.invars]


def _as_function_of(
    equation: JaxprEqn, operands: Values, perturbed: Sequence[int]
) -> Callable[..., list[Array]]:
    """The equation as a function of the operands at the positions `perturbed` alone."""

    def function(*values: Array) -> list[Array]:
        replacements = dict(zip(perturbed, values, strict=True))
        merged = [replacements.get(position, operand) for position, operand in enumerate(operands)]
        return jax_compat.bind(equation, merged)

    return function


def _instantiate_zeros(tree: Any) -> Any:
    def instantiate(leaf: Any) -> Any:
        return ad.zeros_like_aval(leaf.aval) if isinstance(leaf, SymbolicZero) else leaf

    return jax.tree.map(instantiate, tree)


def _is_nonzero(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def _custom_jvp(interpreter: Interpreter, equation: JaxprEqn, *operands: Any) -> Values:
    def call(*operands: Any) -> list[Array]:
        return interpreter.run_to_arrays(equation.params["call_jaxpr"], operands, _RESULT)

    def dense_tangent(operand: Any, tangent: Any) -> Array:
        if not is_lazy(operand):
            return tangent
        densify = functools.partial(interpreter.densify, cause=_DERIVATIVE)
        return jax.jvp(densify, [operand], [_instantiate_zeros(tangent)])[1]

    def jvp(operands: Values, tangents: Values) -> tuple[list[Array], list[Array]]:
        perturbed = [
            position
            for position, tangent in enumerate(tangents)
            if any(map(_is_nonzero, jax.tree.leaves(tangent)))
        ]

        def dense_jvp(operands: Values, tangents: Values) -> Any:
            function = _as_function_of(equation, operands, perturbed)
            return jax.jvp(function, [operands[position] for position in perturbed], tangents)

        tangents = [dense_tangent(operands[position], tangents[position]) for position in perturbed]
        jaxpr = jax.make_jaxpr(dense_jvp)(_operand_types(equation), tangents)
        results = interpreter.run_to_arrays(jaxpr, [*operands, *tangents], _RESULT)
        num_results = len(equation.outvars)
        return results[:num_results], results[num_results:]

    if not interpreter.computes_result:
        return call(*operands)
    differentiable = jax.custom_jvp(call)
    differentiable.defjvp(jvp, symbolic_zeros=True)
    return differentiable(*operands)


def _is_perturbed(primal: CustomVJPPrimal) -> bool:
    return primal.perturbed and jnp.issubdtype(jax.typeof(primal.value).dtype, jnp.inexact)


def _vjp_forward(
    interpreter: Interpreter, equation: JaxprEqn, *primals: Any
) -> tuple[list[Array], jax.tree_util.Partial]:
    """The results, and the backward pass as a pytree that holds its residuals."""
    operands = jax.tree.map(lambda primal: primal.value, primals)
    perturbed = [
        position
        for position, primal in enumerate(primals)
        if any(map(_is_perturbed, jax.tree.leaves(primal)))
    ]

    def dense_vjp(operands: Values) -> Any:
        function = _as_function_of(equation, operands, perturbed)
        return jax.vjp(function, *(operands[position] for position in perturbed))

    jaxpr, shapes = jax.make_jaxpr(dense_vjp, return_shape=True)(_operand_types(equation))
    num_results = len(equation.outvars)
    pullback_structure = jax.tree.structure(shapes[1])
    residual_types = jaxpr.out_avals[num_results:]

    def dense_backward(residuals: Values, cotangents: Values) -> Any:
        return jax.tree.unflatten(pullback_structure, residuals)(cotangents)

    def backward(residuals: Values, weights: dict[int, Any], cotangents: Values) -> tuple[Any, ...]:
        cotangents = _instantiate_zeros(cotangents)
        jaxpr = jax.make_jaxpr(dense_backward)(residual_types, cotangents)
        results = interpreter.run_to_arrays(jaxpr, [*residuals, *cotangents], _RESULT)
        by_position = dict(zip(perturbed, results, strict=True))
        for position, weight in weights.items():
            _, pullback = jax.vjp(functools.partial(interpreter.densify, cause=_DERIVATIVE), weight)
            [by_position[position]] = pullback(by_position[position])
        return tuple(by_position.get(position) for position in range(len(equation.invars)))

    outputs = interpreter.run(jaxpr, operands)
    results = [interpreter.as_array(result, _RESULT) for result in outputs[:num_results]]
    weights = {
        position: operands[position] for position in perturbed if is_lazy(operands[position])
    }
    return results, jax.tree_util.Partial(backward, outputs[num_results:], weights)


def _custom_vjp(interpreter: Interpreter, equation: JaxprEqn, *operands: Any) -> Values:
    def call(*operands: Any) -> list[Array]:
        return interpreter.run_to_arrays(equation.params["call_jaxpr"], operands, _RESULT)

    def forward(*primals: Any) -> tuple[list[Array], jax.tree_util.Partial]:
        return _vjp_forward(interpreter, equation, *primals)

    if not interpreter.computes_result:
        return call(*operands)
    differentiable = jax.custom_vjp(call)
    differentiable.defvjp(
        forward, lambda backward, cotangents: backward(cotangents), symbolic_zeros=True
    )
    return differentiable(*operands)


RULES: Rules = {
    primitives.custom_jvp_call_p: Rule(
        _custom_jvp, "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros"
    ),
    primitives.custom_vjp_call_p: Rule(
        _custom_vjp, "call_jaxpr fwd_jaxpr_thunk bwd out_trees num_consts symbolic_zeros"
    ),
}
