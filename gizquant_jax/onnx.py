"""ONNX's narrow integers as pure functions: packing, Cast, QuantizeLinear and DequantizeLinear.

Values are arrays of `jnp.int4`, `jnp.uint4`, `jnp.int2` or `jnp.uint2`, which `astype` widens
exactly; 8-bit types work too. Only the TensorProto functions need the onnx package.
"""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gizquant_jax._core import byte_packing
from gizquant_jax.errors import GizquantError

__all__ = [
    "cast",
    "dequantize_linear",
    "from_tensor_proto",
    "pack",
    "quantize_linear",
    "to_tensor_proto",
    "unpack",
]


def _info(dtype: DTypeLike) -> Any:
    if not jnp.issubdtype(dtype, jnp.integer) or jnp.iinfo(dtype).bits > 8:
        raise GizquantError(f"expected an integer type of 2, 4 or 8 bits, not {jnp.dtype(dtype)}")
    return jnp.iinfo(dtype)


def _wrapped(whole: Array, dtype: DTypeLike) -> Array:
    info = _info(dtype)
    return (((whole - info.min) & (1 << info.bits) - 1) + info.min).astype(dtype)


def pack(values: ArrayLike) -> Array:
    """The flattened values in bytes, the first in the lowest bits. Spare bits are zero."""
    values = jnp.asarray(values)
    return byte_packing.pack(values.astype(jnp.int32).reshape(-1), _info(values.dtype).bits)


def unpack(data: ArrayLike, dtype: DTypeLike, shape: Sequence[int]) -> Array:
    """The inverse of `pack`."""
    data, width, count = jnp.asarray(data), _info(dtype).bits, math.prod(shape)
    if (data.dtype, data.shape) != (jnp.uint8, (size := -(-count * width // 8),)):
        raise GizquantError(
            f"{count} values of {width} bits take uint8[{size}], not {data.dtype}{list(data.shape)}"
        )
    return _wrapped(byte_packing.unpack(data, width)[:count].astype(jnp.int32), dtype).reshape(
        shape
    )


def cast(x: ArrayLike, dtype: DTypeLike) -> Array:
    """ONNX's Cast as documented: round, ties to even, and wrap. NaN and infinity give 0."""
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = x.astype(jnp.promote_types(x.dtype, "f4") if x.dtype.itemsize > 1 else "f4")
        x = jnp.where(jnp.isfinite(x), jnp.round(x) % 256, 0)
    return _wrapped(x.astype(jnp.int32), dtype)


def _spread(side: ArrayLike, shape: Sequence[int], axis: int, block_size: int) -> Array:
    """A scale or zero point, with a value for each element."""
    side, rank = jnp.asarray(side), len(shape)
    if side.size == 1 and (side.ndim <= 1 and not block_size):
        return jnp.broadcast_to(side.reshape(()), shape)
    if not -rank <= axis < rank:
        raise GizquantError(f"there is no axis {axis} in the shape {tuple(shape)}")
    axis %= rank
    blocks = [-(-n // block_size) if at == axis else n for at, n in enumerate(shape) if block_size]
    if side.shape != (wanted := tuple(blocks or [shape[axis]])):
        raise GizquantError(
            f"scales and zero points must have the shape {wanted}, not {side.shape}"
        )
    if block_size:
        return jnp.take(side, np.arange(shape[axis]) // block_size, axis)
    return jnp.broadcast_to(jnp.expand_dims(side, [at for at in range(rank) if at != axis]), shape)


def _zeros(zero_point: ArrayLike | None, *place: Any) -> Array | int:
    return 0 if zero_point is None else _spread(jnp.asarray(zero_point).astype("f4"), *place)


def quantize_linear(
    x: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    dtype: DTypeLike | None = None,
) -> Array:
    """`saturate(round(x / scale) + zero_point)`, in `dtype`, or the zero point's, or uint8."""
    x = jnp.asarray(x)
    dtype = dtype or getattr(zero_point, "dtype", jnp.uint8)
    info, place = _info(dtype), (x.shape, axis, block_size)
    # XLA turns a division by a broadcast value into a product, which rounds differently.
    divisor = lax.optimization_barrier(_spread(scale, *place).astype("f4"))
    levels = jnp.round(x.astype("f4") / divisor) + _zeros(zero_point, *place)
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
    """`(q - zero_point) * scale`, in the scale's dtype."""
    q, scale = jnp.asarray(q), jnp.asarray(scale)
    place = (q.shape, axis, block_size)
    levels = q.astype("f4") - _zeros(zero_point, *place)
    return (levels * _spread(scale, *place).astype("f4")).astype(scale.dtype)


def to_tensor_proto(values: ArrayLike, name: str = "") -> Any:
    """An `onnx.TensorProto` with the values in its `raw_data`."""
    from gizquant_jax._io.onnx import tensor as onnx_tensor

    return onnx_tensor.proto_of(np.asarray(values), name)


def from_tensor_proto(tensor: Any, folder: str | os.PathLike[str] | None = None) -> np.ndarray:
    """The values of an `onnx.TensorProto`. External data is looked for in `folder`."""
    from gizquant_jax._io.onnx import tensor as onnx_tensor

    return onnx_tensor.entry_of(tensor, None if folder is None else Path(folder)).read()
