"""Attention in NumPy, and a cache that is fed a sequence in pieces."""

import functools

import jax
import numpy as np

import gizquant_jax as gq
from tests.support.helpers import gaussian

FORMATS = ["float32", "bfloat16", "q8", "q4"]
ERRORS = {"float32": 3e-6, "bfloat16": 5e-3, "q8": 0.012, "q4": 0.17}
"""For Gaussian keys and values. 4 bits have an error of 0.1, and both keys and values have one."""


def sequence(tokens, batch=1, query_heads=4, heads=2, size=32, value_size=None):
    """Queries, keys and values."""
    shapes = (query_heads, size), (heads, size), (heads, value_size or size)
    return [gaussian(batch, tokens, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def exact_attention(q, k, v, scale=None, window=None, soft_cap=None, sinks=None):
    k, v = (np.float64(part).repeat(q.shape[2] // part.shape[2], axis=2) for part in (k, v))
    scores = np.einsum("bqhc,bkhc->bhqk", q, k, optimize=True) * (scale or q.shape[-1] ** -0.5)
    if soft_cap:
        scores = soft_cap * np.tanh(scores / soft_cap)
    distances = np.arange(q.shape[1])[:, None] - np.arange(q.shape[1])
    scores = np.where((distances >= 0) & (distances < (window or np.inf)), scores, -np.inf)
    peaks = scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores - peaks)
    totals = weights.sum(axis=-1, keepdims=True)
    if sinks is not None:
        totals += np.exp(sinks[:, None, None] - peaks)
    return np.einsum("bhqk,bkhc->bqhc", weights / totals, v, optimize=True)


def empty_for(k, v, format, length=None):
    batch, tokens, heads, size = k.shape
    shapes = jax.eval_shape(
        lambda: gq.KVCache.empty(
            batch, length or tokens, heads, size, format, value_size=v.shape[-1]
        )
    )
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


@functools.partial(jax.jit, static_argnames=("implementation", "window", "soft_cap"))
def step(cache, q, k, v, counts=None, implementation=None, **options):
    cache = cache.append(k, v, counts=counts, implementation=implementation)
    return cache, gq.attention(q, cache, implementation=implementation, **options)


def in_pieces(q, k, v, format, sizes, **options):
    """The last cache, and every token's attention. Pieces are padded, to share one program."""
    cache, outputs, start = empty_for(k, v, format), [], 0
    for size in sizes:
        padding = [(0, 0), (0, max(sizes) - size), (0, 0), (0, 0)]
        piece = (
            np.pad(part[:, start : start + size], padding, constant_values=np.nan)
            for part in (q, k, v)
        )
        cache, y = step(cache, *piece, np.full(len(q), size), **options)
        outputs.append(np.asarray(y)[:, :size])
        start += size
    assert start == q.shape[1]
    return cache, np.concatenate(outputs, axis=1)
