"""Checkpoints in GGUF files, split ones too."""

import dataclasses
import math
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from jax import ShapeDtypeStruct

from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.registry import spell
from gizquant_jax._io import checksums, file_names, manifest, nvfp4_scales
from gizquant_jax._io.checkpoint import (
    Checkpoint,
    Entry,
    GGUFKeys,
    checked_shape,
    inside,
    on_disk,
    require,
)
from gizquant_jax._io.gguf import container
from gizquant_jax._io.gguf.blocks import FORMATS, TYPE_NAMES, from_blocks, to_blocks
from gizquant_jax.errors import GizquantError, error_context

# ggml refuses a file that passes either.
_MAX_NAME_BYTES = 63
_MAX_AXES = 4

APPLY_TENSOR_SCALES = ("llama", "qwen3")

_DESCRIPTION = f"{manifest.KEY}.description"
_FILE_TYPE = "general.file_type"
_DENSE_DTYPES = {
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    "BF16": np.dtype(jnp.bfloat16),
}
_DENSE_TYPES = {dtype: name for name, dtype in _DENSE_DTYPES.items()}
_FILE_TYPE_NAMES = {"Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S", "MXFP4": "MXFP4_MOE"}
_FLOAT32 = np.dtype(np.float32)


def _value(keys: GGUFKeys, key: str, default: Any = None) -> Any:
    return keys[key][1] if key in keys else default


def read(path: Path) -> Checkpoint:
    """The checkpoint in a file, or in all the parts that it is one of."""
    names = file_names.gguf_parts(path.name)
    files = [path] if names == [path.name] else [inside(path.parent, name) for name in names]
    keys: GGUFKeys = {}
    tensors: dict[str, tuple[Path, gguf.ReaderTensor]] = {}
    for number, file in enumerate(files):
        with error_context(str(file)):
            reader = container.open_file(file)
            file_keys = container.keys_of(reader)
            _check_part(file_keys, number, len(files))
            if number == 0:
                keys = file_keys
            for tensor in reader.tensors:
                require(tensor.name not in tensors, f"{tensor.name!r} is in two parts")
                tensors[tensor.name] = file, tensor
    with error_context(str(path)):
        total = _value(keys, "split.tensors.count", len(tensors))
        require(total == len(tensors), f"its parts hold {len(tensors)} of {total} tensors")
        expected = _checksums(keys)
        entries = nvfp4_scales.with_scales_folded_in(
            {name: _entry(*tensors[name], expected.get(name)) for name in tensors}
        )
        description = manifest.Description()
        description.add(_value(keys, _DESCRIPTION))
        ours = {
            key: value for key, (_, value) in keys.items() if key.startswith(f"{manifest.KEY}.")
        }
        model_keys = {
            key: keys[key] for key in keys if not key.startswith("split.") and key not in ours
        }
        metadata = {key: str(ours[key]) for key in ours if key not in (_DESCRIPTION, checksums.KEY)}
        return description.applied(
            Checkpoint(entries, "gguf", tuple(files), metadata=metadata, gguf_keys=model_keys)
        )


def _check_part(keys: GGUFKeys, number: int, count: int) -> None:
    stated_number = _value(keys, "split.no", 0)
    stated_count = _value(keys, "split.count", 0)
    if stated_number != number or (stated_count or 1) != count:
        raise GizquantError(
            f"it has split.no {stated_number} and split.count {stated_count}; give the parts "
            "their original names, such as NAME-00001-of-00003.gguf"
        )


def _checksums(keys: GGUFKeys) -> dict[str, str]:
    """The checksums, unless a tool has rewritten the tensors and copied the keys.

    llama.cpp's tools then set the file's type, which moves that key behind ours.
    """
    order = list(keys)
    if checksums.KEY not in keys or _FILE_TYPE in order[order.index(checksums.KEY) :]:
        return {}
    return checksums.parse(_value(keys, checksums.KEY))


