"""GPT-2 and the Llama family, with or without experts, as float32 functions of dense weights.

Parameters have GGUF's names: `params["token_embd.weight"]`, `params["blk"][0]["attn_q.weight"]`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax.models._config import IN_PAIRS, Config
from gizquant_jax.models._protocol import Decoder, Params, Sublayer

Cache = tuple[Array, Array]
"""One block's keys `[batch * key heads, head size, positions]`, and its values with the last two
axes swapped. Products read them as they lie: any reshape would make XLA copy the whole cache."""

_INPUTS_LAST = lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])
"""For rows `[tokens, inputs]` and experts `[experts, outputs, inputs]`."""


def _norm(config: Config, params: Params, name: str, x: Array) -> Array:
    if not config.family.rms_norm:
        x = x - x.mean(axis=-1, keepdims=True)
    x = x * lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + config.epsilon)
    return x * params[f"{name}.weight"] + params.get(f"{name}.bias", 0)


def _linear(config: Config, params: Params, name: str, x: Array) -> Array:
    in_pairs = name + IN_PAIRS in params
    weight = params[name + (IN_PAIRS if in_pairs else ".weight")].astype(x.dtype)
    y = jnp.einsum("...i,io->...o" if config.inputs_first else "...i,oi->...o", x, weight)
    if in_pairs:
        y = y.reshape(*y.shape[:-1], -1, config.head_size // 2, 2).mT.reshape(y.shape)
    return y + params.get(f"{name}.bias", 0)


def _rope(config: Config, x: Array, positions: Array) -> Array:
    """Rotary position embedding of `[batch, tokens, heads, head size]`."""
    angles = positions[:, None, None] * jnp.asarray(config.frequencies, jnp.float32)
    cos = jnp.cos(angles) * config.rope_scaling.magnitude
    sin = jnp.sin(angles) * config.rope_scaling.magnitude
    if config.rope_pairs:
        real, imag = x[..., 0::2], x[..., 1::2]
    else:
        real, imag = jnp.split(x, 2, axis=-1)
    # Queries and keys are reordered alike, so their products are the same in either order.
    return jnp.concatenate([real * cos - imag * sin, imag * cos + real * sin], axis=-1)


def _queries_keys_values(
    config: Config, params: Params, x: Array, positions: Array
) -> tuple[Array, Array, Array]:
    """Each as `[batch, tokens, heads, head size]`."""
    normed = _norm(config, params, "attn_norm", x)
    if config.family.fused_qkv:
        parts = jnp.split(_linear(config, params, "attn_qkv", normed), 3, axis=-1)
    else:
        parts = [_linear(config, params, f"attn_{part}", normed) for part in "qkv"]
    q, k, v = (part.reshape(*x.shape[:2], -1, config.head_size) for part in parts)
    if config.family.qk_norm:
        q = _norm(config, params, "attn_q_norm", q)
        k = _norm(config, params, "attn_k_norm", k)
    if config.family.rope:
        q = _rope(config, q, positions)
        k = _rope(config, k, positions)
    return q, k, v


def attention(
    config: Config, params: Params, x: Array, start: int | Array = 0, cache: Cache | None = None
) -> tuple[Array, Cache]:
    """The residual stream after causal self-attention, and the cache with these tokens."""
    # `jax.nn.dot_product_attention` would reshape the cache, and so copy it at every token.
    batch, tokens, _ = x.shape
    positions = start + jnp.arange(tokens)
    by_head = _queries_keys_values(config, params, x, positions)
    # Each key head becomes a matrix, which the queries of all its heads meet in one product.
    matrices = batch * config.kv_heads
    q, k, v = (part.swapaxes(1, 2).reshape(matrices, -1, config.head_size) for part in by_head)
    k = k.mT
    if cache is not None:
        k = lax.dynamic_update_slice_in_dim(cache[0], k, start, axis=2)
        v = lax.dynamic_update_slice_in_dim(cache[1], v, start, axis=1)
    length = v.shape[1]
    query_positions = jnp.tile(positions, config.heads // config.kv_heads)
    distances = query_positions[:, None] - jnp.arange(length)
    visible = (distances >= 0) & (distances < (config.window or length))
    scores = q @ k * config.head_size**-0.5
    mixed = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)) @ v
    mixed = mixed.reshape(batch, config.heads, tokens, -1).swapaxes(1, 2)
    return x + _linear(config, params, "attn_output", mixed.reshape(batch, tokens, -1)), (k, v)


def feed_forward(config: Config, params: Params, x: Array) -> Array:
    """The residual stream after a block's feed-forward network."""
    normed = _norm(config, params, "ffn_norm", x)
    up = _linear(config, params, "ffn_up", normed)
    if config.family.gated:
        hidden = jax.nn.silu(_linear(config, params, "ffn_gate", normed)) * up
    else:
        hidden = jax.nn.gelu(up)
    return x + _linear(config, params, "ffn_down", hidden)


