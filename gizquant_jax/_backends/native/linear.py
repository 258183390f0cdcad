"""A product with a stack of packed weights, in the terms of `cpp/linear.cc` and `cpp/weight.h`."""

import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from gizquant_jax import rotation
from gizquant_jax._backends.native.levels import level_options
from gizquant_jax._backends.native.library import Call
from gizquant_jax._core.token_groups import Groups
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.ggml_types import SubScales
from gizquant_jax._formats.levels import IntegerLevels
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import as_scalar, known_factors

_FACTOR_DTYPES = ("float32", "bfloat16", "float16", "float8_e4m3fn", "int8", "uint8")


class Rounding(enum.StrEnum):
    """What the activations are rounded to, once they are rotated."""

    NONE = enum.auto()
    BFLOAT16 = enum.auto()
    """Only where that is faster. The weights are then rounded too."""
    INT8_BY_BLOCK = enum.auto()
    INT8_BY_TOKEN = enum.auto()


def unsupported(scheme: Format) -> str | None:
    """Why the kernels do not take this format, if they do not."""
    decoding = scheme.decoding
    has_rotation = decoding.rotation is None or decoding.rotation.kind in ("signed", "regular")
    if decoding.is_scalar and decoding.factors and has_rotation:
        return None
    return f"{scheme.name} has no form that the native kernels read"


def one_stack_axis(q: Quantized) -> Quantized:
    """The weight with its axes of stacks and experts joined, as the library takes it."""
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, len(q.stack)), q)


def call(
    x: Array, q: Quantized, groups: Groups, rounding: Rounding, gains: Array | None = None
) -> Call:
    """float32 `[stack, tokens, rows]`, for `x` of `[stack, tokens, columns]` in its own basis.

    `gains` are those of `activations.with_int8_codebook`. Each multiplies its matrix's results.
    """
    scheme, factors = q.scheme, known_factors(q.scheme)
    rotation_kind, rotation_size = scheme.decoding.rotation or ("none", 1)
    centre, subs = factors.centre, factors.sub_scales
    if factors.offsets and scheme.bits == 8 and scheme.decoding.levels == IntegerLevels("unsigned"):
        centre = 128  # So that the levels fit in an int8.
    operands = {
        "x": x.astype(jnp.float32),
        "signs": rotation.signs()[None, None] if rotation_kind == "signed" else None,
        "gains": None if gains is None else gains[:, None, None],
        "bounds": None if groups is None else groups.bounds,
        "codes": q.words,
        "table": None if scheme.bits == 16 else _every_level(q)[:, None] - centre,
        "scales": _factors(q, factors.scales),
        "offsets": _factors(q, factors.offsets),
        "zero_points": _factors(q, factors.zero_points),
        "multipliers": _factors(q, factors.multipliers),
        "row_scales": _factors(q, factors.row_scales, ["float32"]),
        "subs": q.scale_arrays["subs"] if subs else None,
        "sub_layout": _sub_layout(subs) if subs else None,
    }
    options = {
        "rotation": rotation_kind,
        "rotation_size": rotation_size,
        "rounding": rounding.value,
        "bits": scheme.bits,
        **level_options(q, centre, int8_codebook=gains is not None)._asdict(),
        "centre": centre,
        "e8m0_scales": factors.e8m0_scales,
        "packed_zero_points": factors.packed_zero_points,
        "sub_flip": subs.flip if subs else 0,
        "sub_zero": subs.zero if subs else 0,
    }
    y = ShapeDtypeStruct((*x.shape[:2], q.padded[0]), jnp.float32)
    return Call("linear", operands, {"y": y}, options)


def _every_level(q: Quantized) -> Array:
    """The level of each code: float32 `[stack, 2 ** bits]`."""
    return jax.vmap(as_scalar(q.scheme).every_level, axis_size=len(q.codes))(q.codebook)


def _factors(
    q: Quantized, name: str | None, dtypes: Sequence[str] = _FACTOR_DTYPES
) -> Array | None:
    """A leaf in one of the types that the library reads, since a user may have cast it to any."""
    if name is None:
        return None
    leaf = q.scale_arrays[name]
    return leaf if leaf.dtype.name in dtypes else leaf.astype(jnp.float32)


def _sub_layout(subs: SubScales) -> np.ndarray:
    """The position and width of each sub-scale's low and high bits, then those of each min."""
    kinds = [subs.scales, subs.mins] if subs.mins else [subs.scales]
    layout = np.zeros((len(kinds), len(subs.scales), 2, 2), np.int32)
    for kind, groups in enumerate(kinds):
        for group, fields in enumerate(groups):
            layout[kind, group, : len(fields)] = fields
    return layout.reshape(len(kinds), -1, 4)
