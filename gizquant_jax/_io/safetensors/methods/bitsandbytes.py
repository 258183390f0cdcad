"""bitsandbytes' NF4, FP4 and INT8 layers. Their tensors need no config."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gizquant_jax._core.numbers import FLOAT_DTYPES, ceil_div
from gizquant_jax._formats import scaled
from gizquant_jax._io.checkpoint import Entry, checked_shape, parse_json, require
from gizquant_jax._io.safetensors.methods import layers, weights
from gizquant_jax._io.safetensors.methods.layers import Layer
from gizquant_jax._io.safetensors.methods.settings import (
    Settings,
    disagreement,
    is_size,
    unsupported,
)
from gizquant_jax._io.safetensors.methods.streams import Codes
from gizquant_jax._io.safetensors.methods.weights import Grid, Read

STATE = "weight.quant_state.bitsandbytes__"
"""With the type's name, the tensor that holds a layer's settings as JSON."""

_FORMATS = {"nf4": scaled.NF4, "fp4": scaled.BNB_FP4}
_STATE_KEYS = {"quant_type", "blocksize", "dtype", "shape"}
_NESTED_KEYS = {"nested_blocksize", "nested_dtype", "nested_offset"}
_STORAGE_DTYPES = ("uint8", "int8", *FLOAT_DTYPES, "float64")
_MAX_STATE_BYTES = 1 << 16
_INT8_MAX = 127


def _split(name: str) -> tuple[str, str]:
    """The 4-bit layers' tensors are named as if they were parts of the weight."""
    layer, weight, rest = f".{name}".rpartition(".weight.")
    return (layer[1:], f"weight.{rest}") if weight else layers.split_at_last_dot(name)


def _is_telltale(part: str) -> bool:
    return part == "SCB" or part.startswith(STATE)


def detect(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> bool:
    if method := Settings.of(config).method:
        return method == "bitsandbytes"
    return any(_is_telltale(_split(name)[1]) for name in tensors)


def from_tensors(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> dict[str, Entry]:
    settings = Settings.of(config)
    settings.refuse_extensions()
    read = functools.partial(_read_layer, settings)
    return layers.imported(
        "bitsandbytes", tensors, lambda layer: any(map(_is_telltale, layer.parts)), read, _split
    )


def _read_layer(settings: Settings, layer: Layer) -> Entry:
    bits, other = (8, "load_in_4bit") if "SCB" in layer else (4, "load_in_8bit")
    if settings.get(other):
        raise disagreement(f"it has {bits} bits, but the config says {settings.describe(other)}")
    return _read_int8(layer) if bits == 8 else _read_4_bits(settings, layer)


def _read_int8(layer: Layer) -> Entry:
    weight = layer.claim_matrix("weight", ("int8",))
    grid = Grid(weight.spec.shape)
    largest = weights.widened(grid.claim(layer, "SCB", FLOAT_DTYPES))
    order = layer.claim("weight_format", ("uint8",), (), (1,)) if "weight_format" in layer else None

    def codes() -> Codes:
        if order and (format := order.read().item()):
            raise unsupported(f"the tiled weight_format {format}", "save it with a newer release")
        return Codes.along_rows(weight.read().view(np.uint8) ^ np.uint8(0x80), 8)

    scales = weights.transformed(largest, lambda values: values / np.float32(_INT8_MAX))
    return weights.integers(grid, 8, codes, scales, zero_points=None)


def _state(settings: Settings, layer: Layer) -> Settings:
    part = next(part for part in layer.parts if part.startswith(STATE))
    text = layer.claim(part, ("uint8",))
    require(text.nbytes < _MAX_STATE_BYTES, "its quant_state is too long")
    state = Settings(parse_json(text.read().tobytes(), "its quant_state"))
    if unknown := sorted(state.values.keys() - _STATE_KEYS - _NESTED_KEYS):
        raise unsupported(f"{unknown[0]} in its quant_state")
    quant_type = state.choice("quant_type", _FORMATS)
    require(part == STATE + quant_type, f"its {part} says {state.describe('quant_type')}")
    if settings.get("bnb_4bit_quant_type", quant_type) != quant_type:
        said = settings.describe("bnb_4bit_quant_type")
        raise disagreement(f"it is {quant_type}, but the config says {said}")
    return state


def _block_size(state: Settings, key: str) -> int:
    size = state.get(key)
    require(is_size(size), f"its quant_state says {state.describe(key)}")
    return size


def _absmax(layer: Layer, state: Settings, blocks: int) -> Read:
    """The float32 scale of each block. With double quantization, those are quantized too."""
    why = f"its quant_state's {state.describe('shape', 'blocksize')}"
    if not _NESTED_KEYS & state.values.keys():
        return weights.widened(layer.claim("weight.absmax", FLOAT_DTYPES, (blocks,), why=why)).read
    size, offset = _block_size(state, "nested_blocksize"), state.get("nested_offset")
    require(type(offset) in (int, float), "its quant_state has no nested_offset")
    codes = layer.claim("weight.absmax", ("uint8",), (blocks,), why=why)
    table = layer.claim("weight.nested_quant_map", ("float32",), (256,))
    scales = layer.claim("weight.nested_absmax", ("float32",), (ceil_div(blocks, size),))

    def read() -> np.ndarray:
        levels = table.read()[codes.read()]
        return levels * scales.read()[np.arange(blocks) // size] + np.float32(offset)

    return read


def _read_4_bits(settings: Settings, layer: Layer) -> Entry:
    state = _state(settings, layer)
    shape = checked_shape(state.get("shape"), "its weight")
    count = math.prod(shape)
    if len(shape) < 2 or not count:
        raise unsupported(f"a weight of the shape {list(shape)}, which is no matrix,")
    # For sharded training the bytes may pose as floats.
    weight = layer.claim("weight", _STORAGE_DTYPES)
    require(weight.nbytes == ceil_div(count, 2), f"its weight is not of the shape {list(shape)}")
    block_size = _block_size(state, "blocksize")
    absmax = _absmax(layer, state, ceil_div(count, block_size))
    table = layer.claim("weight.quant_map", ("float32",), (16,))
    # The matrix was flattened first, so blocks may run on into the next row. Our groups do not.
    grid = Grid(shape, math.gcd(block_size, shape[-1]))

    def codes() -> Codes:
        data = weight.read().reshape(-1).view(np.uint8)
        if shape[-1] % 2 == 0:
            return Codes.along_rows(data.reshape(*shape[:-1], -1), 4).high_nibbles_first()
        nibbles = np.stack([data >> 4, data & 15], axis=-1).reshape(-1)
        return Codes.along_rows(nibbles[:count].reshape(shape), 8)

    def scale_arrays() -> dict[str, np.ndarray]:
        blocks = np.arange(0, count, grid.inputs) // block_size
        return {"scales": grid.by_row(absmax()[blocks])}

    def codebook() -> np.ndarray:
        return np.broadcast_to(table.read(), (*shape[:-2], 16))

    format = _FORMATS[state.choice("quant_type", _FORMATS)]
    scheme = dataclasses.replace(format, block_size=grid.block_size)
    return weights.packed(scheme, shape, codes, scale_arrays, codebook)
