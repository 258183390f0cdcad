"""W4 and int8_tensorwise layers among the tensors of a safetensors file, as ComfyUI has them."""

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
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.unpacked import from_rows, to_rows
from gizquant_jax._formats.w4 import W4, Int8Grid, Int8Tensorwise
from gizquant_jax._io.checkpoint import Entry, parse_json, require
from gizquant_jax.errors import GizquantError, error_context

KEY = "_quantization_metadata"

_W4_NAMES = {3: "w3a8_int8", 4: "asym_w4a8_int8", 5: "w5a8_int8", 6: "w6a8_int8"}
_SETTINGS = ("format", "group_size", "convrot", "convrot_groupsize")
_HARMLESS = ("full_precision_matrix_mult", "orig_dtype", "orig_shape", "per_row")
_W4_PARTS = ("weight_s_rel", "weight_s_channel", "weight_codebook", "weight_correction")
_PARTS = (*_W4_PARTS, "weight_scale", "weight_scale_2", "input_scale", "pre_quant_scale")
_FLOAT32 = np.dtype(np.float32)


def listed_layers(text: str | None) -> dict[str, Any]:
    """The markers in a file's header, by layer."""
    if text is None:
        return {}
    found = parse_json(text, KEY)
    if (version := found.get("format_version", "1.0")) != "1.0":
        raise GizquantError(f"{KEY} has version {version!r}, and only 1.0 can be read")
    layers = found.get("layers")
    require(isinstance(layers, dict), f"{KEY} lists no layers")
    return layers  # type: ignore[return-value]


def _suffixes(layer: str) -> list[str]:
    """The name, then the name less more and more of its prefixes."""
    parts = layer.split(".", 16)
    return [".".join(parts[start:]) for start in range(len(parts))]


def _header_markers(layers: list[str], listed: Mapping[str, Any]) -> dict[str, Any]:
    """Converters add and strip prefixes of tensors' names, but leave the header as it was."""
    shortened = {
        suffix: marker for name, marker in listed.items() for suffix in _suffixes(name)[1:]
    }
    found = {}
    for layer in layers:
        longer = next((listed[suffix] for suffix in _suffixes(layer) if suffix in listed), None)
        found[layer] = longer or shortened.get(layer)
    return found


def fold(tensors: Mapping[str, Entry], listed: Mapping[str, Any]) -> dict[str, Entry]:
    """The tensors, with all those of a quantized layer as one entry under its weight's name."""
    signs = ("comfy_quant", "weight_s_rel", "weight_s_channel")
    pairs = [name.rpartition(".")[::2] for name in tensors]
    layers = [layer for layer, part in pairs if part in signs or part == "weight"]
    markers, entries = _header_markers(layers, listed), dict(tensors)
    for layer, marker in markers.items():
        prefix = layer and f"{layer}."
        parts = {
            k: tensors[prefix + k] for k in ("weight", *signs, *_PARTS) if prefix + k in tensors
        }
        listed_here = layer in listed or (marker and "weight_scale" in parts)
        if listed_here or any(sign in parts for sign in signs):
            with error_context(f"layer {layer!r}"):
                entries[prefix + "weight"] = _layer(parts, marker)
            for part in set(parts) - {"weight"}:
                del entries[prefix + part]
    return entries


def _layer(parts: dict[str, Entry], marker: Any) -> Entry:
    if marker is None and "comfy_quant" in parts:
        require(parts["comfy_quant"].nbytes < 1 << 16, "its marker is too long")
        marker = parse_json(parts["comfy_quant"].read().tobytes(), "its marker")
    marker = {"format": _W4_NAMES[4]} if marker is None else marker
    nested = marker.get("params", {}) if isinstance(marker, dict) else None
    require(isinstance(nested, dict), "its marker is not a JSON object")
    marker = {key: value for key, value in {**nested, **marker}.items() if key != "params"}  # type: ignore[dict-item]
    kind = marker.get("format")
    if kind not in (*_W4_NAMES.values(), "w4a8_int8", "int8_tensorwise"):
        raise GizquantError(f"the format {kind!r} is not supported; W4 and int8_tensorwise are")
    required_parts = ("weight_scale",) if kind == "int8_tensorwise" else _W4_PARTS
    unknown = set(marker) - {*_SETTINGS, *_HARMLESS} | set(parts) - {
        "weight",
        "comfy_quant",
        *required_parts,
    }
    if unknown:
        raise GizquantError(
            f"{', '.join(sorted(unknown))} is not supported, and the layer would be wrong without "
            "it; convert from the float checkpoint"
        )
    for part in ("weight", *required_parts[:2]):
        require(part in parts, f"it has no {part}")
    weight = parts["weight"].spec
    require(weight.ndim == 2 and weight.dtype in (np.int8, np.uint8), "its weight is not I8 rows")
    sizes = [marker.get(key, 16) for key in ("group_size", "convrot_groupsize")]
    require(all(type(size) is int for size in sizes), "a size in its marker is no whole number")
    entry = (_int8 if kind == "int8_tensorwise" else _w4)(parts, marker)
    return dataclasses.replace(entry, marker={k: v for k, v in marker.items() if k in _HARMLESS})


def _floats(parts: Mapping[str, Entry], name: str, *shapes: tuple[int, ...]) -> None:
    spec = parts[name].spec
    fits = spec.shape in shapes and spec.dtype.name in ("float32", "float16", "bfloat16")
    require(fits, f"{name} is {spec.dtype}{list(spec.shape)}, not floats {list(shapes[0])}")


def _view(scheme: Int8Grid, outputs: int, inputs: int) -> View:
    require(inputs % scheme.file_multiple == 0, f"{inputs} inputs do not fill its rotation")
    return View((outputs, inputs), (1,))


