"""The files that a folder output holds beside its weights, and those that a later one removes."""

import dataclasses
import json
import re
import shutil
from pathlib import Path
from typing import Any

from gizquant_jax._io import file_names
from gizquant_jax._io.checkpoint import (
    ANNOUNCEMENT,
    CONFIG,
    QUANTIZATION_FILES,
    Checkpoint,
    read_config,
)
from gizquant_jax._io.safetensors import container as safetensors_file
from gizquant_jax._io.safetensors import shards as safetensors_shards
from gizquant_jax.errors import GizquantError

_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_USUAL_SIDECARS = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
    *("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "NOTICE.md"),
    *QUANTIZATION_FILES,
)
"""What is taken for a model's own, where its weights do not list their sidecar files."""


def _without_quantization_files(checkpoint: Checkpoint) -> Checkpoint:
    """They describe the tensors of the source, and would mislead those who read the output."""
    kept = (file for file in checkpoint.sidecar_files if file.name not in QUANTIZATION_FILES)
    return dataclasses.replace(checkpoint, sidecar_files=tuple(kept))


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
    config = checkpoint.config
    config.pop(file_names.CHOSEN_WEIGHTS, None)  # That file is not in this folder.
    if quantization_config:
        config["quantization_config"] = quantization_config
    elif any(entry.packed for entry in checkpoint.entries.values()):
        config["quantization_config"] = ANNOUNCEMENT
    if config != read_config(checkpoint.sidecar_files):
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def model_files(folder: Path) -> list[Path]:
    """The files of the model in a folder, as opposed to what else its user keeps there.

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
    if sidecar_names is None:
        sidecar_names = list(_USUAL_SIDECARS)
    return [file for file in files if file.name in sidecar_names] + weights