def _entry(path: Path, tensor: gguf.ReaderTensor, checksum: str | None) -> Entry:
    type_name = tensor.tensor_type.name
    subject = f"{path}: {tensor.name!r}"
    shape = checked_shape(tensor.shape.tolist()[::-1], repr(tensor.name))
    if type_name in _DENSE_DTYPES:
        stored = on_disk(path, tensor.data_offset, shape, _DENSE_DTYPES[type_name])
        return checksums.verified(stored, type_name, checksum, subject)
    stored = on_disk(path, tensor.data_offset, tensor.data.shape, np.uint8)
    blocks = checksums.verified(stored, type_name, checksum, subject)
    if type_name in FORMATS and blocks.nbytes:
        view = View.of(shape, -1)
        spec = FORMATS[type_name].abstract(view, _FLOAT32, shape[:-2])
        return Entry(spec, lambda: from_blocks(blocks.read(), type_name, view))

    def read_dense() -> np.ndarray:
        values = _dequantize(blocks, type_name, subject) if blocks.nbytes else np.zeros(shape, "f4")
        message = f"{type_name} cannot stay packed, so those tensors are decoded to dense float32"
        warnings.warn(f"{path}: {message}", stacklevel=1)
        return values

    return Entry(ShapeDtypeStruct(shape, _FLOAT32), read_dense, origin=(type_name, blocks))


def _dequantize(blocks: Entry, type_name: str, subject: str) -> np.ndarray:
    try:
        return gguf.dequantize(blocks.read(), GGMLQuantizationType[type_name])
    except NotImplementedError:
        raise GizquantError(
            f"{subject} is in {type_name}, which cannot be decoded; use a GGUF of another type"
        ) from None


class _StoredTensor(NamedTuple):
    type_name: str
    shape: tuple[int, ...]
    data: Entry


def _stored_shape(entry: Entry) -> tuple[int, ...]:
    """A packed weight is stored as rows of inputs, whatever its own axes are."""
    spec = entry.spec
    if not isinstance(spec, Quantized):
        return spec.shape
    rows = (spec.view.outputs,) if spec.ndim > 1 else ()
    return (*spec.stack, *rows, spec.view.inputs)


def _block_sizes(weight: Quantized) -> tuple[int, int]:
    """The weights and the bytes in a block of its type."""
    return gguf.GGML_QUANT_SIZES[GGMLQuantizationType[TYPE_NAMES[weight.scheme]]]


def fills_blocks(weight: Quantized) -> bool:
    """False if its format is a GGUF type, and its rows would end within a block."""
    return weight.scheme not in TYPE_NAMES or weight.view.inputs % _block_sizes(weight)[0] == 0


def has_block_type(weight: Quantized) -> bool:
    """Whether a GGUF can hold the weight as it is."""
    return weight.scheme in TYPE_NAMES and fills_blocks(weight) and weight.size > 0


def applies_tensor_scale(architecture: str, name: str) -> bool:
    """Whether llama.cpp applies the scale of an NVFP4 tensor. It loads more than it applies."""
    is_linear_layer = name != nvfp4_scales.UNSCALED and "_exps." not in name
    return is_linear_layer and architecture in APPLY_TENSOR_SCALES


def stored_bytes(weight: Quantized) -> int:
    inputs, nbytes = _block_sizes(weight)
    return weight.size // inputs * nbytes


def check_tensor(name: str, entry: Entry) -> None:
    """Refuse a tensor that GGUF has no place for, or for which ggml would refuse the file."""
    spec = entry.spec
    if isinstance(spec, Quantized):
        has_type = has_block_type(spec)
        described = f"in {spell(spec.scheme)} with {spec.view.inputs} inputs"
    else:
        has_type = spec.dtype in _DENSE_TYPES and spec.ndim > 0
        described = f"as {spec.dtype}{list(spec.shape)}"
    if not has_type:
        raise GizquantError(
            f"GGUF cannot hold {name!r} {described}; use k4, k6 or another GGUF type, "
            "or dense:float16, or write safetensors"
        )
    if (name_bytes := len(name.encode(errors="surrogateescape"))) > _MAX_NAME_BYTES:
        raise GizquantError(
            f"GGUF cannot hold {name!r}: its name has {name_bytes} bytes, and ggml reads at most "
            f"{_MAX_NAME_BYTES}; shorten it, or write safetensors"
        )
    if (axes := len(_stored_shape(entry))) > _MAX_AXES:
        raise GizquantError(
            f"GGUF cannot hold {name!r}: it has {axes} axes, and ggml reads at most {_MAX_AXES}; "
            "reshape it, or write safetensors"
        )


