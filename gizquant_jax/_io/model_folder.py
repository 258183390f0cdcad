"""The files that a folder output holds beside its weights, and what becomes of those it finds."""

import dataclasses
import fnmatch
import json
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from gizquant_jax._io import file_names
from gizquant_jax._io.checkpoint import (
    ANNOUNCEMENT,
    CONFIG,
    QUANTIZATION_FILES,
    Checkpoint,
    read_config,
    without_storage_keys,
)
from gizquant_jax._io.safetensors import container as safetensors_file
from gizquant_jax._io.safetensors import shards as safetensors_shards
from gizquant_jax.errors import GizquantError

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_DIFFUSERS_WEIGHTS = "diffusion_pytorch_model*"
"""diffusers would go on reading these, and not the new weights beside them."""
_READ_BY_LOADERS = (
    *("config.json", "generation_config.json", "*processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tekken.json", "*.tiktoken"),
    *("tokenizer.model", "tokenizer.model.v[0-9]"),
    *("spiece.model", "sentencepiece*.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", file_names.ADAPTER_CONFIG),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates"),
    *QUANTIZATION_FILES,
    _DIFFUSERS_WEIGHTS,
)
"""Patterns of the names that shape whichever model is loaded from their folder."""
_USUAL_LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "NOTICE.md")


def _without_quantization_files(checkpoint: Checkpoint) -> Checkpoint:
    """They describe the tensors of the source, and would mislead those who read the output."""
    kept = (file for file in checkpoint.sidecar_files if file.name not in QUANTIZATION_FILES)
    return dataclasses.replace(checkpoint, sidecar_files=tuple(kept))


def _restated(config: dict[str, Any], weights: Checkpoint) -> dict[str, Any]:
    """A config that tells other loaders the truth about these weights in our own form."""
    config = without_storage_keys(config)
    if any(entry.packed for entry in weights.entries.values()):
        config["quantization_config"] = ANNOUNCEMENT
        config[file_names.CHOSEN_WEIGHTS] = file_names.NOT_FOR_TRANSFORMERS
    return config


def _write_config(folder: Path, config: dict[str, Any]) -> Path:
    path = folder / CONFIG
    path.unlink(missing_ok=True)  # It may be a link into the hub's cache.
    path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    return path


def write(
    folder: Path,
    checkpoint: Checkpoint,
    shard_size: int,
    quantization_config: dict[str, Any] | None = None,
) -> None:
    """With a `quantization_config`, the entries are the plain tensors of the method it names."""
    checkpoint = _without_quantization_files(checkpoint)
    safetensors_shards.write_shards(
        folder, checkpoint, shard_size, described=not quantization_config
    )
    for file in checkpoint.sidecar_files:
        shutil.copyfile(file, folder / file.name)
    if checkpoint.sidecar_file(CONFIG) is None and not quantization_config:
        return
    config = _restated(checkpoint.config, checkpoint)
    if quantization_config:
        config["quantization_config"] = quantization_config
    if config != read_config(checkpoint.sidecar_files):
        _write_config(folder, config)


def model_files(folder: Path) -> list[Path]:
    """The files of the safetensors model in a folder, as opposed to what else its user keeps there.

    The weights come last, so that the list can still be made after some of it has been removed.
    """
    files = sorted(file for file in folder.iterdir() if not file.is_dir())
    weights = [file for file in files if _WEIGHTS.fullmatch(file.name)]
    if not weights:
        return []
    try:
        _, metadata = safetensors_file.read(weights[0])
        sidecar_names = safetensors_shards.listed_sidecars(metadata)
    except (GizquantError, OSError):
        sidecar_names = None
    if sidecar_names is None:  # Another program wrote it, so the usual names are taken for its own.
        usual = (*_READ_BY_LOADERS, *_USUAL_LICENCES)
        names = file_names.sidecars(file.name for file in files)
        sidecar_names = [name for name in names if file_names.matches(name, usual)]
    return [file for file in files if file.name in sidecar_names] + weights


def check_no_leftovers(folder: Path, new_names: Collection[str]) -> None:
    """Refuse a model of these files if others, which are not ours to remove, would shape it."""
    replaced = {*new_names, *(file.name for file in model_files(folder))}
    names = sorted(file.name for file in folder.iterdir() if file.name not in replaced)
    _refuse_leftovers(
        folder, [name for name in names if file_names.matches(name, _READ_BY_LOADERS)]
    )


def _refuse_leftovers(folder: Path, names: Collection[str]) -> None:
    if names:
        raise GizquantError(
            f"{folder} has {', '.join(names)}, which loaders would take for part of the new "
            "model; choose another output, or clear the folder of what it no longer needs"
        )


def prepare_to_replace(folder: Path, stage: Path, whole_model: bool) -> None:
    """Give new weights the config and tokenizer of `folder`, or check that they need none of it."""
    new_names = [file.name for file in stage.iterdir()]
    if not whole_model and not file_names.sidecars(new_names):
        index = stage / file_names.INDEX
        weights = safetensors_shards.read(index if index.exists() else stage / file_names.SINGLE)
        if not weights.gguf_keys:  # Such keys are a config and a tokenizer.
            _inherit_sidecars(folder, stage, weights)
            return
    check_no_leftovers(folder, new_names)


def _inherit_sidecars(folder: Path, stage: Path, weights: Checkpoint) -> None:
    names = sorted(file.name for file in folder.iterdir())
    if file_names.has_adapter(names):
        _refuse_leftovers(folder, [file_names.ADAPTER_CONFIG])
    _refuse_leftovers(folder, fnmatch.filter(names, _DIFFUSERS_WEIGHTS))
    for file in model_files(folder):
        if not _WEIGHTS.fullmatch(file.name) and file.name not in QUANTIZATION_FILES:
            shutil.copy2(file, stage / file.name, follow_symlinks=False)
    _restate_config(folder, stage, weights)


def _restate_config(folder: Path, stage: Path, weights: Checkpoint) -> Path | None:
    """Put the folder's config into the stage, corrected, if it is not true of the new weights."""
    if not (folder / CONFIG).is_file():
        return None
    config = read_config([folder / CONFIG])
    restated = _restated(config, weights)
    return None if restated == config else _write_config(stage, restated)


def restate_config_beside(destination: Path, new_file: Path) -> Path | None:
    """The config that has to go along with a lone file, if that becomes its folder's model."""
    if destination.name != file_names.SINGLE:
        return None
    config = _restate_config(destination.parent, new_file.parent, safetensors_shards.read(new_file))
    if config and destination.with_name(file_names.INDEX).exists():
        raise GizquantError(
            f"{destination} would hide the shards beside it, which their config describes; choose "
            "another output, or overwrite the whole folder"
        )
    return config
