"""exllamav3's trellis-coded layers."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats import trellis
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.trellis import STRANDS, TILE_SIZE
from gizquant_jax._formats.trellis_exl3 import EXL3
from gizquant_jax._io.checkpoint import Entry, require
from gizquant_jax._io.safetensors.methods import layers, streams
from gizquant_jax._io.safetensors.methods.layers import WORDS, Layer, Shape
from gizquant_jax._io.safetensors.methods.settings import (
    Settings,
    disagreement,
    is_size,
    unsupported,
)
from gizquant_jax._io.safetensors.methods.streams import Codes
from gizquant_jax._io.safetensors.methods.weights import Read

_MARKED_CODEBOOKS = ("mcg", "mul1")
_LLAMA_LAYER = re.compile(r"lm_head|model\.layers\.\d+\.(?:self_attn|mlp)\.(\w+)_proj")


def detect(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> bool:
    return Settings.of(config).method == "exl3"


def from_tensors(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> dict[str, Entry]:
    Settings.of(config).refuse_extensions()
    read = functools.partial(_read_layer, config)
    return layers.imported("EXL3", tensors, lambda layer: "trellis" in layer, read)


def _stated_shape(config: Mapping[str, Any], layer: str) -> tuple[Any, Any]:
    """The outputs and inputs that a config gives a layer of Llama's, or None for either."""
    width, hidden = config.get("hidden_size"), config.get("intermediate_size")
    heads, head_size = config.get("num_attention_heads"), config.get("head_dim")
    match = _LLAMA_LAYER.fullmatch(layer)
    if not match or not (is_size(width) and is_size(heads)):
        return None, None
    head_size = head_size if is_size(head_size) else width // heads
    kv_heads = config.get("num_key_value_heads")
    keys = (kv_heads if is_size(kv_heads) else heads) * head_size
    shapes = {
        None: (config.get("vocab_size"), width),
        "q": (heads * head_size, width),
        "k": (keys, width),
        "v": (keys, width),
        "o": (width, heads * head_size),
        "gate": (hidden, width),
        "up": (hidden, width),
        "down": (width, hidden),
    }
    return shapes.get(match[1], (None, None))


def _unpadded(padded: Shape, stated: tuple[Any, Any]) -> Shape:
    """The file has only sizes that were padded to whole rotations."""
    return tuple(
        size if is_size(size) and 0 <= limit - size < EXL3.rotation_size else limit
        for limit, size in zip(padded, stated, strict=True)
    )


def _scales(layer: Layer, part: str, count: int) -> Read:
    """`suh` or `svh`. Old files have only their signs, as bits, under a name without the h."""
    signs_part = part.removesuffix("h")
    if part in layer or signs_part not in layer:
        return layer.claim(part, ("float16",), (count,)).read
    signs = layer.claim(signs_part, ("int16",), (count // 16,))

    def read() -> np.ndarray:
        is_negative = streams.unpack(Codes.down_columns(signs.read()[:, None], 1), 1)
        return np.where(is_negative[:, 0], np.float16(-1), np.float16(1))

    return read


def _read_layer(config: Mapping[str, Any], layer: Layer) -> Entry:
    rings = layer.claim("trellis", ("int16",))
    require(rings.spec.ndim == 3 and rings.spec.size, "its trellis is no grid of tiles")
    input_tiles, output_tiles, half_words = rings.spec.shape
    if half_words % TILE_SIZE:
        raise unsupported(f"the fractional width of {half_words / TILE_SIZE} bits")
    rows, columns = padded = (TILE_SIZE * output_tiles, TILE_SIZE * input_tiles)
    codebook = next((name for name in _MARKED_CODEBOOKS if name in layer), "3inst")
    settings = Settings.of(config)
    if settings.get("codebook", codebook) != codebook:
        said = settings.describe("codebook")
        raise disagreement(f"its codebook is {codebook}, but the config says {said}")
    scheme = EXL3(half_words // TILE_SIZE, codebook)
    view = View(_unpadded(padded, _stated_shape(config, layer.name)), (1,))
    require(scheme.padded(view) == padded, "its trellis does not fill its rotations")
    marker = layer.claim(codebook, WORDS, (), (1,)) if codebook in _MARKED_CODEBOOKS else None
    column_scales, row_scales = _scales(layer, "suh", columns), _scales(layer, "svh", rows)

    def read() -> Quantized:
        if marker and marker.read().view(np.uint32).item() != scheme.level_kind.hash.multiplier:
            raise unsupported(f"a multiplier of its own in {codebook}")
        strands: Any = rings.read().view(np.uint32).reshape(input_tiles, output_tiles, STRANDS, -1)
        leaves = {
            "codes": trellis.words_of_strands(strands),
            "row_scales": row_scales()[None],
            "column_scales": column_scales(),
        }
        return scheme.from_leaves(leaves, view, streams.DTYPE, "cpu")

    return Entry(scheme.abstract(view, streams.DTYPE), read)
