"""The formats, and how to find one by its name or number."""

from gizquant_jax._formats import floats, ggml, registry
from gizquant_jax._formats.affine import Affine
from gizquant_jax._formats.decoding import ScaleSpec
from gizquant_jax._formats.floats import Float8, Half
from gizquant_jax._formats.ggml import GGML
from gizquant_jax._formats.integer import Integer
from gizquant_jax._formats.registry import is_format, is_k, k_format_of, parse_format
from gizquant_jax._formats.rotated_codebook import Codebook
from gizquant_jax._formats.scalar import ScalarFormat
from gizquant_jax._formats.scaled import BlockFloat, Table
from gizquant_jax._formats.trellis import Trellis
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
    "Affine",
    "BlockFloat",
    "Codebook",
    "Float8",
    "Half",
    "Int8Tensorwise",
    "Integer",
    "ScalarFormat",
    "ScaleSpec",
    "Table",
    "Trellis",
    "is_format",
    "is_k",
    "k_format_of",
    "parse_format",
]

FORMATS = registry.FORMATS
"""Every format, with its default options, by name."""

BF16 = floats.BF16
"""The number of bf16 in gizml:quant. Those of q2 to q8 are their bits."""
F16 = floats.F16
"""The number of f16 in gizml:quant."""
F8 = floats.F8
"""The number of f8 in gizml:quant."""
K4 = ggml.K4
"""The number of k4 in gizml:quant."""
K6 = ggml.K6
"""The number of k6 in gizml:quant."""
