"""A decoder's `Config` from a config.json, read as transformers reads it.

Each key that changes transformers' logits for a model type is understood here, or refused. All
other keys are ignored, as transformers ignores them. The tests trace which keys it reads.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _rope
from gizquant_jax.models._architectures import ARCHITECTURES, MIXTRAL
from gizquant_jax.models._config import FAMILIES, Architecture, Config
from gizquant_jax.models._settings import Settings

_UNSUPPORTED = ("per_layer_config", "text_config", "decoder", "generator")
"""Sections that transformers lets stand in for the decoder's own settings."""
_CLASSES_OF_THE_DECODER = ("AutoConfig", "AutoModel", "AutoModelForCausalLM")
_GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_QKV = ("attn_q", "attn_k", "attn_v")
_ATTENTION = (*_QKV, "attn_output")
_FEED_FORWARD = ("ffn_gate", "ffn_up", "ffn_down")


def read(values: Mapping[str, Any]) -> Config:
    """The decoder of a config.json."""
    if not values:
        raise GizquantError("there is no config.json beside the weights; name the model's folder")
    model_type = str(values.get("model_type"))
    if model_type not in _READERS:
        raise Settings(values).unsupported("model_type")
    reader, defaults = _READERS[model_type]
    settings = Settings({**defaults, **values})
    for key in _UNSUPPORTED:
        if isinstance(settings.get(key), dict) and settings.get(key):
            raise settings.unsupported(key)
    own_classes = settings.get("auto_map")  # The author's code may compute anything.
    if isinstance(own_classes, dict) and own_classes.keys() & _CLASSES_OF_THE_DECODER:
        raise GizquantError(str(settings.unsupported("auto_map")))  # transformers lacks it too.
    settings.require("is_encoder_decoder", False)
    if not settings.get("is_causal", True):
        raise settings.unsupported("is_causal")
    return reader(settings, ARCHITECTURES[FAMILIES[model_type]])


def _gpt2(settings: Settings, family: Architecture) -> Config:
    settings.require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    settings.require("add_cross_attention", False)
    settings.require("scale_attn_by_inverse_layer_idx", False)
    if not settings.flag("scale_attn_weights", True):
        raise settings.unsupported("scale_attn_weights")
    sizes = {
        key: settings.count(alias, settings.count(key)) for alias, key in _GPT2_ALIASES.items()
    }
    return Config(
        family=family,
        layers=sizes["n_layer"],
        width=sizes["n_embd"],
        hidden=settings.count("n_inner", 4 * sizes["n_embd"]),
        heads=sizes["n_head"],
        kv_heads=sizes["n_head"],
        head_size=sizes["n_embd"] // sizes["n_head"],
        context=sizes["n_positions"],
        epsilon=settings.epsilon("layer_norm_epsilon", 1e-5),
        tied=settings.flag("tie_word_embeddings", True),
        biases=family.matrices,
        inputs_first=True,
    )


