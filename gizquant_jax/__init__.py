"""Store and run quantized weights in JAX.

Names are imported when first used, so that the command starts at once.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from gizquant_jax import (
        codebook,
        formats,
        models,
        onnx,
        rotation,
        rowblocks,
        tiles,
        torch,
        training,
    )
    from gizquant_jax._attention.cache import KVCache, attention
    from gizquant_jax._backends.dispatch import Plan
    from gizquant_jax._convert.api import convert
    from gizquant_jax._formats.base import Format
    from gizquant_jax._formats.custom import register_format
    from gizquant_jax._formats.quantized import Quantized
    from gizquant_jax._ops.api import (
        decode,
        decode_int8,
        encode,
        fake_quantize,
        int8_rows,
        linear,
        plan,
        ragged_linear,
        relayout,
        rotate,
    )
    from gizquant_jax._ops.sharding import partition_specs
    from gizquant_jax._save_load import load, save
    from gizquant_jax._transforms.calibrate import calibrate
    from gizquant_jax._transforms.choose_formats import choose_formats
    from gizquant_jax._transforms.find_linears import Linear, find_linears
    from gizquant_jax._transforms.fuse import fuse
    from gizquant_jax._transforms.quantize import dequantize, quantize
    from gizquant_jax._transforms.quantize_blocks import quantize_blocks
    from gizquant_jax._transforms.summary import summary
    from gizquant_jax.errors import DenseWarning, GizquantError

_HOMES = {
    "_attention.cache": ["KVCache", "attention"],
    "_transforms.choose_formats": ["choose_formats"],
    "_backends.dispatch": ["Plan"],
    "_convert.api": ["convert"],
    "errors": ["DenseWarning", "GizquantError"],
    "_formats.base": ["Format"],
    "_formats.custom": ["register_format"],
    "_ops.operators": ["Quantized"],
    "_transforms.fuse": ["fuse"],
    "_save_load": ["load", "save"],
    "_transforms.calibrate": ["calibrate"],
    "_transforms.find_linears": ["Linear", "find_linears"],
    "_ops.api": [
        *("decode", "decode_int8", "encode", "fake_quantize", "int8_rows"),
        *("linear", "plan", "ragged_linear", "relayout", "rotate"),
    ],
    "_ops.sharding": ["partition_specs"],
    "_transforms.quantize": ["dequantize", "quantize"],
    "_transforms.quantize_blocks": ["quantize_blocks"],
    "_transforms.summary": ["summary"],
}
_SUBMODULES = [
    "codebook",
    "formats",
    "models",
    "onnx",
    "rotation",
    "rowblocks",
    "tiles",
    "training",
]

__all__ = sorted([*_SUBMODULES, *(name for names in _HOMES.values() for name in names)])


def __getattr__(name: str) -> Any:
    # `torch` is not in `__all__`, since `import *` would put it in place of PyTorch.
    if name in (*_SUBMODULES, "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, "torch"])
