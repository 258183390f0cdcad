"""From a file, a folder or a hub id to the checkpoint that it means."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gizquant_jax._io import file_names, hub, manifest
from gizquant_jax._io.checkpoint import Checkpoint, read_config
from gizquant_jax._io.safetensors import shards as safetensors_shards
from gizquant_jax.errors import GizquantError, error_context

Source = str | os.PathLike[str]


def expanded(path: Source) -> Path:
    """A path with `~` expanded. As in a shell, an unknown user's `~name` stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read(source: Source, *, headers_only: bool = False) -> Checkpoint:
    """List a checkpoint's tensors. None is read yet.

    With `headers_only`, a hub repository's weights are not downloaded until an entry is read.
    """
    path = expanded(source)
    if path.exists():
        return _read_files(*_local_files(path))
    if path.is_symlink():
        raise GizquantError(f"{source} is a link to no file or folder, or a loop of links; mend it")
    hub_id = hub.parse_id(source) if isinstance(source, str) else None
    if hub_id is None:
        raise GizquantError(f"{source}: no such file or folder (a hub id looks like owner/name)")
    with error_context(str(source)):
        download = hub.download(hub_id, headers_only)
        checkpoint = _read_files(download.weights, download.sidecar_files)
    return checkpoint if download.complete else _downloading_on_read(checkpoint, source)


def read_alone(path: Path) -> Checkpoint:
    """One file of weights, whatever lies beside it."""
    return _read_weights(path, ())


def _local_files(path: Path) -> tuple[Path, list[Path]]:
    """The file that holds or lists the weights, and its sidecar files."""
    if not path.is_dir() and not file_names.has_sidecars(path.name):
        return path, []
    folder = path if path.is_dir() else path.parent
    names = {file.name for file in folder.iterdir() if not file.is_dir()}
    sidecar_files = [folder / name for name in file_names.sidecars(names)]
    sidecar_files = [file for file in sidecar_files if file.is_file()]
    if path.is_dir():
        path = folder / file_names.choose_weights(str(folder), names, read_config(sidecar_files))
    if not path.exists():
        raise GizquantError(f"{path} is missing, or a link to nothing; download it again")
    return path, sidecar_files


def _read_files(path: Path, sidecar_files: Sequence[Path]) -> Checkpoint:
    checkpoint = _read_weights(path, sidecar_files)
    overruled = _overruled_sidecars(checkpoint)
    kept = [file for file in sidecar_files if not file_names.matches(file.name, overruled)]
    return dataclasses.replace(checkpoint, sidecar_files=tuple(kept))


def _overruled_sidecars(checkpoint: Checkpoint) -> list[str]:
    """Patterns of the files that do not count. As in llama.cpp, a GGUF's own keys describe it."""
    patterns: list[str] = []
    if manifest.gguf_architecture(checkpoint) is not None:
        patterns += file_names.CONFIG_FILES
    if "tokenizer.ggml.tokens" in checkpoint.gguf_keys:
        patterns += file_names.TOKENIZER_FILES
    return patterns


def _read_weights(path: Path, sidecar_files: Sequence[Path]) -> Checkpoint:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"GGUF"):
        from gizquant_jax._io.gguf import files as gguf

        return gguf.read(path)
    if start.startswith(b"version https://git-lfs"):
        cause = "it is a Git LFS pointer, not the weights; run `git lfs pull`"
    elif start[8:9] == b"{" or file_names.is_index(path.name):
        return safetensors_shards.read(path, sidecar_files)
    elif path.suffix.lower() == ".onnx" and start:
        from gizquant_jax._io.onnx import graph as onnx_graph

        return onnx_graph.read(path)
    elif start.startswith((b"PK\3\4", b"\x80")):
        cause = "it is a pickle or a zip, which could run code; save it as safetensors first"
    elif len(start) < 9:
        cause = "it is empty or cut off; download it again"
    else:
        cause = "it is not a safetensors, GGUF or ONNX file"
    raise GizquantError(f"{path}: {cause}")


def _downloading_on_read(headers: Checkpoint, source: Source) -> Checkpoint:
    """Make the entries of files that hold only headers read the real files."""
    downloaded = functools.cache(lambda: read(source))

    def read_tensor(name: str) -> Any:
        return downloaded().entries[name].read()

    def read_blocks(name: str) -> Any:
        origin = downloaded().entries[name].origin
        return origin and origin[1].read()

    entries = {}
    for name, entry in headers.entries.items():
        origin = entry.origin
        if origin:
            type_name, blocks = origin
            blocks = dataclasses.replace(blocks, read=functools.partial(read_blocks, name))
            origin = type_name, blocks
        reader = functools.partial(read_tensor, name)
        entries[name] = dataclasses.replace(entry, read=reader, origin=origin)
    return dataclasses.replace(headers, entries=entries)
