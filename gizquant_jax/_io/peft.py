"""PEFT's folder of a LoRA adapter: adapter_config.json and adapter_model.safetensors."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gizquant_jax._io import atomic, model_folder, reading, writing
from gizquant_jax._io.checkpoint import Checkpoint, Entry, read_config
from gizquant_jax._io.file_names import ADAPTER_CONFIG
from gizquant_jax._io.safetensors.methods.patterns import Patterns
from gizquant_jax.errors import GizquantError

WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.*)\.(?:lora_([AB])\.weight|lora_embedding_([AB]))")

_FOLLOWED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "modules_to_save"),
    *("init_lora_weights", "task_type"),
}
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("lora_dropout", "runtime_config", "layers_pattern", "fan_in_fan_out", "eva_config"),
    # These count only together with an option that is refused.
    *("megatron_core", "qalora_group_size", "loftq_config"),
}
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("rank_pattern", "alpha_pattern"), (dict, "an object")),
    **dict.fromkeys(("target_modules", "exclude_modules"), (str | list, "a text or a list")),
    "modules_to_save": (list, "a list"),
}
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that do not subtract the first adapter from the weights."""


class Factors(NamedTuple):
    """A layer's weight acts as itself plus `up @ down`."""

    down: np.ndarray
    """`[rank, inputs]`. The inputs of an embedding are its tokens."""
    up: np.ndarray
    """`[outputs, rank]`."""
    is_embedding: bool


@dataclasses.dataclass(frozen=True)
class Adapter:
    factors: dict[str, Factors]
    """By the path of their layer in transformers' model."""
    tensors: dict[str, Entry]
    """Those that replace the base model's, such as trained biases."""
    copies: frozenset[str]
    """Those of them that were trained as copies, and so are tied to no other."""


def _refusal(config: Mapping[str, Any], key: str) -> GizquantError:
    return GizquantError(
        f"{key} = {config.get(key)!r:.200} in {ADAPTER_CONFIG} is not supported; merge the adapter "
        "with PEFT's `merge_and_unload`, and convert that model"
    )


def _check_options(config: Mapping[str, Any]) -> None:
    """Any option that PEFT may add is off when it is false, null or empty."""
    for key, supported in (
        ("peft_type", ("LORA",)),
        ("task_type", (None, "CAUSAL_LM")),
        ("bias", (None, "none", "all", "lora_only")),
        ("init_lora_weights", (None, *_KEEP_THE_BASE)),
    ):
        if config.get(key) not in supported:
            raise _refusal(config, key)
    for key, value in config.items():
        if value and key not in _FOLLOWED | _WITHOUT_EFFECT:
            raise _refusal(config, key)
    for key, (kinds, expected) in _TYPES.items():
        if config.get(key) and not isinstance(config[key], kinds):
            raise GizquantError(f"{key} in {ADAPTER_CONFIG} is not {expected}; correct it")


def _matches(pattern: str, path: str) -> bool:
    return any(Patterns([f"(?:{pattern})$"], "").matching(path))


def _number_for(config: Mapping[str, Any], key: str, patterns_key: str, path: str) -> float:
    patterns = config.get(patterns_key) or {}
    matching = (patterns[each] for each in patterns if _matches(rf"(.*\.)?({each})", path))
    value = next(matching, config.get(key, 8))
    if type(value) not in (int, float) or not math.isfinite(value):
        raise GizquantError(
            f"{key} in {ADAPTER_CONFIG} is {value!r:.100}, not a number; correct it"
        )
    return value


def _selects(modules: Any, path: str) -> bool:
    """A text is a regular expression, and a list has the ends of paths."""
    if isinstance(modules, str):
        return modules == "all-linear" or _matches(modules, path)
    return any(f".{path}".endswith(f".{end}") for end in modules or ())


