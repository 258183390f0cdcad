"""The formats, by name and by number."""

import contextlib
import dataclasses
import difflib
import functools
import json
import typing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats import input_map
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.builtin import ALIASES, BUILT_IN
from gizquant_jax._formats.ggml import GGML, K4, K6
from gizquant_jax._formats.input_map import InputMapped, MappedWeight
from gizquant_jax._formats.quantized import Layout, Quantized
from gizquant_jax.errors import GizquantError

FORMATS: dict[str, Format] = {scheme.name: scheme for scheme in BUILT_IN}
"""What each name stands for."""

_BY_ID = {scheme.id: scheme for scheme in FORMATS.values() if scheme.id is not None}
_FIELDS_IN_THE_NAME = ("bits", "signed", "kind")
_BUILT_IN_CLASSES = set(map(type, BUILT_IN))
_OPTION_WORDS = {"none": None, "true": True, "false": False}

FormatLike = str | int | Format


def parse_format(format: FormatLike) -> Format:
    """The format object for a name.

    Args:
        format: A name in any letter case, with any options after colons. Or a format's number in
            gizml:quant, or a `Format`, which is returned as it is.

    Returns:
        A frozen dataclass of the format's options.

    Raises:
        GizquantError: For an unknown name or option, or a wrong value.

    Example:
        >>> gq.formats.parse_format("Q4_K").name
        'k4'
        >>> gq.formats.parse_format("int4:block_size=128:scale_dtype=float16").block_size
        128
    """
    if isinstance(format, Format):
        return format
    if isinstance(format, int) and format in _BY_ID:
        return _BY_ID[format]
    name, *settings = str(format).strip().lower().split(":")
    known = ALIASES | FORMATS
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
        hint = f"did you mean {close[0]}? " if close else ""
        raise GizquantError(f"unknown format {format!r}; {hint}choose from {', '.join(FORMATS)}")
    options = {}
    for setting in settings:
        option, _, text = setting.partition("=")
        options[option] = option_value(text)
    return with_options(known[name], options)


def option_value(text: str) -> Any:
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            return number_type(text)
    return _OPTION_WORDS.get(text, text)


def is_built_in(scheme: Format) -> bool:
    """Whether all of a format's methods are the library's. A user's subclass may override any."""
    return type(scheme) in _BUILT_IN_CLASSES


def options_of(scheme: Format) -> dict[str, Any]:
    """What a format's name leaves open."""
    if isinstance(scheme, InputMapped):
        flags = {name: True for name in input_map.OPTIONS if getattr(scheme, name)}
        return options_of(scheme.stored) | flags
    fields = dataclasses.fields(scheme)  # type: ignore[arg-type]
    in_the_name = _FIELDS_IN_THE_NAME if is_built_in(scheme) else ()
    names = [field.name for field in fields if field.name not in in_the_name]
    return {name: getattr(scheme, name) for name in names}


@functools.cache
def _field_types(format_class: type) -> dict[str, Any]:
    return typing.get_type_hints(format_class)


def with_options(scheme: Format, options: dict[str, Any]) -> Format:
    """The format with some options changed. Each has to exist, and to have the right type."""
    flags = {name: True for name in input_map.OPTIONS if options.get(name) is True}
    if flags:
        others = {name: value for name, value in options.items() if name not in flags}
        return InputMapped(with_options(scheme, others), **flags)
    defaults = options_of(scheme)
    for name, value in options.items():
        if name not in defaults:
            have = f"it has {', '.join(defaults)}" if defaults else "it has none"
            raise GizquantError(f"{scheme.name} has no option {name!r}; {have}")
        annotation = _field_types(type(scheme))[name]
        if type(value) not in (typing.get_args(annotation) or [annotation]):
            raise GizquantError(
                f"{value!r} is no value for {name}, whose default is {defaults[name]}"
            )
    return dataclasses.replace(scheme, **options)  # type: ignore[type-var]


def check_registered(scheme: Format) -> None:
    """Refuse a format that its name and options would not bring back."""
    stored = scheme.stored if isinstance(scheme, InputMapped) else scheme
    if type(FORMATS.get(stored.name)) is not type(stored):
        raise GizquantError(
            f"this {type(stored).__name__} is not what the name {stored.name!r} stands for; pass "
            "it to `register_format` first"
        )


def spell(scheme: Format) -> str:
    """The shortest text that `parse_format` turns into this format."""
    check_registered(scheme)
    defaults = options_of(FORMATS[scheme.name])
    changed = [
        f"{name}={value}".lower()
        for name, value in options_of(scheme).items()
        if name not in defaults or value != defaults[name]
    ]
    return ":".join([scheme.name, *changed])


def is_format(format: FormatLike) -> bool:
    """Whether `parse_format` knows something.

    Args:
        format: A name or a number.

    Returns:
        False where `parse_format` would raise.

    Example:
        >>> gq.formats.is_format("q4"), gq.formats.is_format("q9")
        (True, False)
    """
    try:
        parse_format(format)
    except GizquantError:
        return False
    return True


def is_k(format: FormatLike) -> bool:
    """Whether something is one of gizml:quant's K formats.

    Args:
        format: A name, a number or a `Format`.

    Returns:
        True for k4 and k6 alone.

    Example:
        >>> gq.formats.is_k("k6"), gq.formats.is_k("q6")
        (True, False)
    """
    return is_format(format) and parse_format(format).id in (K4, K6)


def k_format_of(gguf_type: str) -> Format | None:
    """The K format of gizml:quant that holds a GGUF block type as it is.

    Args:
        gguf_type: A type's name in GGUF.

    Returns:
        k4 for "Q4_K", k6 for "Q6_K", and None for any other.

    Example:
        >>> gq.formats.k_format_of("Q6_K").name
        'k6'
    """
    return GGML(gguf_type) if gguf_type in ("Q4_K", "Q6_K") else None


_StaticFields = tuple[Format, View, np.dtype, Layout]
"""Those of a `Quantized`, in their order."""


def _serialized(static: _StaticFields) -> bytes:
    scheme, view, dtype, layout = static
    return json.dumps([spell(scheme), view.shape, view.input_axes, dtype.name, layout]).encode()


def _deserialized(data: bytes) -> _StaticFields:
    format, shape, input_axes, dtype, layout = json.loads(data)
    return parse_format(format), View(tuple(shape), tuple(input_axes)), jnp.dtype(dtype), layout


@functools.cache  # JAX refuses a second registration.
def register_for_export(weight_type: type[Quantized]) -> None:
    jax.export.register_pytree_node_serialization(
        weight_type,
        serialized_name=weight_type.serialized_name,
        serialize_auxdata=_serialized,
        deserialize_auxdata=_deserialized,
    )


for _type in [MappedWeight, *(scheme.weight_type for scheme in BUILT_IN)]:
    register_for_export(_type)
