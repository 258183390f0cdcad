"""The two ways in which a GGUF holds a decoder's matrices otherwise than transformers does.

It has GPT-2's matrices transposed. It has the rows of Llama's queries and keys in pairs, since
llama.cpp rotates neighbours together where transformers rotates the two halves of a head.
`Model.params` follows transformers, whichever container it came from.
"""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.unpacked import take_rows
from gizquant_jax._io.checkpoint import Checkpoint, Entry
from gizquant_jax._ops import api as ops
from gizquant_jax._trees import KeyPath
from gizquant_jax.errors import DenseWarning
from gizquant_jax.models._config import IN_PAIRS, Config
from gizquant_jax.models._tensor_names import AnyConfig, Roles

Parts = dict[str, Entry]
"""A decoder's tensors by their names in GGUF, oriented as in transformers."""


def parts_of(checkpoint: Checkpoint, roles: Roles[AnyConfig]) -> tuple[AnyConfig, Parts]:
    """The decoder of a checkpoint, as if transformers had saved it. No value changes."""
    config = roles.config
    if not isinstance(config, Config):
        return config, {part: checkpoint.entries[name] for part, name in roles.names.items()}
    parts = {}
    for part, name in roles.names.items():
        entry = checkpoint.entries[name]
        if config.inputs_first != config.family.hf_inputs_first and _is_block_matrix(part, entry):
            entry = _transposed(entry)
        elif config.rope_pairs and _is_rotary(part):
            if _rows_can_move(entry):
                entry = _with_rows_moved(entry, config.head_size, into_pairs=False)
            else:
                part = part.removesuffix(".weight") + IN_PAIRS
        parts[part] = entry
    inputs_first = config.family.hf_inputs_first
    return dataclasses.replace(config, rope_pairs=False, inputs_first=inputs_first), parts


def path_of(part: str) -> KeyPath:
    """Where `Model.params` has a part."""
    if not part.startswith("blk."):
        return [part]
    _, layer, name = part.split(".", 2)
    return ["blk", int(layer), name]


def for_transformers(config: Config, parts: Mapping[str, Entry]) -> Parts:
    """The parts, with all rows in halves."""
    return dict(_in_order(config, part, entry, in_pairs=False) for part, entry in parts.items())


def for_gguf(config: Config, parts: Mapping[str, Entry]) -> dict[str, Entry]:
    """The parts as a GGUF has them: the inverse of `parts_of`."""
    entries = {}
    for part, entry in parts.items():
        if config.inputs_first and _is_block_matrix(part, entry):
            entry = _transposed(entry)
        name, entry = _in_order(config, part, entry, config.family.gguf_rope_pairs)
        entries[name] = entry
    return entries


def decoded(entry: Entry) -> Entry:
    """The entry of a packed weight's values in float32."""
    spec = jax.ShapeDtypeStruct(entry.spec.shape, np.float32)
    return Entry(spec, lambda: np.asarray(ops.decode(entry.read(), jnp.float32)))


def _in_order(config: Config, part: str, entry: Entry, in_pairs: bool) -> tuple[str, Entry]:
    """A part under its usual name, with any rotary rows in pairs or in halves."""
    is_in_pairs = part.endswith(IN_PAIRS)
    part = part.replace(IN_PAIRS, ".weight")
    if not _is_rotary(part) or is_in_pairs == in_pairs:
        return part, entry
    if not _rows_can_move(entry):
        warnings.warn(
            f"the rows of queries and keys need another order here, which they cannot take in "
            f"{entry.packed_spec.format}, so they are written dense",
            DenseWarning,
            stacklevel=1,
        )
        entry = decoded(entry)
    return part, _with_rows_moved(entry, config.head_size, into_pairs=in_pairs)


def _is_block_matrix(part: str, entry: Entry) -> bool:
    return part.startswith("blk.") and entry.spec.ndim == 2


def _is_rotary(part: str) -> bool:
    return part.rpartition(".")[0].endswith((".attn_q", ".attn_k"))


def _rows_can_move(entry: Entry) -> bool:
    """A trellis mixes each row with its neighbours. So does a weight packed the wrong way round."""
    if not entry.packed:
        return True
    weight = entry.packed_spec
    return weight.input_axes == (1,) and weight.scheme.decoding.has_separate_rows


def _mapped(entry: Entry, spec: Any, change: Callable[[Any], Any]) -> Entry:
    return Entry(spec, lambda: change(entry.read()), entry.marker)


def _transposed(entry: Entry) -> Entry:
    if entry.packed:
        return _mapped(entry, entry.packed_spec.T, lambda weight: weight.T)
    spec = jax.ShapeDtypeStruct(entry.spec.shape[::-1], entry.spec.dtype)
    return _mapped(entry, spec, lambda array: np.ascontiguousarray(array.T))


@jax.jit
def _packed_rows(weight: Quantized, rows: jax.Array) -> Quantized:
    return take_rows(weight, rows, weight.view)


def _with_rows_moved(entry: Entry, head_size: int, into_pairs: bool) -> Entry:
    """The two halves of each head's rows become its even and odd rows, or the other way."""
    of_head = (2, head_size // 2) if into_pairs else (head_size // 2, 2)

    def moved(tensor: Any) -> Any:
        rows = np.arange(tensor.shape[0]).reshape(-1, *of_head).swapaxes(1, 2).ravel()
        return _packed_rows(tensor, rows) if entry.packed else tensor[rows]

    return _mapped(entry, entry.spec, moved)