def mixture_of_experts(config: Config, params: Params, x: Array) -> Array:
    """The residual stream after the feed-forward networks that a router picks for each token."""
    normed = _norm(config, params, "ffn_norm", x).reshape(-1, config.width)
    probabilities = jax.nn.softmax(_linear(config, params, "ffn_gate_inp", normed))
    router_weights, chosen = lax.top_k(probabilities, config.active_experts)
    if config.normalizes_router_weights:
        router_weights /= router_weights.sum(axis=-1, keepdims=True)
    by_expert = jnp.argsort(chosen.ravel())
    group_sizes = jnp.bincount(chosen.ravel(), length=config.experts).astype(jnp.int32)

    def experts(name: str, rows: Array) -> Array:
        weight = params[f"ffn_{name}_exps.weight"].astype(rows.dtype)
        return lax.ragged_dot_general(rows, weight, group_sizes, _INPUTS_LAST)

    routed = normed[by_expert // config.active_experts]
    outputs = experts("down", jax.nn.silu(experts("gate", routed)) * experts("up", routed))
    by_token = outputs[jnp.argsort(by_expert)].reshape(*chosen.shape, config.width)
    return x + (by_token * router_weights[..., None]).sum(axis=1).reshape(x.shape)


def _passing_cache_on(feed_forward: Callable[[Params, Array], Array]) -> Sublayer:
    def sublayer(
        params: Params, x: Array, start: int | Array = 0, cache: Cache | None = None
    ) -> tuple[Array, Cache | None]:
        return feed_forward(params, x), cache

    return sublayer


@jax.jit(static_argnums=(0, 1, 2))
def _cache(matrices: int, head_size: int, length: int, earlier: Cache | None) -> Cache:
    keys = jnp.zeros((matrices, head_size, length), jnp.float32)
    values = jnp.zeros((matrices, length, head_size), jnp.float32)
    if earlier is None:
        return keys, values
    filled = earlier[1].shape[1]
    return keys.at[..., :filled].set(earlier[0]), values.at[:, :filled].set(earlier[1])


class _BuiltInDecoder:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.context = config.context
        network = mixture_of_experts if config.experts else feed_forward
        sublayers = (
            functools.partial(attention, config),
            _passing_cache_on(functools.partial(network, config)),
        )
        self.blocks = (sublayers,) * config.layers

    def embed(self, params: Params, tokens: Array, start: int | Array = 0) -> Array:
        x = jnp.take(params["token_embd.weight"], tokens, axis=0).astype(jnp.float32)
        if not self._config.family.rope:
            # Padding may lie past the last position, where a lookup would give NaN.
            positions = jnp.minimum(start + jnp.arange(tokens.shape[1]), self.context - 1)
            x += jnp.take(params["position_embd.weight"], positions, axis=0)
        return x

    def head(self, params: Params, x: Array) -> Array:
        weight = params.get("output.weight", params["token_embd.weight"]).astype(x.dtype)
        return jnp.einsum("...i,oi->...o", _norm(self._config, params, "output_norm", x), weight)

    def cache(self, layer: int, batch: int, length: int, earlier: Cache | None = None) -> Cache:
        return _cache(batch * self._config.kv_heads, self._config.head_size, length, earlier)


@functools.cache
def built_in(config: Config) -> Decoder:
    """Models of one config share it, and so share their compiled programs."""
    return _BuiltInDecoder(config)
