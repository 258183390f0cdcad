"""Quantizing half a decoder block so that it also makes up for the error of all before it.

Two streams of activations run side by side: the float model's, and the quantized model's. Each
weight is first moved toward giving the float outputs from the quantized inputs, and is then rounded
with error feedback under those inputs.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._transforms import linears
from gizquant_jax.models import _decoder
from gizquant_jax.models._config import Config

# The ridge keeps a move from fitting the sample's noise: shares of an input's own second moment,
# and of the mean of all.
_OWN_RIDGE, _MEAN_RIDGE = 0.5, 0.05

_dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def attend(config: Config, params: _decoder.Params, x: Array) -> Array:
    return _decoder.attention(config, params, x)[0]


def _weights(*parts: str) -> tuple[str, ...]:
    return tuple(f"{part}.weight" for part in parts)


HALVES: dict[Callable[..., Array], Any] = {
    attend: (_weights("attn_qkv", "attn_q", "attn_k", "attn_v"), _weights("attn_output")),
    _decoder.feed_forward: (_weights("ffn_gate", "ffn_up"), _weights("ffn_down")),
}
"""In each half, the matrices that read the stream, then the one that adds to it."""


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def moments(
    config: Config,
    half: Callable[..., Array],
    names: tuple[str, ...],
    adds: bool,
    params: Sequence[Mapping[str, Array]],
    streams: Sequence[Array],
) -> tuple[Array, dict[str, Array]]:
    """The quantized inputs' hessian, and their mean product with what each matrix then misses.

    `params` and `streams` hold the float model's, then the quantized model's.
    """
    apply = functools.partial(half, config)

    def window(pair: Sequence[Array]) -> tuple[Array, dict[str, Array]]:
        exact, drifted = (
            linears.inputs_seen(apply, weights, x[None])[names[0]]
            for weights, x in zip(params, pair, strict=True)
        )
        drift = pair[0] - pair[1] if adds else 0
        matrices = {
            name: params[0][name] if config.inputs_first else params[0][name].T for name in names
        }
        misses = {name: _dot(exact - drifted, matrix) + drift for name, matrix in matrices.items()}
        return _dot(drifted.T, drifted), {
            name: _dot(drifted.T, miss) for name, miss in misses.items()
        }

    def add(totals: Any, pair: Sequence[Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, totals, window(pair)), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(window, [x[0] for x in streams]))
    tokens = streams[0].shape[0] * streams[0].shape[1]
    return jax.tree.map(lambda total: total / tokens, lax.scan(add, zeros, streams)[0])


@functools.partial(jax.jit, static_argnums=0)
def target(config: Config, weight: Array, hessian: Array, missed: Array) -> Array:
    """The weight, moved by the ridge regression of what it misses on its inputs."""
    diagonal = jnp.diagonal(hessian)
    damped = hessian + jnp.diag(_OWN_RIDGE * diagonal + _MEAN_RIDGE * diagonal.mean() + 1e-30)
    move = jax.scipy.linalg.solve(damped, missed, assume_a="pos")
    return weight + (move if config.inputs_first else move.T)


@functools.partial(jax.jit, static_argnums=(0, 1))
def advance(
    config: Config, half: Callable[..., Array], params: _decoder.Params, stream: Array
) -> Array:
    """The stream after a half, a window at a time."""
    return lax.map(lambda x: half(config, params, x[None])[0], stream)
