"""Packed weights to and from the inputs of onnxruntime's MatMulNBits.

Its codes are unsigned. Flipping the top bit of a signed code adds the middle code to its level,
and the middle code is also MatMulNBits' default zero point.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax._core import byte_packing
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.numbers import ceil_div
from gizquant_jax._formats.integer import Integer
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.unpacked import from_rows, to_rows
from gizquant_jax._io.checkpoint import Entry, require
from gizquant_jax._io.onnx.dequantize_linear import Operands, integer_scheme, whole_zero_points
from gizquant_jax.errors import GizquantError

_BLOCK_SIZES = (16, 32, 64, 128, 256)
"""Those that onnxruntime has kernels for."""


def from_operands(
    codes: Entry, scales: Entry, zero_points: Entry | None, attributes: Mapping[str, int]
) -> Entry:
    """The `[N, K]` weight of a MatMulNBits. Without zero points, its codes are read as signed."""
    attributes = {"bits": 4, **attributes}
    for key in ("N", "K", "bits", "block_size"):
        require(attributes.get(key, 0) > 0, f"its attribute {key} is missing or not positive")
    outputs, inputs = attributes["N"], attributes["K"]
    bits, block_size = attributes["bits"], attributes["block_size"]
    block_count = ceil_div(inputs, block_size)
    dtype = scales.spec.dtype

    code_bits = outputs * block_count * block_size * bits
    fits = codes.spec.dtype == np.uint8 and 8 * codes.spec.size == code_bits
    require(fits and block_size % 8 == 0, "its codes do not fit its attributes")
    require(scales.spec.size == outputs * block_count, "its scales do not fit its attributes")
    zero_point_kind = None
    if zero_points is not None:
        if zero_points.spec.dtype == np.uint8:
            zero_point_kind = "integer"
            fits = zero_points.spec.size == outputs * ceil_div(block_count * bits, 8)
        else:
            zero_point_kind = "float"
            fits = zero_points.spec.dtype == dtype and zero_points.spec.size == scales.spec.size
        require(fits, "its zero points do not fit it")
    scheme = Integer(bits, zero_points is None, block_size, zero_point_kind, dtype.name)
    view = View((outputs, inputs), (1,))

    def read() -> Quantized:
        entries = [entry for entry in (codes, scales, zero_points) if entry is not None]
        return _from_bytes(scheme, view, *(entry.read().reshape(outputs, -1) for entry in entries))

    return Entry(scheme.abstract(view, dtype), read)


@jax.jit(static_argnums=(0, 1))
def _from_bytes(
    scheme: Integer, view: View, data: Array, scales: Array, zero_points: Array | None = None
) -> Quantized:
    scale_arrays = {"scales": scales}
    if zero_points is not None:
        if scheme.zero_points == "integer":
            zero_points = byte_packing.unpack(zero_points, scheme.bits)[:, : scales.shape[1]]
        scale_arrays["zero_points"] = zero_points
    sign_bit = -scheme.limits[0]
    codes = byte_packing.unpack(data, scheme.bits)[:, : view.inputs] ^ sign_bit
    return from_rows(scheme, view, scales.dtype, codes, scale_arrays)


def can_hold(q: Quantized) -> bool:
    is_matrix = q.ndim == 2 and len(q.input_axes) == 1 and not q.stack
    return is_matrix and integer_scheme(q).block_size in _BLOCK_SIZES


@jax.jit
def _to_bytes(q: Quantized) -> tuple[Array, dict[str, Array]]:
    """The codes as `[N, blocks, bytes]`, and the scale arrays as `[N, blocks]`."""
    scheme, view = integer_scheme(q), q.view
    block_count = ceil_div(view.inputs, scheme.group_size)
    codes, scale_arrays = to_rows(q)
    codes = jnp.pad(codes, [(0, 0), (0, block_count * scheme.group_size - view.inputs)])
    sign_bit = -scheme.limits[0]
    data = byte_packing.pack(codes ^ sign_bit, scheme.bits).reshape(view.outputs, block_count, -1)
    return data, {name: array[:, :block_count] for name, array in scale_arrays.items()}


def to_operands(q: Quantized) -> Operands:
    scheme = integer_scheme(q)
    data, scale_arrays = jax.device_get(_to_bytes(q))
    zero_points = None
    if scheme.zero_points:
        zero_points = _unsigned_zero_points(scale_arrays["zero_points"], scheme)
    attributes = {
        "K": q.view.inputs,
        "N": q.view.outputs,
        "bits": scheme.bits,
        "block_size": scheme.group_size,
    }
    return Operands(data, scale_arrays["scales"], zero_points, attributes)


def _unsigned_zero_points(zero_points: np.ndarray, scheme: Integer) -> np.ndarray:
    sign_bit = -scheme.limits[0]
    if scheme.zero_points == "float" and scheme.bits != 8:
        return (zero_points + sign_bit).astype(zero_points.dtype)
    levels = whole_zero_points(zero_points, scheme)
    if levels is None:
        raise GizquantError(
            "onnxruntime takes no fractional zero points with 8 bits; "
            "encode it with zero_points=integer"
        )
    return np.asarray(byte_packing.pack(jnp.asarray(levels + sign_bit), scheme.bits))
