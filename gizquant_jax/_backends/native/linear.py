"""A product with a stack of packed weights, in the terms of `cpp/linear.h` and `cpp/weight.h`."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from gizquant_jax import rotation
from gizquant_jax._backends.native.library import Call
from gizquant_jax._core.token_groups import Groups
from gizquant_jax._formats.base import AffineForm, Format
from gizquant_jax._formats.ggml_types import SubScales
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import ScalarFormat, Shortcut

_ABSENT = np.zeros((0, 0, 0), np.float32)
DTYPES = ["float32", "bfloat16", "float16", "float8_e4m3fn", "int8", "uint8", "uint16", "uint32"]
"""In the order of `DType`."""
_ROTATIONS = [None, "signed", "regular"]
"""In the order of `RotationKind`."""


class Rounding(enum.IntEnum):
    """What the activations lose once they are rotated."""

    NONE = 0
    BFLOAT16 = 1
    """Only where that is faster. The weights are then rounded too."""
    INT8_BY_BLOCK = 2
    INT8_BY_TOKEN = 3


def unsupported(scheme: Format) -> str | None:
    """Why the kernels do not take this format, if they do not."""
    if isinstance(scheme, ScalarFormat) and scheme.affine_form:
        return None
    return f"{scheme.name} has no form that the native kernels read"


def one_stack_axis(q: Quantized) -> Quantized:
    """The library takes the experts of all stacks in one row."""
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, len(q.stack)), q)


def bounds_of(groups: Groups) -> Array | np.ndarray:
    """The operand that `cpp/runs.h` reads."""
    return _ABSENT if groups is None else groups.bounds


def call(
    x: Array, q: Quantized, groups: Groups, rounding: Rounding, gains: Array | None = None
) -> Call:
    """float32 `[stack, tokens, rows]`, for `x` of `[stack, tokens, columns]` in its own basis.

    `gains`, one for each matrix of `q`, multiply the results.
    """
    scheme, form = q.scheme, q.scheme.affine_form
    assert isinstance(scheme, ScalarFormat) and form is not None
    if form.offsets and scheme.bits == 8 and scheme.shortcut is Shortcut.UNSIGNED_INTEGERS:
        form = form._replace(centre=128)  # So that the levels fit in an int8.
    factor_leaves = [form.scales, form.offsets, form.zero_points, form.multipliers]
    operands = [
        x.astype(jnp.float32),
        rotation.signs()[None, None] if form.rotation == "signed" else _ABSENT,
        _ABSENT if gains is None else gains[:, None, None],
        q.words,
        _ABSENT if scheme.bits == 16 else _levels(q, form)[:, None],
        *(_readable(q.scale_arrays[name]) if name else _ABSENT for name in factor_leaves),
        q.scale_arrays[form.row_scales].astype(jnp.float32) if form.row_scales else _ABSENT,
        q.scale_arrays["subs"] if form.sub_scales else _ABSENT,
        _sub_layout(form.sub_scales) if form.sub_scales else _ABSENT,
        bounds_of(groups),
    ]
    options = [
        _ROTATIONS.index(form.rotation),
        1 if scheme.rotation is None else len(scheme.rotation),
        rounding,
        scheme.bits,
        DTYPES.index(form.half_float) if form.half_float else 0,
        form.centre,
        form.sub_scales.flip if form.sub_scales else 0,
        form.sub_scales.zero if form.sub_scales else 0,
        form.e8m0_scales,
        form.packed_zero_points,
    ]
    result = ShapeDtypeStruct((*x.shape[:2], q.padded[0]), jnp.float32)
    return Call("linear", operands, [result], options)


def _levels(q: Quantized, form: AffineForm) -> Array:
    """The level of each code, less the centre: float32 `[stack, 2 ** bits]`."""
    assert isinstance(q.scheme, ScalarFormat)
    every_level = jax.vmap(q.scheme.every_level, axis_size=len(q.codes))
    return every_level(q.codebook) - form.centre


def _readable(leaf: Array) -> Array:
    """A user may have cast a leaf to any type."""
    return leaf if leaf.dtype.name in DTYPES else leaf.astype(jnp.float32)


def _sub_layout(subs: SubScales) -> np.ndarray:
    """The position and width of each sub-scale's low and high bits, then those of each min."""
    kinds = [subs.scales, subs.mins] if subs.mins else [subs.scales]
    layout = np.zeros((len(kinds), len(subs.scales), 2, 2), np.int32)
    for kind, groups in enumerate(kinds):
        for group, fields in enumerate(groups):
            layout[kind, group, : len(fields)] = fields
    return layout.reshape(len(kinds), -1, 4)
