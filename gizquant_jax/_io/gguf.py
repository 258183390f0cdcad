"""GGUF files, split ones too. The gguf package reads and writes the container."""

import dataclasses
import functools
import math
import re
import struct
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from jax import Array, ShapeDtypeStruct

from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.ggml import GGML
from gizquant_jax._formats.ggml_types import TYPES
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.unpacked import from_rows, to_rows
from gizquant_jax._io import manifest
from gizquant_jax._io.checkpoint import (
    Checkpoint,
    Entry,
    check_count,
    checked_shape,
    inside,
    on_disk,
    require,
)
from gizquant_jax.errors import GizquantError, error_context

SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
MAX_VALUES = 2_000_000
"""Numbers and strings in all of a file's keys. A tokenizer takes up to a million."""

_DESCRIPTION = f"{manifest.KEY}.description"
_DENSE = {
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    "BF16": np.dtype(jnp.bfloat16),
}
_FILE_TYPES = {"Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S"}
_FLOAT32 = np.dtype(np.float32)


class _Reader(gguf.GGUFReader):
    """The package's reader trusts every count, and so runs on for ever past the end of a file."""

    values = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        end = int(offset) + int(count) * np.dtype(dtype).itemsize
        require(end <= len(self.data), f"it is cut off at {len(self.data):,} bytes")
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == int(GGUFValueType.ARRAY):
            require(self._get(orig_offs, np.uint32)[0] != raw_type, "an array holds arrays")
            self.values += int(self._get(orig_offs + 4, np.uint64)[0])
            if self.values > MAX_VALUES:
                raise GizquantError(f"its keys hold more than the limit of {MAX_VALUES:,} values")
        return super()._get_field_parts(orig_offs, raw_type)


def _open(path: Path) -> _Reader:
    with path.open("rb") as file:
        start = file.read(24)
    require(len(start) == 24 and start[:4] == b"GGUF", "it has no GGUF header")
    version, *counts = struct.unpack_from("<IQQ", start, 4)
    if version not in (2, 3):
        raise GizquantError(f"it has GGUF version {version}; little-endian 2 and 3 can be read")
    check_count(max(counts))
    try:
        with np.errstate(over="raise"):
            return _Reader(path)
    except GizquantError:
        raise
    except (ValueError, LookupError, ArithmeticError) as error:
        raise GizquantError(f"it is damaged, or newer than the gguf package ({error})") from None


def _value(field: gguf.ReaderField) -> tuple[list[int], Any]:
    value_type = int(field.types[0])
    types = (
        [value_type, int(field.parts[3][0])] if value_type == GGUFValueType.ARRAY else [value_type]
    )
    parts = [field.parts[index] for index in field.data]
    if types[-1] == GGUFValueType.STRING:
        # A token may be part of a character, and has to come back out as it went in.
        items = [part.tobytes().decode(errors="surrogateescape") for part in parts]
    else:
        items = [part.item() for part in parts]
    return types, items if len(types) == 2 else items[0]


def _files(path: Path) -> list[Path]:
    if not (match := SPLIT.fullmatch(path.name)) or not int(match[3]):
        return [path]
    names = (f"{match[1]}-{n:05}-of-{match[3]}{match[4]}" for n in range(1, int(match[3]) + 1))
    return [inside(path.parent, name) for name in names]


def read(path: Path) -> Checkpoint:
    """The checkpoint in a file, or in all the parts that it is one of."""
    files, entries = _files(path), {}
    keys: dict[str, tuple[list[int], Any]] = {}
    for number, file in enumerate(files):
        with error_context(str(file)):
            reader = _open(file)
            typed_keys = {
                k: _value(f) for k, f in reader.fields.items() if not k.startswith("GGUF.")
            }
            part, count = (typed_keys.get(f"split.{key}", (0, 0))[1] for key in ("no", "count"))
            if (part, count or 1) != (number, len(files)):
                raise GizquantError(
                    f"it has split.no {part} and split.count {count}; give the parts their "
                    "original names, such as NAME-00001-of-00003.gguf"
                )
            keys = keys if number else typed_keys
            for tensor in reader.tensors:
                require(tensor.name not in entries, f"{tensor.name!r} is in two parts")
                entries[tensor.name] = _entry(file, tensor)
    with error_context(str(path)):
        total = keys.get("split.tensors.count", (0, len(entries)))[1]
        require(total == len(entries), f"its parts hold {len(entries)} of {total} tensors")
        described = manifest.Description()
        described.add(keys.pop(_DESCRIPTION, (0, None))[1])
        keys = {key: value for key, value in keys.items() if not key.startswith("split.")}
        return described.applied(Checkpoint(entries, "gguf", tuple(files), gguf_keys=keys))


def _entry(path: Path, tensor: gguf.ReaderTensor) -> Entry:
    kind, shape = (
        tensor.tensor_type.name,
        checked_shape(tensor.shape.tolist()[::-1], repr(tensor.name)),
    )
    if kind in _DENSE:
        return on_disk(path, tensor.data_offset, shape, _DENSE[kind])
    data = on_disk(path, tensor.data_offset, tensor.data.shape, np.uint8)
    if kind in TYPES and data.nbytes:
        scheme, view = GGML(kind), View.of(shape, -1)
        outline = scheme.abstract(view, _FLOAT32, shape[:-2])
        return Entry(outline, lambda: from_blocks(data.read(), scheme, view))
    name, own_type = tensor.name, tensor.tensor_type

    def dense() -> np.ndarray:
        try:
            values = (
                gguf.dequantize(data.read(), own_type) if data.nbytes else np.zeros(shape, "f4")
            )
        except NotImplementedError:
            raise GizquantError(f"{path}: {name!r} is in {kind}, which cannot be decoded") from None
        message = (
            f"{path}: {kind} cannot stay packed, so those tensors are decoded to dense float32"
        )
        warnings.warn(message, stacklevel=1)
        return values

    return Entry(ShapeDtypeStruct(shape, _FLOAT32), dense, origin=(kind, data))


