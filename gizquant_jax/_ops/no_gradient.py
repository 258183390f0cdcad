"""Refusing a gradient through rounding, where JAX would quietly give zero."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gizquant_jax._core import jax_compat
from gizquant_jax.errors import GizquantError

_Tree = TypeVar("_Tree")

# A tangent passes through this. It fails only once a cotangent comes back, so a caller who stops
# the gradient later, as in `w + stop_gradient(rounded - w)`, meets no error. Forward mode has no
# such moment, and gives NaN.
_refusal_p = Primitive("gizquant_no_gradient")


def _error(function: str) -> GizquantError:
    return GizquantError(
        f"`{function}` rounds, so its gradient would be zero; train through `fake_quantize`, or "
        "pass its operands through `jax.lax.stop_gradient`"
    )


def _as_nan(tangent: Array, function: str) -> Array:
    return tangent * jnp.nan


def _transpose(cotangent: Any, _: Any, function: str) -> list[None]:
    if isinstance(cotangent, ad.Zero):
        return [None]
    raise _error(function)


def _batch(operands: Any, axes: Any, function: str) -> tuple[Array, int]:
    return _refusal_p.bind(*operands, function=function), axes[0]


_refusal_p.def_impl(_as_nan)
_refusal_p.def_abstract_eval(lambda tangent, function: tangent)
mlir.register_lowering(_refusal_p, mlir.lower_fun(_as_nan, multiple_results=False))
batching.primitive_batchers[_refusal_p] = _batch
ad.deflinear2(_refusal_p, _transpose)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _guarded(function: str, floats: list[Array], operands: list[Array]) -> list[Array]:
    return floats


@_guarded.defjvp
def _guarded_jvp(function: str, primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
    floats, operand_tangents = primals[0], tangents[1]
    if not floats:  # Integers carry no tangent, so there would be no later moment to fail at.
        raise _error(function)
    total = sum(tangent.sum(dtype=jnp.float32) for tangent in operand_tangents)
    refused = _refusal_p.bind(total, function=function)
    spread = [(jnp.ones_like(leaf, jnp.float32) * refused).astype(leaf.dtype) for leaf in floats]
    return _guarded(function, *primals), spread


def refuse_gradient(function: str, result: _Tree, *operands: Array | None) -> _Tree:
    """A result that was computed with its gradient stopped, made to fail if one is needed."""
    traced = [
        operand
        for operand in jax.tree.leaves(operands)
        if jax_compat.is_traced(operand) and jnp.issubdtype(operand.dtype, jnp.floating)
    ]
    if not traced:
        return result
    leaves, structure = jax.tree.flatten(result)
    floats = {i: leaf for i, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.floating)}
    guarded = dict(zip(floats, _guarded(function, list(floats.values()), traced), strict=True))
    return jax.tree.unflatten(structure, [guarded.get(i, leaf) for i, leaf in enumerate(leaves)])