def _llama_family(
    settings: Settings, family: Architecture, biases: tuple[str, ...], window: int | None
) -> Config:
    settings.require("hidden_act", "silu", "swish")
    width = settings.count("hidden_size")
    heads = settings.count("num_attention_heads")
    head_size = settings.count("head_dim", width // heads)
    rope_base, rope_scaling = _rotary(settings, head_size)
    return Config(
        family=family,
        layers=settings.count("num_hidden_layers"),
        width=width,
        hidden=settings.count("intermediate_size"),
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", heads),
        head_size=head_size,
        context=settings.count("max_position_embeddings"),
        epsilon=settings.epsilon("rms_norm_eps", 1e-6),
        tied=settings.flag("tie_word_embeddings", False),
        biases=biases,
        rope_base=rope_base,
        rope_scaling=rope_scaling,
        window=window,
    )


def _llama(settings: Settings, family: Architecture) -> Config:
    biases: tuple[str, ...] = _ATTENTION if settings.flag("attention_bias", False) else ()
    if settings.flag("mlp_bias", False):
        biases += _FEED_FORWARD
    return _llama_family(settings, family, biases, window=None)


def _mistral(settings: Settings, family: Architecture) -> Config:
    has_window = settings.get("sliding_window") is not None
    slides = _all_layers_slide(settings, default=has_window)
    window = settings.count("sliding_window") if slides else None
    return _llama_family(settings, family, (), window)


def _qwen2(settings: Settings, family: Architecture) -> Config:
    return _llama_family(settings, family, _QKV, _qwen_window(settings))


def _qwen3(settings: Settings, family: Architecture) -> Config:
    biases = _ATTENTION if settings.flag("attention_bias", False) else ()
    return _llama_family(settings, family, biases, _qwen_window(settings))


def _with_experts(settings: Settings, config: Config) -> Config:
    """transformers has two names for their number, and the second rules."""
    experts = settings.count("num_experts", settings.count("num_local_experts"))
    active_experts = settings.count("num_experts_per_tok")
    return dataclasses.replace(config, experts=experts, active_experts=active_experts)


def _mixtral(settings: Settings, _: Architecture) -> Config:
    window = None if settings.get("sliding_window") is None else settings.count("sliding_window")
    return _with_experts(settings, _llama_family(settings, MIXTRAL, (), window))


def _qwen3_moe(settings: Settings, family: Architecture) -> Config:
    settings.require("decoder_sparse_step", 1)
    settings.require("mlp_only_layers", [])
    biases = _ATTENTION if settings.flag("attention_bias", False) else ()
    slides = settings.flag("use_sliding_window", False) and settings.get("sliding_window")
    window = settings.count("sliding_window") if slides else None
    return dataclasses.replace(
        _with_experts(settings, _llama_family(settings, family, biases, window)),
        hidden=settings.count("moe_intermediate_size"),
        normalizes_router_weights=settings.flag("norm_topk_prob", False),
    )


def _all_layers_slide(settings: Settings, default: bool) -> bool:
    """Whether `layer_types` gives every layer a sliding window, or none. A mix is refused."""
    layer_types = settings.get("layer_types")
    if layer_types is None:
        return default
    if isinstance(layer_types, list) and len(layer_types) >= settings.count("num_hidden_layers"):
        for name, slides in (("full_attention", False), ("sliding_attention", True)):
            if all(layer_type == name for layer_type in layer_types):
                return slides
    raise settings.unsupported("layer_types")


def _qwen_window(settings: Settings) -> int | None:
    enabled = settings.flag("use_sliding_window", False) and settings.get("sliding_window")
    if settings.get("layer_types") is not None:
        slides = _all_layers_slide(settings, default=False)
        if slides and not enabled:
            raise settings.unsupported("layer_types")
    elif enabled and settings.get("max_window_layers") != 0:
        # The layers from this one on have the window.
        if settings.count("max_window_layers", 28) < settings.count("num_hidden_layers"):
            raise settings.unsupported("use_sliding_window")
        slides = False
    else:
        slides = enabled
    return settings.count("sliding_window") if slides else None


def _rotary(settings: Settings, head_size: int) -> tuple[float, _rope.Scaling]:
    """The base of the rotary frequencies, and their scaling."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    if not isinstance(settings.get(key, {}), dict):
        raise settings.invalid(key, "an object")
    rope = Settings(settings.get(key, {}), prefix=f"{key}.")
    base = rope.number("rope_theta", settings.number("rope_theta", 10000, above=1), above=1)
    if any(isinstance(value, dict) for value in settings.get(key, {}).values()):
        raise settings.unsupported(key)  # These are the parameters of each type of layer.
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type == "default":
        return base, _rope.UNSCALED

    # transformers reads these only for scaled frequencies.
    settings.require("partial_rotary_factor", 1)
    rope.require("partial_rotary_factor", 1)
    context = settings.count("max_position_embeddings")
    original_context = rope.count("original_max_position_embeddings", context)
    original_context = settings.count("original_max_position_embeddings", original_context)
    if rope_type == "linear":
        scaling = _rope.linear(rope.number("factor"))
    elif rope_type == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        scaling = _rope.llama3(base, head_size, rope.number("factor"), original_context, low, high)
    elif rope_type == "yarn":
        factor = rope.number("factor", context / original_context)
        scaling = _yarn(rope, base, head_size, factor, original_context)
    else:
        raise settings.unsupported(key)
    return base, scaling


def _yarn(
    rope: Settings, base: float, head_size: int, factor: float, original_context: int
) -> _rope.Scaling:
    scaling = _rope.yarn(
        base,
        head_size,
        factor,
        original_context,
        beta_fast=rope.number("beta_fast", _rope.YARN_BETA_FAST),
        beta_slow=rope.number("beta_slow", _rope.YARN_BETA_SLOW),
        truncate=rope.flag("truncate", True),
    )
    magnitude = scaling.magnitude
    if all([rope.get("mscale"), rope.get("mscale_all_dim")]):
        magnitude = _rope.yarn_magnitude(factor, rope.number("mscale"))
        magnitude /= _rope.yarn_magnitude(factor, rope.number("mscale_all_dim"))
    return dataclasses.replace(scaling, magnitude=rope.number("attention_factor", magnitude))


_READERS: dict[str, tuple[Callable[[Settings, Architecture], Config], dict[str, float]]] = {
    "gpt2": (_gpt2, {"n_embd": 768, "n_positions": 1024, "n_head": 12, "n_layer": 12}),
    "llama": (_llama, {"max_position_embeddings": 2048}),
    "mistral": (
        _mistral,
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "mixtral": (
        _mixtral,
        {
            **{"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5},
            **{"rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
        },
    ),
    "qwen3_moe": (
        _qwen3_moe,
        {
            **{"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096},
            **{"intermediate_size": 6144, "moe_intermediate_size": 768},
            **{"num_local_experts": 128, "num_experts_per_tok": 8},
        },
    ),
    "qwen2": (_qwen2, {"max_position_embeddings": 32768, "sliding_window": 4096}),
    "qwen3": (_qwen3, {"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128}),
}
"""For each model type, its reader and the values that transformers gives to absent keys."""
