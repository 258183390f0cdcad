"""Running a decoder token by token, with a key and value cache."""

from collections.abc import Iterator, Sequence
from typing import Literal

import jax
import numpy as np
from jax import Array

from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _decoder
from gizquant_jax.models._config import Config, Params
from gizquant_jax.models._model import compiled

# Each size of piece and of cache is compiled by itself, so there are few of them.
_SHORT_PIECE, _LONG_PIECE = 16, 256
_SHORTEST_CACHE = 128

NOT_FINITE = "the model's logits are not finite; check its weights for NaN and for huge values"


def _last_logits(config: Config, params: Params, x: Array, last: Array) -> Array:
    return _decoder.head(config, params, jax.lax.dynamic_index_in_dim(x, last, 1, keepdims=False))


def _piece_size(tokens: int) -> int:
    if tokens == 1:
        return 1
    return _SHORT_PIECE if tokens <= _LONG_PIECE else _LONG_PIECE


class CachedDecoder:
    """A batch of sequences that grow together."""

    def __init__(
        self,
        config: Config,
        outer: Params,
        blocks: Sequence[Params],
        activations: Literal["int8"] | None = None,
    ) -> None:
        self._config = config
        self._outer = outer
        self._blocks = blocks
        self._embed = compiled(_decoder.embed, config)
        self._block = compiled(_decoder.cached_block, config, activations, donate=(3,))
        self._head = compiled(_last_logits, config, activations)
        self._caches: list[_decoder.Cache] = []
        self._position = self._length = 0

    def extend(self, tokens: np.ndarray) -> Array:
        """Append `[batch, tokens]`, and give the logits `[batch, vocabulary]` of the next token.

        Many tokens go through in pieces, so attention never holds a score for each pair of them.
        """
        batch, count = tokens.shape
        size = _piece_size(count)
        # No real token attends to the padding, whose place in the cache later tokens take over.
        padded = np.pad(tokens.astype(np.int32), [(0, 0), (0, -count % size)])
        self._reserve(batch, self._position + padded.shape[1])
        for offset in range(0, count, size):
            start = jax.device_put(np.int32(self._position + offset))
            x = self._embed(self._outer, padded[:, offset : offset + size], start)
            for layer, cache in enumerate(self._caches):
                x, self._caches[layer] = self._block(self._blocks[layer], x, start, cache)
        self._position += count
        return self._head(self._outer, x, np.int32((count - 1) % size))

    def _reserve(self, batch: int, positions: int) -> None:
        power_of_two = 1 << (positions - 1).bit_length()
        length = max(_SHORTEST_CACHE, self._length, power_of_two)
        if not self._caches:
            layers = range(self._config.layers)
            self._caches = [_decoder.empty_cache(self._config, batch, length) for _ in layers]
        elif length > self._length:
            for layer, cache in enumerate(self._caches):
                self._caches[layer] = _decoder.lengthened(cache, length - self._length)
        self._length = length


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
