"""Calling a format's steps in a kernel. Mosaic GPU in jax 0.11 refuses any `custom_jvp` there."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Literal, jaxpr_as_fun
from jax.extend.core.primitives import custom_jvp_call_p


def without_custom_jvp(function: Callable[..., Array], *args: Array) -> Array:
    """`function(*args)`, where each `custom_jvp` function that it calls is a plain one."""
    traced = jax.make_jaxpr(function)(*args)
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, map(read, equation.invars)
        if primitive is custom_jvp_call_p:
            results = jaxpr_as_fun(equation.params["call_jaxpr"])(*operands)
        else:
            results = primitive.bind(*operands, **equation.params)
            results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars[0])
