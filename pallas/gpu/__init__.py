"""Mosaic GPU kernels for compute capability 8.0 to 12.0. Weights are in tile order."""

from gizquant_jax.pallas.gpu.decode import decode, decode_int8
from gizquant_jax.pallas.gpu.matmul import linear, linear_int8, linear_levels
from gizquant_jax.pallas.gpu.relayout import from_tiles, to_tiles
from gizquant_jax.pallas.gpu.rotate import rotate, rotate_int8
from gizquant_jax.pallas.gpu.transposed import linear_transposed

__all__ = [
    "decode",
    "decode_int8",
    "from_tiles",
    "linear",
    "linear_int8",
    "linear_levels",
    "linear_transposed",
    "rotate",
    "rotate_int8",
    "to_tiles",
]
