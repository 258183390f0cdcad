"""The hessian of a layer's squared error: the mean of `x x.T` over the layer's inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._core.jax_compat import varying_like
from gizquant_jax._core.numbers import ceil_div
from gizquant_jax._core.token_groups import TokenGroups
from gizquant_jax._encoding.ldl import dot

_WIDEST_WHOLE_GRAM = 1024


def _gram(rows: Array) -> Array:
    """`rows.T @ rows`. It is symmetric, so of a wide one only the blocks above are computed."""
    width, is_sharded = rows.shape[-1], any(jax.typeof(rows).sharding.spec)
    if width <= _WIDEST_WHOLE_GRAM or is_sharded:
        return dot(rows.mT, rows)
    first, last = rows[..., : width // 2], rows[..., width // 2 :]
    corner = dot(first.mT, last)
    return jnp.block([[_gram(first), corner], [corner.mT, _gram(last)]])


class OuterProducts(NamedTuple):
    """A running sum of outer products over tokens. It is a pytree, so loops can carry it."""

    total: Array
    """float32 `[*stack, left, right]`, or only the diagonal blocks, `[*stack, blocks, n, n]`."""
    tokens: Array
    """float32 `[*stack]`."""

    @classmethod
    def zeros(
        cls, stack: Sequence[int], inputs: int, block_size: int | None = None
    ) -> "OuterProducts":
        shape: tuple[int, ...] = inputs, inputs
        if block_size is not None:
            shape = ceil_div(inputs, block_size), block_size, block_size
        return cls(jnp.zeros((*stack, *shape), jnp.float32), jnp.zeros(stack, jnp.float32))

    @classmethod
    def of(cls, left: Array, right: Array | None = None) -> "OuterProducts":
        """Of `[*stack, tokens, left]` and `[*stack, tokens, right]`, or of `left` with itself."""
        left = left.astype(jnp.float32)
        total = _gram(left) if right is None else dot(left.mT, right.astype(jnp.float32))
        return cls(total, jnp.full(left.shape[:-2], left.shape[-2], jnp.float32))

    @classmethod
    def of_blocks(cls, rows: Array, size: int | None) -> "OuterProducts":
        """The diagonal blocks, of `[*stack, tokens, inputs]`, or without a `size` the whole square.

        Zeros fill the last block.
        """
        if size is None:
            return cls.of(rows)
        *stack, tokens, inputs = rows.shape
        rows = jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -inputs % size)])
        by_block = rows.reshape(*stack, tokens, ceil_div(inputs, size), size).swapaxes(-3, -2)
        return cls(cls.of(by_block).total, jnp.full(stack, tokens, jnp.float32))

    @classmethod
    def of_groups(
        cls, rows: Array, group_sizes: Array, block_size: int | None = None
    ) -> "OuterProducts":
        """For each expert, of its own tokens in all sequences.

        `rows` is `[sequences, stack, tokens, inputs]`, and the sizes `[sequences, stack, experts]`.
        """
        (_, stack, tokens, inputs), experts = rows.shape, group_sizes.shape[-1]
        groups = TokenGroups.of(group_sizes, tokens)

        def add_tile(totals: Array, expert: Array, _: Array, tile: Array) -> Array:
            return totals.at[expert].add(cls.of_blocks(tile, block_size).total)

        def add_groups(of_stack: tuple[Array, TokenGroups, Array]) -> Array:
            totals, groups, x = of_stack
            return groups.scan(add_tile, totals, x)

        def add_sequence(totals: Array, sequence: tuple[TokenGroups, Array]) -> tuple[Array, None]:
            return lax.map(add_groups, (totals, *sequence)), None

        totals = varying_like(
            cls.zeros((stack, experts), inputs, block_size).total, rows, group_sizes
        )
        if tokens:
            totals, _ = lax.scan(add_sequence, totals, (groups, rows))
        return cls(totals, (groups.ends - groups.starts).sum(axis=0).astype(jnp.float32))

    def mean(self) -> Array:
        """Zero for a matrix of the stack that saw no token."""
        matrix_axes = range(self.tokens.ndim, self.total.ndim)
        return self.total / jnp.expand_dims(jnp.maximum(self.tokens, 1), matrix_axes)
