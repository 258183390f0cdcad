"""AWQ's layers in the gemm packing, as AutoAWQ and auto-round write them."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.safetensors.methods import auto_round, layers, overrides, streams, weights
from gizquant_jax._io.safetensors.methods.layers import WORDS, Layer
from gizquant_jax._io.safetensors.methods.settings import Settings, unsupported
from gizquant_jax._io.safetensors.methods.streams import Codes
from gizquant_jax._io.safetensors.methods.weights import Grid

_BITS = 4
_NIBBLE_OF_OUTPUT = np.array([0, 4, 1, 5, 2, 6, 3, 7])

_unpack = jax.jit(streams.unpack, static_argnums=1)


def detect(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> bool:
    settings = Settings.of(config)
    if settings.method == "auto-round":
        return auto_round.layout(settings) == "gemm"
    return settings.method == "awq"


def from_tensors(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> dict[str, Entry]:
    settings = Settings.of(config)
    settings.refuse_extensions()
    if settings.method == "awq":
        for key in ("version", "format", "checkpoint_format"):
            settings.choice(key, ("gemm",), "gemm")
        if settings.get("backend") == "llm-awq":  # Its layout is gemv_fast, whatever `version` is.
            raise unsupported(settings.describe("backend"))
    read = overrides.layer_reader(settings, _read_layer)
    return layers.imported("AWQ", tensors, lambda layer: "qweight" in layer, read)


def _along_outputs(words: np.ndarray) -> Codes:
    """Each word holds eight outputs, interleaved."""
    first_nibbles = 8 * np.arange(words.shape[1])
    order = (first_nibbles[:, None] + _NIBBLE_OF_OUTPUT).reshape(-1)
    return Codes.along_rows(words, _BITS).reordered(order)


def _read_layer(layer: Layer, settings: Settings) -> Entry:
    settings.choice("bits", (_BITS,), _BITS)
    why = f"the gemm packing with {settings.describe('group_size')}"
    qweight = layer.claim_matrix("qweight", WORDS)
    inputs, words = qweight.spec.shape
    grid = Grid((8 * words, inputs), settings.group_size(128))
    outputs, groups = grid.scales_shape
    scales = layer.claim("scales", FLOAT_DTYPES, (groups, outputs), why=why)
    # Symmetric layers, whose config says zero_point=false, store their zero points all the same.
    qzeros = layer.claim("qzeros", WORDS, (groups, words), why=why)
    return weights.integers(
        grid,
        _BITS,
        lambda: Codes.along_rows(np.asarray(_unpack(_along_outputs(qweight.read()), _BITS)), 8),
        weights.transformed(scales, np.transpose),
        lambda: streams.unpack(_along_outputs(qzeros.read()), _BITS),
    )