def _stored(name: str, entry: Entry) -> _StoredTensor:
    check_tensor(name, entry)
    shape = _stored_shape(entry)
    if entry.origin:
        type_name, blocks = entry.origin
        return _StoredTensor(type_name, shape, blocks)
    if not entry.packed:
        return _StoredTensor(_DENSE_TYPES[entry.spec.dtype], shape, entry)
    spec = jax.eval_shape(to_blocks, entry.spec)
    blocks = Entry(spec, lambda: np.asarray(to_blocks(entry.read())))
    return _StoredTensor(TYPE_NAMES[entry.packed_spec.scheme], shape, blocks)


def _type_keys(tensors: Mapping[str, _StoredTensor]) -> GGUFKeys:
    """The keys that name the file's commonest type, a quantized one if it has any."""
    weight_counts: Counter[str] = Counter()
    for tensor in tensors.values():
        weight_counts[tensor.type_name] += math.prod(tensor.shape)
    type_names = [name for name, _ in weight_counts.most_common()]
    quantized = [name for name in type_names if name not in _DENSE_DTYPES]
    keys: GGUFKeys = {}
    if quantized:
        keys["general.quantization_version"] = [GGUFValueType.UINT32], gguf.GGML_QUANT_VERSION
    if type_names:
        commonest = (quantized or type_names)[0]
        label = f"MOSTLY_{_FILE_TYPE_NAMES.get(commonest, commonest)}"
        keys[_FILE_TYPE] = [GGUFValueType.UINT32], int(getattr(gguf.LlamaFileType, label, 0))
    return keys


def _needs_description(entry: Entry) -> bool:
    """Whether a packed weight would come back with other axes or another dtype."""
    spec = entry.spec
    if not isinstance(spec, Quantized):
        return False
    return spec.view != View.of(_stored_shape(entry), -1) or spec.dtype != _FLOAT32


def _keys(checkpoint: Checkpoint, tensors: Mapping[str, _StoredTensor]) -> GGUFKeys:
    """The checkpoint's own keys, then those that it lacks."""
    texts = {"general.architecture": manifest.KEY}
    for key, text in checkpoint.metadata.items():
        if not checkpoint.gguf_keys or key.startswith(f"{manifest.KEY}."):
            texts[key] = text
    described = {
        name: entry for name, entry in checkpoint.entries.items() if _needs_description(entry)
    }
    if described or checkpoint.ties or checkpoint.paths:
        without_keys = dataclasses.replace(checkpoint, gguf_keys={})
        texts[_DESCRIPTION] = manifest.describe(described, without_keys)
    keys = dict(checkpoint.gguf_keys)
    keys.pop(checksums.KEY, None)
    for key, value in _type_keys(tensors).items():
        keys.setdefault(key, value)
    for key, text in texts.items():
        keys.setdefault(key, ([GGUFValueType.STRING], text))
    return keys


def write(path: Path, checkpoint: Checkpoint) -> None:
    if file_names.gguf_parts(path.name) != [path.name]:
        raise GizquantError(f"{path.name} is the name of one part of a split GGUF; choose another")
    entries = nvfp4_scales.with_scales_apart(checkpoint.entries)
    tensors = {name: _stored(name, entry) for name, entry in entries.items()}
    keys = _keys(checkpoint, tensors)
    writer = container.Writer(path, keys.pop("general.architecture")[1])
    writer.data_alignment = _value(keys, "general.alignment", writer.data_alignment)
    for key, (types, value) in keys.items():
        writer.add_key_value(key, value, *map(GGUFValueType, types))
    # The last key has placeholders, to be overwritten once the tensors have been read.
    sums = {name: checksums.record(tensor.type_name) for name, tensor in tensors.items()}
    writer.add_string(checksums.KEY, checksums.to_text(sums))
    for name, (type_name, shape, data) in tensors.items():
        writer.add_tensor_info(name, shape, _FLOAT32, data.nbytes, GGMLQuantizationType[type_name])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.flush()
        keys_end = path.stat().st_size
        writer.write_ti_data_to_file()
        for name, tensor in tensors.items():
            raw = np.ascontiguousarray(tensor.data.read()).reshape(-1).view(np.uint8)
            sums[name] = checksums.record(tensor.type_name, raw)
            writer.write_tensor_data(raw)
    finally:
        writer.close()
    text = checksums.to_text(sums).encode()
    with path.open("rb+") as file:
        file.seek(keys_end - len(text))
        file.write(text)
