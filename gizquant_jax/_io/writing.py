"""From the name of an output to its container."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp

from gizquant_jax._core.numbers import ceil_div
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._io import model_folder, reading
from gizquant_jax._io.checkpoint import Checkpoint, Container, Entry
from gizquant_jax._io.onnx.formats import is_onnx_format
from gizquant_jax._io.safetensors import comfy
from gizquant_jax._io.safetensors import shards as safetensors_shards
from gizquant_jax.errors import GizquantError

SHARD_SIZE = 2_000_000_000
COMPRESSED_TENSORS = "compressed-tensors"
"""The one container that an output's name does not tell."""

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


def check_container(path: Path, container: str | None) -> None:
    """Refuse a `container` that a user names, unless an output of this name can be one."""
    if container not in (None, COMPRESSED_TENSORS):
        raise GizquantError(
            f"the container {container!r} is not {COMPRESSED_TENSORS!r}; leave it out, and the "
            "output's suffix chooses"
        )
    if container and not is_folder(path):
        raise GizquantError(
            f"{container} is a folder; leave {path.suffix} out of the output's name"
        )


def check(container: Container, entries: Mapping[str, Entry]) -> None:
    """Refuse tensors that the container has no place for, before any work is done for them."""
    for name, entry in entries.items():
        if container == "gguf":
            from gizquant_jax._io.gguf import files as gguf

            gguf.check_tensor(name, entry)
        elif container == "onnx" and entry.packed:
            weight = entry.packed_spec
            if not is_onnx_format(weight.scheme):
                raise GizquantError(
                    f"ONNX cannot hold {name!r} in {weight.format}; use int4 or its relatives, "
                    "or dense:float16, or write safetensors"
                )


def with_keys_and_graph_of(path: Path, checkpoint: Checkpoint) -> Checkpoint:
    """Bare weights, with the GGUF keys or the ONNX graph of the same model that they overwrite.

    Those lie in the weights' own file, so they would be lost with it.
    """
    try:
        earlier = reading.read(path)
    except GizquantError:  # There is no checkpoint, or only a damaged one.
        return checkpoint
    shapes = {name: entry.spec.shape for name, entry in checkpoint.entries.items()}
    shapes |= {alias: shapes[name] for alias, name in checkpoint.ties.items()}
    is_same_model = all(
        shapes.get(name) == entry.spec.shape for name, entry in earlier.entries.items()
    )
    if not is_same_model or not (earlier.gguf_keys or earlier.graph is not None):
        return checkpoint
    return dataclasses.replace(
        checkpoint,
        container=earlier.container,
        sidecar_files=earlier.sidecar_files,
        gguf_keys=earlier.gguf_keys,
        graph=earlier.graph,
    )


def stored_bytes(container: Container, name: str, entry: Entry) -> int:
    """What a tensor takes in a file. Only our own form stores the padding that memory has."""
    weight = entry.spec
    if not isinstance(weight, Quantized):
        return entry.nbytes
    if container == "safetensors" and not comfy.can_hold(name, weight):
        return entry.nbytes
    if container == "gguf":
        from gizquant_jax._io.gguf import files as gguf

        return gguf.stored_bytes(weight)
    scheme = weight.scheme
    inputs = weight.view.inputs
    row_bits = inputs * scheme.bits
    for spec in scheme.scale_specs.values():
        # ONNX packs integer zero points as tightly as codes.
        is_packed = container == "onnx" and jnp.issubdtype(spec.dtype, jnp.integer)
        value_bits = scheme.bits if is_packed else 8 * jnp.dtype(spec.dtype).itemsize
        values = ceil_div(inputs * spec.values_per_superblock, scheme.superblock_size)
        row_bits += value_bits * max(values, 1)
    rows = math.prod(weight.stack) * weight.view.outputs
    codebook = weight.codebook
    codebook_bytes = 0 if codebook is None else codebook.size * codebook.dtype.itemsize
    return rows * ceil_div(row_bits, 8) + codebook_bytes


def write(path: Path, checkpoint: Checkpoint, shard_size: int = SHARD_SIZE) -> None:
    """Read the entries once each and in order, and write them."""
    if is_folder(path):
        model_folder.write(path, checkpoint, shard_size)
    elif container_of(path) == "gguf":
        from gizquant_jax._io.gguf import files as gguf

        gguf.write(path, checkpoint)
    elif container_of(path) == "onnx":
        from gizquant_jax._io.onnx import writer as onnx_writer

        onnx_writer.write(path, checkpoint)
    else:
        safetensors_shards.write(path, checkpoint)
