"""ComfyUI's layers that we read but do not write: FP8, MXFP8, NVFP4 and convrot W4A4."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._formats.affine import Affine
from gizquant_jax._io.checkpoint import Entry, require
from gizquant_jax._io.safetensors.methods import weights
from gizquant_jax._io.safetensors.methods.layers import E4M3, E8M0, Layer, Shape
from gizquant_jax._io.safetensors.methods.settings import Settings, unsupported
from gizquant_jax._io.safetensors.methods.streams import Codes
from gizquant_jax._io.safetensors.methods.weights import Grid
from gizquant_jax.tiles import round_up

HARMLESS_SETTINGS = ("full_precision_matrix_mult", "orig_dtype", "orig_shape", "per_row")
DEFAULT_ROTATION = 256

_TILE_ROWS, _TILE_COLUMNS = 128, 4


def read_layer(layer: Layer, marker: Mapping[str, Any]) -> Entry:
    """The layer whose marker names one of `FORMATS`."""
    read, understood = FORMATS[marker["format"]]
    if unknown := sorted(marker.keys() - {"format", *understood, *HARMLESS_SETTINGS}):
        raise unsupported(f"{unknown[0]} in its marker")
    return weights.with_pre_quant_scale(layer, read(layer, Settings(marker)))


def _read_fp8(layer: Layer, marker: Settings) -> Entry:
    dtype = marker.get("format")
    weight = layer.claim_matrix("weight", (dtype, "uint8"), stacked=True)
    grid = Grid.whole(weight.spec.shape)
    return weights.fp8(grid, weight, grid.claim(layer, "weight_scale", FLOAT_DTYPES), dtype)


def _unpadded(padded: Shape, multiple: int, marker: Settings) -> Shape:
    """A weight's true shape, if its marker has it. Its tensor has only the padded one."""
    stated = marker.get("orig_shape", list(padded))
    has_sizes = isinstance(stated, list) and all(type(size) is int for size in stated)
    fits = has_sizes and tuple(round_up(size, multiple) for size in stated) == padded
    require(fits or stated == list(padded), f"its marker says {marker.describe('orig_shape')}")
    return tuple(stated)


def _tiled_scales(layer: Layer, grid: Grid, dtypes: tuple[str, ...]) -> Entry:
    """Scales in the order of Blackwell's matrix cores. Their shape does not show it."""
    outputs, groups = grid.scales_shape
    rows, columns = round_up(outputs, _TILE_ROWS), round_up(groups, _TILE_COLUMNS)

    def untiled(scales: np.ndarray) -> np.ndarray:
        # A tile interleaves four runs of 32 rows.
        tiles = scales.reshape(rows // _TILE_ROWS, -1, 32, 4, _TILE_COLUMNS)
        return tiles.transpose(0, 3, 2, 1, 4).reshape(rows, columns)[:outputs, :groups]

    return weights.transformed(layer.claim("weight_scale", dtypes, (rows, columns)), untiled)


def _read_mxfp8(layer: Layer, marker: Settings) -> Entry:
    group_size = marker.choice("group_size", (32,), 32)
    weight = layer.claim_matrix("weight", (E4M3, "uint8"))
    grid = Grid(_unpadded(weight.spec.shape, group_size, marker), group_size)
    return weights.fp8(grid, weight, _tiled_scales(layer, grid, E8M0), E4M3)


def _read_nvfp4(layer: Layer, marker: Settings) -> Entry:
    group_size = marker.choice("group_size", (16,), 16)
    weight = layer.claim_matrix("weight", ("uint8",))
    padded, _ = weights.nibble_pairs(weight)
    outputs, inputs = shape = _unpadded(padded, group_size, marker)
    grid = Grid(shape, group_size)
    return weights.nvfp4(
        grid,
        lambda: Codes.along_rows(weight.read()[:outputs], 4, inputs).high_nibbles_first(),
        _tiled_scales(layer, grid, (E4M3, "uint8")),
        Grid.whole(shape).claim(layer, "weight_scale_2", FLOAT_DTYPES).read,
    )


def _read_convrot_w4a4(layer: Layer, marker: Settings) -> Entry:
    marker.choice("convrot", (True,), True)
    marker.choice("quant_group_size", (64,), 64)  # Only the activations have such groups.
    weight = layer.claim_matrix("weight", ("int8", "uint8"))
    shape, _ = weights.nibble_pairs(weight)
    rotation_size = marker.choice(
        "convrot_groupsize", [4**n for n in range(1, 7)], DEFAULT_ROTATION
    )
    require(shape[1] % rotation_size == 0, f"{shape[1]} inputs do not fill its rotation")
    grid = Grid(shape)
    scales = weights.widened(grid.claim(layer, "weight_scale", FLOAT_DTYPES))
    return weights.packed(
        Affine(4, None, None, "float32", rotation_size),
        shape,
        # Flipping the top bit of two's complement makes codes count from the lowest level.
        lambda: Codes.along_rows(weight.read().view(np.uint8) ^ np.uint8(0x88), 4),
        lambda: {"scales": grid.by_row(scales.read())},
    )


FORMATS: dict[str, tuple[Callable[[Layer, Settings], Entry], tuple[str, ...]]] = {
    "float8_e4m3fn": (_read_fp8, ()),
    "float8_e5m2": (_read_fp8, ()),
    "mxfp8": (_read_mxfp8, ("group_size",)),
    "nvfp4": (_read_nvfp4, ("group_size",)),
    "convrot_w4a4": (
        _read_convrot_w4a4,
        ("convrot", "convrot_groupsize", "quant_group_size", "linear_dtype"),
    ),
}
"""The reader of each format, and the keys that its markers may have."""
