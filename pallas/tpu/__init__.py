"""Kernels for TPU v5e and later. Weights have outputs as their last axis, along the lanes."""

from gizquant_jax.pallas.tpu.decode import decode, decode_int8
from gizquant_jax.pallas.tpu.matmul import linear, linear_int8
from gizquant_jax.pallas.tpu.relayout import from_tiles, to_tiles
from gizquant_jax.pallas.tpu.rotate import rotate, rotate_int8
from gizquant_jax.pallas.tpu.transposed import linear_transposed
from gizquant_jax.pallas.tpu.trellis import linear_levels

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
