"""Calls of the library that append to a cache and attend to it, with what XLA makes of them."""

import functools

import jax
import numpy as np

from gizquant_jax._attention import blockwise, pages
from gizquant_jax._attention.operations import AppendOp, AttentionOp
from tests.support.attention import sequence
from tests.support.native.cases import Case

_TOKENS, _GEOMETRY = 600, {"capacity": 650, "head_size": 48, "value_size": 80}


def _stacked(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[None], tree)


@functools.cache
def filled(format):
    """The call that fills a cache, that cache as XLA fills it, and its queries."""
    geometry = pages.Geometry(format, **_GEOMETRY)
    q, k, v = sequence(_TOKENS, query_heads=5, heads=1, size=48, value_size=80)
    arrays = {
        name: np.zeros(each.shape, each.dtype) for name, each in geometry.shapes(1, 1).items()
    }
    empty = pages.Storage(**{"factors": None, **arrays, "counts": np.int32([[_TOKENS, 0]])})
    call = AppendOp(geometry=geometry).native_call(*_stacked((empty, k, v)))
    return call, jax.jit(pages.append, static_argnums=1)(empty, geometry, k, v), q / 7


@functools.cache
def attentions(format):
    """One token, whose pages are cut into tasks, and more rows than a task takes."""
    geometry, (_, storage, q), cases = pages.Geometry(format, **_GEOMETRY), filled(format), []
    for tokens, window, soft_cap, sinks in [(1, 650, None, None), (11, 100, 2.0, q[:, 0, :, 0])]:
        operands = storage, q[:, -tokens:], sinks
        wanted = jax.jit(blockwise.attend, static_argnums=(1, 4, 5))(
            storage, geometry, *operands[1:], window, soft_cap
        )
        call = AttentionOp(geometry=geometry, window=window, soft_cap=soft_cap).native_call(
            *_stacked(operands)
        )
        cases.append(
            Case(f"{format} cache, {tokens} tokens", call, np.reshape(wanted, (tokens, -1)), 3e-6)
        )
    return cases
