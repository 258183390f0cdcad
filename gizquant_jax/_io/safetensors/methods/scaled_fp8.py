"""ComfyUI's older "scaled FP8", whose layers have no marker."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.safetensors.methods import layers, weights
from gizquant_jax._io.safetensors.methods.layers import E4M3, FLOAT8, Layer
from gizquant_jax._io.safetensors.methods.settings import unsupported
from gizquant_jax._io.safetensors.methods.weights import Grid

_FLAG = "scaled_fp8"
"""The tensor that announces the form. Only its dtype means anything."""
_SCALE = "scale_weight"


def _part(name: str) -> str:
    return layers.split_at_last_dot(name)[1]


def detect(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> bool:
    def is_scaled(name: str, entry: Entry) -> bool:
        is_fp8 = _part(name) == "weight" and entry.spec.dtype.name in FLOAT8
        return is_fp8 and name.removesuffix("weight") + _SCALE in tensors

    return any(_part(name) == _FLAG or is_scaled(name, entry) for name, entry in tensors.items())


def from_tensors(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> dict[str, Entry]:
    flags = [entry.spec.dtype.name for name, entry in tensors.items() if _part(name) == _FLAG]
    dtype_of_bytes = next((dtype for dtype in flags if dtype in FLOAT8), E4M3)

    def read(layer: Layer) -> Entry:
        scale = layer.claim(_SCALE, FLOAT_DTYPES, (), (1,), (1, 1))
        if layer.has("weight", FLOAT_DTYPES):
            return _left_dense(layer.claim("weight", FLOAT_DTYPES), scale)
        weight = layer.claim_matrix("weight", (*FLOAT8, "uint8"))
        dtype = None if layer.has("weight", FLOAT8) else dtype_of_bytes
        return weights.fp8(Grid.whole(weight.spec.shape), weight, scale, dtype)

    others = {name: entry for name, entry in tensors.items() if _part(name) != _FLAG}
    return layers.imported("scaled FP8", others, lambda layer: _SCALE in layer, read)


def _left_dense(weight: Entry, scale: Entry) -> Entry:
    """ComfyUI gives every linear layer a scale, even those that it leaves in wider floats."""

    def read() -> np.ndarray:
        if scale.read().item() != 1:
            raise unsupported(f"a {_SCALE} other than 1 for a weight of {weight.spec.dtype}")
        return weight.read()

    return dataclasses.replace(weight, read=read)
