"""A conversion's source, in the shape that its output needs."""

import dataclasses
from pathlib import Path

from gizquant_jax._convert.progress import Progress
from gizquant_jax._io import writing
from gizquant_jax._io.checkpoint import Checkpoint
from gizquant_jax.errors import GizquantError


def prepare(
    checkpoint: Checkpoint, output: Path, progress: Progress
) -> tuple[Checkpoint, dict[str, str]]:
    """The checkpoint and, if its tensors were renamed, their new names by their old."""
    container = writing.container_of(output)
    if container == "gguf" and not checkpoint.gguf_keys:
        if "model_type" in checkpoint.config:
            return _for_llama_cpp(checkpoint, progress)
        progress.note(
            "there is no config.json, so the GGUF holds tensors that llama.cpp cannot run"
        )
    if checkpoint.graph is not None and container != "onnx":
        progress.note("only the weights go along, not the ONNX graph")
    if checkpoint.sidecar_files and not writing.is_folder(output):
        progress.note("config and tokenizer go along only into a folder, such as -o NAME")
    return checkpoint, {}


def _for_llama_cpp(checkpoint: Checkpoint, progress: Progress) -> tuple[Checkpoint, dict[str, str]]:
    from gizquant_jax.models import _config, _gguf_export, _tensor_names

    if str(kind := checkpoint.config["model_type"]) not in _config.FAMILIES:
        raise GizquantError(
            f"the model type {kind!r} cannot go straight to GGUF; write a float GGUF with "
            "llama.cpp's convert_hf_to_gguf.py, and convert that"
        )
    names = _tensor_names.roles_of(checkpoint).names
    if unused := sorted(checkpoint.entries.keys() - set(names.values())):
        progress.note(
            f"llama.cpp has no use for {len(unused)} tensors, such as {unused[0]!r}: left out"
        )
    if any(entry.packed for entry in checkpoint.entries.values()):
        progress.note(
            "the packed tensors are decoded, and may be quantized twice; "
            "convert from the float model if you can"
        )
    exported = dataclasses.replace(_gguf_export.as_gguf(checkpoint), container="gguf")
    return exported, {old: new for new, old in names.items()}
