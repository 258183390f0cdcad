"""A decoder's `Config` from a config.json, read as transformers reads it.

A key is understood if the code here reads it, and harmless if it is listed as such.
"""

import dataclasses
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _rope
from gizquant_jax.models._architectures import ARCHITECTURES, MIXTRAL
from gizquant_jax.models._config import FAMILIES, Architecture, Config
from gizquant_jax.models._settings import Settings

_HARMLESS = re.compile(
    r"""
    # Where the model came from, and how it is stored or run.
    _.* | .*_version | unsloth.* | architectures | (torch_)?dtype | name_or_path | model_name
    | is_llama_config | transformers_weights | transformers\.js_config | torchscript | use_bfloat16
    | (attn|experts)_implementation | .*flash.* | pretraining_tp | chunk_size_feed_forward
    | reorder_and_upcast_attn | use_cache | cache_implementation | return_dict.* | output_\w+s
    | base_model_[tpe]p_plan | keys_to_ignore_at_inference | output_past
    # Training, and heads for other tasks.
    | .*dropout.* | .*_pdrop | initializer_range | gradient_checkpointing | tf_legacy_loss
    | router_aux_loss_coef | router_jitter_noise
    | summary_.* | id2label | label2id | num_labels | problem_type | finetuning_task | loss_type
    | task_specific_params | is_decoder | tie_encoder_decoder | n_special | predict_special_tokens
    # The tokenizer's settings, and sizes that the tensors give.
    | .*_token_ids? | tokenizer_.* | prefix | vocab_size | n_ctx
    | (model_max|max_seq|max_sequence|seq)_len(gth)?
    # Defaults for transformers' own `generate`.
    | (max|min)_(length|new_tokens) | do_sample | early_stopping | num_beam(s|_groups)
    | temperature | top_[kp] | typical_p | .*_penalty | .*no_repeat_ngram_size | bad_words_ids
    | num_return_sequences | remove_invalid_values | .*suppress_tokens | (epsilon|eta)_cutoff
    """,
    re.VERBOSE,
)
"""Keys that cannot change a logit."""

_COMPUTATION = re.compile(
    r"rope|rotary|position|alibi|att(entio)?n|causal|mask|window|head|layer|block|norm|eps|scal"
    r"|multipl|factor|logit|cap|clip|bias|residual|embed|mlp|ffn|hidden|activation|expert|moe|quant"
    r"|(^|_)(act|qk|qkv|kv|dim|size)($|_)|text_config",
    re.IGNORECASE,
)
"""Words for what a decoder computes. transformers ignores the unlisted keys, so those without such
a word, mostly an author's notes, only get a warning."""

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
    settings.require("model_type", model_type)
    settings.require("quantization_config")
    settings.require("auto_map")
    settings.require("pruned_heads", {})
    settings.require("add_cross_attention", False)
    settings.require("is_encoder_decoder", False)
    if not settings.get("is_causal", True):
        raise settings.unsupported("is_causal")
    config = reader(settings, ARCHITECTURES[FAMILIES[model_type]])
    _check_unread(settings)
    return config


def _check_unread(settings: Settings) -> None:
    unknown = [key for key in settings.unread() if not _HARMLESS.fullmatch(key)]
    for key in unknown:
        if _COMPUTATION.search(key):
            raise GizquantError(
                f"{settings.describe(key)} is not supported, and may change what the model "
                "computes; if it does not, remove it from config.json"
            )
    if unknown:
        names = ", ".join(map(repr, unknown))
        warnings.warn(f"config.json has unknown keys, which are ignored: {names}", stacklevel=1)


def _gpt2(settings: Settings, family: Architecture) -> Config:
    settings.require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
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
    settings.require("partial_rotary_factor", 1)
    settings.require("rope_interleaved", False)
    settings.require("use_mrope", False)
    # Only some model types have these. In others they are left over from a parent model.
    for key in (
        *("attention_bias", "mlp_bias", "bias"),
        *("sliding_window", "use_sliding_window", "max_window_layers"),
    ):
        settings.get(key)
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
    if _all_layers_slide(settings, default=False):
        raise settings.unsupported("layer_types")
    settings.require("use_sliding_window", False)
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
    settings.require("shared_expert_intermediate_size", 0)
    biases = _ATTENTION if settings.flag("attention_bias", False) else ()
    slides = settings.flag("use_sliding_window", False) and settings.get("sliding_window")
    window = settings.count("sliding_window") if slides else None
    return dataclasses.replace(
        _with_experts(settings, _llama_family(settings, family, biases, window)),
        hidden=settings.count("moe_intermediate_size"),
        shares_add_to_one=settings.flag("norm_topk_prob", False),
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
    settings.get("rope_parameters")
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    if not isinstance(settings.get(key, {}), dict):
        raise settings.invalid(key, "an object")
    rope = Settings(settings.get(key, {}), prefix=f"{key}.")
    base = rope.number("rope_theta", settings.number("rope_theta", 10000, above=1), above=1)
    context = settings.count("max_position_embeddings")
    original_context = rope.count("original_max_position_embeddings", context)
    original_context = settings.count("original_max_position_embeddings", original_context)
    rope.require("partial_rotary_factor", 1)
    rope.get("finetuned")  # A note in YaRN's first models.

    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type == "default":
        rope.get("factor")
        scaling = _rope.UNSCALED
    elif rope_type == "linear":
        scaling = _rope.linear(rope.number("factor"))
    elif rope_type == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        scaling = _rope.llama3(base, head_size, rope.number("factor"), original_context, low, high)
    elif rope_type == "yarn":
        factor = rope.number("factor", context / original_context)
        scaling = _yarn(rope, base, head_size, factor, original_context)
    else:
        raise settings.unsupported(key)
    if unknown := rope.unread():
        raise rope.unsupported(unknown[0])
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
