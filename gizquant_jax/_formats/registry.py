"""The formats, by name and by number."""

import dataclasses
import difflib
import functools
import json
import typing
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.floats import F8Weight, Float8, Half, HalfWeight
from gizquant_jax._formats.ggml import GGML, K4, K6, GGMLWeight
from gizquant_jax._formats.ggml_types import TYPES
from gizquant_jax._formats.integer import Integer, IntegerWeight
from gizquant_jax._formats.rotated_codebook import Codebook, CodebookWeight
from gizquant_jax._formats.w4 import W4, Int8Tensorwise, Int8Weight, W4Weight
from gizquant_jax.errors import GizquantError

FORMATS: dict[str, Format] = {
    scheme.name: scheme
    for scheme in (
        *(Codebook(bits) for bits in range(2, 9)),
        Float8(),
        Half("bf16"),
        Half("f16"),
        *(W4(bits, has_codebook=bits <= 4) for bits in (3, 4, 5, 6)),
        Int8Tensorwise(),
        *(GGML(kind) for kind in TYPES),
        *(Integer(bits) for bits in (2, 4, 8)),
        *(Integer(bits, signed=False, zero_points="integer") for bits in (2, 4, 8)),
    )
}
"""What each name stands for."""

_BY_ID = {scheme.id: scheme for scheme in FORMATS.values() if scheme.id is not None}
_ALIASES = {
    **FORMATS,
    **{str(bits): Codebook(bits) for bits in range(2, 9)},
    **{kind.lower(): GGML(kind) for kind in TYPES},
    **{f"w{bits}a8_int8": FORMATS[f"w{bits}"] for bits in (3, 4, 5, 6)},
    "asym_w4a8_int8": W4(),
    "fp8": Float8(),
    "bfloat16": Half("bf16"),
    "float16": Half("f16"),
    "fp16": Half("f16"),
}
_IN_THE_NAME = ("bits", "signed", "kind")

FormatLike = str | int | Format


def parse_format(format: FormatLike) -> Format:
    """The format for a name in any letter case, or for a number of gizml:quant.

    Options may follow the name, as in `"int4:block_size=128:scale_dtype=float16"`.
    """
    if isinstance(format, Format):
        return format
    if isinstance(format, int) and format in _BY_ID:
        return _BY_ID[format]
    name, *settings = str(format).strip().lower().split(":")
    if name not in _ALIASES:
        close = difflib.get_close_matches(name, _ALIASES, n=1, cutoff=0.7)
        hint = f"did you mean {close[0]}? " if close else ""
        raise GizquantError(f"unknown format {format!r}; {hint}choose from {', '.join(FORMATS)}")
    words: dict[str, Any] = {"none": None, "true": True, "false": False}
    pairs = [setting.partition("=")[::2] for setting in settings]
    values = {key: int(text) if text.isdecimal() else words.get(text, text) for key, text in pairs}
    return with_options(_ALIASES[name], values)


def options_of(scheme: Any) -> dict[str, Any]:
    """What a format's name leaves open."""
    return {key: value for key, value in vars(scheme).items() if key not in _IN_THE_NAME}


_option_types: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def with_options(scheme: Any, options: dict[str, Any]) -> Format:
    """The format with some options changed, once they are seen to be its own and of their types."""
    known, types = options_of(scheme), _option_types(type(scheme))
    for key, value in options.items():
        if key not in known:
            have = f"it has {', '.join(known)}" if known else "it has none"
            raise GizquantError(f"{scheme.name} has no option {key!r}; {have}")
        if type(value) not in (typing.get_args(types[key]) or [types[key]]):
            raise GizquantError(f"{value!r} is no value for {key}, whose default is {known[key]}")
    return dataclasses.replace(scheme, **options)


def spell(scheme: Format) -> str:
    """The shortest text that `parse_format` turns into this format."""
    usual = options_of(FORMATS[scheme.name])
    changed = [f"{k}={v}".lower() for k, v in options_of(scheme).items() if v != usual[k]]
    return ":".join([scheme.name, *changed])


def is_format(format: FormatLike) -> bool:
    """Whether `parse_format` knows this name or number."""
    try:
        parse_format(format)
    except GizquantError:
        return False
    return True


def is_k(format: FormatLike) -> bool:
    """Whether this is k4 or k6."""
    return is_format(format) and parse_format(format).id in (K4, K6)


def k_format_of(gguf_type: str) -> Format | None:
    """The K format that holds a GGUF block type as it is: k4 for "Q4_K", k6 for "Q6_K"."""
    return GGML(gguf_type) if gguf_type in ("Q4_K", "Q6_K") else None


def _serialized(static: Any) -> bytes:
    scheme, frame, dtype, layout = static
    return json.dumps([spell(scheme), frame.shape, frame.input_axes, dtype.name, layout]).encode()


def _deserialized(data: bytes) -> Any:
    format, shape, axes, dtype, layout = json.loads(data)
    return parse_format(format), View(tuple(shape), tuple(axes)), jnp.dtype(dtype), layout


# Exported programs hold these names, so they stay as they are if a class is renamed.
_SERIALIZED_NAMES = {
    CodebookWeight: "gizquant_jax.CodebookWeight",
    F8Weight: "gizquant_jax.F8Weight",
    GGMLWeight: "gizquant_jax.GGMLWeight",
    HalfWeight: "gizquant_jax.HalfWeight",
    Int8Weight: "gizquant_jax.Int8Weight",
    IntegerWeight: "gizquant_jax.IntegerWeight",
    W4Weight: "gizquant_jax.W4Weight",
}

for _type in {scheme.weight_type for scheme in FORMATS.values()}:
    jax.export.register_pytree_node_serialization(
        _type,
        serialized_name=_SERIALIZED_NAMES[_type],
        serialize_auxdata=_serialized,
        deserialize_auxdata=_deserialized,
    )
