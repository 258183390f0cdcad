"""Running a decoder token by token, with a key and value cache."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import jax
import numpy as np
from jax import Array

from gizquant_jax.errors import GizquantError
from gizquant_jax.models._protocol import Cache, Decoder, Params, chained, compiled

# Each size of prefill chunk and of cache is compiled by itself, so there are few of them.
_SHORT_CHUNK, _LONG_CHUNK = 16, 256
_SHORTEST_CACHE = 128

NOT_FINITE = "the model's logits are not finite; check its weights for NaN and for huge values"


@functools.cache
def _head_of_one_token(decoder: Decoder) -> Callable[[Params, Array, Array], Array]:
    def head(params: Params, x: Array, index: Array) -> Array:
        return decoder.head(params, jax.lax.dynamic_index_in_dim(x, index, 1, keepdims=False))

    return head


def _chunk_size(tokens: int) -> int:
    if tokens == 1:
        return 1
    return _SHORT_CHUNK if tokens <= _LONG_CHUNK else _LONG_CHUNK


class CachedDecoder:
    """A batch of sequences that grow together."""

    def __init__(
        self,
        decoder: Decoder,
        outer: Params,
        blocks: Sequence[Params],
        activations: Literal["int8"] | None = None,
    ) -> None:
        self._decoder = decoder
        self._outer = outer
        self._embed = compiled(decoder.embed)
        self._blocks = [
            functools.partial(compiled(chained(sublayers), activations, donate=(3,)), params)
            for sublayers, params in zip(decoder.blocks, blocks, strict=True)
        ]
        self._head = compiled(_head_of_one_token(decoder), activations)
        self._caches: list[Cache] = [None] * len(blocks)
        self._position = self._length = 0

    def extend(self, tokens: np.ndarray) -> Array:
        """Append `[batch, tokens]`, and give the logits `[batch, vocabulary]` of the next token.

        A prompt is prefilled in chunks, so attention never holds a score for each pair of tokens.
        """
        batch, count = tokens.shape
        size = _chunk_size(count)
        # No real token attends to the padding, whose place in the cache later tokens take over.
        padded = np.pad(tokens.astype(np.int32), [(0, 0), (0, -count % size)])
        self._reserve(batch, self._position + padded.shape[1])
        for offset in range(0, count, size):
            start = jax.device_put(np.int32(self._position + offset))
            x = self._embed(self._outer, padded[:, offset : offset + size], start)
            for layer, block in enumerate(self._blocks):
                x, self._caches[layer] = block(x, start, self._caches[layer])
        self._position += count
        return self._head(self._outer, x, np.int32((count - 1) % size))

    def _reserve(self, batch: int, positions: int) -> None:
        if positions <= self._length:
            return
        self._length = max(_SHORTEST_CACHE, 1 << (positions - 1).bit_length())
        for layer, cache in enumerate(self._caches):
            self._caches[layer] = self._decoder.cache(layer, batch, self._length, cache)


def _nucleus(probabilities: np.ndarray, top_p: float) -> np.ndarray:
    """Only the likeliest tokens that together reach `top_p`, and those that tie with the last."""
    descending = -np.sort(-probabilities, axis=-1)
    before = np.cumsum(descending, axis=-1) - descending
    least = np.where(before < top_p, descending, np.inf).min(axis=-1, keepdims=True)
    return np.where(probabilities >= least, probabilities, 0)


def pick(logits: np.ndarray, temperature: float, top_p: float, draws: np.ndarray) -> np.ndarray:
    """A token for each row of logits, given a uniform draw `[batch, 1]` for each."""
    below_best = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    with np.errstate(over="ignore"):  # A tiny temperature sends all but the best to -inf.
        odds = np.exp(below_best / temperature)
    if top_p < 1:
        odds = _nucleus(odds / odds.sum(axis=-1, keepdims=True), top_p)
    totals = np.cumsum(odds, axis=-1)
    return np.argmax(totals > draws * totals[:, -1:], axis=-1)


@jax.jit(static_argnums=2)
def _draws(seed: int, step: int, batch: int) -> Array:
    return jax.random.uniform(jax.random.fold_in(jax.random.key(seed), step), (batch, 1))


def sample(
    model: CachedDecoder,
    prompts: np.ndarray,
    count: int,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
) -> Iterator[np.ndarray]:
    """`count` times the next token of each prompt. A temperature of 0 takes the likeliest."""
    tokens = prompts
    for step in range(count):
        logits = np.asarray(model.extend(tokens))
        if not np.isfinite(logits).all():
            raise GizquantError(NOT_FINITE)
        if temperature == 0:
            picked = logits.argmax(axis=-1)
        else:
            picked = pick(logits, temperature, top_p, np.asarray(_draws(seed, step, len(logits))))
        yield picked
        tokens = picked[:, None]
