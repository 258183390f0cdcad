"""A Hugging Face decoder as the checkpoint that llama.cpp expects."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gguf import GGUFValueType, Keys

from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._io.checkpoint import Checkpoint, Entry
from gizquant_jax._io.gguf import files as gguf
from gizquant_jax.models import (
    _chat,
    _gguf_config,
    _gguf_vocabulary,
    _orientation,
    _special_tokens,
    _tokenizer,
)
from gizquant_jax.models._config import Config
from gizquant_jax.models._finite import check_finite
from gizquant_jax.models._special_tokens import END_ROLES, GGUF_ID_KEYS, LLAMA_CPP_END_TOKENS
from gizquant_jax.models._tensor_names import roles_of
from gizquant_jax.models._tokenizer import Tokenizer

_VALUE_TYPES = {bool: GGUFValueType.BOOL, float: GGUFValueType.FLOAT32, str: GGUFValueType.STRING}


def as_gguf(checkpoint: Checkpoint) -> Checkpoint:
    """The same model with GGUF's names, orientation and keys. Other formats are read dense."""
    roles = roles_of(checkpoint)
    config = roles.config
    values = _gguf_config.values_of(config, roles.vocabulary)
    values |= _tokenizer_values(checkpoint, roles.vocabulary)
    values |= _template_values(checkpoint)
    parts = {part: _checked(name, checkpoint.entries[name]) for part, name in roles.names.items()}
    entries = entries_of(config, parts)
    if config.rope_scaling.gguf_type is None:
        divisors = np.array(config.rope_scaling.divisors, np.float32)
        entries[_gguf_config.ROPE_DIVISORS] = Entry.of(divisors)
    keys = {key: (_types(value), value) for key, value in values.items()}
    return Checkpoint(entries, files=checkpoint.files, gguf_keys=keys)


def _types(value: Any) -> list[int]:
    if isinstance(value, list):
        return [GGUFValueType.ARRAY, _VALUE_TYPES.get(type(value[0]), GGUFValueType.INT32)]
    return [_VALUE_TYPES.get(type(value), GGUFValueType.UINT32)]


def _tokenizer_values(checkpoint: Checkpoint, vocabulary: int) -> dict[str, Any]:
    tokenizer = _tokenizer.of_checkpoint(checkpoint)
    special = _special_tokens.of_checkpoint(checkpoint)
    values = _gguf_vocabulary.values_of(tokenizer.inner, vocabulary)
    ids = {
        role: _tokenizer.ids_of(tokenizer.inner, special, role)
        for role in GGUF_ID_KEYS
        if role not in END_ROLES
    }
    ids["bos"] = [] if tokenizer.begin is None else [tokenizer.begin]
    for role, tokens in ids.items():
        if tokens and tokens[0] < vocabulary:
            values[GGUF_ID_KEYS[role]] = tokens[0]
    for role, token in zip(END_ROLES, _ends(tokenizer, vocabulary), strict=False):
        values[GGUF_ID_KEYS[role]] = token

    # transformers follows tokenizer.json's post-processor, whatever tokenizer_config.json says.
    values[Keys.Tokenizer.ADD_BOS] = tokenizer.adds_begin and Keys.Tokenizer.BOS_ID in values
    probe = tokenizer.inner.encode("a")
    appends_end = probe.special_tokens_mask[-1:] == [1] and probe.ids[-1] in tokenizer.ends[:1]
    values[Keys.Tokenizer.ADD_EOS] = appends_end
    return values


def _ends(tokenizer: Tokenizer, vocabulary: int) -> list[int]:
    """The end tokens, with those that most need one of GGUF's three keys first."""
    ends = [token for token in tokenizer.ends if token < vocabulary]
    known = [end for end in ends[1:] if tokenizer.inner.id_to_token(end) in LLAMA_CPP_END_TOKENS]
    need_key = [end for end in ends if end not in known]
    if lost := need_key[len(END_ROLES) :]:
        message = f"GGUF holds three end tokens, so generation will not stop on the ids {lost}"
        warnings.warn(message, stacklevel=1)
    return need_key + known


def _template_values(checkpoint: Checkpoint) -> dict[str, Any]:
    sources = _chat.sources_of(checkpoint)
    values: dict[str, Any] = {}
    if "default" in sources:
        values[Keys.Tokenizer.CHAT_TEMPLATE] = sources.pop("default")
    if sources:
        values[Keys.Tokenizer.CHAT_TEMPLATES] = list(sources)
    for name, source in sources.items():
        values[Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name)] = source
    return values


def entries_of(config: Config, parts: Mapping[str, Entry]) -> dict[str, Entry]:
    """The tensors in GGUF's orientation, and in types that llama.cpp runs."""
    typed = {part: _with_gguf_type(config, part, entry) for part, entry in parts.items()}
    return _orientation.for_gguf(config, typed)


def stays_packed(config: Config, part: str, weight: Quantized) -> bool:
    """Whether llama.cpp runs this part as it is packed."""
    is_transposed = config.inputs_first and part.startswith("blk.")
    summed_axis = 0 if is_transposed else weight.ndim - 1
    is_matrix = _is_multiplied(part, weight.ndim) and weight.input_axes == (summed_axis,)
    scale_is_lost = weight.format == "nvfp4" and not gguf.applies_tensor_scale(
        config.architecture, part
    )
    return is_matrix and gguf.has_block_type(weight) and not scale_is_lost


def _is_multiplied(part: str, axes: int) -> bool:
    """llama.cpp multiplies by packed and 16-bit matrices, but takes all else only in float32."""
    return axes >= 2 and not part.endswith(("position_embd.weight", "gate_inp.weight"))


def _with_gguf_type(config: Config, part: str, entry: Entry) -> Entry:
    spec = entry.spec
    if entry.packed:
        if not stays_packed(config, part, entry.packed_spec):
            return _orientation.decoded(entry)
        float32 = np.dtype(np.float32)
        return Entry(
            entry.packed_spec.replace(dtype=float32), lambda: entry.read().replace(dtype=float32)
        )
    if _is_multiplied(part, spec.ndim) and spec.dtype in (jnp.float16, jnp.bfloat16):
        return entry
    return Entry(
        jax.ShapeDtypeStruct(spec.shape, np.float32), lambda: np.asarray(entry.read(), np.float32)
    )


def _checked(name: str, entry: Entry) -> Entry:
    def read() -> Any:
        check_finite(name, tensor := entry.read())
        return tensor

    return Entry(entry.spec, read)
