"""Attention of some new tokens, which join a packed KV cache."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._attention.cache import KVCache, attention
from gizquant_jax._attention.pages import PAGE_TOKENS
from gizquant_jax.models._protocol import Span


def attend_to_cache(
    q: Array, k: Array, v: Array, span: Span, cache: KVCache, **options: Any
) -> tuple[Array, KVCache]:
    """All are `[batch, tokens, heads, head size]`. The `options` are those of `attention`."""

    def attend(cache: KVCache, step: tuple[Array, ...]) -> tuple[KVCache, Array]:
        q, k, v, counts = step
        cache = cache.append(k, v, counts=counts)
        return cache, attention(q, cache, **options)

    batch, tokens = q.shape[:2]
    size = 1 if span.one_by_one else tokens
    if cache.format == "q4":  # In short steps, a query's nearest tokens are still exact.
        size = math.gcd(size, PAGE_TOKENS // 2)
    if size == tokens:
        cache, mixed = attend(cache, (q, k, v, span.counts))
        return mixed, cache
    steps = (part.reshape(batch, -1, size, *part.shape[2:]).swapaxes(0, 1) for part in (q, k, v))
    counts = jnp.clip(span.counts[None] - jnp.arange(0, tokens, size)[:, None], 0, size)
    cache, mixed = lax.scan(attend, cache, (*steps, counts))
    return mixed.swapaxes(0, 1).reshape(*q.shape[:-1], -1), cache
