"""The JSON in which a file describes its packed weights. docs/formats.md specifies it."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from gizquant_jax import rotation
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.registry import FORMATS, options_of, with_options
from gizquant_jax._io.checkpoint import Checkpoint, Entry, checked_shape, parse_json, require
from gizquant_jax.errors import GizquantError, error_context

KEY = "gizquant"
VERSION = 1

_SIGNS = "".join("+" if sign > 0 else "-" for sign in rotation.signs())
_PARTS = ("weights", "ties", "paths", "gguf")
_RECORD = {"format", "options", "shape", "stack_dims", "input_axes", "dtype"}
_DTYPES = ("float32", "float16", "bfloat16", "float64", "float8_e4m3fn", "float8_e5m2")


@dataclasses.dataclass
class Description:
    weights: dict[str, Quantized] = dataclasses.field(default_factory=dict)
    """Outlines."""
    ties: dict[str, str] = dataclasses.field(default_factory=dict)
    paths: dict[str, Any] = dataclasses.field(default_factory=dict)
    gguf: dict[str, Any] = dataclasses.field(default_factory=dict)

    def add(self, text: Any) -> None:
        """Take in the description of one file, if it has one."""
        if text is None:
            return
        require(isinstance(text, str), "its description is not text")
        found = parse_json(text, "its description")
        if (version := found.pop("version", None)) != VERSION:
            raise GizquantError(
                f"it has format version {version!r}, and this release reads {VERSION}; "
                "upgrade gizquant-jax"
            )
        require(found.pop("signs", None) == _SIGNS, "its rotation has other signs than version 1")
        _refuse_unknown(found, _PARTS)
        require(all(isinstance(part, dict) for part in found.values()), "a list is malformed")
        for name, record in found.get("weights", {}).items():
            with error_context(repr(name)):
                self.weights[name] = _outline(record)
        self.ties |= found.get("ties", {})
        self.paths |= found.get("paths", {})
        self.gguf |= found.get("gguf", {})

    def applied(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint with each weight seen as it was saved, whatever form its file gave it."""
        entries = dict(checkpoint.entries)
        for name, outline in self.weights.items():
            require(name in entries and entries[name].packed, f"the weight {name!r} is missing")
            entries[name] = _seen_as(entries[name], outline, name)
        for name, other in self.ties.items():
            tied = isinstance(other, str) and other in entries and name not in entries
            require(tied, f"{name!r} is tied to {other!r}")
        for name, steps in self.paths.items():
            keys = isinstance(steps, list) and all(type(step) in (str, int) for step in steps)
            require(keys and len(steps) <= 100, f"the path of {name!r} is malformed")
        for key, pair in self.gguf.items():
            require(isinstance(pair, list) and len(pair) == 2, f"the key {key!r} is malformed")
        keys_kept = self.gguf or checkpoint.gguf_keys
        return dataclasses.replace(
            checkpoint, entries=entries, ties=self.ties, paths=self.paths, gguf_keys=keys_kept
        )


def _refuse_unknown(found: Iterable[str], known: Iterable[str]) -> None:
    if unknown := sorted(set(found) - set(known)):
        raise GizquantError(f"its description has the unknown {unknown}; upgrade gizquant-jax")


def _outline(record: Any) -> Quantized:
    require(isinstance(record, dict) and set(record) >= _RECORD, "its record is incomplete")
    _refuse_unknown(record, _RECORD)
    if str(record["format"]) not in FORMATS:
        raise GizquantError(f"the format {record['format']!r} is unknown; upgrade gizquant-jax")
    sound = isinstance(record["options"], dict) and type(record["stack_dims"]) is int
    require(sound and record["dtype"] in _DTYPES, "its record is malformed")
    scheme = with_options(FORMATS[record["format"]], record["options"])
    shape = checked_shape(record["shape"], "the weight")
    view = View.of(shape, checked_shape(record["input_axes"], "its axes"), record["stack_dims"])
    scheme.check_view(view)
    return scheme.abstract(view, jnp.dtype(record["dtype"]), shape[: record["stack_dims"]])


def _seen_as(entry: Entry, outline: Quantized, name: str) -> Entry:
    found, wanted = ((q.stack, q.view.outputs, q.view.inputs) for q in (entry.spec, outline))
    require(found == wanted, f"{name!r} is not of the shape {list(outline.shape)}")

    def seen(q: Quantized) -> Quantized:
        return q.with_view(outline.view).replace(dtype=outline.dtype)

    return dataclasses.replace(entry, spec=seen(entry.spec), read=lambda: seen(entry.read()))


def _record(q: Quantized) -> dict[str, Any]:
    return {
        "format": q.format,
        "options": options_of(q.scheme),
        "shape": q.shape,
        "stack_dims": len(q.stack),
        "input_axes": q.input_axes,
        "dtype": np.dtype(q.dtype).name,
    }


def describe(entries: Mapping[str, Entry], whole: Checkpoint | None) -> str:
    """The description of one file's entries. One file also speaks for the whole checkpoint."""
    parts: dict[str, Any] = {
        "weights": {k: _record(e.spec) for k, e in entries.items() if e.packed}
    }
    if whole is not None:
        parts |= {"ties": whole.ties, "paths": whole.paths, "gguf": whole.gguf_keys}
    kept = {key: part for key, part in parts.items() if part or key == "weights"}
    return json.dumps({"version": VERSION, "signs": _SIGNS, **kept}, separators=(",", ":"))
