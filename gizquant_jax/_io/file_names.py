"""Which files of a folder make up its checkpoint.

This is decided from names alone, so that a hub repository follows the same rules as a local folder.
"""

import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from gizquant_jax.errors import GizquantError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CHOSEN_WEIGHTS = "transformers_weights"
"""The key by which a config names its weights' file."""
NOT_FOR_TRANSFORMERS = (
    "none, since gizquant-jax packed these weights. Load them with it, or decode them with "
    "`gizquant convert FOLDER -o OUTPUT --format dense`"
)
"""That key's value in a packed folder. transformers raises an error that quotes it.

Of an unknown `quant_method` it only warns, and then fills the layers with random weights.
"""

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_BASE_WEIGHTS = ("*.safetensors", "*.gguf", "*.onnx", "pytorch_model*.bin")

# An index may be stale. Each owner's own order decides: transformers', then diffusers'.
_DEFAULT_WEIGHTS = (
    SINGLE,
    INDEX,
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
)
# These allow for a variant such as `.fp16`, which diffusers has put in two places.
_MODEL_FILE = re.compile(r"(model|diffusion_pytorch_model)(\.\w+)?\.safetensors")
_INDEX = re.compile(r"(.+)\.safetensors(\.\w+)?\.index(\.\w+)?\.json", re.IGNORECASE)
_SHARD = re.compile(r".*-\d+-of-\d+\..*")
_SPLIT_GGUF = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)

CONFIG_FILES = ("*config.json",)
TOKENIZER_FILES = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*"),
)
LICENCE_FILES = ("LICENSE*", "NOTICE*")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def sidecars(names: Iterable[str]) -> list[str]:
    """The config, tokenizer and licence files among some names."""
    patterns = (*CONFIG_FILES, *TOKENIZER_FILES, *LICENCE_FILES)
    # An adapter's config is of no use without its weights, and transformers would look for those.
    others = ("*.safetensors", "*.gguf", "*.onnx", "*.index.json", ADAPTER_CONFIG)
    return sorted(name for name in names if matches(name, patterns) and not matches(name, others))


def has_adapter(names: Collection[str]) -> bool:
    """Whether these files include a PEFT adapter, which transformers applies to the model."""
    return ADAPTER_CONFIG in names and any(name in names for name in _ADAPTER_WEIGHTS)


def has_sidecars(name: str) -> bool:
    """Whether a file that was named by itself belongs with the config and tokenizer beside it.

    A lone file may lie among other models' files, so only a model's usual names count.
    """
    return bool(_MODEL_FILE.fullmatch(name) or _INDEX.fullmatch(name))


def is_index(name: str) -> bool:
    return name.lower().endswith(".json")


def gguf_parts(name: str) -> list[str]:
    """All the parts of the split GGUF that a file is one of, or else just that file."""
    match = _SPLIT_GGUF.fullmatch(name)
    if not match or not int(match[2]):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def _is_stale_index(index: re.Match[str], names: Collection[str]) -> bool:
    variant = index[2] or index[3] or ""
    return f"{index[1]}{variant}.safetensors" in names


def choose_weights(folder: str, names: Collection[str], config: Mapping[str, Any]) -> str:
    """The file that holds or lists a folder's weights. `folder` is only for errors."""
    base_names = (name for name in names if name not in _ADAPTER_WEIGHTS)
    if has_adapter(names) and any(matches(name, _BASE_WEIGHTS) for name in base_names):
        raise GizquantError(
            f"{folder} has a PEFT adapter ({ADAPTER_CONFIG}) beside its model, and adapters are "
            "not applied unasked; name the weights' file or index, and to run with the adapter, "
            "give its folder to --adapters"
        )
    if (chosen := config.get(CHOSEN_WEIGHTS)) not in (None, NOT_FOR_TRANSFORMERS):
        if not isinstance(chosen, str) or chosen not in names:
            raise GizquantError(
                f"{folder} lacks {chosen!r}, which its config names as {CHOSEN_WEIGHTS}; "
                "name the weights' file"
            )
        return chosen
    for name in _DEFAULT_WEIGHTS:
        if name in names:
            return name

    def ending_in(suffix: str) -> list[str]:
        return [name for name in names if name.lower().endswith(suffix) and name[0] != "."]

    index_matches = filter(None, map(_INDEX.fullmatch, ending_in(".json")))
    indexes = [match[0] for match in index_matches if not _is_stale_index(match, names)]
    # An index of the default weights goes before those of their variants.
    indexes = [name for name in indexes if name.endswith(".safetensors.index.json")] or indexes
    safetensors = [name for name in ending_in(".safetensors") if not _SHARD.fullmatch(name)]
    if not indexes and len(safetensors) < len(ending_in(".safetensors")):
        raise GizquantError(f"{folder} has shards but no {INDEX}; download it too")
    first_parts = {gguf_parts(name)[0] for name in ending_in(".gguf")}
    for candidates in (indexes, safetensors, first_parts, ending_in(".onnx")):
        if len(candidates) > 1:
            raise GizquantError(f"{folder} has {', '.join(sorted(candidates))}; name one file")
        if candidates:
            return next(iter(candidates))
    raise GizquantError(
        f"{folder} has no safetensors, GGUF or ONNX file; name the weights' file or subfolder"
    )
