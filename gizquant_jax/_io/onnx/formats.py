"""The formats that an ONNX model can hold. This module does not need the `onnx` package."""

from typing import TypeGuard

from gizquant_jax._formats.base import Format
from gizquant_jax._formats.integer import Integer

_NAMES = ("int2", "uint2", "int4", "uint4", "int8", "uint8")


def is_onnx_format(scheme: Format) -> TypeGuard[Integer]:
    # A format whose inputs are permuted or scaled has the name of the one that it wraps.
    # A permuted weight, or a subclass that decodes otherwise, has the name but not the factors.
    return scheme.name in _NAMES and scheme.decoding.factors is not None
