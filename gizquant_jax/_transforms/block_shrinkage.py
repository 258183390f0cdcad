"""Damping a hessian's diagonal blocks by a rule, where `shrinkage` would factor each many times."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gizquant_jax._transforms.shrinkage import independent_tokens

_PRIOR_TOKENS = 16
"""A diagonal from this many tokens is trusted as much as the guess that all inputs are alike."""
_CORRELATION_TOKENS = 512
"""Correlations from this many tokens are halved."""


@jax.jit
def shrunk_blocks(hessians: ArrayLike, tokens: ArrayLike) -> Array:
    """Blocks `[*stack, blocks, n, n]` with the damping that `tokens` of `[*stack]` call for."""
    hessians, tokens = jnp.asarray(hessians, jnp.float32), jnp.asarray(tokens, jnp.float32)
    samples = independent_tokens(jnp.maximum(tokens, 1))[..., None, None]
    diagonal = jnp.diagonal(hessians, axis1=-2, axis2=-1)
    prior = _PRIOR_TOKENS / samples * diagonal.mean(axis=-1, keepdims=True)
    extra = prior + _CORRELATION_TOKENS / samples * (diagonal + prior)
    return hessians + extra[..., None] * jnp.eye(hessians.shape[-1])
