"""GPT-2 and the Llama family, with or without experts, as functions of dense weights.

Parameters have GGUF's names: `params["token_embd.weight"]`, `params["blk"][0]["attn_q.weight"]`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._attention.cache import KVCache
from gizquant_jax._attention.pages import CacheFormat
from gizquant_jax.models import _lora
from gizquant_jax.models._cached_attention import attend_to_cache
from gizquant_jax.models._config import IN_PAIRS, Config
from gizquant_jax.models._protocol import Decoder, Params, Span, Sublayer, positions_of

_INPUTS_LAST = lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])
"""For rows `[tokens, inputs]` and experts `[experts, outputs, inputs]`."""


def _with_bias(params: Params, name: str, y: Array) -> Array:
    bias = params.get(f"{name}.bias")
    return y if bias is None else y + bias.astype(y.dtype)


def _with_adapter(params: Params, name: str, x: Array, y: Array) -> Array:
    if name + _lora.DOWN not in params:
        return y
    return y + _lora.of_inputs(params[name + _lora.DOWN], params[name + _lora.UP], x)


def _lookup(params: Params, name: str, indices: Array) -> Array:
    rows = jnp.take(params[f"{name}.weight"], indices, axis=0).astype(jnp.float32)
    if name + _lora.DOWN not in params:
        return rows
    return rows + _lora.of_tokens(params[name + _lora.DOWN], params[name + _lora.UP], indices)


def _norm(config: Config, params: Params, name: str, x: Array) -> Array:
    wide = x.astype(jnp.float32)
    if not config.family.rms_norm:
        wide = wide - wide.mean(axis=-1, keepdims=True)
    wide = wide * lax.rsqrt((wide * wide).mean(axis=-1, keepdims=True) + config.epsilon)
    return _with_bias(params, name, wide * params[f"{name}.weight"]).astype(x.dtype)


def _linear(config: Config, params: Params, name: str, x: Array) -> Array:
    in_pairs = name + IN_PAIRS in params
    weight = params[name + (IN_PAIRS if in_pairs else ".weight")].astype(x.dtype)
    y = jnp.einsum("...i,io->...o" if config.inputs_first else "...i,oi->...o", x, weight)
    if in_pairs:
        y = y.reshape(*y.shape[:-1], -1, config.head_size // 2, 2).mT.reshape(y.shape)
    return _with_adapter(params, name, x, _with_bias(params, name, y))


def _rope(config: Config, x: Array, positions: Array) -> Array:
    """Rotary position embedding of `[batch, tokens, heads, head size]`."""
    angles = positions[:, :, None, None] * jnp.asarray(config.frequencies, jnp.float32)
    cos = jnp.cos(angles) * config.rope_scaling.magnitude
    sin = jnp.sin(angles) * config.rope_scaling.magnitude
    if config.rope_pairs:
        real, imag = x[..., 0::2], x[..., 1::2]
    else:
        real, imag = jnp.split(x, 2, axis=-1)
    # Queries and keys are reordered alike, so their products are the same in either order.
    # XLA's CPU would not vectorize a concatenation of the two halves of the result.
    of_real, of_imag = jnp.stack([cos, sin], axis=-2), jnp.stack([-sin, cos], axis=-2)
    rotated = real[..., None, :] * of_real + imag[..., None, :] * of_imag
    return rotated.reshape(x.shape).astype(x.dtype)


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


def _attend_within(config: Config, q: Array, k: Array, v: Array) -> Array:
    """Attention for whole sequences."""
    batch, tokens, heads, _ = q.shape
    # Each key head becomes a matrix, which the queries of all its heads meet in one product.
    matrices = batch * config.kv_heads
    q, k, v = (part.swapaxes(1, 2).reshape(matrices, -1, config.head_size) for part in (q, k, v))
    distances = jnp.tile(jnp.arange(tokens), heads // config.kv_heads)[:, None] - jnp.arange(tokens)
    visible = (distances >= 0) & (distances < (config.window or tokens))
    scores = q @ k.mT * config.head_size**-0.5
    mixed = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)) @ v
    return mixed.reshape(batch, heads, tokens, -1).swapaxes(1, 2)


def attention(
    config: Config, params: Params, x: Array, span: Span | None = None, cache: KVCache | None = None
) -> tuple[Array, KVCache | None]:
    """The residual stream after causal self-attention, and the cache with these tokens."""
    q, k, v = _queries_keys_values(config, params, x, positions_of(span, x.shape[1]))
    if span is None or cache is None:
        mixed = _attend_within(config, q, k, v)
    else:
        mixed, cache = attend_to_cache(q, k, v, span, cache, window=config.window)
    return x + _linear(config, params, "attn_output", lax.collapse(mixed, 2)), cache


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
    probabilities = jax.nn.softmax(
        _linear(config, params, "ffn_gate_inp", normed).astype(jnp.float32)
    )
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
    return x + (by_token * router_weights[..., None]).sum(axis=1).reshape(x.shape).astype(x.dtype)


def _passing_cache_on(feed_forward: Callable[[Params, Array], Array]) -> Sublayer:
    def sublayer(
        params: Params, x: Array, span: Span | None = None, cache: KVCache | None = None
    ) -> tuple[Array, KVCache | None]:
        return feed_forward(params, x), cache

    return sublayer


_empty_cache = jax.jit(KVCache.empty, static_argnums=range(5))
_grown_cache = jax.jit(KVCache.grown, static_argnums=1)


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

    def embed(self, params: Params, tokens: Array, span: Span | None = None) -> Array:
        x = _lookup(params, "token_embd", tokens)
        if not self._config.family.rope:
            # Padding may lie past the last position, where a lookup would give NaN.
            positions = jnp.minimum(positions_of(span, tokens.shape[1]), self.context - 1)
            x += _lookup(params, "position_embd", positions)
        return x

    def head(self, params: Params, x: Array) -> Array:
        weight = params.get("output.weight", params["token_embd.weight"]).astype(x.dtype)
        normed = _norm(self._config, params, "output_norm", x)
        return _with_adapter(params, "output", normed, jnp.einsum("...i,oi->...o", normed, weight))

    def cache(
        self,
        layer: int,
        batch: int,
        length: int,
        format: CacheFormat,
        earlier: KVCache | None = None,
    ) -> KVCache:
        if earlier is not None:
            return _grown_cache(earlier, length)
        return _empty_cache(batch, length, self._config.kv_heads, self._config.head_size, format)


@functools.cache
def built_in(config: Config) -> Decoder:
    """Models of one config share it, and so share their compiled programs."""
    return _BuiltInDecoder(config)
