"""A Hugging Face decoder as the checkpoint that llama.cpp expects."""

import dataclasses
from typing import Any

import jax
import numpy as np
from gguf import GGUFValueType

from gizquant_jax._io.checkpoint import Checkpoint, Entry
from gizquant_jax._ops import api as ops
from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _chat, _tokenizer
from gizquant_jax.models._config import Config
from gizquant_jax.models._hf_config import GGUF_KEYS, epsilon_key
from gizquant_jax.models._tensor_names import ROPE_DIVISORS, Roles, roles_of


def _typed(value: Any) -> tuple[list[int], Any]:
    kinds = {bool: GGUFValueType.BOOL, float: GGUFValueType.FLOAT32, str: GGUFValueType.STRING}
    if isinstance(value, list):
        return [GGUFValueType.ARRAY, kinds.get(type(value[0]), GGUFValueType.INT32)], value
    return [kinds.get(type(value), GGUFValueType.UINT32)], value


def _model_values(config: Config, vocabulary: int) -> dict[str, Any]:
    values = {key: getattr(config, field) for field, key in GGUF_KEYS.items()}
    values[epsilon_key(config.architecture)] = config.epsilon
    # llama.cpp has no window for this family, and up to its length none is needed.
    values["context_length"] = min(config.context, config.window or config.context)
    if config.architecture != "gpt2":
        values |= dict.fromkeys(
            ("attention.value_length", "rope.dimension_count"), config.head_size
        )
        values |= {"rope.freq_base": config.rope_base, "vocab_size": vocabulary}
    named = {f"{config.architecture}.{key}": value for key, value in values.items()}
    return {"general.architecture": config.architecture, **named}


def _chat_template(checkpoint: Checkpoint) -> dict[str, str]:
    keys = {f"{_chat.GGUF_KEY}.{name}": text for name, text in _chat.sources_of(checkpoint).items()}
    return {key.removesuffix(".default"): text for key, text in keys.items()}


def _entry(config: Config, part: str, entry: Entry) -> Entry:
    spec, in_block = entry.spec, part.startswith("blk.")
    turned = in_block and config.inputs_first and spec.ndim == 2
    paired = config.architecture == "llama" and part.split(".")[-2] in ("attn_q", "attn_k")
    wide = spec.ndim == 1 or part == "position_embd.weight" or entry.packed
    dtype = np.dtype(np.float32) if wide else spec.dtype

    def read() -> np.ndarray:
        value = entry.read()
        value = np.asarray(ops.decode(value, dtype) if entry.packed else value, dtype)
        if paired:  # llama.cpp turns neighbours together, where transformers turns the halves.
            value = value.reshape(-1, 2, config.head_size // 2, *spec.shape[1:]).swapaxes(1, 2)
        return value.T if turned else value.reshape(spec.shape)

    return Entry(jax.ShapeDtypeStruct(spec.shape[::-1] if turned else spec.shape, dtype), read)


def _entries(checkpoint: Checkpoint, roles: Roles) -> dict[str, Entry]:
    config = roles.config
    entries = {k: _entry(config, k, checkpoint.entries[name]) for k, name in roles.names.items()}
    if config.rope_divisors:
        if config.architecture != "llama":
            raise GizquantError(f"llama.cpp's {config.architecture} takes no such rope_scaling")
        entries[ROPE_DIVISORS] = Entry.of(np.array(config.rope_divisors, np.float32))
    return entries


def as_gguf(checkpoint: Checkpoint) -> Checkpoint:
    """The same model with GGUF's names, orientation and keys. Its weights are read dense."""
    roles = roles_of(checkpoint)
    values = {
        **_model_values(roles.config, roles.vocabulary),
        **_tokenizer.gguf_values(_tokenizer.of_checkpoint(checkpoint), roles.vocabulary),
        **_chat_template(checkpoint),
    }
    keys = {key: _typed(value) for key, value in values.items()}
    return dataclasses.replace(
        Checkpoint(_entries(checkpoint, roles)), files=checkpoint.files, gguf_keys=keys
    )