@functools.partial(jax.jit, static_argnums=(1, 2))
def from_blocks(data: Array, scheme: GGML, view: View) -> Quantized:
    """The weight whose rows are the GGUF blocks `[..., outputs, row bytes]`."""
    lead = (*data.shape[:-2], view.outputs)
    parts = scheme.split_blocks(data.reshape(math.prod(lead), data.shape[-1]))
    return from_rows(scheme, view, _FLOAT32, *jax.tree.map(lambda a: a.reshape(*lead, -1), parts))


@jax.jit
def to_blocks(q: Any) -> Array:
    """The inverse of `from_blocks`."""
    rows = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), to_rows(q))
    return q.scheme.join_blocks(*rows).reshape(*q.stack, q.view.outputs, -1)


class _Writer(gguf.GGUFWriter):
    def _pack_val(self, val: Any, vtype: Any, add_vtype: bool, sub_type: Any = None) -> bytes:
        if val == []:  # The package refuses what its reader and llama.cpp accept.
            return struct.pack("<IIQ", vtype, sub_type, 0)
        val = val.encode(errors="surrogateescape") if isinstance(val, str) else val
        if sub_type is None:
            return super()._pack_val(val, vtype, add_vtype)
        items = b"".join(self._pack_val(item, sub_type, False) for item in val)
        return struct.pack("<IIQ", vtype, sub_type, len(val)) + items


def _stored(name: str, entry: Entry) -> tuple[str, tuple[int, ...], Entry]:
    """A tensor's type and shape in the file, and its data."""
    spec = entry.spec
    if entry.origin:
        return entry.origin[0], spec.shape, entry.origin[1]
    if entry.packed and isinstance(spec.scheme, GGML) and spec.size:
        blocks = Entry(jax.eval_shape(to_blocks, spec), lambda: np.asarray(to_blocks(entry.read())))
        rows = (spec.view.outputs,) if spec.ndim > 1 else ()
        return spec.scheme.kind, (*spec.stack, *rows, spec.view.inputs), blocks
    kind = next((kind for kind, dtype in _DENSE.items() if dtype == spec.dtype), None)
    if entry.packed or kind is None or not spec.shape:
        described = spec.format if entry.packed else f"{spec.dtype}{list(spec.shape)}"
        raise GizquantError(
            f"GGUF cannot hold {name!r}, which is {described}; use k4, k6 or another GGUF type, "
            "or write safetensors"
        )
    return kind, spec.shape, entry


def _keys(checkpoint: Checkpoint, stored: dict[str, Any]) -> dict[str, tuple[list[int], Any]]:
    keys, text, count = dict(checkpoint.gguf_keys), [GGUFValueType.STRING], [GGUFValueType.UINT32]
    our_keys: dict[str, Any] = {"general.architecture": (text, manifest.KEY)}
    if not keys:
        our_keys |= {key: (text, value) for key, value in checkpoint.metadata.items()}
    sizes: Counter[str] = Counter()
    for kind, shape, _ in stored.values():
        sizes[kind] += math.prod(shape)
    if blocked := [kind for kind, _ in sizes.most_common() if kind not in _DENSE]:
        our_keys["general.quantization_version"] = (count, gguf.GGML_QUANT_VERSION)
    if "general.file_type" not in keys and sizes:
        kind = (blocked or [sizes.most_common(1)[0][0]])[0]
        known = getattr(gguf.LlamaFileType, f"MOSTLY_{_FILE_TYPES.get(kind, kind)}", 0)
        our_keys["general.file_type"] = (count, int(known))
    unusual = {
        name: entry
        for name, entry in checkpoint.entries.items()
        if entry.packed
        and (entry.spec.view, entry.spec.dtype) != (View.of(stored[name][1], -1), _FLOAT32)
    }
    if unusual or checkpoint.ties or checkpoint.paths:
        whole = dataclasses.replace(checkpoint, gguf_keys={})
        our_keys[_DESCRIPTION] = (text, manifest.describe(unusual, whole))
    return keys | {key: value for key, value in our_keys.items() if key not in keys}


def write(path: Path, checkpoint: Checkpoint) -> None:
    stored = {name: _stored(name, entry) for name, entry in checkpoint.entries.items()}
    keys = _keys(checkpoint, stored)
    writer = _Writer(path, keys.pop("general.architecture")[1])
    writer.data_alignment = keys.get("general.alignment", (0, writer.data_alignment))[1]
    for key, (types, value) in keys.items():
        writer.add_key_value(key, value, *map(GGUFValueType, types))
    for name, (kind, shape, data) in stored.items():
        writer.add_tensor_info(name, shape, _FLOAT32, data.nbytes, GGMLQuantizationType[kind])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, _, data in stored.values():
            writer.write_tensor_data(np.ascontiguousarray(data.read()).reshape(-1).view(np.uint8))
    finally:
        writer.close()
