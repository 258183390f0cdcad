"""A conversion's source, in the shape that its output needs."""

import dataclasses
from collections import Counter
from pathlib import Path

from gizquant_jax._convert.options import Options
from gizquant_jax._convert.progress import Progress
from gizquant_jax._convert.rules import NameIndex
from gizquant_jax._io import experts, writing
from gizquant_jax._io.checkpoint import Checkpoint
from gizquant_jax._io.compressed_tensors import writer as compressed_tensors
from gizquant_jax.errors import GizquantError
from gizquant_jax.torch import _extra


def prepare(
    checkpoint: Checkpoint, output: Path, options: Options, progress: Progress
) -> tuple[Checkpoint, dict[str, str]]:
    """The checkpoint and, if its tensors were renamed, their new names by their old."""
    checkpoint, stack_names = _with_stacked_experts(checkpoint, output, options, progress)
    checkpoint, new_names = _for_container(checkpoint, output, options, progress)
    of_experts = {name: new_names.get(stack, stack) for name, stack in stack_names.items()}
    aliases = new_names | of_experts
    return checkpoint, {old: new for old, new in aliases.items() if new in checkpoint.entries}


def runs_through_transformers(checkpoint: Checkpoint, options: Options) -> bool:
    """Whether this conversion will run the model, and by transformers' code."""
    from gizquant_jax.models import _routes

    is_kept = (
        any(entry.packed for entry in checkpoint.entries.values()) and not options.asks_to_round
    )
    runs = options.calibrate or options.budgeted or (options.calibrates_quickly and not is_kept)
    return bool(runs) and not _extra.missing() and _routes.needs_transformers(checkpoint)


def _with_stacked_experts(
    checkpoint: Checkpoint, output: Path, options: Options, progress: Progress
) -> tuple[Checkpoint, dict[str, str]]:
    of_any_model = runs_through_transformers(checkpoint, options)
    members = experts.members_of_stacks(checkpoint, of_any_model)
    needs_stacks = options.calibrate or options.budgeted or writing.container_of(output) == "gguf"
    stack_names = {name: stack for stack, names in members.items() for name in names}
    index = NameIndex(stack_names)
    for pattern, _ in options.rules:
        matched = Counter(stack_names[name] for name in index.matching(pattern))
        if any(count < len(members[stack]) for stack, count in matched.items()):
            cause = f"the pattern {pattern!r} matches only some experts of a layer"
            if needs_stacks:
                raise GizquantError(f"{cause}, which here are one stack; make it match them all")
            progress.note(f"{cause}, so they are not stacked, and may not run in `generate`")
            return checkpoint, {}
    return experts.stacked(checkpoint, of_any_model), stack_names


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
            return _for_llama_cpp(checkpoint, options, progress)
        progress.note(
            "there is no config.json, so the GGUF holds tensors that llama.cpp cannot run"
        )
    if checkpoint.graph is not None and container != "onnx":
        progress.note("only the weights go along, not the ONNX graph")
    if checkpoint.sidecar_files and not writing.is_folder(output):
        progress.note("config and tokenizer go along only into a folder, such as -o NAME")
    return checkpoint, {}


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


def _for_llama_cpp(
    checkpoint: Checkpoint, options: Options, progress: Progress
) -> tuple[Checkpoint, dict[str, str]]:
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
    exported = dataclasses.replace(_gguf_export.as_gguf(checkpoint), container="gguf")
    decoded = [
        old
        for new, old in names.items()
        if checkpoint.entries[old].packed and not exported.entries[new].packed
    ]
    if decoded and not options.asks_to_round:
        format = checkpoint.entries[decoded[0]].packed_spec.format
        raise GizquantError(
            f"GGUF cannot hold {decoded[0]!r} in {format}; convert from the float model if you "
            "can, or give --format dense:float16 to decode it, or --format k4 to round it again"
        )
    if decoded:
        progress.note(
            "the packed tensors are decoded, and may be quantized twice; "
            "convert from the float model if you can"
        )
    return exported, {old: new for new, old in names.items()}
