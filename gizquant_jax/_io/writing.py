"""From the name of an output to its container."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp

from gizquant_jax._formats.base import Format
from gizquant_jax._formats.ggml import GGML
from gizquant_jax._formats.integer import Integer
from gizquant_jax._io.checkpoint import Checkpoint, Container, Entry
from gizquant_jax._io.safetensors import comfy
from gizquant_jax._io.safetensors import shards as safetensors_shards
from gizquant_jax.errors import GizquantError

SHARD_SIZE = 2_000_000_000

_BY_SUFFIX: dict[str, Container] = {
    ".safetensors": "safetensors",
    ".sft": "safetensors",
    ".gguf": "gguf",
    ".onnx": "onnx",
}


def is_folder(path: Path) -> bool:
    return path.suffix.lower() not in _BY_SUFFIX


def container_of(path: Path) -> Container:
    return _BY_SUFFIX.get(path.suffix.lower(), "safetensors")


def check(container: Container, entries: Mapping[str, Entry]) -> None:
    """Refuse formats that the container has no place for, before any work is done for them."""
    family = {"gguf": GGML, "onnx": Integer}.get(container, Format)
    for name, entry in entries.items():
        if entry.packed and not isinstance(entry.spec.scheme, family):
            remedy = (
                "k4, k6 or another GGUF type" if container == "gguf" else "int4 or its relatives"
            )
            raise GizquantError(
                f"{container.upper()} cannot hold {name!r} in {entry.spec.format}; use {remedy}, "
                "or dense:float16, or write safetensors"
            )


def stored_bytes(container: Container, name: str, entry: Entry) -> int:
    """What a tensor takes in a file. Only our own form stores the padding that memory has."""
    q = entry.spec
    if not entry.packed or (container == "safetensors" and not comfy.can_hold(name, q)):
        return entry.nbytes
    scheme, inputs = q.scheme, q.view.inputs
    row = inputs * scheme.bits
    for side in scheme.scale_specs.values():
        whole_numbers = container == "onnx" and jnp.issubdtype(side.dtype, jnp.integer)
        width = scheme.bits if whole_numbers else 8 * jnp.dtype(side.dtype).itemsize
        row += width * (
            math.ceil(inputs * side.values_per_superblock / scheme.superblock_size) or 1
        )
    book = 0 if q.codebook is None else q.codebook.size * q.codebook.dtype.itemsize
    return math.prod(q.stack) * q.view.outputs * math.ceil(row / 8) + book


def write(path: Path, checkpoint: Checkpoint, shard_size: int = SHARD_SIZE) -> None:
    """Read the entries once each and in order, and write them."""
    if is_folder(path):
        safetensors_shards.write_shards(path, checkpoint, shard_size)
        for file in checkpoint.sidecar_files:
            shutil.copyfile(file, path / file.name)
    elif container_of(path) == "gguf":
        from gizquant_jax._io import gguf

        gguf.write(path, checkpoint)
    elif container_of(path) == "onnx":
        from gizquant_jax._io.onnx import writer as onnx_writer

        onnx_writer.write(path, checkpoint)
    else:
        safetensors_shards.write(path, checkpoint)
