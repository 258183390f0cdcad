"""Checkpoints in safetensors: one file, or shards and their index."""

import functools
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax import ShapeDtypeStruct

from gizquant_jax._formats.quantized import TILE_LAYOUT, Quantized
from gizquant_jax._io import file_names, manifest
from gizquant_jax._io.checkpoint import (
    Checkpoint,
    Entry,
    check_count,
    inside,
    parse_json,
    read_json,
    require,
)
from gizquant_jax._io.file_names import INDEX, SINGLE
from gizquant_jax._io.safetensors import comfy, importers
from gizquant_jax._io.safetensors import container as safetensors_file
from gizquant_jax._io.safetensors.methods import settings
from gizquant_jax._ops.definitions import reordered
from gizquant_jax.errors import GizquantError, error_context

_FOLDER_KEY = f"{manifest.KEY}.folder"
"""The metadata in which a folder's first file lists the sidecar files written with it."""


def read(path: Path, sidecar_files: Sequence[Path] = ()) -> Checkpoint:
    """The checkpoint in a file, or in the shards of an index. Only what it names counts."""
    is_index = file_names.is_index(path.name)
    files, file_of = _shard_paths(path) if is_index else ([path], {})
    tensors: dict[str, Entry] = {}
    metadata: dict[str, str] = {}
    markers: dict[str, Any] = {}
    description = manifest.Description()
    is_ours = False
    for file in files:
        with error_context(str(file)):
            file_tensors, file_metadata = safetensors_file.read(file)
            is_ours |= manifest.KEY in file_metadata
            description.add(file_metadata.pop(manifest.KEY, None))
            markers |= comfy.listed_layers(file_metadata.pop(comfy.KEY, None))
        for name, entry in file_tensors.items():
            if not file_of or file_of.get(name) == file:
                require(name not in tensors, f"{file}: {name!r} is in another shard too")
                tensors[name] = entry
        metadata |= file_metadata
    metadata.pop(_FOLDER_KEY, None)
    with error_context(str(path)):
        for name, file in file_of.items():
            require(name in tensors, f"it puts {name!r} in {file.name}, which lacks that tensor")
        if is_ours:  # Ours hold whatever tree was saved, under any names and beside any config.
            entries = comfy.from_tensors({comfy.KEY: markers}, tensors)
            entries = _from_tensors(entries, description.weights)
        else:
            config = settings.gathered(sidecar_files, tensors)
            entries = importers.run({**config, comfy.KEY: markers}, tensors)
        sources = (path, *files) if is_index else (path,)
        checkpoint = Checkpoint(entries, files=sources, metadata=metadata)
        return description.applied(checkpoint)


def _weight_map(index: Path) -> dict[str, str]:
    """The name of each tensor's shard."""
    shard_of = read_json(index).get("weight_map")
    with error_context(str(index)):
        if not isinstance(shard_of, dict) or not set(map(type, shard_of.values())) <= {str}:
            raise GizquantError("it has no weight_map, so it is no index of safetensors shards")
        check_count(len(shard_of))
    return shard_of


def _whole_set(index_name: str, neighbours: Collection[str]) -> list[str]:
    """The shards 1 to N of N that are named like an index, if there is just one such set."""
    stem = re.escape(index_name.removesuffix(".safetensors.index.json"))
    numbered = re.compile(rf"{stem}-(\d{{1,9}})-of-(\d{{1,9}})\.safetensors")
    matches = list(filter(None, map(numbered.fullmatch, sorted(neighbours))))
    numbers = sorted((int(match[1]), int(match[2])) for match in matches)
    is_whole = numbers == [(number, len(matches)) for number in range(1, len(matches) + 1)]
    return [match[0] for match in matches] if is_whole else []


