"""All that generating, evaluating, calibrating and budgets know of a model's computation."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, Protocol

import jax
from jax import Array

from gizquant_jax._backends import dispatch
from gizquant_jax._transforms.fuse import fuse_with_experts

Params = Mapping[str, Any]
"""Arrays and packed weights by name: those of one block, or those outside all blocks."""
Cache = Any
"""A pytree in which one block keeps what it needs of earlier tokens, by their positions.

A position may be written twice: first by a prefill chunk's padding, and then by a real token.
"""


class Sublayer(Hashable, Protocol):
    """One step of a block that adds to the residual stream, such as attention."""

    def __call__(
        self, params: Params, x: Array, start: int | Array = 0, cache: Cache = None
    ) -> tuple[Array, Cache]:
        """The stream `[batch, tokens, width]` after this step, and the block's updated cache.

        The tokens have the positions from `start` on. Without a cache, they are the whole sequence.
        """


class Decoder(Hashable, Protocol):
    """A causal language model as pure functions of dense weights. It holds no weights itself.

    Its functions are keys of compiled programs, so alike blocks should share their sublayers.
    """

    @property
    def context(self) -> int:
        """The most tokens in a sequence."""

    def embed(self, params: Params, tokens: Array, start: int | Array = 0) -> Array:
        """The residual stream `[batch, tokens, width]` of tokens at the positions from `start`."""

    @property
    def blocks(self) -> Sequence[tuple[Sublayer, ...]]:
        """The sublayers of each block."""

    def head(self, params: Params, x: Array) -> Array:
        """The logits `[..., vocabulary]` of a residual stream `[..., width]`."""

    def cache(self, layer: int, batch: int, length: int, earlier: Cache = None) -> Cache:
        """A block's cache with room for `length` positions. It starts with an `earlier` one's."""


@functools.cache
def chained(sublayers: tuple[Sublayer, ...]) -> Sublayer:
    """A whole block as one function."""

    def block(
        params: Params, x: Array, start: int | Array = 0, cache: Cache = None
    ) -> tuple[Array, Cache]:
        for sublayer in sublayers:
            x, cache = sublayer(params, x, start, cache)
        return x, cache

    return block


@functools.cache
def without_cache(sublayer: Sublayer) -> Callable[[Params, Array], Array]:
    """A sublayer or a block for whole sequences, as a function of the residual stream alone."""
    return lambda params, x: sublayer(params, x)[0]


def compiled(
    function: Callable[..., Any],
    activations: Literal["int8"] | None = None,
    donate: tuple[int, ...] = (),
) -> Callable[..., Any]:
    """A function of a decoder, for packed weights too."""
    return _compiled(function, activations, donate, dispatch.choose(None))


@functools.cache
def _compiled(
    function: Callable[..., Any],
    activations: Literal["int8"] | None,
    donate: tuple[int, ...],
    choice: dispatch.Choice,  # Only a key of the cache: a trace reads the environment once.
) -> Callable[..., Any]:
    # By default XLA leaves half of a CPU's widest registers unused. Only a `jit` that no other
    # encloses may have options, and one that donates is such.
    outermost_on_cpu = donate and jax.default_backend() == "cpu"
    options = {"xla_cpu_prefer_vector_width": 512} if outermost_on_cpu else None
    fused = fuse_with_experts(function, activations)
    return jax.jit(fused, donate_argnums=donate, compiler_options=options)
