"""The config and the tokenizer files by which transformers knows a decoder."""

import dataclasses
import json
from typing import Any

import numpy as np
import tokenizers
from gguf import Keys

from gizquant_jax._io.checkpoint import Checkpoint
from gizquant_jax.errors import GizquantError, error_context
from gizquant_jax.models import _hf_config, _rope, _special_tokens
from gizquant_jax.models._architectures import GPT2, LLAMA, MIXTRAL, QWEN2, QWEN3, QWEN3_MOE
from gizquant_jax.models._config import Config
from gizquant_jax.models._settings import gguf_values
from gizquant_jax.models._tokenizer import Tokenizer

_MODEL_TYPES = {
    GPT2: ("gpt2", "GPT2LMHeadModel"),
    LLAMA: ("llama", "LlamaForCausalLM"),
    MIXTRAL: ("mixtral", "MixtralForCausalLM"),
    QWEN2: ("qwen2", "Qwen2ForCausalLM"),
    QWEN3: ("qwen3", "Qwen3ForCausalLM"),
    QWEN3_MOE: ("qwen3_moe", "Qwen3MoeForCausalLM"),
}
_LLAMA3_ORIGINAL_CONTEXT = 8192


def config_values(config: Config) -> dict[str, Any]:
    """A config.json, but for the vocabulary. It is read back, to see that it says the same."""
    model_type, class_name = _MODEL_TYPES[config.family]
    values = {
        "architectures": [class_name],
        "model_type": model_type,
        "tie_word_embeddings": config.tied,
        **(_gpt2_values(config) if config.family is GPT2 else _llama_values(config)),
    }
    with error_context("its config.json"):
        written = _hf_config.read(values)
    if difference := _difference(config, written):
        raise GizquantError(
            f"transformers' {model_type} has no setting for this model's {difference}; "
            "save it as a .gguf"
        )
    return values


def _difference(config: Config, other: Config) -> str | None:
    same_rope = np.allclose(
        [*config.frequencies, config.rope_scaling.magnitude],
        [*other.frequencies, other.rope_scaling.magnitude],
        rtol=1e-5,
        atol=0,
    )
    if not same_rope:
        return "rope_scaling"
    names = (field.name for field in dataclasses.fields(config) if field.name != "rope_scaling")
    return next((name for name in names if getattr(config, name) != getattr(other, name)), None)


def _gpt2_values(config: Config) -> dict[str, Any]:
    return {
        "n_layer": config.layers,
        "n_embd": config.width,
        "n_inner": config.hidden,
        "n_head": config.heads,
        "n_positions": config.context,
        "layer_norm_epsilon": config.epsilon,
    }


def _llama_values(config: Config) -> dict[str, Any]:
    values: dict[str, Any] = {
        "num_hidden_layers": config.layers,
        "hidden_size": config.width,
        "intermediate_size": config.hidden,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "max_position_embeddings": config.context,
        "rms_norm_eps": config.epsilon,
        "rope_theta": config.rope_base,
        "rope_scaling": _rope_values(config),
    }
    if "attn_output" in config.biases:
        values["attention_bias"] = True
    if "ffn_up" in config.biases:
        values["mlp_bias"] = True
    if config.experts:
        values |= {
            "num_local_experts": config.experts,
            "num_experts_per_tok": config.active_experts,
        }
    if config.family is QWEN3_MOE:
        values["num_experts"] = values.pop("num_local_experts")
        values["moe_intermediate_size"] = config.hidden
        values["norm_topk_prob"] = config.normalizes_router_weights
    return values


def _rope_values(config: Config) -> dict[str, Any] | None:
    scaling = config.rope_scaling
    if scaling.gguf_type == "yarn":
        return {
            "rope_type": "yarn",
            "factor": scaling.factor,
            "original_max_position_embeddings": scaling.original_context,
            "attention_factor": scaling.magnitude,
        }
    factor = max(scaling.divisors)
    if factor == min(scaling.divisors):
        return None if factor == 1 else {"rope_type": "linear", "factor": factor}
    # A GGUF has only the divisors. The ramp is the same for any original context.
    original_context = min(_LLAMA3_ORIGINAL_CONTEXT, config.context // 2)
    low, high = _rope.llama3_ramp(config.rope_base, scaling.divisors, original_context)
    return {
        "rope_type": "llama3",
        "factor": factor,
        "original_max_position_embeddings": original_context,
        "low_freq_factor": low,
        "high_freq_factor": high,
    }


def json_bytes(values: dict[str, Any]) -> bytes:
    return (json.dumps(values, indent=2) + "\n").encode()


def token_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    """The keys of config.json and generation_config.json that name special tokens."""
    return {"bos_token_id": tokenizer.begin, "eos_token_id": list(tokenizer.ends) or None}


def tokenizer_files(tokenizer: Tokenizer, described: Checkpoint) -> dict[str, bytes]:
    """The files for a tokenizer that a checkpoint's GGUF keys describe, by name."""
    inner = tokenizers.Tokenizer.from_str(tokenizer.inner.to_str())
    if tokenizer.adds_begin and tokenizer.begin is not None:
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            single="begin $A",
            pair="begin $A begin:1 $B:1",
            special_tokens=[
                {
                    "id": "begin",
                    "ids": [tokenizer.begin],
                    "tokens": [inner.id_to_token(tokenizer.begin)],
                }
            ],
        )
    texts = _special_tokens.of_checkpoint(described).texts
    roles = ("bos", "eos", "unk", "sep", "pad", "mask")
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    settings |= {f"{role}_token": texts[role] for role in roles if role in texts}
    if templates := _templates(gguf_values(described)):
        named = [{"name": name, "template": source} for name, source in templates.items()]
        settings["chat_template"] = templates["default"] if [*templates] == ["default"] else named
    return {
        "tokenizer.json": inner.to_str().encode(),
        "tokenizer_config.json": json_bytes(settings),
        "generation_config.json": json_bytes(token_ids(tokenizer)),
    }


def _templates(keys: dict[str, Any]) -> dict[str, str]:
    prefix = Keys.Tokenizer.CHAT_TEMPLATE
    return {
        key.removeprefix(prefix).lstrip(".") or "default": source
        for key, source in keys.items()
        if key == prefix or key.startswith(f"{prefix}.")
    }
