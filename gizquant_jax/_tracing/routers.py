"""Telling from a jaxpr which products choose among experts.

A product's result is its weight's *scores*. `top_k`, `argmax` or `sort` turns scores into a
*choice*. A weight routes if its choice later meets another weight's product or that product's
result. A classifier's `argmax` is only returned, and meets none.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from gizquant_jax._core import jax_compat

_CHOOSING = (lax.top_k_p, lax.argmax_p, lax.argmin_p, lax.approx_top_k_p, lax.sort_p)


class _Origins(NamedTuple):
    """The weights whose scores, and whose choices, a value has come from since the last product."""

    scores: frozenset[str] = frozenset()
    choices: frozenset[str] = frozenset()


def _joined(origins: Sequence[_Origins]) -> _Origins:
    return _Origins(*(frozenset().union(*sets) for sets in zip(_Origins(), *origins, strict=True)))


def _matched(origins: Sequence[_Origins], count: int) -> Sequence[_Origins]:
    """The origins of `count` values: one for one if the numbers agree, or else all for each."""
    return origins if len(origins) == count else [_joined(origins)] * count


class _Search:
    def __init__(self, weights_by_equation: Mapping[int, Collection[str]]) -> None:
        self.weights_by_equation = weights_by_equation
        self.routers: set[str] = set()

    def run(self, closed_jaxpr: Any, operands: Sequence[_Origins]) -> list[_Origins]:
        jaxpr, _ = jax_compat.open_jaxpr(closed_jaxpr)
        known = dict(zip(jaxpr.invars, _matched(operands, len(jaxpr.invars)), strict=True))

        def read(var: Any) -> _Origins:
            return _Origins() if isinstance(var, Literal) else known.get(var, _Origins())

        for equation in jaxpr.eqns:
            results = self._evaluate(equation, [read(var) for var in equation.invars])
            known.update(
                zip(equation.outvars, _matched(results, len(equation.outvars)), strict=True)
            )
        return [read(var) for var in jaxpr.outvars]

    def _evaluate(self, equation: JaxprEqn, operands: Sequence[_Origins]) -> Sequence[_Origins]:
        if bodies := list(jaxprs_in_params(equation.params)):
            count = len(equation.outvars)
            of_bodies = [_matched(self.run(body, operands), count) for body in bodies]
            return [_joined(of_result) for of_result in zip(*of_bodies, strict=True)]
        primitive, (scores, choices) = jax_compat.primitive_of(equation), _joined(operands)
        weights = frozenset(self.weights_by_equation.get(id(equation), ()))
        if (weights | scores) - choices or primitive == jax_compat.RAGGED_DOT:
            self.routers |= choices
        if weights or primitive in (lax.dot_general_p, jax_compat.RAGGED_DOT):
            return [_Origins(scores=weights)]
        if primitive in _CHOOSING:
            return [_Origins(choices=choices | scores)]
        return [_Origins(scores, choices)]


def routing_weights(jaxpr: Any, weights_by_equation: Mapping[int, Collection[str]]) -> set[str]:
    """The weights that route, given those that each product multiplies by, under its `id`."""
    search = _Search(weights_by_equation)
    search.run(jaxpr, [])
    return search.routers
