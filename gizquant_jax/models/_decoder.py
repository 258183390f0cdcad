"""GPT-2 and the Llama family as plain functions of dense weights, in float32.

Parameters have GGUF's names: `params["token_embd.weight"]`, `params["blk"][0]["attn_q.weight"]`.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax.models._config import Config

Params = Mapping[str, Any]
Cache = tuple[Array, Array]
"""One block's keys `[batch * key heads, head size, positions]`, and its values with the last two
axes swapped. Products read them as they lie: any reshape would make XLA copy the whole cache."""


def _norm(config: Config, params: Params, name: str, x: Array) -> Array:
    if config.architecture == "gpt2":
        x = x - x.mean(axis=-1, keepdims=True)
    x = x * lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + config.epsilon)
    return x * params[f"{name}.weight"] + params.get(f"{name}.bias", 0)


def _linear(config: Config, params: Params, name: str, x: Array) -> Array:
    weight = params[f"{name}.weight"].astype(x.dtype)
    y = jnp.einsum("...i,io->...o" if config.inputs_first else "...i,oi->...o", x, weight)
    return y + params.get(f"{name}.bias", 0)


def _rope(config: Config, x: Array, positions: Array) -> Array:
    angles = positions[:, None, None] * jnp.asarray(config.frequencies, jnp.float32)
    a, b = (x[..., 0::2], x[..., 1::2]) if config.rope_pairs else jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def attention(
    config: Config, params: Params, x: Array, start: Any = 0, cache: Cache | None = None
) -> tuple[Array, Cache]:
    """The first half of a block, for `x` of `[batch, tokens, width]` at positions from `start`."""
    batch, tokens, _ = x.shape
    positions, normed = start + jnp.arange(tokens), _norm(config, params, "attn_norm", x)
    if config.architecture == "gpt2":
        parts = jnp.split(_linear(config, params, "attn_qkv", normed), 3, axis=-1)
    else:
        parts = [_linear(config, params, f"attn_{part}", normed) for part in "qkv"]
    q, k, v = (part.reshape(batch, tokens, -1, config.head_size) for part in parts)
    if config.architecture == "qwen3":
        q, k = _norm(config, params, "attn_q_norm", q), _norm(config, params, "attn_k_norm", k)
    if config.architecture != "gpt2":
        q, k = _rope(config, q, positions), _rope(config, k, positions)
    # Each key head becomes a matrix, which the queries of all its heads meet in one product.
    matrices = batch * config.kv_heads
    q, k, v = (part.swapaxes(1, 2).reshape(matrices, -1, config.head_size) for part in (q, k, v))
    k = k.mT
    if cache is not None:
        k = lax.dynamic_update_slice_in_dim(cache[0], k, start, axis=2)
        v = lax.dynamic_update_slice_in_dim(cache[1], v, start, axis=1)
    length = v.shape[1]
    ages = jnp.tile(positions, config.heads // config.kv_heads)[:, None] - jnp.arange(length)
    seen = (ages >= 0) & (ages < (config.window or length))
    scores = q @ k * config.head_size**-0.5
    mixed = jax.nn.softmax(jnp.where(seen, scores, -jnp.inf)) @ v
    mixed = mixed.reshape(batch, config.heads, tokens, -1).swapaxes(1, 2).reshape(batch, tokens, -1)
    return x + _linear(config, params, "attn_output", mixed), (k, v)


def feed_forward(config: Config, params: Params, x: Array) -> Array:
    """The second half of a block."""
    normed = _norm(config, params, "ffn_norm", x)
    up = _linear(config, params, "ffn_up", normed)
    if config.architecture == "gpt2":
        hidden = jax.nn.gelu(up)
    else:
        hidden = jax.nn.silu(_linear(config, params, "ffn_gate", normed)) * up
    return x + _linear(config, params, "ffn_down", hidden)


def block(config: Config, params: Params, x: Array) -> Array:
    return feed_forward(config, params, attention(config, params, x)[0])


def embed(config: Config, params: Params, tokens: Array, start: Any = 0) -> Array:
    x = jnp.take(params["token_embd.weight"], tokens, axis=0).astype(jnp.float32)
    if config.architecture == "gpt2":
        # Padding may lie past the last position, where a lookup would give NaN.
        positions = jnp.minimum(start + jnp.arange(tokens.shape[1]), config.context - 1)
        x += jnp.take(params["position_embd.weight"], positions, axis=0)
    return x


def head(config: Config, params: Params, x: Array) -> Array:
    weight = params.get("output.weight", params["token_embd.weight"]).astype(x.dtype)
    return jnp.einsum("...i,oi->...o", _norm(config, params, "output_norm", x), weight)


def logits(config: Config, params: Params, tokens: Array) -> Array:
    """`[batch, tokens, vocabulary]` for `[batch, tokens]`."""
    x = embed(config, params, tokens)
    for block_params in params["blk"]:
        x = block(config, block_params, x)
    return head(config, params, x)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def empty_cache(config: Config, batch: int, length: int) -> Cache:
    matrices, size = batch * config.kv_heads, config.head_size
    return jnp.zeros((matrices, size, length), jnp.float32), jnp.zeros(
        (matrices, length, size), jnp.float32
    )


@functools.partial(jax.jit, static_argnums=1)
def lengthened(cache: Cache, extra: int) -> Cache:
    """The cache with room for `extra` more positions."""
    keys, values = cache
    return jnp.pad(keys, [(0, 0), (0, 0), (0, extra)]), jnp.pad(
        values, [(0, 0), (0, extra), (0, 0)]
    )


def cached_block(
    config: Config, params: Params, x: Array, start: Any, cache: Cache
) -> tuple[Array, Cache]:
    """`block` for tokens at positions from `start`, and the cache with those tokens."""
    x, cache = attention(config, params, x, start, cache)
    return feed_forward(config, params, x), cache
