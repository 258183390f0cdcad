"""A checkpoint of any container, with each tensor read only when it is asked for."""

import copy
import dataclasses
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import DTypeLike

from gizquant_jax._core import memory
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._io.file_names import CHOSEN_WEIGHTS
from gizquant_jax._trees import KeyPath
from gizquant_jax.errors import GizquantError, error_context

MAX_HEADER = 100_000_000
"""Bytes in a safetensors header or a JSON file."""
MAX_TENSORS = 1_000_000
MAX_RANK = 8
_ALIGNMENT = 64

CONFIG = "config.json"
ANNOUNCEMENT = {"quant_method": "gizquant"}
"""The `quantization_config` by which a packed folder tells other loaders what it holds."""
QUANTIZATION_FILES = {
    "quantize_config.json": "qweight",
    "quant_config.json": "qweight",
    "quantization_config.json": "qweight",
    "hf_quant_config.json": "weight_scale",
}
"""Where some writers put that instead, and the last part of the tensors' names that go with it."""

Container = Literal["safetensors", "gguf", "onnx"]
Spec = jax.ShapeDtypeStruct | Quantized
"""A tensor without its data. A packed one is in tile order, with `ShapeDtypeStruct` leaves."""
GGUFKeys = dict[str, tuple[list[int], Any]]
"""Each key's types (its own, then its items') and its value."""


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """One tensor of a checkpoint, dense or packed."""

    spec: Spec
    read: Callable[[], Any]
    """Gives a NumPy array, or a packed weight in any layout."""
    marker: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Settings in a ComfyUI marker that do not change the weight."""
    origin: "tuple[str, Entry] | None" = None
    """The GGUF type and the bytes of a tensor that can only be read dense."""

    @classmethod
    def of(cls, value: Any) -> "Entry":
        """The entry of an array or a packed weight in memory."""
        if not isinstance(value, Quantized):
            return cls(jax.ShapeDtypeStruct(value.shape, value.dtype), lambda: np.asarray(value))
        value.check()
        spec = value.scheme.abstract(value.view, value.dtype, value.stack)
        weight = _with_stored_dtypes(value, spec)
        return cls(spec, lambda: weight)

    @property
    def packed(self) -> bool:
        return isinstance(self.spec, Quantized)

    @property
    def packed_spec(self) -> Quantized:
        """The `spec` of an entry that is known to be packed."""
        if not isinstance(self.spec, Quantized):
            raise TypeError(f"{self.spec} is not packed")
        return self.spec

    @property
    def nbytes(self) -> int:
        if self.origin:
            return self.origin[1].nbytes
        if isinstance(self.spec, Quantized):
            return self.spec.nbytes
        return self.spec.size * self.spec.dtype.itemsize


def _with_stored_dtypes(weight: Quantized, spec: Quantized) -> Quantized:
    """Cast back the leaves that were replaced by another dtype, unless that changes a value."""
    for name, leaf in weight.leaves.items():
        dtype = spec.leaves[name].dtype
        if leaf.dtype == dtype:
            continue
        values = np.asarray(leaf)
        with np.errstate(over="ignore", invalid="ignore"):
            stored = values.astype(dtype)
        if not np.array_equal(stored.astype(np.float64), values.astype(np.float64), equal_nan=True):
            raise GizquantError(
                f"its {name} are {leaf.dtype}, and would change in the {dtype} that "
                f"{weight.format} stores; round them first, with "
                f"`q.replace({name}=q.{name}.astype({dtype.name!r}))`"
            )
        weight = weight.replace(**{name: stored})
    return weight


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Named tensors, and what describes them."""

    entries: dict[str, Entry]
    container: Container = "safetensors"
    files: tuple[Path, ...] = ()
    """The files that hold or list the tensors."""
    sidecar_files: tuple[Path, ...] = ()
    """The config, tokenizer and licence files that belong to the weights."""
    ties: dict[str, str] = dataclasses.field(default_factory=dict)
    """Further names for entries."""
    paths: dict[str, KeyPath] = dataclasses.field(default_factory=dict)
    """The keys of a leaf in its pytree, where splitting its name at dots would not give them."""
    metadata: dict[str, str] = dataclasses.field(default_factory=dict)
    gguf_keys: GGUFKeys = dataclasses.field(default_factory=dict)
    graph: Any = None
    """The ONNX model that the entries belong to."""
    stacks: frozenset[str] = frozenset()
    """The entries that `experts.stacked` made, in a model whose files never hold such stacks."""

    def sidecar_file(self, name: str) -> Path | None:
        return next((path for path in self.sidecar_files if path.name == name), None)

    @property
    def config(self) -> dict[str, Any]:
        """The model's config.json, or nothing. How the weights are quantized is left to them."""
        return without_storage_keys(read_config(self.sidecar_files))


