"""A product with a stack of packed weights, in the terms of `cpp/linear.cc` and `cpp/weight.h`."""

import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from gizquant_jax import rotation
from gizquant_jax._backends.native.levels import level_options, table_of
from gizquant_jax._backends.native.library import Call
from gizquant_jax._core.token_groups import Groups
from gizquant_jax._formats import activations
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.ggml_types import SubScales
from gizquant_jax._formats.levels import IntegerLevels
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import known_factors

_FACTOR_DTYPES = ("float32", "bfloat16", "float16", "float8_e4m3fn", "int8", "uint8")
_LONGEST_CHEAP_GROUP = 32


class Rounding(enum.StrEnum):
    """What the activations are rounded to, once they are rotated."""

    NONE = enum.auto()
    BFLOAT16 = enum.auto()
    """Only where that is faster. The weights are then rounded too."""
    INT8_BY_GROUP = enum.auto()
    INT8_BY_TOKEN = enum.auto()


def unsupported(scheme: Format) -> str | None:
    """Why the kernels do not take this format, if they do not."""
    decoding = scheme.decoding
    has_rotation = decoding.rotation is None or decoding.rotation.kind in ("signed", "regular")
    if decoding.is_scalar and decoding.factors and has_rotation:
        return None
    return f"{scheme.name} has no form that the native kernels read"


def suits_int8(q: Quantized) -> bool:
    """Whether INT8 activations make this weight's products faster, and cost a model little.

    An outlier coarsens all inputs that share its scale, unless a rotation has spread it out.
    """
    if activations.has_int8_codebook(q.scheme):
        return True
    if q.codebook is not None or q.scheme.decoding.on_int8_grid or q.scheme.decoding.two_sided:
        return False
    has_int8_levels = level_options(q, _centre(q.scheme), rounds_table=False).int8_steps > 0
    return has_int8_levels and activations.inputs_sharing_a_scale(q.scheme) <= _LONGEST_CHEAP_GROUP


def _centre(scheme: Format) -> int:
    factors = known_factors(scheme)
    if factors.offsets and scheme.bits == 8 and scheme.decoding.levels == IntegerLevels("unsigned"):
        return 128  # So that the levels fit in an int8.
    return factors.centre


def one_stack_axis(q: Quantized) -> Quantized:
    """The weight with its axes of stacks and experts joined, as the library takes it."""
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, len(q.stack)), q)


def call(x: Array, parts: Sequence[Quantized], groups: Groups, rounding: Rounding) -> Call:
    """float32 `[stack, tokens, rows]` for each part, from `x` of `[stack, tokens, columns]`.

    The parts are weights of one format, and `x` is in its own basis.
    """
    scheme, factors = parts[0].scheme, known_factors(parts[0].scheme)
    rotation_kind, rotation_size = scheme.decoding.rotation or ("none", 1)
    centre, subs = _centre(scheme), factors.sub_scales
    operands = {
        "x": x.astype(jnp.float32),
        "signs": rotation.signs()[None, None] if rotation_kind == "signed" else None,
        "bounds": None if groups is None else groups.bounds,
        "codes": [q.words for q in parts],
        "table": [table_of(q) for q in parts],
        "scales": [_factors(q, factors.scales) for q in parts],
        "offsets": [_factors(q, factors.offsets) for q in parts],
        "zero_points": [_factors(q, factors.zero_points) for q in parts],
        "multipliers": [_factors(q, factors.multipliers) for q in parts],
        "row_scales": [_factors(q, factors.row_scales, ["float32"]) for q in parts],
        "subs": [q.scale_arrays["subs"] for q in parts] if subs else None,
        "sub_layout": _sub_layout(subs) if subs else None,
    }
    rounds_table = rounding == Rounding.INT8_BY_GROUP and activations.has_int8_codebook(scheme)
    options = {
        "parts": len(parts),
        "rotation": rotation_kind,
        "rotation_size": rotation_size,
        "rounding": rounding.value,
        "bits": scheme.bits,
        **level_options(parts[0], centre, rounds_table)._asdict(),
        "centre": centre,
        "e8m0_scales": factors.e8m0_scales,
        "packed_zero_points": factors.packed_zero_points,
        "sub_flip": subs.flip if subs else 0,
        "sub_zero": subs.zero if subs else 0,
    }
    results = [ShapeDtypeStruct((*x.shape[:2], q.padded[0]), jnp.float32) for q in parts]
    return Call("linear", operands, {"y": results}, options)


def dense_call(x: Array, weight: Array) -> Call:
    """The same for a dense bfloat16 or float16 weight `[stack, rows, columns]`."""
    y = ShapeDtypeStruct((*x.shape[:2], weight.shape[1]), jnp.float32)
    return Call("dense_linear", {"x": x, "weight": weight}, {"y": y}, {})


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
