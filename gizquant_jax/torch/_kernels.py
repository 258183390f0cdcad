"""Functions of transformers' that JAX would unroll into one step for each token.

On a GPU, transformers itself replaces them by kernels, under the same names.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax.torch._environment import to_jax, to_torch


def _selective_scan(
    hidden_states: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    z: Array | None = None,
    delta_bias: Array | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
) -> Array | tuple[Array, Array]:
    """Mamba's recurrence. `A` is `[channels, state]`, and tokens are the others' last axis."""
    if delta_bias is not None:
        dt += delta_bias[None, :, None]
    if delta_softplus:
        dt = jax.nn.softplus(dt)

    def advance(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        x, step, into_state, out_of_state = token
        decay = jnp.exp(step[..., None] * A[None])
        state = decay * state + (step * x)[..., None] * into_state[:, None]
        return state, (state * out_of_state[:, None]).sum(axis=-1)

    by_token = tuple(jnp.moveaxis(each, -1, 0) for each in (hidden_states, dt, B, C))
    state, outputs = lax.scan(advance, jnp.zeros((len(dt), *A.shape), jnp.float32), by_token)
    y = jnp.moveaxis(outputs, 0, -1).astype(hidden_states.dtype)
    if D is not None:
        y += hidden_states * D[None, :, None]
    if z is not None:
        y *= jax.nn.silu(z)
    return (y, state) if return_last_state else y


def _mamba_selective_scan(*args: Any, **kwargs: Any) -> Any:
    return to_torch(_selective_scan(*to_jax(args), **to_jax(kwargs)))


KERNELS = {"mamba_selective_scan": _mamba_selective_scan}
