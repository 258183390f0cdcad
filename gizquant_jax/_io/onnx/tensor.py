"""ONNX's TensorProto. The onnx package misreads a payload of the wrong size, so that is checked."""

import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gizquant_jax._io.checkpoint import Entry, checked_shape, inside, on_disk, require
from gizquant_jax.errors import GizquantError

try:
    import onnx as onnx
except ImportError:
    raise GizquantError("ONNX files need the onnx package; install gizquant-jax[onnx]") from None


def width_of(dtype: np.dtype) -> int:
    """The bits of one element in a file."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).bits
    return 4 if dtype == jnp.float4_e2m1fn else 8 * dtype.itemsize


def entry_of(tensor: Any, folder: Path | None) -> Entry:
    name, shape = repr(tensor.name), checked_shape(list(tensor.dims), repr(tensor.name))
    known = tensor.data_type in onnx.helper.get_all_tensor_dtypes()
    if not known or tensor.data_type == onnx.TensorProto.STRING or tensor.HasField("segment"):
        raise GizquantError(
            f"{name} is no whole tensor of numbers (its type is {tensor.data_type})"
        )
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    count, width = math.prod(shape), width_of(dtype)
    size, spec = -(-count * width // 8), jax.ShapeDtypeStruct(shape, dtype)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        data = _external(tensor, folder, size)
        plain = {"dims": shape, "data_type": tensor.data_type}
        return Entry(
            spec, lambda: _values(onnx.TensorProto(**plain, raw_data=data.read().tobytes()))
        )
    field = (
        "raw_data"
        if tensor.HasField("raw_data")
        else onnx.helper.tensor_dtype_to_field(tensor.data_type)
    )
    wanted = size if field == "raw_data" or width < 8 else count * (1 + (dtype.kind == "c"))
    found = len(getattr(tensor, field))
    require(found == wanted, f"{name} has {found:,} items of {field}, where {wanted:,} belong")
    return Entry(spec, lambda: _values(tensor))


def _values(tensor: Any) -> np.ndarray:
    return onnx.numpy_helper.to_array(tensor)


def _external(tensor: Any, folder: Path | None, size: int) -> Entry:
    if folder is None:
        raise GizquantError(f"{tensor.name!r} has external data; pass the model's `folder`")
    info = {pair.key: pair.value for pair in tensor.external_data}
    path = inside(folder, info.get("location"))
    offset, length = str(info.get("offset", "0")), info.get("length", str(size))
    placed = offset.isdecimal() and len(offset) < 20 and length == str(size)
    require(placed, f"{tensor.name!r} has {length!r} bytes at {offset!r}, where {size} belong")
    require(int(offset) + size <= path.stat().st_size, f"{path} is cut off within {tensor.name!r}")
    return on_disk(path, int(offset), (size,), np.uint8)


def proto_of(values: np.ndarray, name: str) -> Any:
    return onnx.numpy_helper.from_array(values, name)
