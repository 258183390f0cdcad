"""A model of transformers from its config alone: its code and its constants, without weights."""

import json
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from gizquant_jax._io.checkpoint import CONFIG
from gizquant_jax.errors import GizquantError

_CHOOSE_CODE = ("auto_map", "custom_pipelines", "attn_implementation", "experts_implementation")
"""The keys by which a config can name code in a repository, such as a kernel."""
_ASK_FOR_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def _without(values: Any, keys: tuple[str, ...]) -> Any:
    if not isinstance(values, dict):
        return values
    return {
        key: _without(value, keys)
        for key, value in values.items()
        if not key.lstrip("_").startswith(keys)
    }


def _config_of(values: Mapping[str, Any]) -> Any:
    if not values:
        raise GizquantError("there is no config.json beside the weights; name the model's folder")
    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise GizquantError(
            f"transformers {transformers.__version__} has no model_type = {model_type!r:.200}, and "
            "code from a repository is never run; upgrade transformers, or build the module "
            "yourself for `gq.torch.from_module`"
        )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(_without(values, _CHOOSE_CODE)))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _named_class(config: Any) -> Any:
    """The class that saved the checkpoint, or None if the config names none."""
    if not config.architectures:
        return None
    name = str(config.architectures[0])
    found = getattr(transformers, name, None)
    if not isinstance(found, type) or not issubclass(found, transformers.PreTrainedModel):
        raise GizquantError(
            f"transformers has no class {name!r:.200}, and code from a repository is never run; "
            "upgrade transformers, or build the module yourself for `gq.torch.from_module`"
        )
    return found


def _built(config: Any, causal: bool) -> Any:
    named = _named_class(config)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if causal and (not is_causal or config.is_encoder_decoder):
        raise GizquantError(
            f"model_type = {config.model_type!r} is no causal language model; open it with "
            "`gq.torch.load`"
        )
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if named is not None and not causal:
        return named._from_config(config, **options)
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    return auto.from_config(config, trust_remote_code=False, **options)


def _compute_constants(module: Any) -> None:
    """Buffers such as rotary frequencies are in no file. transformers, too, initializes them."""
    saved = module.state_dict().keys()
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        if name not in saved and buffer.is_meta:
            path, _, attribute = name.rpartition(".")
            unset = torch.nan if buffer.is_floating_point() else 0
            values = torch.full(buffer.shape, unset, dtype=buffer.dtype)
            module.get_submodule(path).register_buffer(attribute, values, persistent=False)
    module.initialize_weights()


def _warn_of_own_code(values: Mapping[str, Any], module: Any) -> None:
    classes = values.get("auto_map")
    if isinstance(classes, dict) and any(str(key).startswith("AutoModel") for key in classes):
        warnings.warn(
            f"the model's repository has code of its own (auto_map), which is never run; "
            f"transformers' {type(module).__name__} runs in its place",
            stacklevel=1,
        )


def build(values: Mapping[str, Any], causal: bool) -> Any:
    """The model of a config.json in float32, with its weights on the meta device.

    If `causal`, it is transformers' causal language model for that config, and gives only logits.
    """
    try:
        config = _config_of(_without(values, (*_ASK_FOR_OUTPUTS, "return_dict") if causal else ()))
        with torch.device("meta"):
            module = _built(config, causal)
        _compute_constants(module)
    except GizquantError:
        raise
    except Exception as error:  # transformers raises errors of every type for a wrong config.
        cause = " ".join(str(error).split())
        raise GizquantError(
            f"transformers cannot build the model ({type(error).__name__}: {cause:.400}); correct "
            "its config.json"
        ) from error
    _warn_of_own_code(values, module)
    return module.eval()
