"""A checkpoint of any container, with each tensor read only when it is asked for."""

import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import DTypeLike

from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._trees import KeyPath
from gizquant_jax.errors import GizquantError

MAX_HEADER = 100_000_000
"""Bytes in a safetensors header or a JSON file."""
MAX_TENSORS = 1_000_000
MAX_RANK = 8

Container = Literal["safetensors", "gguf", "onnx"]


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    spec: Any
    """A `ShapeDtypeStruct`, or a packed weight in the stored layout with those for leaves."""
    read: Callable[[], Any]
    """Gives a NumPy array, or a packed weight in any layout."""
    marker: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Settings in a ComfyUI marker that do not change the weight."""
    origin: "tuple[str, Entry] | None" = None
    """The GGUF type and the bytes of a tensor that can only be read dense."""

    @classmethod
    def of(cls, value: Any) -> "Entry":
        """The entry of an array or a packed weight in memory."""
        if isinstance(value, Quantized):
            value.check()
            return cls(value.scheme.abstract(value.view, value.dtype, value.stack), lambda: value)
        return cls(jax.ShapeDtypeStruct(value.shape, value.dtype), lambda: np.asarray(value))

    @property
    def packed(self) -> bool:
        return isinstance(self.spec, Quantized)

    @property
    def nbytes(self) -> int:
        if self.origin:
            return self.origin[1].nbytes
        return self.spec.nbytes if self.packed else self.spec.size * self.spec.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    entries: dict[str, Entry]
    container: Container = "safetensors"
    files: tuple[Path, ...] = ()
    sidecar_files: tuple[Path, ...] = ()
    """The config, tokenizer and licence files beside the weights."""
    ties: dict[str, str] = dataclasses.field(default_factory=dict)
    """Further names for entries."""
    paths: dict[str, KeyPath] = dataclasses.field(default_factory=dict)
    metadata: dict[str, str] = dataclasses.field(default_factory=dict)
    gguf_keys: dict[str, tuple[list[int], Any]] = dataclasses.field(default_factory=dict)
    """Each key's types (its own, then its items') and its value."""
    graph: Any = None
    """The ONNX model that the entries belong to."""

    def sidecar_file(self, name: str) -> Path | None:
        return next((path for path in self.sidecar_files if path.name == name), None)

    @property
    def config(self) -> dict[str, Any]:
        """The model's config.json, or nothing."""
        path = self.sidecar_file("config.json")
        return {} if path is None else read_json(path)


def require(condition: Any, complaint: str) -> None:
    """Refuse a file that breaks its format's rules."""
    if not condition:
        raise GizquantError(f"{complaint}. The file is damaged; download or write it again")


def checked_shape(shape: Any, what: str) -> tuple[int, ...]:
    sizes = isinstance(shape, list | tuple) and all(type(n) is int and n >= 0 for n in shape)
    require(sizes, f"the shape of {what} is not a list of sizes")
    if len(shape) > MAX_RANK:
        raise GizquantError(f"{what} has {len(shape)} axes, and the limit is {MAX_RANK}")
    require(math.prod(n or 1 for n in shape) < 1 << 40, f"{what} has the shape {list(shape)}")
    return tuple(shape)


def check_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise GizquantError(f"it lists {count:,} tensors or keys, and the limit is {MAX_TENSORS:,}")


def on_disk(path: Path, offset: int, shape: Sequence[int], dtype: DTypeLike) -> Entry:
    """An array in a file. It is read rather than mapped, so that its memory is given back."""
    spec = jax.ShapeDtypeStruct(tuple(shape), np.dtype(dtype))

    def read() -> np.ndarray:
        size = spec.size * spec.dtype.itemsize
        data = np.fromfile(path, np.uint8, size, offset=offset)
        require(data.size == size, f"{path} became shorter while it was read")
        return data.view(spec.dtype).reshape(spec.shape)

    return Entry(spec, read)


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("a key appears twice")
    return found


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    """A JSON object."""
    try:
        found = json.loads(text, object_pairs_hook=_distinct)
    except (ValueError, RecursionError) as error:
        raise GizquantError(f"{what} is not valid JSON ({error}); mend or replace it") from None
    require(isinstance(found, dict), f"{what} is not a JSON object")
    return found


def read_json_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_HEADER:
        raise GizquantError(f"{path} is over the limit of {MAX_HEADER:,} bytes for a JSON file")
    return path.read_bytes()


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_json_bytes(path), str(path))


def inside(folder: Path, name: Any) -> Path:
    """A file that another file names. It has to be in the folder, or in the hub cache's store."""
    if isinstance(name, str) and name.isprintable() and not Path(name).is_absolute():
        path, home = folder / name, folder.resolve()
        stores = [up.parent / "blobs" for up in home.parents if up.name == "snapshots"]
        allowed = any(path.resolve().is_relative_to(root) for root in (home, *stores))
        if allowed and ".." not in Path(name).parts:
            if not path.is_file():
                raise GizquantError(f"{path} is missing; download it too")
            return path
    raise GizquantError(f"{name!r} leads out of {folder}; put the file itself in that folder")
