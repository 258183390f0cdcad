"""Damping a hessian's diagonal blocks by a rule, where `shrinkage` would factor each many times.

Blocks are usually measured on a little text that differs from what the model will meet, so the
damping is strong. It was chosen on SmolLM2-135M, for 4 to 1,024 tokens and held-out text.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gizquant_jax._formats.scale_search import divide
from gizquant_jax._transforms.shrinkage import typical_entry

_RELATIVE_DAMPING = 0.5
"""Each diagonal entry grows by this share of itself, since other text has other correlations."""
_RIDGE_AT_ONE_TOKEN = 32
"""The ridge, in units of a typical diagonal entry. It falls with the root of the tokens' number."""
_LEAST_SIGNAL = 1.5
"""A hessian must depart from the identity by this many times the noise of its sampling."""


def _is_more_than_noise(hessians: Array, inputs: Array, tokens: Array) -> Array:
    """For independent inputs of one size, `|H|^2 / trace(H)^2` is `1 / inputs + 1 / tokens`."""
    traces = jnp.trace(hessians, axis1=-2, axis2=-1)
    squared_norms = jnp.square(divide(hessians, traces[..., None, None])).sum(axis=(-2, -1))
    departures = squared_norms - divide(jnp.ones_like(traces), inputs)
    return departures.mean(axis=-1) > _LEAST_SIGNAL / tokens


@jax.jit
def shrunk_blocks(hessians: ArrayLike, tokens: ArrayLike) -> Array:
    """Blocks `[*stack, blocks, n, n]` with the damping that their `tokens` call for, or zeros."""
    hessians, tokens = jnp.asarray(hessians, jnp.float32), jnp.asarray(tokens, jnp.float32)
    tokens = jnp.broadcast_to(jnp.maximum(tokens, 1), hessians.shape[:-3])
    diagonal = jnp.diagonal(hessians, axis1=-2, axis2=-1)
    inputs = (diagonal > 0).sum(axis=-1).astype(jnp.float32)  # Padding does not count.
    ridge = typical_entry(diagonal) * _RIDGE_AT_ONE_TOKEN / jnp.sqrt(tokens)[..., None]
    extra = _RELATIVE_DAMPING * diagonal + ridge[..., None]
    damped = hessians + jnp.vectorize(jnp.diag, signature="(n)->(n,n)")(extra)
    is_for_encode_to_refuse = ~jnp.isfinite(hessians).all(axis=(-3, -2, -1))
    is_kept = _is_more_than_noise(hessians, inputs, tokens) | is_for_encode_to_refuse
    return jnp.where(is_kept[..., None, None, None], damped, 0)
