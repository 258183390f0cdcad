"""The hessian of a layer's squared error: the mean of `x x.T` over the layer's inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class OuterProducts(NamedTuple):
    """A running sum of outer products over tokens. It is a pytree, so loops can carry it."""

    total: Array
    """float32 `[*stack, left, right]`."""
    tokens: Array
    """float32 `[*stack]`."""

    @classmethod
    def zeros(cls, stack: Sequence[int], inputs: int) -> "OuterProducts":
        return cls(jnp.zeros((*stack, inputs, inputs), jnp.float32), jnp.zeros(stack, jnp.float32))

    @classmethod
    def of(cls, left: Array, right: Array | None = None) -> "OuterProducts":
        """Of `[*stack, tokens, left]` and `[*stack, tokens, right]`, or of `left` with itself."""
        left = left.astype(jnp.float32)
        right = left if right is None else right.astype(jnp.float32)
        total = jnp.matmul(left.mT, right, precision=lax.Precision.HIGHEST)
        return cls(total, jnp.full(left.shape[:-2], left.shape[-2], jnp.float32))

    def mean(self) -> Array:
        """Zero for a matrix of the stack that saw no token."""
        return self.total / jnp.maximum(self.tokens, 1)[..., None, None]