def without_storage_keys(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of a config that says neither which file has the weights nor how they are packed."""
    config = copy.deepcopy(config)
    config.pop(CHOSEN_WEIGHTS, None)
    for section in sections_of(config).values():
        for key in announcing_keys(section):
            del section[key]
    return config


def sections_of(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A config under "", then its sections by key. A multimodal model has one for each part."""
    announcements = announcing_keys(config)
    sections = {key: value for key, value in config.items() if isinstance(value, dict)}
    return {"": config} | {key: sections[key] for key in sections if key not in announcements}


def announcing_keys(section: Mapping[str, Any]) -> list[str]:
    """The keys that say how the weights are quantized, the one that rules first."""
    keys = [key for key in ("quantization_config", "compression_config") if section.get(key)]
    is_mlx = isinstance(section.get("quantization"), dict) and "bits" in section["quantization"]
    return ["quantization", *keys] if is_mlx else keys


def require(condition: object, message: str) -> None:
    """Refuse a file that breaks its format's rules."""
    if not condition:
        raise GizquantError(f"{message}. The file is damaged; download or write it again")


def checked_shape(shape: Any, what: str) -> tuple[int, ...]:
    """A shape that a file states, as a tuple of reasonable sizes."""
    is_list = isinstance(shape, list | tuple)
    has_sizes = is_list and all(type(size) is int and size >= 0 for size in shape)
    require(has_sizes, f"the shape of {what} is not a list of sizes")
    if len(shape) > MAX_RANK:
        raise GizquantError(f"{what} has {len(shape)} axes, and the limit is {MAX_RANK}")
    elements = math.prod(size or 1 for size in shape)
    require(elements < 1 << 40, f"{what} has the shape {list(shape)}")
    return tuple(shape)


def check_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise GizquantError(f"it lists {count:,} tensors or keys, and the limit is {MAX_TENSORS:,}")


def on_disk(path: Path, offset: int, shape: Sequence[int], dtype: DTypeLike) -> Entry:
    """An array in a file. It is read rather than mapped, so that its memory is given back."""
    spec = jax.ShapeDtypeStruct(tuple(shape), np.dtype(dtype))

    def read() -> np.ndarray:
        nbytes = spec.size * spec.dtype.itemsize
        subject = f"{path}: a tensor of {spec.dtype}{list(spec.shape)}"
        memory.check_fits(nbytes, subject, "it is read whole, so use a machine with more")
        with error_context(subject):
            # On a CPU, JAX takes over aligned memory where it would copy any other.
            room = np.empty(nbytes + _ALIGNMENT, np.uint8)
        data = room[-room.ctypes.data % _ALIGNMENT :][:nbytes]
        with path.open("rb") as file:
            file.seek(offset)
            require(file.readinto(data.data) == nbytes, f"{path} became shorter while it was read")
        return data.view(spec.dtype).reshape(spec.shape)

    return Entry(spec, read)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("a key appears twice")
    return members


def parse_json(text: str | bytes, what: str, *, unique_keys: bool = True) -> dict[str, Any]:
    """A JSON object."""
    try:
        value = json.loads(text, object_pairs_hook=_without_duplicates if unique_keys else None)
    except (ValueError, RecursionError) as error:
        raise GizquantError(f"{what} is not valid JSON ({error}); mend or replace it") from None
    require(isinstance(value, dict), f"{what} is not a JSON object")
    return value


def read_json_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_HEADER:
        raise GizquantError(f"{path} is over the limit of {MAX_HEADER:,} bytes for a JSON file")
    return path.read_bytes()


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_json_bytes(path), str(path))


def read_config(files: Sequence[Path], name: str = CONFIG) -> dict[str, Any]:
    """The config among some files. Of a repeated key the last counts, as in transformers."""
    for path in files:
        if path.name == name:
            return parse_json(read_json_bytes(path), str(path), unique_keys=False)
    return {}


def _hub_stores(folder: Path) -> list[Path]:
    """Where the links in `CACHE/models--NAME/snapshots/COMMIT` may lead."""
    stores = []
    for parent in folder.parents:
        if parent.name == "snapshots":
            repository = parent.parent
            stores.append(repository / "blobs")
            if "--" in repository.name:  # All repositories share one store of Xet downloads.
                stores.append(repository.parent / "blobs")
    return stores


def is_relative_name(name: object) -> bool:
    """Whether a name from a file spells a path that stays below its folder."""
    if not isinstance(name, str) or not name.isprintable():
        return False
    return not Path(name).anchor and ".." not in Path(name).parts


def inside(folder: Path, name: Any) -> Path:
    """A file that another file names. It has to be in the folder, or in the hub cache's stores."""
    if is_relative_name(name):
        path = folder / name
        # Unlike `Path.resolve`, this does not raise on a loop of links.
        target = Path(os.path.realpath(path))
        real_folder = Path(os.path.realpath(folder))
        if any(target.is_relative_to(root) for root in (real_folder, *_hub_stores(real_folder))):
            if not path.is_file():
                raise GizquantError(f"{path} is missing; download it too")
            return path
    raise GizquantError(f"{name!r} leads out of {folder}; put the file itself in that folder")
