"""gpt-oss's experts in MXFP4. Their tensors need no config."""

from collections.abc import Mapping
from typing import Any

from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.safetensors.methods import layers, weights
from gizquant_jax._io.safetensors.methods.layers import E8M0, Layer
from gizquant_jax._io.safetensors.methods.settings import Settings, unsupported
from gizquant_jax._io.safetensors.methods.streams import Codes
from gizquant_jax._io.safetensors.methods.weights import Grid

_GROUP_SIZE = 32
_BLOCKS = ("_blocks", ".blocks")
"""transformers' suffix, and OpenAI's."""


def _holds_blocks(name: str, entry: Entry) -> bool:
    is_bytes = not entry.packed and entry.spec.dtype == "uint8"
    return name.endswith(_BLOCKS) and is_bytes and entry.spec.shape[-1:] == (_GROUP_SIZE // 2,)


def detect(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> bool:
    if method := Settings.of(config).method:
        return method == "mxfp4"
    return any(
        _holds_blocks(name, entry) and name.removesuffix("blocks") + "scales" in tensors
        for name, entry in tensors.items()
    )


def from_tensors(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> dict[str, Entry]:
    Settings.of(config).refuse_extensions()

    def split(name: str) -> tuple[str, str]:
        for suffix in (*_BLOCKS, "_scales", ".scales"):
            if name.endswith(suffix):
                return name.removesuffix(suffix), suffix[1:]
        return layers.split_at_last_dot(name)

    def is_quantized(layer: Layer) -> bool:
        return layer.has("blocks", ("uint8",)) or layer.has("scales", E8M0)

    return layers.imported("MXFP4", tensors, is_quantized, _read_layer, split)


def _read_layer(layer: Layer) -> Entry:
    blocks = layer.claim_matrix("blocks", ("uint8",), stacked=True)
    *rows, groups, group_bytes = blocks.spec.shape
    if not rows or group_bytes != _GROUP_SIZE // 2:
        raise unsupported(f"MXFP4 in blocks of the shape {list(blocks.spec.shape)}")
    grid = Grid((*rows, groups * _GROUP_SIZE), _GROUP_SIZE)
    scales = grid.claim(layer, "scales", E8M0)
    return weights.mxfp4(
        grid, lambda: Codes.along_rows(blocks.read().reshape(*rows, -1), 4), scales
    )
