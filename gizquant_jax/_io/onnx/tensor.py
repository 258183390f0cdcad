"""ONNX's TensorProto. The onnx package misreads a payload of the wrong size, so that is checked."""

import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from gizquant_jax._core.numbers import ceil_div
from gizquant_jax._io import checksums
from gizquant_jax._io.checkpoint import Entry, checked_shape, inside, on_disk, require
from gizquant_jax.errors import GizquantError

try:
    import onnx as onnx
except ImportError:
    raise GizquantError("ONNX files need the onnx package; install gizquant-jax[onnx]") from None

_CHECKSUM_TYPE = "raw"
"""The same for all tensors. `seal`, and not a change of type, tells when a checksum is stale."""


def _bits_per_element(dtype: np.dtype) -> int:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).bits
    return 4 if dtype == jnp.float4_e2m1fn else 8 * dtype.itemsize


def is_numeric(tensor: onnx.TensorProto) -> bool:
    return tensor.data_type != onnx.TensorProto.STRING


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def dtype_of(data_type: int, subject: str) -> np.dtype:
    """The dtype for one of ONNX's type numbers."""
    if data_type not in onnx.helper.get_all_tensor_dtypes():
        raise GizquantError(f"{subject} has the unknown type {data_type}; upgrade the onnx package")
    return onnx.helper.tensor_dtype_to_np_dtype(data_type)


def _spec_of(tensor: onnx.TensorProto) -> jax.ShapeDtypeStruct:
    name = repr(tensor.name)
    if not is_numeric(tensor) or tensor.HasField("segment"):
        raise GizquantError(f"{name} holds strings or a segment; only whole numeric tensors load")
    shape = checked_shape(list(tensor.dims), name)
    return jax.ShapeDtypeStruct(shape, dtype_of(tensor.data_type, name))


def _byte_count(spec: jax.ShapeDtypeStruct) -> int:
    return ceil_div(math.prod(spec.shape) * _bits_per_element(spec.dtype), 8)


def entry_of(tensor: onnx.TensorProto, folder: Path | None, verify: bool = False) -> Entry:
    """A tensor's values, read on demand and, with `verify`, compared with its checksum."""
    spec = _spec_of(tensor)
    if not is_external(tensor) and not tensor.HasField("raw_data"):
        _check_typed_field(tensor, spec)
        return Entry(spec, lambda: onnx.numpy_helper.to_array(tensor))
    payload = _payload(tensor, folder, verify)

    def read() -> np.ndarray:
        data = payload.read()
        if _bits_per_element(spec.dtype) >= 8:
            return data.view(spec.dtype).reshape(spec.shape)
        inline = onnx.TensorProto(dims=spec.shape, data_type=tensor.data_type)
        inline.raw_data = data.tobytes()
        return onnx.numpy_helper.to_array(inline)

    return Entry(spec, read)


def raw_data_of(tensor: onnx.TensorProto, folder: Path | None, verify: bool) -> bytes:
    """A tensor's values as `raw_data` holds them, wherever they are kept now."""
    if is_external(tensor) or tensor.HasField("raw_data"):
        return _payload(tensor, folder, verify).read().tobytes()
    return proto_of(entry_of(tensor, folder).read(), "").raw_data


def _check_typed_field(tensor: onnx.TensorProto, spec: jax.ShapeDtypeStruct) -> None:
    """Check the length of `float_data`, `int32_data` or whichever list holds the values."""
    field = onnx.helper.tensor_dtype_to_field(tensor.data_type)
    if _bits_per_element(spec.dtype) < 8:
        expected = _byte_count(spec)
    else:
        expected = 2 * spec.size if spec.dtype.kind == "c" else spec.size
    actual = len(getattr(tensor, field))
    message = f"{tensor.name!r} has {actual:,} items of {field}, where {expected:,} belong"
    require(actual == expected, message)


def _payload(tensor: onnx.TensorProto, folder: Path | None, verify: bool) -> Entry:
    """The bytes of a tensor that has external or raw data."""
    size = _byte_count(_spec_of(tensor))
    subject = repr(tensor.name)
    if is_external(tensor):
        payload = _external_payload(tensor, folder, size)
        subject = f"{external_file(tensor, folder)}: {subject}"
    else:
        actual = len(tensor.raw_data)
        require(actual == size, f"{subject} has {actual:,} bytes of data, where {size:,} belong")
        spec = jax.ShapeDtypeStruct((size,), np.uint8)
        payload = Entry(spec, lambda: np.frombuffer(tensor.raw_data, np.uint8))
    if not verify:
        return payload
    metadata = {pair.key: pair.value for pair in tensor.metadata_props}
    expected = metadata.get(checksums.KEY)
    require(isinstance(expected, str), f"{subject} has lost its checksum")
    return checksums.verified(payload, _CHECKSUM_TYPE, expected, subject)


def external_file(tensor: onnx.TensorProto, folder: Path | None) -> Path:
    if folder is None:
        raise GizquantError(f"{tensor.name!r} has external data; pass the model's `folder`")
    fields = {pair.key: pair.value for pair in tensor.external_data}
    return inside(folder, fields.get("location"))


def _external_payload(tensor: onnx.TensorProto, folder: Path | None, size: int) -> Entry:
    path = external_file(tensor, folder)
    fields = {pair.key: pair.value for pair in tensor.external_data}
    offset = str(fields.get("offset", "0"))
    length = fields.get("length", str(size))
    fits = offset.isdecimal() and len(offset) < 20 and length == str(size)
    require(fits, f"{tensor.name!r} has {length!r} bytes at {offset!r}, where {size} belong")
    require(int(offset) + size <= path.stat().st_size, f"{path} is cut off within {tensor.name!r}")
    return on_disk(path, int(offset), (size,), np.uint8)


def proto_of(values: np.ndarray, name: str) -> onnx.TensorProto:
    try:
        return onnx.numpy_helper.from_array(values, name)
    except ValueError:
        raise GizquantError(f"ONNX has no type for {values.dtype}; cast it first") from None


def header_of(tensor: onnx.TensorProto, data: bytes) -> onnx.TensorProto:
    """A copy of a tensor without any values, and with the checksum of `data`."""
    header = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
    if tensor.doc_string:
        header.doc_string = tensor.doc_string
    header.metadata_props.extend(p for p in tensor.metadata_props if p.key != checksums.KEY)
    header.metadata_props.add(key=checksums.KEY, value=checksums.record(_CHECKSUM_TYPE, data))
    return header


def seal(model: onnx.ModelProto) -> bytes:
    """The last bytes of our files, which say that the checksums and the manifest are current.

    Tools that edit a model copy its metadata, so metadata cannot say that. These bytes repeat the
    model's first field. Every parser accepts them, and none writes them out again.
    """
    return onnx.ModelProto(ir_version=model.ir_version).SerializeToString()
