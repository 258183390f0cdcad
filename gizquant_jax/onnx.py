"""ONNX's narrow integers as pure functions: packing, Cast, QuantizeLinear and DequantizeLinear.

Values are arrays of `jnp.int4`, `jnp.uint4`, `jnp.int2` or `jnp.uint2`, which `astype` widens
exactly; 8-bit types work too. Only the TensorProto functions need the onnx package.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gizquant_jax._core import byte_packing
from gizquant_jax._core.numbers import ceil_div
from gizquant_jax.errors import GizquantError

if TYPE_CHECKING:
    from onnx import TensorProto

__all__ = [
    "cast",
    "dequantize_linear",
    "from_tensor_proto",
    "pack",
    "quantize_linear",
    "to_tensor_proto",
    "unpack",
]


def _integer_info(dtype: DTypeLike) -> jnp.iinfo:
    if not jnp.issubdtype(dtype, jnp.integer) or jnp.iinfo(dtype).bits > 8:
        raise GizquantError(f"expected an integer type of 2, 4 or 8 bits, not {jnp.dtype(dtype)}")
    return jnp.iinfo(dtype)


def _wrapped(integers: Array, dtype: DTypeLike) -> Array:
    """The low bits of int32 values, as a narrow type."""
    info = _integer_info(dtype)
    mask = (1 << info.bits) - 1
    return (((integers - info.min) & mask) + info.min).astype(dtype)


def pack(values: ArrayLike) -> Array:
    """Narrow integers in bytes, as a TensorProto holds them.

    Args:
        values: Integers of 2, 4 or 8 bits, in any shape. They are flattened.

    Returns:
        uint8 `[ceil(size * bits / 8)]`. The first value is in the lowest bits; spare bits are 0.

    Raises:
        GizquantError: For any other dtype.

    Example:
        >>> bytes(gq.onnx.pack(jnp.array([1, -1, 2], jnp.int4))).hex()
        'f102'
    """
    values = jnp.asarray(values)
    bits = _integer_info(values.dtype).bits
    return byte_packing.pack(values.astype(jnp.int32).reshape(-1), bits)


def unpack(data: ArrayLike, dtype: DTypeLike, shape: Sequence[int]) -> Array:
    """The inverse of `pack`.

    Args:
        data: uint8 `[ceil(prod(shape) * bits / 8)]`.
        dtype: An integer type of 2, 4 or 8 bits.
        shape: The shape of the values.

    Returns:
        The values, in `dtype` and `shape`.

    Raises:
        GizquantError: For any other dtype, or if `data` is not exactly those bytes.

    Example:
        >>> gq.onnx.unpack(np.uint8([0xF1, 0x02]), jnp.int4, (3,)).tolist()
        [1, -1, 2]
    """
    data = jnp.asarray(data)
    bits, count = _integer_info(dtype).bits, math.prod(shape)
    size = ceil_div(count * bits, 8)
    if data.dtype != jnp.uint8 or data.shape != (size,):
        raise GizquantError(
            f"{count} values of {bits} bits take uint8[{size}], not {data.dtype}{list(data.shape)}"
        )
    fields = byte_packing.unpack(data, bits)[:count]
    return _wrapped(fields.astype(jnp.int32), dtype).reshape(shape)


def cast(x: ArrayLike, dtype: DTypeLike) -> Array:
    """ONNX's Cast as it is documented: round, with ties to even, and keep the low bits.

    Args:
        x: Numbers of any shape. NaN and infinity give 0.
        dtype: An integer type of 2, 4 or 8 bits.

    Returns:
        `dtype`, in the shape of `x`.

    Raises:
        GizquantError: For any other dtype.

    Example:
        >>> gq.onnx.cast(jnp.array([0.5, 2.5, 2.7, 9]), jnp.int4).tolist()
        [0, 2, 3, -7]
    """
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.floating):
        if x.dtype.itemsize < 4:
            x = x.astype(jnp.float32)
        x = jnp.where(jnp.isfinite(x), jnp.round(x) % 256, 0)
    return _wrapped(x.astype(jnp.int32), dtype)


def _per_element(parameter: ArrayLike, shape: Sequence[int], axis: int, block_size: int) -> Array:
    """Scales or zero points in float32, repeated so that each element has its own."""
    parameter, rank = jnp.asarray(parameter).astype(jnp.float32), len(shape)
    if block_size < 0:
        raise GizquantError(f"block_size is 0 or more, not {block_size}")
    if parameter.shape in ((), (1,)) and not block_size:
        return jnp.broadcast_to(parameter.reshape(()), shape)
    if not -rank <= axis < rank:
        raise GizquantError(f"there is no axis {axis} in the shape {tuple(shape)}")
    axis %= rank
    expected: tuple[int, ...] = (shape[axis],)
    if block_size:
        expected = (*shape[:axis], ceil_div(shape[axis], block_size), *shape[axis + 1 :])
    if parameter.shape != expected:
        raise GizquantError(
            f"scales and zero points must have the shape {expected}, not {parameter.shape}"
        )
    if block_size:
        return jnp.take(parameter, np.arange(shape[axis]) // block_size, axis)
    other_axes = [other for other in range(rank) if other != axis]
    return jnp.broadcast_to(jnp.expand_dims(parameter, other_axes), shape)


def _rounded_to(values: Array, dtype: np.dtype) -> Array:
    """float32 values after rounding to a 16-bit float. For other types, the values as they are."""
    if dtype not in (jnp.float16, jnp.bfloat16):
        return values
    # XLA may leave out a cast to a narrower type and back.
    return lax.optimization_barrier(values.astype(dtype)).astype(jnp.float32)


def quantize_linear(
    x: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    dtype: DTypeLike | None = None,
) -> Array:
    """ONNX's QuantizeLinear: `saturate(round(x / scale) + zero_point)`, with ties to even.

    As the operator's specification says, a float16 or bfloat16 scale makes the division one of
    that precision. Pass a float32 scale for what `precision=FLOAT` gives.

    Args:
        x: Numbers of any shape. NaN gives the least integer.
        scale: A scalar; or `[x.shape[axis]]`; or, with a `block_size`, the shape of `x` with one
            value for each block along `axis`.
        zero_point: In the shape of `scale`. By default 0.
        axis: The axis along which the scales vary.
        block_size: The elements along `axis` that share a scale, or 0 for no blocks.
        dtype: An integer type of 2, 4 or 8 bits. By default the zero point's, or else uint8.

    Returns:
        `dtype`, in the shape of `x`.

    Raises:
        GizquantError: For any other dtype, or if the shapes do not fit together.

    Example:
        >>> gq.onnx.quantize_linear(jnp.array([-1.25, 0.3, 9]), 0.5, dtype=jnp.int4).tolist()
        [-2, 1, 7]
    """
    x, scale = jnp.asarray(x), jnp.asarray(scale)
    if dtype is None:
        dtype = getattr(zero_point, "dtype", jnp.uint8)
    info = _integer_info(dtype)
    dividend = _rounded_to(x.astype(jnp.float32), scale.dtype)
    # XLA turns a division by a broadcast value into a product, which rounds differently.
    divisor = lax.optimization_barrier(_per_element(scale, x.shape, axis, block_size))
    levels = jnp.round(_rounded_to(dividend / divisor, scale.dtype))
    if zero_point is not None:
        levels += _per_element(zero_point, x.shape, axis, block_size)
    levels = jnp.where(jnp.isnan(levels), info.min, jnp.clip(levels, info.min, info.max))
    return levels.astype(jnp.int32).astype(dtype)


def dequantize_linear(
    q: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
) -> Array:
    """ONNX's DequantizeLinear: `(q - zero_point) * scale`.

    Args:
        q: Integers of any shape.
        scale: A scalar; or `[q.shape[axis]]`; or, with a `block_size`, the shape of `q` with one
            value for each block along `axis`.
        zero_point: In the shape of `scale`. By default 0.
        axis: The axis along which the scales vary.
        block_size: The elements along `axis` that share a scale, or 0 for no blocks.

    Returns:
        The scale's dtype, in the shape of `q`.

    Raises:
        GizquantError: If the shapes do not fit together.

    Example:
        >>> q, scales = jnp.array([[1, 2, 3, 4]], jnp.int4), jnp.array([[0.5, 10]])
        >>> gq.onnx.dequantize_linear(q, scales, block_size=2).tolist()
        [[0.5, 1.0, 30.0, 40.0]]
    """
    q, scale = jnp.asarray(q), jnp.asarray(scale)
    levels = q.astype(jnp.float32)
    if zero_point is not None:
        levels -= _per_element(zero_point, q.shape, axis, block_size)
    return (levels * _per_element(scale, q.shape, axis, block_size)).astype(scale.dtype)


def to_tensor_proto(values: ArrayLike, name: str = "") -> TensorProto:
    """An array as an `onnx.TensorProto`.

    Args:
        values: Of any shape, and of any dtype that ONNX has.
        name: The tensor's name in a graph.

    Returns:
        A tensor with the values packed in its `raw_data`.

    Raises:
        GizquantError: If the onnx package is not installed.

    Example:
        >>> gq.onnx.to_tensor_proto(jnp.array([1, -1, 2], jnp.int4), "w").raw_data.hex()
        'f102'
    """
    from gizquant_jax._io.onnx import tensor as onnx_tensor

    return onnx_tensor.proto_of(np.asarray(values), name)


def from_tensor_proto(
    tensor: TensorProto, folder: str | os.PathLike[str] | None = None
) -> np.ndarray:
    """The values of an `onnx.TensorProto`.

    Args:
        tensor: With its values in `raw_data`, in a typed field or in an external file.
        folder: The model's folder, in which external data is looked for.

    Returns:
        A NumPy array in the tensor's dtype and shape.

    Raises:
        GizquantError: If the data is of the wrong size, is missing or lies outside `folder`, or if
            the onnx package is not installed.

    Example:
        >>> tensor = gq.onnx.to_tensor_proto(jnp.array([1, -1, 2], jnp.int4))
        >>> gq.onnx.from_tensor_proto(tensor).tolist()
        [1, -1, 2]
    """
    from gizquant_jax._io.onnx import tensor as onnx_tensor

    return onnx_tensor.entry_of(tensor, None if folder is None else Path(folder)).read()
