"""The FP8, NVFP4 and MX layers of NVIDIA's Model Optimizer."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.safetensors.methods import layers, weights
from gizquant_jax._io.safetensors.methods.layers import E4M3, E8M0, Layer
from gizquant_jax._io.safetensors.methods.settings import Settings, disagreement, first_that_fits
from gizquant_jax._io.safetensors.methods.weights import Grid

_MIXED = "MIXED_PRECISION"
"""The `quant_algo` that leaves each layer's own to `quantized_layers`."""
_SCALE, _INVERSE_SCALE = "weight_scale", "weight_scale_inv"
"""Both multiply. The second is in blocks that were taken over from a model released in FP8."""


def detect(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> bool:
    settings = Settings.of(config)
    return settings.method == "modelopt" and not quantizes_only_the_cache(settings)


def quantizes_only_the_cache(settings: Settings) -> bool:
    has_cache_scheme = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    has_no_layers = settings.get("quant_algo") == _MIXED and not settings.get("quantized_layers")
    return bool(has_cache_scheme) and (has_no_layers or not settings.get("quant_algo"))


def from_tensors(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> dict[str, Entry]:
    settings = Settings.of(config)
    settings.refuse_extensions()
    is_mixed = settings.choice("quant_algo", (*_READERS, _MIXED)) == _MIXED
    listed = settings.section("quantized_layers")
    recipes = {name: listed.section(name) for name in listed.values} if is_mixed else {"": settings}
    if not recipes:
        raise disagreement(f"the config says quant_algo={_MIXED}, but has no quantized_layers")
    distinct_recipes = list({str(recipe.values): recipe for recipe in recipes.values()}.values())

    def read(layer: Layer) -> Entry:
        own = [recipes[name] for name in _with_parents(layer.name) if name in recipes]
        return first_that_fits(own[:1] or distinct_recipes, functools.partial(_read_layer, layer))

    return layers.imported(
        "ModelOpt", tensors, lambda layer: _SCALE in layer or _INVERSE_SCALE in layer, read
    )


def _with_parents(name: str) -> Iterator[str]:
    """A layer's name, then those of the modules around it. Experts may be listed as one."""
    while name:
        yield name
        name = name.rpartition(".")[0]


def _read_layer(layer: Layer, recipe: Settings) -> Entry:
    layer.claimed.clear()  # Another recipe may have been tried.
    recipe.refuse_extensions()
    dtype, read = _READERS[recipe.choice("quant_algo", _READERS)]
    why = recipe.describe("quant_algo", "group_size")
    if "weight" in layer and not layer.has("weight", (dtype,)):
        held = layer.parts["weight"].spec.dtype
        raise disagreement(f"its weight is {held} beside a weight_scale, but the config says {why}")
    weight = layer.claim_matrix("weight", (dtype,), stacked=read in (_fp8, _nvfp4))
    return weights.with_pre_quant_scale(layer, read(layer, weight, recipe, why))


def _fp8(layer: Layer, weight: Entry, recipe: Settings, why: str) -> Entry:
    grid = Grid.whole(weight.spec.shape)
    return weights.fp8(grid, weight, grid.claim(layer, _SCALE, FLOAT_DTYPES, why))


def _fp8_rows(layer: Layer, weight: Entry, recipe: Settings, why: str) -> Entry:
    grid = Grid(weight.spec.shape)
    return weights.fp8(grid, weight, grid.claim(layer, _SCALE, FLOAT_DTYPES, why))


def _fp8_blocks(layer: Layer, weight: Entry, recipe: Settings, why: str) -> Entry:
    size = recipe.group_size(128)
    grid = Grid(weight.spec.shape, size, size)
    rows, columns = grid.scales_shape
    part = _SCALE if _SCALE in layer else _INVERSE_SCALE
    shapes = (rows, 1, columns, 1), *grid.scales_shapes
    return weights.fp8(grid, weight, layer.claim(part, (*FLOAT_DTYPES, *E8M0), *shapes, why=why))


def _mxfp8(layer: Layer, weight: Entry, recipe: Settings, why: str) -> Entry:
    grid = Grid(weight.spec.shape, recipe.group_size(32))
    return weights.fp8(grid, weight, grid.claim(layer, _SCALE, E8M0, why))


def _mxfp4(layer: Layer, weight: Entry, recipe: Settings, why: str) -> Entry:
    shape, codes = weights.nibble_pairs(weight)
    grid = Grid(shape, recipe.group_size(32))
    return weights.mxfp4(grid, codes, grid.claim(layer, _SCALE, E8M0, why))


def _nvfp4(layer: Layer, weight: Entry, recipe: Settings, why: str) -> Entry:
    shape, codes = weights.nibble_pairs(weight)
    grid = Grid(shape, recipe.group_size(16))
    scales = grid.claim(layer, _SCALE, (E4M3,), why)
    tensor_scale = Grid.whole(shape).claim(layer, "weight_scale_2", FLOAT_DTYPES, why)
    return weights.nvfp4(grid, codes, scales, tensor_scale.read)


_READERS: dict[str, tuple[str, Callable[[Layer, Entry, Settings, str], Entry]]] = {
    **dict.fromkeys(("FP8", "W8A16_FP8"), (E4M3, _fp8)),
    "FP8_PER_CHANNEL_PER_TOKEN": (E4M3, _fp8_rows),
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), (E4M3, _fp8_blocks)),
    "MXFP8": (E4M3, _mxfp8),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), ("uint8", _mxfp4)),
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), ("uint8", _nvfp4)),
}
"""By `quant_algo`, the weight's dtype and its reader. Those in one row differ in activations."""
