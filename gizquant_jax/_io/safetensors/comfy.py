"""ComfyUI's markers, and the layers that we both read and write in its form: W4 and INT8."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from gizquant_jax._core import byte_packing, packing
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import known_factors
from gizquant_jax._formats.unpacked import from_rows, to_rows
from gizquant_jax._formats.w4 import W4, Int8Tensorwise
from gizquant_jax._io.checkpoint import Entry, parse_json, require
from gizquant_jax._io.safetensors.methods import comfy_layouts, layers
from gizquant_jax._io.safetensors.methods.comfy_layouts import DEFAULT_ROTATION, HARMLESS_SETTINGS
from gizquant_jax.errors import GizquantError, error_context

KEY = "_quantization_metadata"
"""The metadata that lists each quantized layer's marker: a JSON object of its settings."""
MARKER = "comfy_quant"
"""The tensor that holds one layer's marker."""

_INT8 = "int8_tensorwise"
_W4_NAMES = {3: "w3a8_int8", 4: "asym_w4a8_int8", 5: "w5a8_int8", 6: "w6a8_int8"}
_W4_BITS = {name: bits for bits, name in _W4_NAMES.items()} | {"w4a8_int8": 4}
_SETTINGS = ("format", "group_size", "convrot", "convrot_groupsize")
_MAX_MARKER_BYTES = 1 << 16

# A layer's tensors are known by the last parts of their names.
_W4_REQUIRED = ("weight_s_rel", "weight_s_channel")
_W4_OPTIONAL = ("weight_codebook", "weight_correction")
_TELLTALES = (MARKER, *_W4_REQUIRED)
_OTHER_SCALES = ("weight_scale", "weight_scale_2", "pre_quant_scale")
_PARTS = ("weight", *_TELLTALES, *_W4_OPTIONAL, *_OTHER_SCALES)
_FLOAT32 = np.dtype(np.float32)


def listed_layers(text: str | None) -> dict[str, Any]:
    """The markers in a file's header, by layer."""
    if text is None:
        return {}
    listing = parse_json(text, KEY)
    if (version := listing.get("format_version", "1.0")) != "1.0":
        raise GizquantError(f"{KEY} has version {version!r}, and only 1.0 can be read")
    require(isinstance(listing.get("layers"), dict), f"{KEY} lists no layers")
    return listing["layers"]


def _suffixes(layer: str) -> list[str]:
    """The name, then the name less more and more of its prefixes."""
    parts = layer.split(".", 16)
    return [".".join(parts[start:]) for start in range(len(parts))]


def _header_markers(names: list[str], listed: Mapping[str, Any]) -> dict[str, Any]:
    """Each layer's marker in the header, or None.

    Converters add and strip prefixes of tensors' names, but leave the header as it was.
    """
    if_stripped = {
        suffix: marker for name, marker in listed.items() for suffix in _suffixes(name)[1:]
    }
    markers = {}
    for layer in names:
        if_added = next((listed[suffix] for suffix in _suffixes(layer) if suffix in listed), None)
        markers[layer] = if_added or if_stripped.get(layer)
    return markers


