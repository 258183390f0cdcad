"""The operations on one weight, as the layers above use them."""

from gizquant_jax._ops.coding import decode, decode_int8, encode, fake_quantize, relayout
from gizquant_jax._ops.dense import multiply_dense
from gizquant_jax._ops.planning import plan
from gizquant_jax._ops.products import (
    check_activations,
    linear,
    matmul_op,
    multiply,
    multiply_together,
    runs_natively,
)
from gizquant_jax._ops.ragged import multiply_ragged, ragged_linear
from gizquant_jax._ops.rotations import int8_rows, rotate

__all__ = [
    "check_activations",
    "decode",
    "decode_int8",
    "encode",
    "fake_quantize",
    "int8_rows",
    "linear",
    "matmul_op",
    "multiply",
    "multiply_dense",
    "multiply_ragged",
    "multiply_together",
    "plan",
    "ragged_linear",
    "relayout",
    "rotate",
    "runs_natively",
]
