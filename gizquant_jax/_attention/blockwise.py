"""Attention in XLA, a few pages at a time, with a running softmax as in FlashAttention.

In the equations, `b` is the batch, `h` a head of the cache, `r` a *row* (one token's query for one
of the heads that share it), `p` a page, `t` a token of that page, and `c` a channel.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._attention import pages
from gizquant_jax._attention.pages import FIRST_TOKENS, PAGE_TOKENS, Geometry, Storage, Tokens

_PAGES_AT_ONCE = 8
_LOWEST = float(jnp.finfo(jnp.float32).min)


class _Softmax(NamedTuple):
    """For each row: its highest score so far, and two sums weighted by `exp(score - it)`."""

    peaks: Array
    totals: Array
    sums: Array


class _Rows(NamedTuple):
    queries: Array
    """`[b, h, r, c]`."""
    positions: Array
    """`[b, r]`."""
    window: int
    soft_cap: float | None

    def add(
        self, softmax: _Softmax, tokens: Tokens, positions: Array, factors: pages.Factors | None
    ) -> _Softmax:
        """Take in tokens `[b, h, p, t, c]`, unless their positions `[b, p, t]` are negative."""
        if factors is None:
            scores = jnp.einsum("bhrc,bhptc->bhrpt", self.queries, tokens.keys)
        else:
            # A key is `mean + spread * unrotated levels`. Moving the queries instead is less work.
            moved = pages.rotated(self.queries[:, :, :, None] * factors.key_spreads[:, :, None])
            scores = jnp.einsum("bhrpc,bhptc->bhrpt", moved, tokens.keys)
            offsets = jnp.einsum("bhrc,bhpc->bhrp", self.queries, factors.key_means)
            scores = scores * factors.key_scales[:, :, None] + offsets[..., None]
        if self.soft_cap:
            scores = self.soft_cap * jnp.tanh(scores / self.soft_cap)
        distances = self.positions[:, :, None, None] - positions[:, None]
        is_seen = ((positions[:, None] >= 0) & (distances >= 0) & (distances < self.window))[
            :, None
        ]
        scores = jnp.where(is_seen, scores, -jnp.inf)
        peaks = jnp.maximum(softmax.peaks, scores.max(axis=(3, 4)))
        weights, decay = jnp.exp(scores - peaks[..., None, None]), jnp.exp(softmax.peaks - peaks)
        totals = softmax.totals * decay + weights.sum(axis=(3, 4))
        if factors is not None:
            weights = jnp.where(is_seen, weights * factors.value_scales[:, :, None], 0)
        values = jnp.where(positions[:, None, :, :, None] >= 0, tokens.values, 0)
        mixed = jnp.einsum("bhrpt,bhptc->bhrc", weights, values)
        if factors is not None:
            mixed = pages.rotated(mixed, inverse=True)
        return _Softmax(peaks, totals, softmax.sums * decay[..., None] + mixed)


def _add_pages(rows: _Rows, softmax: _Softmax, storage: Storage, geometry: Geometry) -> _Softmax:
    """The tokens between the first ones and the ring. The loop visits only pages that have some."""
    page_count, ring_starts = storage.pages.shape[2], storage.counts[:, 0] - PAGE_TOKENS
    at_once = min(_PAGES_AT_ONCE, page_count)
    stride = at_once * PAGE_TOKENS

    def add(step: Array, softmax: _Softmax) -> _Softmax:
        first = jnp.minimum(step * at_once, page_count - at_once)  # The last step may overlap.
        positions = (first * PAGE_TOKENS + jnp.arange(stride)).reshape(1, at_once, PAGE_TOKENS)
        counts = (positions >= jnp.maximum(step * stride, FIRST_TOKENS)) & (
            positions < ring_starts[:, None, None]
        )
        levels = pages.levels_of(
            lax.dynamic_slice_in_dim(storage.pages, first, at_once, 2), geometry
        )
        factors = None
        if storage.factors is not None:
            factors = pages.factors_of(
                lax.dynamic_slice_in_dim(storage.factors, first, at_once, 2), geometry
            )
        return rows.add(softmax, levels, jnp.where(counts, positions, -1), factors)

    earliest = jnp.maximum(rows.positions.min() + 1 - rows.window, 0)
    end = jnp.minimum(ring_starts.max(), geometry.capacity)
    return lax.fori_loop(earliest // stride, (end + stride - 1) // stride, add, softmax)


def attend(
    storage: Storage,
    geometry: Geometry,
    queries: Array,
    sinks: Array | None,
    window: int,
    soft_cap: float | None,
) -> Array:
    """For scaled queries `[batch, tokens, heads, channels]`, and sinks `[batch, heads]`."""
    (batch, tokens, query_heads, _), heads = queries.shape, storage.pages.shape[1]
    group, (lengths, padding) = query_heads // heads, storage.counts.T
    by_head = queries.reshape(batch, tokens, heads, group, -1).swapaxes(1, 2)
    positions = (lengths + padding - tokens)[:, None] + jnp.arange(tokens)[None]
    rows = _Rows(lax.collapse(by_head, 2, 4), positions.repeat(group, axis=1), window, soft_cap)

    zeros = jnp.zeros_like(rows.queries[..., 0])
    sums = jnp.broadcast_to(zeros[..., None], (*zeros.shape, geometry.value_channels))
    softmax = _Softmax(zeros + _LOWEST, zeros, sums)
    if sinks is not None:
        of_rows = jnp.tile(sinks.reshape(batch, heads, group), (1, 1, tokens))
        peaks = jnp.maximum(of_rows, _LOWEST)
        softmax = _Softmax(peaks, jnp.exp(of_rows - peaks), sums)
    softmax = _add_pages(rows, softmax, storage, geometry)

    ring, first = pages.ring_and_first_tokens(storage.exact, geometry)
    exact = Tokens(
        *(jnp.concatenate(parts, 2)[:, :, None] for parts in zip(ring, first, strict=True))
    )
    of_first = jnp.arange(FIRST_TOKENS)[None]
    of_first = jnp.where(of_first < lengths[:, None] - PAGE_TOKENS, of_first, -1)
    exact_positions = jnp.concatenate([pages.ring_positions(lengths), of_first], axis=1)
    softmax = rows.add(softmax, exact, exact_positions[:, None], None)

    y = (softmax.sums / softmax.totals[..., None]).reshape(batch, heads, tokens, group, -1)
    y = y.swapaxes(1, 2).reshape(batch, tokens, query_heads, -1)
    y = jnp.where((positions < lengths[:, None])[:, :, None, None], y, 0)
    is_broken = (lengths > geometry.capacity) | (tokens - padding > lengths)
    return jnp.where(is_broken[:, None, None, None], jnp.nan, y)
