"""The method "fp8": DeepSeek's and Qwen's blocks, or one scale for each weight."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.safetensors.methods import layers, weights
from gizquant_jax._io.safetensors.methods.layers import E8M0, FLOAT8, Layer
from gizquant_jax._io.safetensors.methods.settings import Settings, disagreement, unsupported
from gizquant_jax._io.safetensors.methods.weights import Grid

_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale")
"""Each of them multiplies, in spite of the first one's name."""
_SCALE_DTYPES = (*FLOAT_DTYPES, *E8M0)
_ELEMENT = re.compile(r"e4m3|e5m2")
_FP4_GROUP_SIZE = 32


def detect(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> bool:
    return Settings.of(config).method == "fp8"


def from_tensors(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> dict[str, Entry]:
    settings = Settings({"expert_dtype": config.get("expert_dtype"), **Settings.of(config).values})
    settings.refuse_extensions()

    def split(name: str) -> tuple[str, str]:
        """Stacked experts are a parameter `P` with `P_scale_inv`, and have no `.weight`."""
        parameter = name.removesuffix("_scale_inv")
        is_pair = parameter in tensors and f"{parameter}_scale_inv" in tensors
        if is_pair and not parameter.endswith("weight"):
            return parameter, "weight" + name.removeprefix(parameter)
        return layers.split_at_last_dot(name)

    def is_quantized(layer: Layer) -> bool:
        return "weight_scale_inv" in layer or layer.has("weight", ("int8", *FLOAT8))

    return layers.imported(
        "FP8", tensors, is_quantized, functools.partial(_read_layer, settings), split
    )


def _dtypes(settings: Settings) -> list[str]:
    """Those that `fmt` allows. Loaders go by the tensor's dtype, so writers spell `fmt` freely."""
    fmt = str(settings.get("fmt", "")).lower()
    if "fnuz" in fmt:  # AMD's variant has another exponent bias.
        raise unsupported(settings.describe("fmt"))
    element = _ELEMENT.search(fmt)
    return [dtype for dtype in FLOAT8 if not element or element[0] in dtype]


def _read_layer(settings: Settings, layer: Layer) -> Entry:
    scale_name = next((name for name in _SCALE_NAMES if name in layer), _SCALE_NAMES[0])
    if layer.has("weight", ("int8",)):
        return _read_fp4_expert(settings, layer, scale_name)
    weight = layer.claim_matrix("weight", _dtypes(settings), stacked=True)
    grid = Grid.whole(weight.spec.shape)
    if settings.get("weight_block_size"):  # Short blocks at the edges hide it from the shapes.
        outputs, inputs = settings.block("weight_block_size")
        grid = Grid(weight.spec.shape, inputs, outputs)
    scales = grid.claim(layer, scale_name, _SCALE_DTYPES, settings.describe("weight_block_size"))
    return weights.fp8(grid, weight, scales)


def _read_fp4_expert(settings: Settings, layer: Layer, scale_name: str) -> Entry:
    if settings.get("expert_dtype") != "fp4":
        said = settings.describe("expert_dtype")
        raise disagreement(f"its weight is int8, which means FP4, but the config says {said}")
    shape, codes = weights.nibble_pairs(layer.claim_matrix("weight", ("int8",), stacked=True))
    grid = Grid(shape, _FP4_GROUP_SIZE)
    return weights.mxfp4(grid, codes, grid.claim(layer, scale_name, _SCALE_DTYPES))
