"""A conversion's source, in the shape that its output needs."""

import dataclasses
import fnmatch
import itertools
from pathlib import Path

from gizquant_jax._convert.options import Options
from gizquant_jax._convert.progress import Progress
from gizquant_jax._io import experts, writing
from gizquant_jax._io.checkpoint import Checkpoint
from gizquant_jax._io.compressed_tensors import writer as compressed_tensors
from gizquant_jax.errors import GizquantError


def prepare(
    checkpoint: Checkpoint, output: Path, options: Options, progress: Progress
) -> tuple[Checkpoint, dict[str, str]]:
    """The checkpoint and, if its tensors were renamed, their new names by their old."""
    checkpoint, stack_names = _with_stacked_experts(checkpoint, output, options, progress)
    checkpoint, new_names = _for_container(checkpoint, output, options, progress)
    of_experts = {name: new_names.get(stack, stack) for name, stack in stack_names.items()}
    aliases = new_names | of_experts
    return checkpoint, {old: new for old, new in aliases.items() if new in checkpoint.entries}


def _with_stacked_experts(
    checkpoint: Checkpoint, output: Path, options: Options, progress: Progress
) -> tuple[Checkpoint, dict[str, str]]:
    members = experts.members_of_stacks(checkpoint)
    needs_stacks = options.calibrate or options.budgeted or writing.container_of(output) == "gguf"
    for (pattern, _), names in itertools.product(options.rules, members.values()):
        if 0 < len(fnmatch.filter(names, pattern)) < len(names):
            cause = f"the pattern {pattern!r} matches only some experts of a layer"
            if needs_stacks:
                raise GizquantError(f"{cause}, which here are one stack; make it match them all")
            progress.note(f"{cause}, so they are not stacked, and may not run in `generate`")
            return checkpoint, {}
    stack_names = {name: stack for stack, names in members.items() for name in names}
    return experts.stacked(checkpoint), stack_names


def as_written(checkpoint: Checkpoint, options: Options) -> Checkpoint:
    """A converted checkpoint, with experts as transformers and vLLM read them if those can."""
    for_vllm = options.container == writing.COMPRESSED_TENSORS
    return experts.separated(checkpoint, packed_too=for_vllm)


def _for_container(
    checkpoint: Checkpoint, output: Path, options: Options, progress: Progress
) -> tuple[Checkpoint, dict[str, str]]:
    if options.container == writing.COMPRESSED_TENSORS:
        return _for_vllm(checkpoint, options, progress), {}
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


def with_default_format(
    checkpoint: Checkpoint, output: Path, options: Options, progress: Progress
) -> Options:
    """Unless a new rounding is asked for, a source that is quantized already stays as it is."""
    asks_to_round = options.calibrate or options.imatrix or options.budgeted or options.embeddings
    if options.format or asks_to_round or writing.container_of(output) != "safetensors":
        return options
    is_packed = any(entry.packed for entry in checkpoint.entries.values())
    if not (is_packed and (options.container or checkpoint.imported)):
        return options
    progress.note("the source is quantized already, and is kept so; --format would round it again")
    return dataclasses.replace(options, format="keep")


def _for_vllm(checkpoint: Checkpoint, options: Options, progress: Progress) -> Checkpoint:
    from gizquant_jax.models._config import FAMILIES

    if options.budgeted:
        raise GizquantError("a budget cannot choose among compressed-tensors' formats; use --rule")
    checkpoint, notes = compressed_tensors.prepared(checkpoint)
    if str(kind := checkpoint.config["model_type"]) not in FAMILIES:
        notes.append(
            f"the layers of {kind!r} are taken for torch's Linear by their names and shapes; "
            "check the result in transformers"
        )
    for note in notes:
        progress.note(note)
    return checkpoint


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