def shards_of(index: Path, neighbours: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """The shards that an index stands for, and the shard of each tensor, if it knows them.

    Some converters copy the source model's index beside shards of their own. So where none of an
    index's shards is among its `neighbours`, a whole set of others counts instead.
    """
    shard_of = _weight_map(index)
    named = sorted(set(shard_of.values()))
    is_stale = all("/" not in shard and shard not in neighbours for shard in named)
    if is_stale and (others := _whole_set(index.name, neighbours)):
        return others, {}
    return named, shard_of


def _shard_paths(index: Path) -> tuple[list[Path], dict[str, Path]]:
    shards, shard_of = shards_of(index, {file.name for file in index.parent.iterdir()})
    with error_context(str(index)):
        paths = {shard: inside(index.parent, shard) for shard in shards}
    return sorted(set(paths.values())), {name: paths[shard] for name, shard in shard_of.items()}


def listed_sidecars(metadata: Mapping[str, str]) -> list[str] | None:
    """The sidecar files that were written with a folder's first file, if it says."""
    names = parse_json(metadata.get(_FOLDER_KEY, "{}"), _FOLDER_KEY).get("sidecar_files")
    return file_names.sidecars(map(str, names)) if isinstance(names, list) else None


def _from_tensors(tensors: dict[str, Entry], weights: Mapping[str, Quantized]) -> dict[str, Entry]:
    """The tensors, with the leaves of each described weight as one entry."""
    weight_of: dict[str, tuple[str, Entry]] = {}
    for name, spec in weights.items():
        if name in tensors and tensors[name].packed:  # It is in an importer's form.
            continue
        leaves = {}
        for leaf, leaf_spec in spec.leaves.items():
            tensor_name = f"{name}.{leaf}"
            require(tensor_name in tensors, f"the tensor {tensor_name!r} is missing")
            leaves[leaf] = tensors[tensor_name]
            stored = leaves[leaf].spec
            fits = stored.shape == leaf_spec.shape and stored.dtype == leaf_spec.dtype
            require(fits, f"{tensor_name!r} is not {leaf_spec.dtype}{list(leaf_spec.shape)}")
        require(name not in tensors, f"{name!r} is there both packed and dense")
        entry = Entry(spec, functools.partial(_read_leaves, spec, leaves))
        weight_of |= {f"{name}.{leaf}": (name, entry) for leaf in leaves}
    return dict(weight_of.get(name, (name, entry)) for name, entry in tensors.items())


def _read_leaves(spec: Quantized, leaves: Mapping[str, Entry]) -> Quantized:
    return spec.replace(**{name: leaf.read() for name, leaf in leaves.items()})


def _to_tensors(name: str, entry: Entry, value: Any = None) -> dict[str, Any]:
    """The tensors that hold an entry or, without its value, their shapes and dtypes."""
    if entry.packed and comfy.can_hold(name, entry.packed_spec):
        return comfy.to_tensors(name, entry, value)
    value = entry.spec if value is None else jax.device_get(value)
    if not entry.packed:
        return {name: value}
    return {f"{name}.{leaf}": array for leaf, array in reordered(value, TILE_LAYOUT).leaves.items()}


def _tensor_specs(entries: Mapping[str, Entry]) -> dict[str, ShapeDtypeStruct]:
    specs: dict[str, ShapeDtypeStruct] = {}
    for name, entry in entries.items():
        for tensor_name, spec in _to_tensors(name, entry).items():
            if tensor_name in specs or (tensor_name != name and tensor_name in entries):
                raise GizquantError(
                    f"{tensor_name!r} names both a tensor and a part of one; rename it"
                )
            specs[tensor_name] = spec
    return specs


def _write_file(
    path: Path, entries: Mapping[str, Entry], metadata: Mapping[str, str], description: str | None
) -> None:
    def arrays() -> Iterator[tuple[str, Any]]:
        for name, entry in entries.items():
            yield from _to_tensors(name, entry, entry.read()).items()

    metadata = {**metadata, **comfy.header(entries)}
    if description is not None:
        metadata[manifest.KEY] = description
    safetensors_file.write(path, _tensor_specs(entries), arrays(), metadata)


def write(path: Path, checkpoint: Checkpoint) -> None:
    description = manifest.describe(checkpoint.entries, checkpoint)
    _write_file(path, checkpoint.entries, checkpoint.metadata, description)


def _split(entries: Mapping[str, Entry], shard_size: int) -> list[dict[str, Entry]]:
    shards: list[dict[str, Entry]] = [{}]
    room = shard_size
    for name, entry in entries.items():
        if entry.nbytes > room and shards[-1]:
            shards.append({})
            room = shard_size
        shards[-1][name] = entry
        room -= entry.nbytes
    return shards


def write_shards(
    folder: Path, checkpoint: Checkpoint, shard_size: int, *, described: bool = True
) -> None:
    """Shards of up to `shard_size` bytes of data, or of one larger weight, and their index.

    Unless they are `described`, they read as another program's, and so go through the importers.
    """
    specs = _tensor_specs(checkpoint.entries)
    shards = _split(checkpoint.entries, shard_size)
    sidecar_names = [file.name for file in checkpoint.sidecar_files]
    shard_of: dict[str, str] = {}
    for number, entries in enumerate(shards, 1):
        file = SINGLE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        metadata = dict(checkpoint.metadata)
        if number == 1:
            metadata[_FOLDER_KEY] = json.dumps({"sidecar_files": sidecar_names})
        description = manifest.describe(entries, checkpoint if number == 1 else None)
        _write_file(folder / file, entries, metadata, description if described else None)
        shard_of |= dict.fromkeys(_tensor_specs(entries), file)
    if len(shards) > 1:
        total_size = sum(spec.size * spec.dtype.itemsize for spec in specs.values())
        index = {"metadata": {"total_size": total_size}, "weight_map": shard_of}
        (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
