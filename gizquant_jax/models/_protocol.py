"""All that generating, evaluating, calibrating and budgets know of a model's computation."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from gizquant_jax._attention.pages import CacheFormat

Params = Mapping[str, Any]
"""Arrays and packed weights by name: those of one block, or those outside all blocks."""
Cache = Any
"""A pytree in which one block keeps what it needs of earlier tokens."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Span:
    """Where some tokens `[batch, tokens]` lie in their sequences."""

    starts: Any
    """int32 `[batch]`: the position of the first."""
    counts: Any
    """int32 `[batch]`: how many are real. The rest are padding, which no cache takes."""
    one_by_one: bool = jax.tree.static(default=False)
    """Whether each token must see the cache as it would if it were being generated."""


def positions_of(span: Span | None, tokens: int) -> Array:
    """`[batch or 1, tokens]`. Without a span, the tokens are whole sequences."""
    offsets = jnp.arange(tokens)[None]
    return offsets if span is None else span.starts[:, None] + offsets


class Sublayer(Hashable, Protocol):
    """One step of a block that adds to the residual stream, such as attention."""

    def __call__(
        self, params: Params, x: Array, span: Span | None = None, cache: Cache = None
    ) -> tuple[Array, Cache]:
        """The stream `[batch, tokens, width]` after this step, and the block's updated cache.

        It has the dtype of `x`. Without a span and a cache, the tokens are whole sequences.
        """


class Decoder(Hashable, Protocol):
    """A causal language model as pure functions of dense weights. It holds no weights itself.

    Its functions are keys of compiled programs, so alike blocks should share their sublayers.
    """

    @property
    def context(self) -> int:
        """The most tokens in a sequence."""

    def embed(self, params: Params, tokens: Array, span: Span | None = None) -> Array:
        """The float32 residual stream `[batch, tokens, width]`."""

    @property
    def blocks(self) -> Sequence[tuple[Sublayer, ...]]:
        """The sublayers of each block."""

    def head(self, params: Params, x: Array) -> Array:
        """The logits `[..., vocabulary]` of a residual stream `[..., width]`."""

    def cache(
        self, layer: int, batch: int, length: int, format: CacheFormat, earlier: Cache = None
    ) -> Cache:
        """A block's cache with room for `length` positions. It starts with an `earlier` one's."""


@functools.cache
def chained(sublayers: tuple[Sublayer, ...]) -> Sublayer:
    """A whole block as one function."""

    def block(
        params: Params, x: Array, span: Span | None = None, cache: Cache = None
    ) -> tuple[Array, Cache]:
        for sublayer in sublayers:
            x, cache = sublayer(params, x, span, cache)
        return x, cache

    return block


@functools.cache
def without_cache(sublayer: Sublayer) -> Callable[[Params, Array], Array]:
    """A sublayer or a block for whole sequences, as a function of the residual stream alone."""
    return lambda params, x: sublayer(params, x)[0]
