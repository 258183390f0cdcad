"""Low-rank adapters among a model's parameters, as PEFT computes them.

A layer `NAME` has `NAME.lora_A` of `[rank, inputs]` and `NAME.lora_B` of `[outputs, rank]`, which
includes the adapter's scale.
"""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

DOWN, UP = ".lora_A", ".lora_B"


def is_factor(key: str) -> bool:
    return key.endswith((DOWN, UP))


def factors_in(params: Mapping[str, Array]) -> dict[str, tuple[Array, Array]]:
    layers = (key.removesuffix(DOWN) for key in params if key.endswith(DOWN))
    return {layer: (params[layer + DOWN], params[layer + UP]) for layer in layers}


def of_inputs(down: Array, up: Array, x: Array) -> Array:
    """What an adapter adds to a linear layer's result."""
    return jnp.inner(jnp.inner(x, down), up).astype(x.dtype)


def of_tokens(down: Array, up: Array, tokens: Array) -> Array:
    """What an adapter adds to embeddings."""
    return jnp.inner(jnp.take(down.T, tokens, axis=0), up)
