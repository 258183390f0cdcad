"""GPTQ's layers, as AutoGPTQ, GPTQModel and auto-round write them."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from gizquant_jax._core.numbers import FLOAT_DTYPES, ceil_div
from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.safetensors.methods import auto_round, layers, overrides, streams, weights
from gizquant_jax._io.safetensors.methods.layers import WORDS, Layer
from gizquant_jax._io.safetensors.methods.settings import Settings, disagreement
from gizquant_jax._io.safetensors.methods.streams import Codes
from gizquant_jax._io.safetensors.methods.weights import Grid

_IS_V1 = {"gptq": True, "gptq_v2": False}


def detect(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> bool:
    settings = Settings.of(config)
    if settings.method == "auto-round":
        return auto_round.layout(settings) in _IS_V1
    return settings.method == "gptq"


def from_tensors(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> dict[str, Entry]:
    settings = Settings.of(config)
    _layout(settings)
    read = overrides.layer_reader(settings, _read_layer)
    return layers.imported("GPTQ", tensors, lambda layer: "qweight" in layer, read)


def _layout(settings: Settings) -> str:
    settings.refuse_extensions()
    settings.choice("pack_dtype", ("int32", "torch.int32"), "int32")
    if settings.method == "auto-round":
        return auto_round.layout(settings)
    keys = [key for key in ("checkpoint_format", "format") if settings.get(key)]
    layouts = {settings.choice(key, _IS_V1) for key in keys}
    if len(layouts) > 1:
        raise disagreement(f"the config says both {settings.describe(*keys)}")
    return layouts.pop() if layouts else "gptq"


def _zero_points(words: np.ndarray, bits: int, outputs: int, is_v1: bool) -> np.ndarray:
    """uint8 `[outputs, groups]`. Version 1 stores each less one."""
    if not is_v1:
        return streams.unpack(Codes.along_rows(words, bits, outputs), bits)
    if bits == 3:
        return (_zero_points(words, bits, outputs, is_v1=False) + 1) % 8
    # The ones were subtracted from whole words, so a zero point of 0 borrowed from its neighbour.
    one_in_each_field = np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    return _zero_points(words.view(np.uint32) + one_in_each_field, bits, outputs, is_v1=False)


def _read_layer(layer: Layer, settings: Settings) -> Entry:
    layout = _layout(settings)
    bits = settings.choice("bits", (2, 3, 4, 8))
    why = settings.describe("bits", "group_size")
    qweight = layer.claim_matrix("qweight", WORDS)
    words, outputs = qweight.spec.shape
    inputs = words * 32 // bits
    group_index = None
    if "g_idx" in layer:
        lengths = [(length,) for length in range(inputs, (words - 1) * 32 // bits, -1)]
        group_index = layer.claim("g_idx", ("int32", "int64"), *lengths, why=why)
        inputs = group_index.spec.size
    grid = Grid((outputs, inputs), settings.group_size(-1))
    groups = grid.scales_shape[1]
    scales = layer.claim("scales", FLOAT_DTYPES, (groups, outputs), why=why)
    qzeros = layer.claim("qzeros", WORDS, (groups, ceil_div(outputs * bits, 32)), why=why)

    def zero_points() -> np.ndarray:
        points = _zero_points(qzeros.read(), bits, outputs, _IS_V1[layout])
        one_off = (1 << (bits - 1)) + (1 if _IS_V1[layout] else -1)
        if settings.get("sym") and (points == one_off).all():
            raise disagreement(
                f"its qzeros are not those of a symmetric layer in the checkpoint_format {layout}, "
                "but those of the other version"
            )
        return points

    weight_of = functools.partial(
        weights.integers,
        grid,
        bits,
        scales=weights.transformed(scales, np.transpose),
        zero_points=zero_points,
    )
    return weights.with_group_index(
        grid, group_index, lambda: Codes.down_columns(qweight.read(), bits, inputs), weight_of
    )
