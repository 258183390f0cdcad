"""Choosing the next token on the device, so that only that token comes back from it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

NOT_FINITE = "the model's logits are not finite; check its weights for NaN and for huge values"

_SMALLEST_TEMPERATURE = 1e-30
_TOKENS_IN_A_GROUP = 16


class Picked(NamedTuple):
    """Each is `[batch]`."""

    tokens: Array
    log_probabilities: Array
    """The model's own, before any setting. They are NaN if its logits are not finite."""


def _first(is_candidate: Array) -> Array:
    """As `argmax`, which XLA's CPU does not vectorize."""
    size = is_candidate.shape[-1]
    return jnp.where(is_candidate, jnp.arange(size, dtype=jnp.int32)[None], size - 1).min(axis=-1)


def _candidates_for(top_k: int) -> int | None:
    """Each count is compiled by itself. It leaves room for tokens that tie with the last one."""
    return next((count for count in (64, 128, 1024) if 0 < 2 * top_k <= count), None)


def _highest(scores: Array, count: int) -> tuple[Array, Array]:
    """As `lax.top_k`, which is slow on a CPU. These scores lie in the groups that peak highest."""
    batch, size = scores.shape
    padded = jnp.pad(scores, [(0, 0), (0, -size % _TOKENS_IN_A_GROUP)], constant_values=-jnp.inf)
    in_groups = padded.reshape(batch, _TOKENS_IN_A_GROUP, -1)
    _, groups = lax.top_k(in_groups.max(axis=1), count)
    first_tokens = jnp.arange(_TOKENS_IN_A_GROUP, dtype=jnp.int32) * in_groups.shape[-1]
    tokens = (groups[:, :, None] + first_tokens[None, None]).reshape(batch, -1)
    highest, places = lax.top_k(jnp.take_along_axis(padded, tokens, axis=-1), count)
    return highest, jnp.take_along_axis(tokens, places, axis=-1)


def _only_likeliest(odds: Array, are_enough: Callable[[Array], Array]) -> Array:
    """The odds from the highest threshold up that still leaves enough, and zeros for the rest.

    Positive floats sort as their bits do, so the threshold is found bit by bit, without a sort.
    """

    def try_bit(index: Array, bits: Array) -> Array:
        higher = bits | (1 << (29 - index)).astype(jnp.int32)
        kept = jnp.where(odds >= higher.view(jnp.float32), odds, 0)
        return jnp.where(are_enough(kept), higher, bits)

    threshold = lax.fori_loop(0, 30, try_bit, jnp.zeros((len(odds), 1), jnp.int32))
    return jnp.where(odds >= threshold.view(jnp.float32), odds, 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """The settings, applied in transformers' order. One that is None is not even compiled."""

    temperature: Array | None = None
    top_k: Array | None = None
    top_p: Array | None = None
    min_p: Array | None = None
    repetition_penalty: Array | None = None
    seen: Array | None = None
    """With a penalty, `[batch, vocabulary]`: the tokens that each sequence has."""
    seed: Array | None = None
    step: Array | None = None
    candidates: int | None = jax.tree.static(default=None)
    """With a small `top_k`, only this many of the likeliest tokens are looked at."""

    @classmethod
    def of(
        cls,
        temperature: float = 0.0,
        seed: int = 0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        seen: np.ndarray | None = None,
    ) -> "Sampler":
        """A temperature of 0 takes the likeliest token, and a `top_k` of 0 sets no limit."""
        settings: dict[str, object] = {}
        if temperature:
            settings["temperature"] = np.float32(max(temperature, _SMALLEST_TEMPERATURE))
            settings["top_k"] = np.int32(min(top_k, 1 << 30)) if top_k else None
            settings["top_p"] = np.float32(top_p) if top_p < 1 else None
            settings["min_p"] = np.float32(min_p) if min_p else None
            settings |= {"seed": np.uint32(seed % (1 << 32)), "step": np.int32(0)}
        if repetition_penalty != 1:
            settings |= {"repetition_penalty": np.float32(repetition_penalty), "seen": seen}
        candidates = _candidates_for(top_k) if temperature else None
        return cls(**jax.device_put(settings), candidates=candidates)

    def pick(self, logits: Array) -> tuple[Picked, "Sampler"]:
        """A token for each row of logits, and the sampler for the next step."""
        scores = logits = logits.astype(jnp.float32)
        if (penalty := self.repetition_penalty) is not None:
            assert self.seen is not None
            lowered = jnp.where(scores < 0, scores * penalty, scores / penalty)
            scores = jnp.where(self.seen, lowered, scores)
        # XLA may otherwise compute the scores anew for each use, and round them differently.
        scores = lax.optimization_barrier(scores)
        best = scores.max(axis=-1, keepdims=True)
        tokens = _first(scores == best) if self.temperature is None else self._drawn(scores - best)
        of_tokens = jnp.take_along_axis(logits, tokens[:, None], axis=-1, mode="clip")[:, 0]
        log_total = jax.nn.logsumexp(logits, axis=-1)
        log_probabilities = jnp.where(jnp.isfinite(log_total), of_tokens - log_total, jnp.nan)
        following = dataclasses.replace(
            self,
            seen=None
            if self.seen is None
            else self.seen.at[jnp.arange(len(tokens)), tokens].set(True),
            step=None if self.step is None else self.step + 1,
        )
        return Picked(tokens, log_probabilities), following

    def _drawn(self, below_best: Array) -> Array:
        if self.candidates is None or self.candidates * _TOKENS_IN_A_GROUP >= below_best.shape[-1]:
            return self._drawn_place(below_best)
        scores, tokens = _highest(below_best, self.candidates)
        return jnp.take_along_axis(tokens, self._drawn_place(scores)[:, None], axis=-1)[:, 0]

    def _drawn_place(self, below_best: Array) -> Array:
        assert self.temperature is not None and self.seed is not None and self.step is not None
        odds = jnp.exp(below_best / self.temperature)
        if (top_k := self.top_k) is not None:
            odds = _only_likeliest(odds, lambda kept: (kept > 0).sum(-1, keepdims=True) >= top_k)
        if self.top_p is not None:
            least = self.top_p * odds.sum(axis=-1, keepdims=True)
            odds = _only_likeliest(odds, lambda kept: kept.sum(axis=-1, keepdims=True) >= least)
        if self.min_p is not None:
            odds = jnp.where(odds >= self.min_p, odds, 0)
        key = jax.random.fold_in(jax.random.key(self.seed), self.step)
        draws = jax.random.uniform(key, (len(odds), 1), jnp.float32)
        # Rounding can make a running sum differ where nothing was added, so those are left out.
        totals = jnp.where(odds > 0, jnp.cumsum(odds, axis=-1), -1)
        return _first(totals > draws * totals.max(axis=-1, keepdims=True))
