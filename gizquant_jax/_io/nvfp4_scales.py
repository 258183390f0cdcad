"""NVFP4's tensor scale, which files hold apart. In a GGUF, `X.scale` multiplies `X.weight`."""

import dataclasses
import math
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from gizquant_jax._formats.base import TENSOR_SCALE
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scaled import NVFP4
from gizquant_jax._io.checkpoint import Entry, require
from gizquant_jax.errors import GizquantError

UNSCALED = "token_embd.weight"
"""llama.cpp reads no scale for this tensor."""


def _scale_names(entries: Mapping[str, Entry]) -> dict[str, str]:
    return {
        name: name.removesuffix(".weight") + ".scale"
        for name, entry in entries.items()
        if entry.packed and entry.packed_spec.scheme == NVFP4
    }


def with_scales_folded_in(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """A file's tensors, with each NVFP4 weight and its scale as one."""
    scale_names = {name: scale for name, scale in _scale_names(entries).items() if scale in entries}
    folded = {
        name: _scaled(name, entries[name], entries[scale_names[name]]) for name in scale_names
    }
    absorbed = set(scale_names.values())
    return {name: folded.get(name, entries[name]) for name in entries if name not in absorbed}


def _scaled(name: str, entry: Entry, scale: Entry) -> Entry:
    stack = entry.packed_spec.stack
    is_float = not scale.packed and jnp.issubdtype(scale.spec.dtype, jnp.floating)
    fits = is_float and scale.spec.size in (1, math.prod(stack))
    require(fits, f"the scale of {name!r} is neither one float nor one for each expert")

    def read() -> Quantized:
        weight, values = entry.read(), scale.read().astype(np.float32)
        values = values.reshape(*(stack if values.size > 1 else ()), 1, 1)
        ones = np.asarray(weight.leaves[TENSOR_SCALE])
        return weight.replace(**{TENSOR_SCALE: ones * values})

    return dataclasses.replace(entry, read=read)


def with_scales_apart(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """The tensors to write, which have to be read in their order: each scale follows its weight."""
    scale_names = _scale_names(entries)
    apart: dict[str, Entry] = {}
    for name, entry in entries.items():
        if name not in scale_names:
            apart[name] = entry
            continue
        scale_name = scale_names[name]
        if scale_name in entries or scale_name in apart:
            raise GizquantError(
                f"GGUF needs the name {scale_name!r} for the scale of {name!r}; rename a tensor"
            )
        apart[name], scale = _split(name, entry)
        if name != UNSCALED:
            apart[scale_name] = scale
    return apart


def _split(name: str, entry: Entry) -> tuple[Entry, Entry]:
    pending: list[np.ndarray] = []  # Reading the weight again could mean encoding it again.

    def read_weight() -> Quantized:
        weight = entry.read()
        scales = matrix_scales(name, weight).reshape(-1)
        if name == UNSCALED and (scales != 1).any():
            raise GizquantError(
                f"llama.cpp cannot scale {name!r}, as nvfp4 needs; give it another format"
            )
        pending.append(scales)
        return weight

    spec = ShapeDtypeStruct((math.prod(entry.packed_spec.stack),), np.float32)
    return dataclasses.replace(entry, read=read_weight), Entry(spec, pending.pop)


def matrix_scales(name: str, weight: Quantized) -> np.ndarray:
    """The one tensor scale of each matrix, if other programs can read the weight's scales."""
    of_rows = np.asarray(weight.leaves[TENSOR_SCALE])[..., 0, : weight.view.outputs]
    block_scales = np.asarray(weight.leaves["scales"]).view(np.uint8)
    is_sound = (block_scales < 0x7F) | (block_scales == 0x80)  # The last is -0.
    if (of_rows != of_rows[..., :1]).any() or not is_sound.all():
        raise GizquantError(
            f"{name!r} has a scale that is negative or NaN, or several tensor scales, which "
            "NVFP4 cannot hold in this container; encode it again, or write our safetensors"
        )
    return of_rows[..., 0]
