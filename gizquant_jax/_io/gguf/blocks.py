"""Packed weights to and from the bytes of GGUF's blocks."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax._core import byte_packing
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.narrow_floats import E4M3
from gizquant_jax._formats.base import TENSOR_SCALE, Format
from gizquant_jax._formats.ggml import GGML, GGUF_FORMATS
from gizquant_jax._formats.ggml_vectors import GGMLVectors
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scaled import MXFP4, NVFP4
from gizquant_jax._formats.unpacked import from_rows, to_rows

_E4M3_NAN = 0x7F


@dataclasses.dataclass(frozen=True)
class _FP4Blocks:
    """A byte of scale for each group, and then each group's nibbles. The methods are `GGML`'s."""

    groups: int
    group_size: int
    e4m3_scales: bool

    def split_blocks(self, data: Array) -> tuple[Array, dict[str, Array]]:
        rows = len(data)
        blocks = data.reshape(rows, -1, self.groups * (1 + self.group_size // 2))
        scales, nibbles = (part.reshape(rows, -1) for part in jnp.split(blocks, [self.groups], 2))
        codes = byte_packing.unpack(nibbles, 4, self.group_size // 2)
        if not self.e4m3_scales:
            return codes, {"scales": scales}
        # ggml's E4M3 has no sign, and reads the bits of NaN as zero.
        scales = lax.bitcast_convert_type(jnp.where(scales == _E4M3_NAN, 0, scales & 0x7F), E4M3)
        return codes, {"scales": scales, TENSOR_SCALE: jnp.ones((rows, 1), jnp.float32)}

    def join_blocks(self, codes: Array, scale_arrays: Mapping[str, Array]) -> Array:
        rows, groups = len(codes), codes.shape[1] // self.group_size
        scales = lax.bitcast_convert_type(scale_arrays["scales"], jnp.uint8)[:, :groups]
        parts = scales, byte_packing.pack(codes, 4, self.group_size // 2)
        blocks = [part.reshape(rows, groups // self.groups, -1) for part in parts]
        return jnp.concatenate(blocks, axis=-1).reshape(rows, -1)


FORMATS: dict[str, Format] = {**GGUF_FORMATS, "MXFP4": MXFP4, "NVFP4": NVFP4}
"""The format of each block type, by its name in GGUF."""
TYPE_NAMES = {scheme: type_name for type_name, scheme in FORMATS.items()}

_BLOCKS: dict[str, GGML | GGMLVectors | _FP4Blocks] = {
    **GGUF_FORMATS,
    "MXFP4": _FP4Blocks(groups=1, group_size=32, e4m3_scales=False),
    "NVFP4": _FP4Blocks(groups=4, group_size=16, e4m3_scales=True),
}


@jax.jit(static_argnums=(1, 2))
def from_blocks(data: Array, type_name: str, view: View) -> Quantized:
    """The weight whose rows are the GGUF blocks `[..., outputs, row bytes]`."""
    rows_shape = (*data.shape[:-2], view.outputs)
    flat_fields = _BLOCKS[type_name].split_blocks(data.reshape(math.prod(rows_shape), -1))
    codes, scales = jax.tree.map(lambda field: field.reshape(*rows_shape, -1), flat_fields)
    return from_rows(FORMATS[type_name], view, np.dtype(np.float32), codes, scales)


@jax.jit
def to_blocks(weight: Quantized) -> Array:
    """The inverse of `from_blocks`. NVFP4's tensor scale has no place among them."""
    codes, scales = jax.tree.map(lambda field: field.reshape(-1, field.shape[-1]), to_rows(weight))
    blocks = _BLOCKS[TYPE_NAMES[weight.scheme]].join_blocks(codes, scales)
    return blocks.reshape(*weight.stack, weight.view.outputs, -1)