def _int8(parts: Mapping[str, Entry], marker: Mapping[str, Any]) -> Entry:
    scheme = Int8Tensorwise(marker.get("convrot_groupsize", 256) if marker.get("convrot") else None)
    view = _view(scheme, *parts["weight"].spec.shape)
    _floats(parts, "weight_scale", (view.outputs, 1), (view.outputs,), (1,), (1, 1), ())

    def read() -> Quantized:
        scale = parts["weight_scale"].read().astype(np.float32).reshape(-1, 1)
        sides = {"scale": np.broadcast_to(scale, (view.outputs, 1))}
        return from_rows(scheme, view, _FLOAT32, parts["weight"].read().view(np.uint8), sides)

    return Entry(scheme.abstract(view, _FLOAT32), read)


def _w4(parts: Mapping[str, Entry], marker: Mapping[str, Any]) -> Entry:
    width = next((bits for bits, name in _W4_NAMES.items() if name == marker["format"]), 4)
    (outputs, row_bytes), groups = parts["weight"].spec.shape, parts["weight_s_rel"].spec
    inputs = row_bytes * 8 // width
    fits = groups.ndim == 2 and groups.shape[0] == outputs and groups.shape[1]
    require(fits and inputs * width == row_bytes * 8, "weight_s_rel does not fit its weight")
    size = marker.get("group_size", inputs // groups.shape[1])
    require(size * groups.shape[1] == inputs, f"weight_s_rel is not for groups of {size}")
    correction = parts.get("weight_correction")
    scheme = W4(
        width,
        size,
        marker.get("convrot_groupsize", 256),
        "weight_codebook" in parts,
        "float8_e4m3fn" if groups.dtype == np.uint8 else groups.dtype.name,
        correction.spec.dtype.name if correction else None,
    )
    view = _view(scheme, outputs, inputs)
    _floats(parts, "weight_s_channel", (outputs,), (1, outputs), (outputs, 1))
    if scheme.has_codebook:
        _floats(parts, "weight_codebook", (1 << width,))
    if correction:
        _floats(parts, "weight_correction", groups.shape[::-1])

    def read() -> Quantized:
        arrays = {name: part.read() for name, part in parts.items()}
        sides = {
            "groups": arrays["weight_s_rel"].view(jnp.dtype(scheme.group_dtype)),
            "scale": arrays["weight_s_channel"].astype(np.float32).reshape(-1, 1),
            **({"correction": arrays["weight_correction"].T} if correction else {}),
        }
        book = arrays["weight_codebook"].astype(np.float32) if scheme.has_codebook else None
        codes = _from_planes(arrays["weight"].view(np.uint8), width)
        return from_rows(scheme, view, _FLOAT32, codes, sides, book)

    return Entry(scheme.abstract(view, _FLOAT32), read)


@functools.partial(jax.jit, static_argnums=1)
def _from_planes(data: Array, width: int) -> Array:
    unit = data.shape[1] // width
    parts = [
        byte_packing.unpack(data[:, unit * start : unit * (start + size)], size) << start
        for start, size in packing.planes(width)
    ]
    return functools.reduce(jnp.bitwise_or, parts)


def can_hold(name: str, q: Quantized) -> bool:
    """Whether ComfyUI's form can hold this weight, which has no stack and no padded inputs."""
    if not isinstance(q.scheme, Int8Grid) or q.stack or not q.size:
        return False
    return name.rpartition(".")[2] == "weight" and q.view.inputs % q.scheme.file_multiple == 0


def marker_of(entry: Entry) -> dict[str, Any]:
    scheme = entry.spec.scheme
    rotation = {"convrot_groupsize": scheme.rotation_size}
    if isinstance(scheme, W4):
        settings = {"format": _W4_NAMES[scheme.bits], "group_size": scheme.group_size, **rotation}
    else:
        rotated = {"convrot": True, **rotation} if scheme.rotation_size else {}
        settings = {"format": "int8_tensorwise", **rotated}
    return {**settings, **entry.marker}


@jax.jit
def _parts(q: Quantized) -> dict[str, Array]:
    codes, sides = to_rows(q)
    planes = [
        byte_packing.pack(codes >> start, size) for start, size in packing.planes(q.scheme.bits)
    ]
    parts = {"weight": jnp.concatenate(planes, axis=1).view(jnp.int8)}
    if not isinstance(q.scheme, W4):
        return {**parts, "weight_scale": sides["scale"]}
    groups = q.view.inputs // q.scheme.group_size
    parts |= {"weight_s_rel": sides["groups"][:, :groups], "weight_s_channel": sides["scale"][:, 0]}
    if "correction" in sides:
        parts["weight_correction"] = sides["correction"][:, :groups].T
    return parts if q.codebook is None else {**parts, "weight_codebook": q.codebook}


def unfold(name: str, entry: Entry, q: Quantized | None) -> dict[str, Any]:
    """The tensors of a layer or, without the weight itself, their shapes and dtypes."""
    marker: Any = np.frombuffer(json.dumps(marker_of(entry)).encode(), np.uint8)
    if q is None:
        marker = ShapeDtypeStruct(marker.shape, marker.dtype)
    parts = jax.eval_shape(_parts, entry.spec) if q is None else _parts(q)
    prefix = name.removesuffix("weight")
    return {prefix + part: array for part, array in {**parts, "comfy_quant": marker}.items()}


def header(entries: Mapping[str, Entry]) -> dict[str, str]:
    """The metadata that lists the layers, since WanGP looks for their settings only there."""
    layers = {
        name.rpartition(".")[0]: marker_of(entry)
        for name, entry in entries.items()
        if entry.packed and can_hold(name, entry.spec)
    }
    return {KEY: json.dumps({"format_version": "1.0", "layers": layers})} if layers else {}
