"""The safetensors container, one tensor at a time.

The safetensors package can neither stream a file out nor read F8 into NumPy.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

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


def read(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """The tensors in the order of their data, and the metadata."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER:
            raise GizquantError(f"its header has {length:,} bytes, and the limit is {MAX_HEADER:,}")
        require(8 + length <= size, "it is cut off within its header")
        header = parse_json(file.read(length), "its header")
    check_count(len(header))
    metadata = header.pop(_METADATA, None) or {}
    texts = isinstance(metadata, dict) and all(isinstance(v, str) for v in metadata.values())
    require(texts, "its metadata is not all text")
    entries, position = {}, 0
    for begin, end, name in sorted(_span(name, record) for name, record in header.items()):
        kind, shape = header[name].get("dtype"), header[name].get("shape")
        if str(kind) not in _DTYPES:
            raise GizquantError(f"{name!r} has the dtype {kind!r}; known are {', '.join(_DTYPES)}")
        entry = on_disk(path, 8 + length + begin, checked_shape(shape, repr(name)), _DTYPES[kind])
        require(begin == position and end - begin == entry.nbytes, f"{name!r} is not where it fits")
        entries[name], position = entry, end
    whole = 8 + length + position
    require(size >= whole, f"it is cut off at {size:,} of {whole:,} bytes")
    require(size == whole, f"it has {size - whole:,} bytes after its last tensor")
    return entries, metadata


def _span(name: str, record: Any) -> tuple[int, int, str]:
    match record:
        case {"data_offsets": [int(begin), int(end)]}:
            return begin, end, name
    raise GizquantError(f"{name!r} has no data_offsets, so this is no sound safetensors file")


def write(
    path: Path,
    specs: Mapping[str, Any],
    arrays: Iterable[tuple[str, Any]],
    metadata: Mapping[str, str],
) -> None:
    """Write the arrays as they come. `specs` has all their shapes and dtypes beforehand."""
    header: dict[str, Any] = {_METADATA: dict(metadata)}
    position = 0
    # With the widest types first, every tensor is aligned.
    for name, spec in sorted(specs.items(), key=lambda pair: -pair[1].dtype.itemsize):
        if spec.dtype not in _NAMES or name == _METADATA:
            raise GizquantError(
                f"safetensors cannot hold {name!r} of {spec.dtype}; cast or rename it"
            )
        span = [position, position := position + spec.size * spec.dtype.itemsize]
        shape = checked_shape(spec.shape, repr(name))
        header[name] = {"dtype": _NAMES[spec.dtype], "shape": shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise GizquantError(f"the header would pass {MAX_HEADER:,} bytes; write smaller shards")
    with path.open("wb") as file:
        for name, array in arrays:
            assert (array.shape, array.dtype) == (specs[name].shape, specs[name].dtype), name
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        # The header comes last, so that an unfinished file never reads as a whole one.
        file.seek(0)
        file.write(len(text).to_bytes(8, "little") + text)