def detect(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> bool:
    return bool(config.get(KEY)) or any(name.endswith(_TELLTALES) for name in tensors)


def from_tensors(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> dict[str, Entry]:
    """The tensors, with all those of a quantized layer as one entry under its weight's name."""
    listed = config.get(KEY, {})
    split_names = (name.rpartition(".") for name in tensors)
    names = [layer for layer, _, part in split_names if part in ("weight", *_TELLTALES)]
    entries = dict(tensors)
    other_markers = {}
    for layer, marker in _header_markers(names, listed).items():
        prefix = f"{layer}." if layer else ""
        parts = {part: tensors[prefix + part] for part in _PARTS if prefix + part in tensors}
        is_listed = layer in listed or (marker and "weight_scale" in parts)
        if is_listed or any(part in parts for part in _TELLTALES):
            with error_context(f"layer {layer!r}"):
                settings = _settings(parts, marker)
                if str(settings.get("format")) in comfy_layouts.FORMATS:
                    other_markers[layer] = settings
                    entries.pop(prefix + MARKER, None)
                    continue
                entries[prefix + "weight"] = _read_layer(parts, settings)
            for part in parts.keys() - {"weight"}:
                del entries[prefix + part]
    return _with_other_layouts(entries, other_markers) if other_markers else entries


def _with_other_layouts(tensors: dict[str, Entry], markers: Mapping[str, Any]) -> dict[str, Entry]:
    if missing := sorted(markers.keys() - {name.rpartition(".")[0] for name in tensors}):
        raise GizquantError(f"layer {missing[0]!r} has only a marker; download the file again")
    formats = " and ".join(sorted({marker["format"] for marker in markers.values()}))
    return layers.imported(
        f"ComfyUI's {formats}",
        tensors,
        lambda layer: layer.name in markers,
        lambda layer: comfy_layouts.read_layer(layer, markers[layer.name]),
    )


def _settings(parts: Mapping[str, Entry], marker: Any) -> dict[str, Any]:
    """A layer's marker, from the header or else its tensor, with any `params` merged in."""
    if marker is None and MARKER in parts:
        require(parts[MARKER].nbytes < _MAX_MARKER_BYTES, "its marker is too long")
        marker = parse_json(parts[MARKER].read().tobytes(), "its marker")
    if marker is None:
        return {"format": _W4_NAMES[4]}
    is_object = isinstance(marker, dict) and isinstance(marker.get("params", {}), dict)
    require(is_object, "its marker is not a JSON object")
    settings = {**marker.get("params", {}), **marker}
    settings.pop("params", None)
    return settings


def _read_layer(parts: Mapping[str, Entry], settings: Mapping[str, Any]) -> Entry:
    format = settings.get("format")
    if format not in (*_W4_BITS, _INT8):
        supported = ", ".join(["W4", _INT8, *comfy_layouts.FORMATS])
        raise GizquantError(
            f"it is already quantized, and ComfyUI's format {format!r} is not supported; "
            f"{supported} are. Use the float checkpoint that it was made from"
        )
    required = ("weight", "weight_scale") if format == _INT8 else ("weight", *_W4_REQUIRED)
    optional = (MARKER,) if format == _INT8 else (MARKER, *_W4_OPTIONAL)
    unknown_settings = settings.keys() - {*_SETTINGS, *HARMLESS_SETTINGS}
    unknown_parts = parts.keys() - {*required, *optional}
    if unknown := sorted(unknown_settings | unknown_parts):
        raise GizquantError(
            f"{', '.join(unknown)} is not supported, and the layer would be wrong without it; "
            "convert from the float checkpoint"
        )
    for part in required:
        require(part in parts, f"it has no {part}")
    weight = parts["weight"].spec
    require(weight.ndim == 2 and weight.dtype in (np.int8, np.uint8), "its weight is not I8 rows")
    for key in ("group_size", "convrot_groupsize"):
        require(type(settings.get(key, 0)) is int, f"the {key} in its marker is no integer")
    entry = _read_int8(parts, settings) if format == _INT8 else _read_w4(parts, settings)
    harmless = {key: value for key, value in settings.items() if key in HARMLESS_SETTINGS}
    return dataclasses.replace(entry, marker=harmless)


def _require_floats(parts: Mapping[str, Entry], name: str, *shapes: tuple[int, ...]) -> None:
    spec = parts[name].spec
    fits = spec.shape in shapes and spec.dtype.name in FLOAT_DTYPES
    require(fits, f"{name} is {spec.dtype}{list(spec.shape)}, not floats {list(shapes[0])}")


def _view(scheme: Format, outputs: int, inputs: int) -> View:
    require(inputs % scheme.file_multiple == 0, f"{inputs} inputs do not fill its rotation")
    return View((outputs, inputs), (1,))


def _read_int8(parts: Mapping[str, Entry], settings: Mapping[str, Any]) -> Entry:
    rotation_size = settings.get("convrot_groupsize", DEFAULT_ROTATION)
    scheme = Int8Tensorwise(rotation_size if settings.get("convrot") else None)
    view = _view(scheme, *parts["weight"].spec.shape)
    _require_floats(parts, "weight_scale", (view.outputs, 1), (view.outputs,), (1,), (1, 1), ())

    def read() -> Quantized:
        scale = parts["weight_scale"].read().astype(np.float32).reshape(-1, 1)
        scales = {"scale": np.broadcast_to(scale, (view.outputs, 1))}
        return from_rows(scheme, view, _FLOAT32, parts["weight"].read().view(np.uint8), scales)

    return Entry(scheme.abstract(view, _FLOAT32), read)


def _w4_scheme(parts: Mapping[str, Entry], settings: Mapping[str, Any]) -> tuple[W4, View]:
    bits = _W4_BITS[settings["format"]]
    outputs, row_bytes = parts["weight"].spec.shape
    inputs, spare_bits = divmod(row_bytes * 8, bits)
    groups = parts["weight_s_rel"].spec
    fits = groups.ndim == 2 and groups.shape[0] == outputs and groups.shape[1] > 0
    require(fits and not spare_bits, "weight_s_rel does not fit its weight")
    group_size = settings.get("group_size", inputs // groups.shape[1])
    fills_rows = group_size * groups.shape[1] == inputs
    require(fills_rows, f"weight_s_rel is not for groups of {group_size}")
    correction = parts.get("weight_correction")
    scheme = W4(
        bits=bits,
        group_size=group_size,
        rotation_size=settings.get("convrot_groupsize", DEFAULT_ROTATION),
        has_codebook="weight_codebook" in parts,
        group_dtype="float8_e4m3fn" if groups.dtype == np.uint8 else groups.dtype.name,
        correction_dtype=correction.spec.dtype.name if correction else None,
    )
    return scheme, _view(scheme, outputs, inputs)


def _read_w4(parts: Mapping[str, Entry], settings: Mapping[str, Any]) -> Entry:
    scheme, view = _w4_scheme(parts, settings)
    outputs = view.outputs
    _require_floats(parts, "weight_s_channel", (outputs,), (1, outputs), (outputs, 1))
    if scheme.has_codebook:
        _require_floats(parts, "weight_codebook", (1 << scheme.bits,))
    if scheme.correction_dtype:
        _require_floats(parts, "weight_correction", (view.inputs // scheme.group_size, outputs))

    def read() -> Quantized:
        arrays = {name: part.read() for name, part in parts.items()}
        scales = {
            "groups": arrays["weight_s_rel"].view(jnp.dtype(scheme.group_dtype)),
            "scale": arrays["weight_s_channel"].astype(np.float32).reshape(-1, 1),
        }
        if scheme.correction_dtype:
            scales["correction"] = arrays["weight_correction"].T
        codebook = arrays["weight_codebook"].astype(np.float32) if scheme.has_codebook else None
        codes = _codes_from_planes(arrays["weight"].view(np.uint8), scheme.bits)
        return from_rows(scheme, view, _FLOAT32, codes, scales, codebook)

    return Entry(scheme.abstract(view, _FLOAT32), read)


@jax.jit(static_argnums=1)
def _codes_from_planes(data: Array, bits: int) -> Array:
    """A row holds its planes one after the other, that of the codes' lowest bits first."""
    bytes_per_bit = data.shape[1] // bits
    planes = []
    for start, width in packing.planes(bits):
        plane = data[:, bytes_per_bit * start : bytes_per_bit * (start + width)]
        planes.append(byte_packing.unpack(plane, width) << start)
    return functools.reduce(jnp.bitwise_or, planes)


def _comfy_kitchen_runs(scheme: Format) -> bool:
    """Of W4's widths only 4 has all the options. 3 bits need a codebook, and 5 and 6 take none."""
    if scheme.bits in (4, 8):
        return True
    has_usual_levels = (scheme.codebook_spec is not None) == (scheme.bits == 3)
    return has_usual_levels and scheme.decoding.multiplies_as_int8 and scheme.group_size % 16 == 0


def can_hold(name: str, weight: Quantized) -> bool:
    """Whether ComfyUI's form can hold this weight. It has no stacks and no padded inputs."""
    scheme = weight.scheme
    if not scheme.decoding.on_int8_grid or weight.stack or not weight.size:
        return False
    is_weight = name.rpartition(".")[2] == "weight"
    fills_rows = weight.view.inputs % scheme.file_multiple == 0
    return is_weight and fills_rows and _comfy_kitchen_runs(scheme)


def _marker_of(entry: Entry) -> dict[str, Any]:
    scheme = entry.packed_spec.scheme
    settings: dict[str, Any] = {"format": _INT8}
    if known_factors(scheme).multipliers:
        settings = {"format": _W4_NAMES[scheme.bits], "group_size": scheme.group_size}
    elif scheme.decoding.rotation:
        settings["convrot"] = True
    if scheme.decoding.rotation:
        settings["convrot_groupsize"] = scheme.decoding.rotation.size
    return settings | entry.marker


@jax.jit
def _parts_of(weight: Quantized) -> dict[str, Array]:
    scheme = weight.scheme
    codes, scales = to_rows(weight)
    planes = [
        byte_packing.pack(codes >> start, width) for start, width in packing.planes(scheme.bits)
    ]
    parts = {"weight": jnp.concatenate(planes, axis=1).view(jnp.int8)}
    if "groups" not in scales:
        return parts | {"weight_scale": scales["scale"]}
    groups = weight.view.inputs // scheme.group_size
    parts["weight_s_rel"] = scales["groups"][:, :groups]
    parts["weight_s_channel"] = scales["scale"][:, 0]
    if "correction" in scales:
        parts["weight_correction"] = scales["correction"][:, :groups].T
    if weight.codebook is not None:
        parts["weight_codebook"] = weight.codebook
    return parts


def to_tensors(name: str, entry: Entry, weight: Quantized | None) -> dict[str, Any]:
    """The tensors of a layer or, without the weight itself, their shapes and dtypes."""
    marker = np.frombuffer(json.dumps(_marker_of(entry)).encode(), np.uint8)
    if weight is None:
        parts = jax.eval_shape(_parts_of, entry.spec)
        parts[MARKER] = ShapeDtypeStruct(marker.shape, marker.dtype)
    else:
        parts = {**_parts_of(weight), MARKER: marker}
    prefix = name.removesuffix("weight")
    return {prefix + part: array for part, array in parts.items()}


def header(entries: Mapping[str, Entry]) -> dict[str, str]:
    """The metadata that lists the layers. WanGP, a video generator, looks for them only there."""
    markers = {
        name.rpartition(".")[0]: _marker_of(entry)
        for name, entry in entries.items()
        if entry.packed and can_hold(name, entry.packed_spec)
    }
    return {KEY: json.dumps({"format_version": "1.0", "layers": markers})} if markers else {}
