"""From a file, a folder or a hub id to the checkpoint that it means."""

import dataclasses
import glob
import os
import re
from pathlib import Path

from gizquant_jax._io.checkpoint import Checkpoint, read_json
from gizquant_jax._io.safetensors import shards as safetensors_shards
from gizquant_jax.errors import GizquantError, error_context

Source = str | os.PathLike[str]

_COMPANIONS = (
    *("*config.json", "tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "LICENSE*", "NOTICE*"),
)
_SUFFIXES = (".safetensors", ".sft", ".gguf", ".onnx", ".json", ".bin", ".pt", ".pth", ".ckpt")
_LATER_PART = re.compile(r".*-(?!00001)\d{5}-of-\d{5}\.gguf", re.IGNORECASE)
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([^/]+))?(?:/(.+))?")


def read(source: Source, *, headers_only: bool = False) -> Checkpoint:
    """List a checkpoint's tensors. None is read yet."""
    path = Path(source).expanduser()
    if not path.exists():
        path = _download(source)
    folder = path.is_dir()
    path = _weights_in(path) if folder else path
    checkpoint = _read_file(path)
    # A lone file may lie among other models' files, so only a model's usual names bring company.
    if folder or path.name in (safetensors_shards.SINGLE, safetensors_shards.INDEX):
        found = {file for pattern in _COMPANIONS for file in path.parent.glob(pattern)}
        files = sorted(file for file in found if file.is_file() and file not in checkpoint.files)
        return dataclasses.replace(checkpoint, sidecar_files=tuple(files))
    return checkpoint


def _read_file(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"GGUF"):
        from gizquant_jax._io import gguf

        return gguf.read(path)
    if start.startswith(b"version https://git-lfs"):
        cause = "it is a Git LFS pointer, not the weights; run `git lfs pull`"
    elif start[8:9] == b"{" or path.suffix.lower() == ".json":
        return safetensors_shards.read(path)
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


def _weights_in(folder: Path) -> Path:
    files = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    for usual in (safetensors_shards.INDEX, safetensors_shards.SINGLE):
        if folder / usual in files:
            return folder / usual
    for ending in (".safetensors.index.json", ".safetensors", ".gguf", ".onnx"):
        found = [file for file in files if file.name.lower().endswith(ending)]
        found = [file for file in found if not _LATER_PART.fullmatch(file.name)] or found
        if ending == ".safetensors" and any(re.search(r"-\d+-of-\d+\.", f.name) for f in found):
            raise GizquantError(
                f"{folder} has shards but no {safetensors_shards.INDEX}; download it too"
            )
        if len(found) > 1:
            raise GizquantError(f"{folder} has {', '.join(f.name for f in found)}; name one file")
        if found:
            return found[0]
    raise GizquantError(f"{folder} has no safetensors, GGUF or ONNX file; name the weights' file")


def _download(source: Source) -> Path:
    """The local copy of `owner/name[@revision][/file]`."""
    match = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if not match or match[1].lower().endswith(_SUFFIXES) or Path(source).parent.exists():
        raise GizquantError(f"{source}: no such file or folder (a hub id looks like owner/name)")
    repository, revision, name = match.groups()

    def fetch(*patterns: str) -> Path:
        import huggingface_hub

        try:
            folder = huggingface_hub.snapshot_download(
                repository,
                revision=revision,
                allow_patterns=list(patterns),
                ignore_patterns=None if name else "*/*",
            )
        except Exception as error:  # The hub's errors and its HTTP library's share no other base.
            cause = str(error).strip().partition("\n")[0]
            raise GizquantError(f"no such file or folder, and the hub says: {cause}") from None
        return Path(folder)

    with error_context(str(source)):
        if name:
            stem = glob.escape(re.sub(r"-\d{5}-of-\d{5}\.gguf$", "", name))
            path = fetch(glob.escape(name), f"{stem}-*-of-*.gguf", f"{stem}?data*") / name
            if not path.is_file():
                raise GizquantError(f"{repository} has no file {name!r}")
            return path
        folder = fetch(*_COMPANIONS, safetensors_shards.INDEX, safetensors_shards.SINGLE)
        if (folder / safetensors_shards.INDEX).exists():
            shards = read_json(folder / safetensors_shards.INDEX).get("weight_map", {}).values()
            return fetch(*{glob.escape(str(shard)) for shard in shards})
        if not (folder / safetensors_shards.SINGLE).exists():
            raise GizquantError(
                f"it has no {safetensors_shards.SINGLE}; name a file, as in {source}/FILE"
            )
        return folder
