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
from gizquant_jax._formats.registry import FORMATS, check_registered, options_of, with_options
from gizquant_jax._io.checkpoint import Checkpoint, Entry, checked_shape, parse_json, require
from gizquant_jax.errors import GizquantError, error_context

KEY = "gizquant"
VERSION = 1

_SIGNS = "".join("+" if sign > 0 else "-" for sign in rotation.signs())
_SECTIONS = ("weights", "ties", "paths", "gguf")
_RECORD_KEYS = {"format", "options", "shape", "stack_dims", "input_axes", "dtype"}
_DTYPES = ("float32", "float16", "bfloat16", "float64", "float8_e4m3fn", "float8_e5m2")
_MAX_PATH_LENGTH = 100


@dataclasses.dataclass
class Description:
    """What the files of one checkpoint say of it, taken together."""

    weights: dict[str, Quantized] = dataclasses.field(default_factory=dict)
    """The spec of each packed weight."""
    ties: dict[str, str] = dataclasses.field(default_factory=dict)
    paths: dict[str, Any] = dataclasses.field(default_factory=dict)
    gguf: dict[str, Any] = dataclasses.field(default_factory=dict)

    def add(self, text: Any) -> None:
        """Take in the description of one file, if it has one."""
        if text is None:
            return
        require(isinstance(text, str), "its description is not text")
        sections = parse_json(text, "its description")
        if (version := sections.pop("version", None)) != VERSION:
            raise GizquantError(
                f"it has format version {version!r}, and this release reads {VERSION}; "
                "upgrade gizquant-jax"
            )
        signs = sections.pop("signs", None)
        require(signs == _SIGNS, "its rotation has other signs than version 1")
        _refuse_unknown(sections, _SECTIONS)
        for key, section in sections.items():
            require(isinstance(section, dict), f"its list of {key} is malformed")
        for name, record in sections.get("weights", {}).items():
            with error_context(repr(name)):
                self.weights[name] = _spec_of(record)
        self.ties |= sections.get("ties", {})
        self.paths |= sections.get("paths", {})
        self.gguf |= sections.get("gguf", {})

    def applied(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint with each weight seen as it was saved, whatever form its file gave it."""
        entries = dict(checkpoint.entries)
        for name, spec in self.weights.items():
            require(name in entries and entries[name].packed, f"the weight {name!r} is missing")
            entries[name] = _viewed_as(entries[name], spec, name)
        for alias, name in self.ties.items():
            is_valid = isinstance(name, str) and name in entries and alias not in entries
            require(is_valid, f"{alias!r} is tied to {name!r}")
        for name, path in self.paths.items():
            has_keys = isinstance(path, list) and all(type(key) in (str, int) for key in path)
            is_valid = has_keys and len(path) <= _MAX_PATH_LENGTH
            require(is_valid, f"the path of {name!r} is malformed")
        for key, pair in self.gguf.items():
            require(isinstance(pair, list) and len(pair) == 2, f"the key {key!r} is malformed")
        gguf_keys = self.gguf or checkpoint.gguf_keys
        return dataclasses.replace(
            checkpoint, entries=entries, ties=self.ties, paths=self.paths, gguf_keys=gguf_keys
        )


def gguf_architecture(checkpoint: Checkpoint) -> str | None:
    """None unless GGUF keys describe a model. Our own architecture stands for bare tensors."""
    _, architecture = checkpoint.gguf_keys.get("general.architecture", (None, KEY))
    return None if architecture == KEY else architecture


def _refuse_unknown(keys: Iterable[str], known: Iterable[str]) -> None:
    if unknown := sorted(set(keys) - set(known)):
        raise GizquantError(f"its description has the unknown {unknown}; upgrade gizquant-jax")


def _spec_of(record: Any) -> Quantized:
    require(isinstance(record, dict) and set(record) >= _RECORD_KEYS, "its record is incomplete")
    _refuse_unknown(record, _RECORD_KEYS)
    if str(record["format"]) not in FORMATS:
        raise GizquantError(
            f"the format {record['format']!r} is unknown; upgrade gizquant-jax or, if the format "
            "is your own, pass it to `register_format` first"
        )
    stack_dims = record["stack_dims"]
    well_typed = isinstance(record["options"], dict) and type(stack_dims) is int
    require(well_typed and record["dtype"] in _DTYPES, "its record is malformed")
    scheme = with_options(FORMATS[record["format"]], record["options"])
    shape = checked_shape(record["shape"], "the weight")
    view = View.of(shape, checked_shape(record["input_axes"], "its axes"), stack_dims)
    scheme.check_view(view)
    return scheme.abstract(view, jnp.dtype(record["dtype"]), shape[:stack_dims])


def _matrix_shape(weight: Quantized) -> tuple[int, ...]:
    return (*weight.stack, weight.view.outputs, weight.view.inputs)


def _viewed_as(entry: Entry, spec: Quantized, name: str) -> Entry:
    """The entry of a stored matrix, with the axes and the dtype of `spec`."""
    fits = _matrix_shape(entry.packed_spec) == _matrix_shape(spec)
    require(fits, f"{name!r} is not of the shape {list(spec.shape)}")

    def viewed(weight: Quantized) -> Quantized:
        return weight.with_view(spec.view).replace(dtype=spec.dtype)

    return dataclasses.replace(
        entry, spec=viewed(entry.packed_spec), read=lambda: viewed(entry.read())
    )


def _record(weight: Quantized) -> dict[str, Any]:
    check_registered(weight.scheme)
    return {
        "format": weight.format,
        "options": options_of(weight.scheme),
        "shape": weight.shape,
        "stack_dims": len(weight.stack),
        "input_axes": weight.input_axes,
        "dtype": np.dtype(weight.dtype).name,
    }


def describe(entries: Mapping[str, Entry], checkpoint: Checkpoint | None) -> str:
    """The description of one file's entries. One file of a `checkpoint` also describes that."""
    weights = {name: _record(entry.packed_spec) for name, entry in entries.items() if entry.packed}
    description: dict[str, Any] = {"version": VERSION, "signs": _SIGNS, "weights": weights}
    if checkpoint is not None:
        shared = {"ties": checkpoint.ties, "paths": checkpoint.paths, "gguf": checkpoint.gguf_keys}
        description |= {key: section for key, section in shared.items() if section}
    return json.dumps(description, separators=(",", ":"))