def _is_targeted(config: Mapping[str, Any], path: str) -> bool:
    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    if _selects(config.get("exclude_modules"), path) or (targets and not _selects(targets, path)):
        return False
    if layers in (None, []) or isinstance(targets, str) or path in (targets or ()):
        return True
    index = next((int(word) for word in path.split(".") if word.isdecimal()), None)
    return index in (layers if isinstance(layers, list) else [layers])


def _factors(
    config: Mapping[str, Any], path: str, pair: Mapping[str, Entry], is_embedding: bool
) -> Factors:
    if not _is_targeted(config, path):
        raise GizquantError(
            f"{path!r} has an adapter that {ADAPTER_CONFIG} does not target, so PEFT would leave "
            "it out; make the two files agree"
        )
    if len(pair) < 2 or any(entry.packed or entry.spec.ndim != 2 for entry in pair.values()):
        raise GizquantError(
            f"{path!r} needs a dense matrix each for lora_A and lora_B; save it again"
        )
    down, up = (np.asarray(pair[letter].read(), np.float32) for letter in "AB")
    rank = _number_for(config, "r", "rank_pattern", path)
    if not rank or (len(down), up.shape[1]) != (rank, rank):
        raise GizquantError(
            f"{path!r} has a rank of {len(down)}, where {ADAPTER_CONFIG} says {rank}; make the two "
            "files agree"
        )
    alpha = _number_for(config, "lora_alpha", "alpha_pattern", path)
    return Factors(
        down, up * (alpha / (rank**0.5 if config.get("use_rslora") else rank)), is_embedding
    )


def read(folder: Path) -> Adapter:
    if not (folder / ADAPTER_CONFIG).is_file():
        raise GizquantError(f"it is no folder with an {ADAPTER_CONFIG}; name the adapter's folder")
    if not (folder / WEIGHTS).is_file():
        raise GizquantError(
            f"it has no {WEIGHTS}, and a .bin is a pickle, which could run code; save the adapter "
            "as safetensors"
        )
    config = read_config([folder / ADAPTER_CONFIG], ADAPTER_CONFIG)
    _check_options(config)
    pairs: dict[tuple[str, bool], dict[str, Entry]] = {}
    tensors = {}
    for name, entry in reading.read_alone(folder / WEIGHTS).entries.items():
        if not name.startswith(_PREFIX):
            raise GizquantError(f"{name!r} does not start with {_PREFIX!r}; save it with PEFT")
        name = name.removeprefix(_PREFIX)
        if match := _FACTOR.fullmatch(name):
            pairs.setdefault((match[1], bool(match[3])), {})[match[2] or match[3]] = entry
        else:
            tensors[name.replace(".base_layer.", ".")] = entry
    saved_whole = [f"{end}." for end in config.get("modules_to_save") or ()]
    return Adapter(
        {path: _factors(config, path, pair, kind) for (path, kind), pair in pairs.items()},
        tensors,
        frozenset(name for name in tensors if any(end in name for end in saved_whole)),
    )


def write(
    folder: Path, factors: Mapping[str, Factors], settings: Mapping[str, Any], overwrite: bool
) -> None:
    """Zeros fill all layers up to one rank. The `settings` are further keys of the config."""
    if folder.is_dir() and model_folder.model_files(folder):
        raise GizquantError("it holds a model; give the adapter a folder of its own")
    rank = max(len(each.down) for each in factors.values())
    entries = {}
    for path, (down, up, is_embedding) in factors.items():
        more = rank - len(down)
        name = _PREFIX + path + (".lora_embedding_{}" if is_embedding else ".lora_{}.weight")
        entries[name.format("A")] = Entry.of(np.pad(down, [(0, more), (0, 0)]))
        entries[name.format("B")] = Entry.of(np.pad(up, [(0, 0), (0, more)]))
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": sorted(factors)}
    with atomic.staged(folder, True, overwrite, whole_model=True) as stage:
        writing.write(stage / WEIGHTS, Checkpoint(entries, metadata={"format": "pt"}))
        (stage / ADAPTER_CONFIG).write_text(json.dumps({**config, **settings}, indent=2) + "\n")
