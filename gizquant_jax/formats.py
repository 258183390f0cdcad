"""The formats, and how to find one by its name or number."""

from gizquant_jax._formats.base import Format, Quantized
from gizquant_jax._formats.floats import BF16, F8, F16, Float8, Half
from gizquant_jax._formats.ggml import GGML, K4, K6
from gizquant_jax._formats.integer import Integer
from gizquant_jax._formats.registry import FORMATS, is_format, is_k, k_format_of, parse_format
from gizquant_jax._formats.rotated_codebook import Codebook
from gizquant_jax._formats.w4 import W4, Int8Tensorwise

__all__ = [
    "BF16",
    "F8",
    "F16",
    "FORMATS",
    "GGML",
    "K4",
    "K6",
    "W4",
    "Codebook",
    "Float8",
    "Format",
    "Half",
    "Int8Tensorwise",
    "Integer",
    "Quantized",
    "is_format",
    "is_k",
    "k_format_of",
    "parse_format",
]
