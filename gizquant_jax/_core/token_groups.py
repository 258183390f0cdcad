"""Which tokens of a ragged product belong to which expert.

Tokens lie in the order of their experts. A product takes them a *tile* at a time, and a *visit* is
one tile together with one expert that has tokens in it. An expert without tokens gets no visit.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._core import jax_compat
from gizquant_jax._core.numbers import ceil_div

_Tree = TypeVar("_Tree")

_TILE_IF_SYMBOLIC = 64
"""An exported program may take any number of tokens."""
_SMALLEST_ALIGNED_TILE = 16
"""Matrix units take this many tokens as quickly as one."""


class Visits(NamedTuple):
    """The vectors have room for as many visits as there can be."""

    total: Array
    experts: Array
    first_tokens: Array
    """Where each visit's tile starts."""
    places: Array
    """For each token, its row when the tiles of all visits are put one below the other."""


class TokenGroups(NamedTuple):
    """Neighbouring ranges of tokens. Tokens before the first or after the last have no expert."""

    bounds: Array
    """int32 `[experts, 2]`: each expert's first token, and the one after its last."""

    @classmethod
    def of(cls, sizes: Array, tokens: int) -> "TokenGroups":
        """For sizes `[..., experts]`. Whatever they are, no range leaves the tokens."""
        sizes = clipped_sizes(sizes, tokens)
        ends = _running_totals(sizes)
        return cls(jnp.minimum(jnp.stack([ends - sizes, ends], axis=-1), tokens))

    @property
    def starts(self) -> Array:
        return self.bounds[..., 0]

    @property
    def ends(self) -> Array:
        return self.bounds[..., 1]

    def experts_of(self, tokens: int) -> Array:
        """Each token's expert, or for one that has none the nearest."""
        return _range_of(jnp.arange(tokens, dtype=jnp.int32), self.ends)

    def only_routed(self, rows: Array) -> Array:
        """`[tokens, ...]`, with zeros for the tokens that have no expert."""
        token = lax.broadcasted_iota(jnp.int32, rows.shape, 0)
        return jnp.where((self.starts[0] <= token) & (token < self.ends[-1]), rows, 0)

    def typical_size(self, tokens: int) -> int:
        """Most groups of a balanced router have at most this many tokens."""
        if not isinstance(tokens, int):
            return _TILE_IF_SYMBOLIC
        mean = ceil_div(tokens, len(self.bounds))
        return min(mean + mean // 4, tokens)

    def aligned_tile(self, tokens: int) -> int:
        """A size for aligned tiles. An expert is read once for each tile that its group touches."""
        return min(max(2 * self.typical_size(tokens), _SMALLEST_ALIGNED_TILE), tokens)

    def most_visits(self, tokens: int, tile: int) -> int:
        if not isinstance(tokens, int):
            return ceil_div(tokens, tile) + len(self.bounds) - 1
        return min(ceil_div(tokens, tile) + min(len(self.bounds), tokens) - 1, tokens)

    def visits(self, tokens: int, tile: int, aligned: bool) -> Visits:
        """Tiles start at multiples of `tile` if `aligned`, and otherwise where a group does."""
        origins = self.starts // tile * tile if aligned else self.starts
        counts = jnp.where(self.ends > self.starts, (self.ends - origins + tile - 1) // tile, 0)
        visits_until = _running_totals(counts)
        first_visits = visits_until - counts

        visit = jnp.arange(self.most_visits(tokens, tile), dtype=jnp.int32)
        visit = jnp.clip(visit, 0, jnp.maximum(visits_until[-1] - 1, 0))  # Spares repeat the last.
        experts = _range_of(visit, visits_until)
        first_tokens = origins[experts] + (visit - first_visits[experts]) * tile

        shifts = (first_visits * tile - origins)[self.experts_of(tokens)]
        places = jnp.arange(tokens, dtype=jnp.int32) + shifts
        return Visits(visits_until[-1], experts, jnp.minimum(first_tokens, tokens - 1), places)

    def by_token(self, visits: Visits, tiles: Array) -> Array:
        """`[tokens, ...]` from the visits' results, `[visits * tile, ...]`."""
        return self.only_routed(jnp.take(tiles, visits.places, axis=0, mode="clip"))

    def scan(
        self, step: Callable[[Array, Array, Array, Array], Array], carry: Array, x: Array
    ) -> Array:
        """Update `carry` by `step(carry, expert, first_token, tile)` for each visit, in order.

        The tile has `typical_size` rows of `x`. Those that are not the expert's are zero.
        """
        tokens, size = x.shape[0], self.typical_size(x.shape[0])
        visits = self.visits(tokens, size, aligned=False)
        padded = jnp.pad(x, ((0, size - 1), (0, 0)))

        def visit(carry: Array, index: Array) -> Array:
            expert, first = visits.experts[index], visits.first_tokens[index]
            is_own = first + jnp.arange(size, dtype=jnp.int32) < self.ends[expert]
            tile = jnp.where(is_own[:, None], lax.dynamic_slice_in_dim(padded, first, size), 0)
            return step(carry, expert, first, tile)

        def visit_if_any(carry: Array, index: Array) -> tuple[Array, None]:
            return lax.cond(index < visits.total, visit, lambda carry, _: carry, carry, index), None

        indices = jnp.arange(visits.experts.shape[0], dtype=jnp.int32)
        carry = jax_compat.varying_like(carry, x, self.bounds)
        # The checkpoint keeps each visit's matrix from being saved for a backward pass.
        return lax.scan(jax.checkpoint(visit_if_any, prevent_cse=False), carry, indices)[0]

    def multiply(
        self, product: Callable[[Array, _Tree], Array], x: Array, weights: _Tree, outputs: int
    ) -> Array:
        """float32 `[tokens, outputs]`, by `product(tile, matrix)` with each expert's matrix."""

        def write(y: Array, expert: Array, first_token: Array, tile: Array) -> Array:
            matrix = jax.tree.map(lambda leaf: leaf[expert], weights)
            # Rows past the expert's last are written again by the visits that follow.
            return lax.dynamic_update_slice_in_dim(y, product(tile, matrix), first_token, 0)

        tokens = x.shape[0]
        zeros = jnp.zeros((tokens + self.typical_size(tokens) - 1, outputs), jnp.float32)
        y = self.scan(write, jax_compat.varying_like(zeros, weights), x)
        return self.only_routed(y[:tokens])


def clipped_sizes(sizes: Array, tokens: int) -> Array:
    """int32 sizes from 0 to `tokens`. A wider integer is clipped before the cast can wrap it."""
    largest = min(jnp.iinfo(sizes.dtype).max, jnp.iinfo(jnp.int32).max)
    return jnp.minimum(jnp.clip(sizes, 0, largest).astype(jnp.int32), tokens)


def _running_totals(counts: Array) -> Array:
    """`cumsum` along the last axis, as a plain reduction, which XLA fuses with its neighbours."""
    experts = jnp.arange(counts.shape[-1], dtype=jnp.int32)
    is_earlier = jnp.expand_dims(experts[None] <= experts[:, None], list(range(counts.ndim - 1)))
    return jnp.where(is_earlier, counts[..., None, :], 0).sum(axis=-1, dtype=jnp.int32)


def _range_of(positions: Array, ends: Array) -> Array:
    """The first of some neighbouring ranges that ends after each position, or else the last."""
    return (positions[:, None] >= ends[None, :-1]).sum(axis=1, dtype=jnp.int32)


Groups = TokenGroups | None
"""Without groups, the weight is one matrix, which takes all tokens."""


def per_token(groups: Groups, values: Array, tokens: int) -> Array:
    """Each expert's `[..., experts, 1, n]` as `[..., tokens, n]`. Without groups, they stay."""
    if groups is None:
        return values
    if values.ndim > 3:
        return jax.vmap(functools.partial(per_token, tokens=tokens))(groups, values)
    return values[groups.experts_of(tokens), 0]
