"""A decoder's `Config` from the keys of a GGUF file, and into them, as llama.cpp reads them."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gguf import Keys

from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _rope
from gizquant_jax.models._architectures import ARCHITECTURES, LLAMA, MIXTRAL, QWEN3_MOE
from gizquant_jax.models._config import Architecture, Config
from gizquant_jax.models._settings import Settings

ROPE_DIVISORS = "rope_freqs.weight"
"""The tensor with a divisor for each rotary frequency."""

_ARCH = "{arch}"
_OLD_LINEAR_FACTOR = "{arch}.rope.scale_linear"


def _epsilon_key(family: Architecture) -> str:
    return Keys.Attention.LAYERNORM_RMS_EPS if family.rms_norm else Keys.Attention.LAYERNORM_EPS


def read(
    keys: Mapping[str, Any], tensors: Collection[str], rope_divisors: np.ndarray | None
) -> Config:
    """The decoder that a file's keys and tensor names describe. Unknown keys of it are refused."""
    name = str(keys.get(Keys.General.ARCHITECTURE))
    if name not in ARCHITECTURES:
        raise Settings(keys).unsupported(Keys.General.ARCHITECTURE)
    family = ARCHITECTURES[name]
    settings = _ArchitectureSettings(keys, name)
    if family is LLAMA and settings.get(Keys.LLM.EXPERT_COUNT):
        family = MIXTRAL
    width = settings.count(Keys.LLM.EMBEDDING_LENGTH)
    heads = settings.count(Keys.Attention.HEAD_COUNT)
    config = Config(
        family=family,
        layers=settings.count(Keys.LLM.BLOCK_COUNT),
        width=width,
        hidden=settings.count(Keys.LLM.FEED_FORWARD_LENGTH),
        heads=heads,
        kv_heads=settings.count(Keys.Attention.HEAD_COUNT_KV, heads),
        head_size=settings.count(Keys.Attention.KEY_LENGTH, width // heads),
        context=settings.count(Keys.LLM.CONTEXT_LENGTH),
        epsilon=settings.epsilon(_epsilon_key(family), 1e-5),
        tied="output.weight" not in tensors,
        biases=tuple(part for part in family.matrices if f"blk.0.{part}.bias" in tensors),
        rope_base=settings.number(Keys.Rope.FREQ_BASE, 10000, above=1),
        rope_pairs=family.gguf_rope_pairs,
    )
    scaling = _scaling(settings, config)
    if rope_divisors is not None:
        scaling = _with_divisors(scaling, config, rope_divisors)
    settings.require(Keys.Rope.DIMENSION_COUNT, config.head_size)
    settings.require(Keys.Attention.VALUE_LENGTH, config.head_size)
    settings.require(Keys.Attention.CAUSAL, True)
    config = _with_experts(settings, config)
    settings.get(Keys.LLM.VOCAB_SIZE)
    if unknown := settings.unread():
        raise settings.unsupported(unknown[0])
    return dataclasses.replace(config, rope_scaling=scaling)


def _with_experts(settings: Settings, config: Config) -> Config:
    if config.family not in (MIXTRAL, QWEN3_MOE):
        settings.require(Keys.LLM.EXPERT_COUNT, 0)
        settings.require(Keys.LLM.EXPERT_USED_COUNT, 0)
        return config
    active, hidden = settings.count(Keys.LLM.EXPERT_USED_COUNT), config.hidden
    if config.family is QWEN3_MOE:
        hidden = settings.count(Keys.LLM.EXPERT_FEED_FORWARD_LENGTH, max(hidden // active, 1))
    settings.require(Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH, 0)
    experts = settings.count(Keys.LLM.EXPERT_COUNT)
    return dataclasses.replace(config, hidden=hidden, experts=experts, active_experts=active)


class _ArchitectureSettings(Settings):
    """The keys under an architecture's name, looked up by the templates of `gguf.Keys`."""

    def __init__(self, keys: Mapping[str, Any], name: str) -> None:
        suffixes = {key.removeprefix(name): keys[key] for key in keys if key.startswith(f"{name}.")}
        super().__init__({_ARCH + suffix: value for suffix, value in suffixes.items()})
        self._name = name

    def name_of(self, key: str) -> str:
        return self._name + key.removeprefix(_ARCH)


def _scaling(settings: Settings, config: Config) -> _rope.Scaling:
    scaling_type = settings.get(Keys.Rope.SCALING_TYPE, "linear")
    settings.get(_OLD_LINEAR_FACTOR)
    has_factor = settings.get(Keys.Rope.SCALING_FACTOR) is not None
    factor_key = Keys.Rope.SCALING_FACTOR if has_factor else _OLD_LINEAR_FACTOR
    factor = settings.number(factor_key) if settings.get(factor_key) else 1.0
    original_context = settings.count(Keys.Rope.SCALING_ORIG_CTX_LEN, config.context)
    settings.get(Keys.Rope.SCALING_FINETUNED)
    # llama.cpp's converter may write these, but llama.cpp does not read them for our families.
    settings.require(Keys.Rope.SCALING_YARN_BETA_FAST, _rope.YARN_BETA_FAST)
    settings.require(Keys.Rope.SCALING_YARN_BETA_SLOW, _rope.YARN_BETA_SLOW)
    settings.require(Keys.Rope.SCALING_TYPE, "none", "linear", "yarn")
    if scaling_type == "none" or factor == 1:
        scaling = _rope.UNSCALED
    elif scaling_type == "linear":
        scaling = _rope.linear(factor)
    else:
        scaling = _rope.yarn(config.rope_base, config.head_size, factor, original_context)
    magnitude = scaling.magnitude * settings.number(Keys.Rope.SCALING_ATTN_FACTOR, 1)
    return dataclasses.replace(scaling, magnitude=magnitude)


def _with_divisors(scaling: _rope.Scaling, config: Config, divisors: np.ndarray) -> _rope.Scaling:
    if not config.family.gguf_rope_divisors:
        raise GizquantError(f"{ROPE_DIVISORS!r} has no place in a {config.architecture} decoder")
    if divisors.shape != (config.head_size // 2,) or not (divisors > 0).all():
        raise GizquantError(
            f"{ROPE_DIVISORS!r} is not {config.head_size // 2} positive numbers; write it again"
        )
    combined = divisors.astype(np.float64) * scaling.divisors
    return _rope.Scaling(tuple(combined.tolist()), scaling.magnitude)


def _check_llama_cpp_runs(config: Config) -> None:
    family = config.family
    if biases := [part for part in config.biases if part not in family.gguf_biases]:
        feature = f"bias on {biases[-1]} (attention_bias or mlp_bias)"
    elif not family.gguf_free_head_size and config.heads * config.head_size != config.width:
        feature = f"head_dim of {config.head_size} with {config.heads} heads in {config.width}"
    elif config.rope_scaling.gguf_type is None and not family.gguf_rope_divisors:
        feature = "rope_scaling but linear, and YaRN with its usual ramp"
    elif not config.normalizes_router_weights:
        feature = "router without norm_topk_prob"
    else:
        return
    raise GizquantError(f"llama.cpp's {family.name} takes no {feature}; write safetensors instead")


def _rope_values(config: Config) -> dict[str, Any]:
    scaling = config.rope_scaling
    values: dict[str, Any] = {
        Keys.Rope.DIMENSION_COUNT: config.head_size,
        Keys.Rope.FREQ_BASE: config.rope_base,
    }
    if scaling.gguf_type in ("linear", "yarn"):
        values[Keys.Rope.SCALING_TYPE] = scaling.gguf_type
        values[Keys.Rope.SCALING_FACTOR] = scaling.factor
    implied_magnitude = 1.0
    if scaling.gguf_type == "yarn":
        values[Keys.Rope.SCALING_ORIG_CTX_LEN] = scaling.original_context
        implied_magnitude = _rope.yarn_magnitude(scaling.factor)
    if not math.isclose(scaling.magnitude, implied_magnitude):
        values[Keys.Rope.SCALING_ATTN_FACTOR] = scaling.magnitude / implied_magnitude
    return values


def values_of(config: Config, vocabulary: int) -> dict[str, Any]:
    """The keys of a decoder. Without a `gguf_type`, its scaling also needs `ROPE_DIVISORS`."""
    _check_llama_cpp_runs(config)
    values: dict[str, Any] = {
        Keys.General.ARCHITECTURE: config.architecture,
        Keys.LLM.BLOCK_COUNT: config.layers,
        Keys.LLM.EMBEDDING_LENGTH: config.width,
        Keys.LLM.FEED_FORWARD_LENGTH: config.hidden,
        # llama.cpp has no sliding window for these families, and up to its length none is needed.
        Keys.LLM.CONTEXT_LENGTH: min(config.context, config.window or config.context),
        Keys.Attention.HEAD_COUNT: config.heads,
        Keys.Attention.HEAD_COUNT_KV: config.kv_heads,
        Keys.Attention.KEY_LENGTH: config.head_size,
        _epsilon_key(config.family): config.epsilon,
    }
    if config.experts:
        values[Keys.LLM.EXPERT_COUNT] = config.experts
        values[Keys.LLM.EXPERT_USED_COUNT] = config.active_experts
    if config.family is QWEN3_MOE:
        values[Keys.LLM.EXPERT_FEED_FORWARD_LENGTH] = config.hidden
    if config.family.rope:
        values[Keys.Attention.VALUE_LENGTH] = config.head_size
        values[Keys.LLM.VOCAB_SIZE] = vocabulary
        values |= _rope_values(config)
    return {key.format(arch=config.architecture): value for key, value in values.items()}
