"""What a decoder looks like, from a Hugging Face config or from a GGUF file's keys."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gizquant_jax.errors import GizquantError
from gizquant_jax.models._architectures import ARCHITECTURES
from gizquant_jax.models._config import FAMILIES, Config

# Options that would change the result, with the only values that are implemented.
_GPT2_OPTIONS: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "pruned_heads": ({},),
}
_LLAMA_OPTIONS = {
    "hidden_act": ("silu", "swish"),
    "use_sliding_window": (False, None),
    "partial_rotary_factor": (1, None),
    "rope_interleaved": (False,),
    "is_causal": (True,),
}
_FOREIGN = {"quantization_config": (None,), "auto_map": (None,)}

GGUF_KEYS = {
    "layers": "block_count",
    "width": "embedding_length",
    "hidden": "feed_forward_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "head_size": "attention.key_length",
    "context": "context_length",
}


def _refuse(option: str, value: Any) -> GizquantError:
    return GizquantError(
        f"{option} = {value!r} is not supported by the built-in GPT-2 and Llama-family decoders; "
        "use `gizquant_jax.fuse` with your own model code"
    )


def from_json(found: Mapping[str, Any]) -> Config:
    """The decoder of a config.json."""
    if not found:
        raise GizquantError("there is no config.json beside the weights; name the model's folder")
    if str(kind := found.get("model_type")) not in FAMILIES:
        raise _refuse("model_type", kind)
    for option, values in {
        **(_GPT2_OPTIONS if kind == "gpt2" else _LLAMA_OPTIONS),
        **_FOREIGN,
    }.items():
        if found.get(option, values[0]) not in values:
            raise _refuse(option, found[option])
    try:
        return _gpt2(found) if kind == "gpt2" else _llama(found)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise GizquantError(f"config.json lacks a value, or has a wrong one ({error})") from None


def _gpt2(found: Mapping[str, Any]) -> Config:
    width, heads = found["n_embd"], found["n_head"]
    return Config(
        family=ARCHITECTURES["gpt2"],
        layers=found["n_layer"],
        width=width,
        hidden=found.get("n_inner") or 4 * width,
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        context=found["n_positions"],
        epsilon=float(found.get("layer_norm_epsilon", 1e-5)),
        tied=found.get("tie_word_embeddings", True),
        inputs_first=True,
    )


def _llama(found: Mapping[str, Any]) -> Config:
    kind, width, heads = found["model_type"], found["hidden_size"], found["num_attention_heads"]
    if set(found.get("layer_types") or ()) - {"full_attention"}:
        raise _refuse("layer_types", found["layer_types"])
    rope = dict(found.get("rope_scaling") or found.get("rope_parameters") or {})
    config = Config(
        family=ARCHITECTURES[FAMILIES[kind]],
        layers=found["num_hidden_layers"],
        width=width,
        hidden=found["intermediate_size"],
        heads=heads,
        kv_heads=found.get("num_key_value_heads") or heads,
        head_size=found.get("head_dim") or (128 if kind == "qwen3" else width // heads),
        context=found["max_position_embeddings"],
        epsilon=float(found.get("rms_norm_eps", 1e-6)),
        tied=found.get("tie_word_embeddings", False),
        rope_base=float(rope.get("rope_theta", found.get("rope_theta", 10000))),
        window=found.get("sliding_window", 4096) if kind == "mistral" else None,
    )
    return dataclasses.replace(config, rope_divisors=_rope_divisors(rope, config.frequencies))


def _rope_divisors(rope: Mapping[str, Any], frequencies: np.ndarray) -> tuple[float, ...] | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3") or rope.get("partial_rotary_factor", 1) != 1:
        raise _refuse("rope_scaling", dict(rope))
    if kind == "default":
        return None
    kept = np.zeros_like(frequencies)
    if kind == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
    return tuple((1 / (kept + (1 - kept) / rope["factor"])).tolist())


def epsilon_key(architecture: str) -> str:
    return f"attention.layer_norm{'' if architecture == 'gpt2' else '_rms'}_epsilon"


def from_gguf(keys: Mapping[str, Any], tied: bool) -> Config:
    """The decoder that a GGUF file's keys describe."""
    if (architecture := keys.get("general.architecture", "")) not in FAMILIES.values():
        raise _refuse("general.architecture", architecture)
    prefix = f"{architecture}."
    model_keys = {
        key.removeprefix(prefix): value for key, value in keys.items() if key.startswith(prefix)
    }
    counts = {field: model_keys.pop(key, None) for field, key in GGUF_KEYS.items()}
    counts["kv_heads"] = counts["kv_heads"] or counts["heads"]
    if not counts["head_size"] and type(counts["width"]) is type(counts["heads"]) is int:
        counts["head_size"] = counts["width"] // max(counts["heads"], 1)
    config = Config(
        family=ARCHITECTURES[architecture],
        epsilon=model_keys.pop(epsilon_key(architecture), 1e-5),
        tied=tied,
        rope_base=model_keys.pop("rope.freq_base", 10000.0),
        rope_pairs=architecture == "llama",
        **counts,
    )
    usual = {
        **dict.fromkeys(("rope.dimension_count", "attention.value_length"), config.head_size),
        **dict.fromkeys(("expert_count", "expert_used_count"), 0),
        "rope.scaling.type": "none",
        "attention.causal": True,
    }
    for key, value in model_keys.items():
        if key != "vocab_size" and value != usual.get(key):
            raise _refuse(prefix + key, value)
    return config
