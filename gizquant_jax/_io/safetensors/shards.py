"""Checkpoints in safetensors: one file, or shards and their index."""

import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from gizquant_jax._formats.quantized import TILE_LAYOUT, Quantized
from gizquant_jax._io import manifest
from gizquant_jax._io.checkpoint import Checkpoint, Entry, check_count, inside, read_json, require
from gizquant_jax._io.safetensors import comfy
from gizquant_jax._io.safetensors import container as safetensors_file
from gizquant_jax._ops.definitions import reordered
from gizquant_jax.errors import GizquantError, error_context

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def read(path: Path) -> Checkpoint:
    """The checkpoint in a file, or in the shards of an index. Only what an index names counts."""
    homes = _homes(path) if path.suffix.lower() == ".json" else None
    files = [path] if homes is None else sorted(set(homes.values()))
    tensors: dict[str, Entry] = {}
    metadata: dict[str, str] = {}
    markers: dict[str, Any] = {}
    described = manifest.Description()
    for file in files:
        with error_context(str(file)):
            file_tensors, texts = safetensors_file.read(file)
            described.add(texts.pop(manifest.KEY, None))
            markers |= comfy.listed_layers(texts.pop(comfy.KEY, None))
        tensors |= {
            k: entry for k, entry in file_tensors.items() if homes is None or homes.get(k) == file
        }
        metadata |= texts
    with error_context(str(path)):
        for name, home in (homes or {}).items():
            require(name in tensors, f"it puts {name!r} in {home.name}, which lacks that tensor")
        entries = _fold(comfy.fold(tensors, markers), described.weights)
        sources = (path,) if homes is None else (path, *files)
        return described.applied(Checkpoint(entries, files=sources, metadata=metadata))


def _homes(index: Path) -> dict[str, Path]:
    names = read_json(index).get("weight_map")
    with error_context(str(index)):
        if not isinstance(names, dict) or not all(isinstance(n, str) for n in names.values()):
            raise GizquantError("it has no weight_map, so it is no index of safetensors shards")
        check_count(len(names))
        files = {name: inside(index.parent, name) for name in sorted(set(names.values()))}
    return {tensor: files[name] for tensor, name in names.items()}


def _fold(tensors: dict[str, Entry], weights: Mapping[str, Quantized]) -> dict[str, Entry]:
    """The tensors, with the leaves of each described weight as one entry."""
    owners: dict[str, tuple[str, Entry]] = {}
    for name, outline in weights.items():
        if name in tensors and tensors[name].packed:
            continue
        parts = {}
        for leaf, wanted in outline.leaves.items():
            require(f"{name}.{leaf}" in tensors, f"the tensor '{name}.{leaf}' is missing")
            parts[leaf] = part = tensors[f"{name}.{leaf}"]
            fits = (part.spec.shape, part.spec.dtype) == (wanted.shape, wanted.dtype)
            require(fits, f"'{name}.{leaf}' is not {wanted.dtype}{list(wanted.shape)}")
        require(name not in tensors, f"{name!r} is there both packed and dense")
        entry = Entry(outline, functools.partial(_read_leaves, outline, parts))
        owners |= {f"{name}.{leaf}": (name, entry) for leaf in parts}
    return dict(owners.get(name, (name, entry)) for name, entry in tensors.items())


def _read_leaves(outline: Quantized, parts: Mapping[str, Entry]) -> Quantized:
    return outline.replace(**{leaf: part.read() for leaf, part in parts.items()})


def _unfold(name: str, entry: Entry, value: Any = None) -> dict[str, Any]:
    """The tensors that hold an entry or, without its value, their shapes and dtypes."""
    if entry.packed and comfy.can_hold(name, entry.spec):
        return comfy.unfold(name, entry, value)
    value = entry.spec if value is None else jax.device_get(value)
    if not entry.packed:
        return {name: value}
    return {f"{name}.{leaf}": array for leaf, array in reordered(value, TILE_LAYOUT).leaves.items()}


def _specs(entries: Mapping[str, Entry]) -> dict[str, Any]:
    specs: dict[str, Any] = {}
    for name, entry in entries.items():
        for tensor_name, spec in _unfold(name, entry).items():
            if tensor_name in specs or (tensor_name != name and tensor_name in entries):
                raise GizquantError(
                    f"{tensor_name!r} names both a tensor and a part of one; rename it"
                )
            specs[tensor_name] = spec
    return specs


def _header(checkpoint: Checkpoint, entries: Mapping[str, Entry], first: bool) -> dict[str, str]:
    description = manifest.describe(entries, checkpoint if first else None)
    return {**checkpoint.metadata, **comfy.header(entries), manifest.KEY: description}


def _write(path: Path, checkpoint: Checkpoint, entries: Mapping[str, Entry], first: bool) -> None:
    def arrays() -> Iterator[tuple[str, Any]]:
        for name, entry in entries.items():
            yield from _unfold(name, entry, entry.read()).items()

    safetensors_file.write(path, _specs(entries), arrays(), _header(checkpoint, entries, first))


def write(path: Path, checkpoint: Checkpoint) -> None:
    _write(path, checkpoint, checkpoint.entries, first=True)


def write_shards(folder: Path, checkpoint: Checkpoint, shard_size: int) -> None:
    """Shards of up to `shard_size` bytes of data, or of one larger weight, and their index."""
    shards: list[dict[str, Entry]] = [{}]
    room, specs = shard_size, _specs(checkpoint.entries)
    for name, entry in checkpoint.entries.items():
        if entry.nbytes > room and shards[-1]:
            shards.append({})
            room = shard_size
        shards[-1][name] = entry
        room -= entry.nbytes
    if len(shards) == 1:
        return write(folder / SINGLE, checkpoint)
    homes: dict[str, str] = {}
    for number, entries in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write(folder / file, checkpoint, entries, first=number == 1)
        homes |= dict.fromkeys(_specs(entries), file)
    total = sum(spec.size * spec.dtype.itemsize for spec in specs.values())
    index = {"metadata": {"total_size": total}, "weight_map": homes}
    (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
