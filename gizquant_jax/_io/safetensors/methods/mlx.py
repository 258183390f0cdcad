"""MLX's layers: affine integers, MXFP4, MXFP8 and NVFP4."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._formats.affine import Affine
from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.safetensors.methods import layers, weights
from gizquant_jax._io.safetensors.methods.layers import E4M3, Layer
from gizquant_jax._io.safetensors.methods.settings import Settings, disagreement
from gizquant_jax._io.safetensors.methods.streams import Codes
from gizquant_jax._io.safetensors.methods.weights import Grid

_WIDTHS = {"affine": (2, 3, 4, 5, 6, 8), "mxfp4": (4,), "nvfp4": (4,), "mxfp8": (8,)}
_FIXED_GROUP_SIZES = {"mxfp4": 32, "nvfp4": 16, "mxfp8": 32}


def detect(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> bool:
    return Settings.of(config).method == "MLX"


def from_tensors(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> dict[str, Entry]:
    settings = Settings.of(config)

    def read(layer: Layer) -> Entry:
        overrides = settings.get(layer.name)
        if not isinstance(overrides, dict):
            return _read_layer(layer, settings)
        # mlx-lm leaves the mode out of an affine layer's overrides, whatever the default is.
        implied = {"mode": "affine"} if "biases" in layer else {}
        return _read_layer(layer, settings.updated(implied | overrides))

    return layers.imported("MLX", tensors, lambda layer: layer.has("weight", ("uint32",)), read)


def _read_layer(layer: Layer, settings: Settings) -> Entry:
    mode = settings.choice("mode", _WIDTHS, "affine")
    bits = settings.choice("bits", _WIDTHS[mode])
    why = settings.describe("bits", "group_size")
    weight = layer.claim_matrix("weight", ("uint32",), stacked=True)
    *rows, words = weight.spec.shape
    inputs, spare_bits = divmod(32 * words, bits)
    if mode in _FIXED_GROUP_SIZES:
        settings.choice("group_size", (_FIXED_GROUP_SIZES[mode],))
    grid = Grid((*rows, inputs), settings.group_size())
    if spare_bits or inputs % (grid.inputs or inputs):
        raise disagreement(f"its rows of {words} words are no whole groups for {why}")

    def codes() -> Codes:
        return Codes.along_rows(weight.read(), bits)

    if (mode == "affine") != layer.has("scales", FLOAT_DTYPES) and "scales" in layer:
        held = layer.parts["scales"].spec.dtype
        raise disagreement(f"its scales are {held}, but the config says mode={mode!r}")
    scales = grid.claim(layer, "scales", FLOAT_DTYPES if mode == "affine" else ("uint8",), why)
    if mode == "mxfp4":
        return weights.mxfp4(grid, codes, scales)
    if mode == "nvfp4":
        return weights.nvfp4(grid, codes, scales, lambda: np.ones(rows[:-1]))
    if mode == "mxfp8":
        return weights.fp8(grid, weight, scales, E4M3)
    scale_dtype = scales.spec.dtype.name
    offsets = grid.claim(layer, "biases", (scale_dtype,), why)
    return weights.packed(
        Affine(bits, grid.block_size, "offset", scale_dtype),
        grid.shape,
        codes,
        lambda: {"scales": grid.by_row(scales.read()), "offsets": grid.by_row(offsets.read())},
    )
