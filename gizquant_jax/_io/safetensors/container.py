"""The safetensors container, one tensor at a time.

The safetensors package can neither stream a file out nor read F8 into NumPy.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from gizquant_jax._io import checksums
from gizquant_jax._io.checkpoint import (
    MAX_HEADER,
    Entry,
    check_count,
    checked_shape,
    on_disk,
    parse_json,
    require,
)
from gizquant_jax.errors import GizquantError

_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
    "C64": np.dtype(np.complex64),
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_METADATA = "__metadata__"


def _read_header(path: Path) -> tuple[dict[str, Any], Any, int]:
    """Each tensor's record, the metadata, and the offset at which the data start."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER:
            raise GizquantError(f"its header has {length:,} bytes, and the limit is {MAX_HEADER:,}")
        require(8 + length <= path.stat().st_size, "it is cut off within its header")
        records = parse_json(file.read(length), "its header")
    check_count(len(records))
    metadata = records.pop(_METADATA, None) or {}
    return records, metadata, 8 + length


def _byte_range(name: str, record: Any, data_start: int) -> tuple[int, int]:
    match record:
        case {"data_offsets": [int(begin), int(end)]}:
            return data_start + begin, data_start + end
    raise GizquantError(f"{name!r} has no data_offsets, so this is no sound safetensors file")


def byte_ranges(path: Path) -> dict[str, tuple[int, int]]:
    """Where each tensor begins and ends in the file."""
    records, _, data_start = _read_header(path)
    return {name: _byte_range(name, record, data_start) for name, record in records.items()}


def read(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """The tensors in the order of their data, and the metadata."""
    records, metadata, data_start = _read_header(path)
    is_text = isinstance(metadata, dict) and all(type(text) is str for text in metadata.values())
    require(is_text, "its metadata is not all text")
    expected = checksums.parse(metadata.pop(checksums.KEY, None))
    ranges = {name: _byte_range(name, record, data_start) for name, record in records.items()}
    entries = {}
    position = data_start
    for name in sorted(ranges, key=lambda name: (ranges[name], name)):
        type_name = records[name].get("dtype")
        if str(type_name) not in _DTYPES:
            known = ", ".join(_DTYPES)
            raise GizquantError(f"{name!r} has the dtype {type_name!r}; known are {known}")
        shape = checked_shape(records[name].get("shape"), repr(name))
        entry = on_disk(path, position, shape, _DTYPES[type_name])
        end = position + entry.nbytes
        require(ranges[name] == (position, end), f"{name!r} is not where it fits")
        subject = f"{path}: {name!r}"
        entries[name] = checksums.verified(entry, type_name, expected.get(name), subject)
        position = end
    size = path.stat().st_size
    require(size >= position, f"it is cut off at {size:,} of {position:,} bytes")
    require(size == position, f"it has {size - position:,} bytes after its last tensor")
    return entries, metadata


def _lay_out(specs: Mapping[str, ShapeDtypeStruct]) -> dict[str, dict[str, Any]]:
    """Each tensor's record. With the widest types first, every tensor is aligned."""
    records = {}
    begin = 0
    for name, spec in sorted(specs.items(), key=lambda pair: -pair[1].dtype.itemsize):
        if spec.dtype not in _NAMES or name == _METADATA:
            raise GizquantError(
                f"safetensors cannot hold {name!r} of {spec.dtype}; cast or rename it"
            )
        end = begin + spec.size * spec.dtype.itemsize
        shape = checked_shape(spec.shape, repr(name))
        records[name] = {"dtype": _NAMES[spec.dtype], "shape": shape, "data_offsets": [begin, end]}
        begin = end
    return records


def write(
    path: Path,
    specs: Mapping[str, ShapeDtypeStruct],
    arrays: Iterable[tuple[str, Any]],
    metadata: Mapping[str, str],
) -> None:
    """Write the arrays as they come. `specs` has all their shapes and dtypes beforehand."""
    records = _lay_out(specs)
    sums = {name: checksums.record(record["dtype"]) for name, record in records.items()}

    def header() -> bytes:
        all_metadata = {**metadata, checksums.KEY: checksums.to_text(sums)}
        text = json.dumps({_METADATA: all_metadata, **records}, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > MAX_HEADER:
            raise GizquantError(f"the header would pass {MAX_HEADER:,} bytes; write smaller shards")
        return len(text).to_bytes(8, "little") + text

    data_start = len(header())
    with path.open("wb") as file:
        for name, array in arrays:
            spec = specs[name]
            if array.shape != spec.shape or array.dtype != spec.dtype:
                raise GizquantError(
                    f"{name!r} came as {array.dtype}{list(array.shape)}, where "
                    f"{spec.dtype}{list(spec.shape)} was planned; please report this"
                )
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            sums[name] = checksums.record(records[name]["dtype"], data)
            file.seek(data_start + records[name]["data_offsets"][0])
            file.write(data.data)
        # The header comes last, so that an unfinished file never reads as a whole one.
        file.seek(0)
        file.write(header())
