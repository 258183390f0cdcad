"""The NVFP4 and FP8 layers of NVIDIA's Model Optimizer."""

import functools
from collections.abc import Mapping
from typing import Any

from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.safetensors.methods import layers, weights
from gizquant_jax._io.safetensors.methods.layers import E4M3, Layer
from gizquant_jax._io.safetensors.methods.settings import Settings, disagreement
from gizquant_jax._io.safetensors.methods.weights import Grid

_WEIGHT_DTYPES = {"FP8": E4M3, "NVFP4": "uint8", "NVFP4_AWQ": "uint8"}


def detect(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> bool:
    settings = Settings.of(config)
    return settings.method == "modelopt" and not quantizes_only_the_cache(settings)


def quantizes_only_the_cache(settings: Settings) -> bool:
    has_cache_scheme = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    return bool(has_cache_scheme) and not settings.get("quant_algo")


def from_tensors(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> dict[str, Entry]:
    settings = Settings.of(config)
    settings.refuse_extensions()
    algorithm = settings.choice("quant_algo", _WEIGHT_DTYPES)
    read = functools.partial(_read_layer, settings, algorithm)
    return layers.imported("ModelOpt", tensors, lambda layer: "weight_scale" in layer, read)


def _read_layer(settings: Settings, algorithm: str, layer: Layer) -> Entry:
    why = settings.describe("quant_algo")
    dtypes = (_WEIGHT_DTYPES[algorithm],)
    if "weight" in layer and not layer.has("weight", dtypes):
        held = layer.parts["weight"].spec.dtype
        raise disagreement(f"its weight is {held} beside a weight_scale, but the config says {why}")
    weight = layer.claim_matrix("weight", dtypes, stacked=True)
    if algorithm == "FP8":
        grid = Grid.whole(weight.spec.shape)
        entry = weights.fp8(grid, weight, grid.claim(layer, "weight_scale", FLOAT_DTYPES, why))
    else:
        shape, codes = weights.nibble_pairs(weight)
        grid = Grid(shape, settings.group_size(16))
        scales = grid.claim(layer, "weight_scale", (E4M3,), settings.describe("group_size"))
        tensor_scale = Grid.whole(shape).claim(layer, "weight_scale_2", FLOAT_DTYPES, why)
        entry = weights.nvfp4(grid, codes, scales, tensor_scale.read)
    return weights.with_pre_quant_scale(layer, entry)
