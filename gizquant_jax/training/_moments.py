"""How an optimizer's moment is stored: in 8 or 4 bits with a scale along each axis, or as floats.

The codes have the parameter's shape, and no blocks, so they can be split however it is. Moments are
close to a product of a factor for each row and one for each column, which is what the scales hold.

A moment that needs more precision is stored as floats, in arrays of the same shapes as codes and
scales would have. A checkpoint of codes therefore restores into either kind of state, and the
scales tell what was restored: they are zero beside floats, and never zero beside codes.
"""

import dataclasses
import enum
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax._tracing.explicit_axes import reshape
from gizquant_jax.training._stochastic import (
    Minifloat,
    exponent_of,
    power_of_two,
    rounded_to_bfloat16,
)

_MAGNITUDES = {
    # By the bits, and by whether one of them is a sign.
    (8, True): Minifloat(3, 4),
    (8, False): Minifloat(4, 4),
    (4, True): Minifloat(2, 1),
    (4, False): Minifloat(3, 1),
}
_FEWEST_VALUES_FOR_A_SCALE = 16
_SMALLEST_SCALE = 2.0**-100
_ORDINARY_EXCESS, _LARGEST_EXCESS = 2, 64
"""In powers of two: how far a peak may stand out undamped, and the most that it is damped."""


class Storage(enum.Enum):
    """At 4 bits, each element of a stored array holds two neighbours along the last axis."""

    CODES = enum.auto()
    """uint8."""
    BFLOAT16 = enum.auto()
    """bfloat16, or uint32 for two."""
    EXACT = enum.auto()
    """The moment's own dtype, or a complex one for two."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Scales:
    """What turns a stored moment back into its values."""

    by_axis: tuple[Array, ...]
    """bfloat16, each with the codes' rank and at most one axis that is longer than 1."""
    bits: int = jax.tree.static()
    signed: bool = jax.tree.static()
    dtype: np.dtype = jax.tree.static()  # noqa: RUF009
    storage: Storage = jax.tree.static()  # noqa: RUF009
    """What `init` chose. A restored uint8 array holds codes all the same."""
    place: tuple[int, int] | None = jax.tree.static(default=None)
    """Where the moment is in its optimizer's state."""


Packed = tuple[Array, Scales]


def _scale_axes(shape: tuple[int, ...]) -> list[int | None]:
    """The axes that get scales, the last first. None stands for one scale of all values."""
    size = math.prod(shape)
    axes = [axis for axis, n in enumerate(shape) if 1 < n <= size // _FEWEST_VALUES_FOR_A_SCALE]
    return [*axes[::-1]] or [None]


def has_scales_for_every_axis(shape: tuple[int, ...]) -> bool:
    """If not, as for a vector, one large row would take all the others' precision."""
    return all(n == 1 or axis in _scale_axes(shape) for axis, n in enumerate(shape))


def _peaks(magnitudes: Array, axis: int | None) -> Array:
    """The largest value at each index of an axis, or NaN if any there is not finite."""
    others = tuple(other for other in range(magnitudes.ndim) if other != axis)
    # Magnitudes have the order of their bits, and an integer `max` cannot drop a NaN.
    bits = lax.bitcast_convert_type(magnitudes, jnp.uint32).max(axis=others, keepdims=True)
    peaks = lax.bitcast_convert_type(bits, jnp.float32)
    return jnp.where(jnp.isfinite(peaks), jnp.maximum(peaks, _SMALLEST_SCALE), jnp.nan)


def _damping(peaks: Array) -> Array:
    """Powers of two that bring the peaks far above the typical one down towards it."""
    exponents, is_used = exponent_of(peaks), peaks > _SMALLEST_SCALE
    typical = jnp.where(is_used, exponents, 0).sum() / jnp.maximum(is_used.sum(), 1)
    excess = exponents - typical.astype(jnp.int32) - _ORDINARY_EXCESS
    return power_of_two(-jnp.clip(excess, 0, _LARGEST_EXCESS))


def _column_peaks(magnitudes: Array, axes: list[int | None]) -> Array:
    """The peaks along the first of the axes, with outstanding rows along the others damped.

    Undamped, one large row would set every column's scale to its own noisy value there. Large
    columns are damped while such rows are sought, for the same reason.
    """
    columns, *others = axes
    peaks = _peaks(magnitudes, columns)
    if not others:
        return peaks
    column_damping = _damping(peaks)
    for axis in others:
        magnitudes *= _damping(_peaks(magnitudes * column_damping, axis))
    return _peaks(magnitudes, columns)


def _covering_on_grid(peaks: Array, significands: Array | float) -> Array:
    """The least scales of the form `significand * 2 ** n` that cover the peaks."""
    return significands * power_of_two(exponent_of(peaks / significands * (1 - 2.0**-20)) + 1)


def _covering_scales(peaks: Array, signed: bool, previous: Array, rows_rest: Array) -> Array:
    """bfloat16 scales that are no smaller than the peaks.

    If a scale changes by a power of two, its values stay on their grid, while any other change
    rounds them all again. A second moment changes by far less than a code at each step, so its
    scales are powers of two. A first moment's fit tightly, unless some of its rows did not change.
    """
    if signed:
        previous = jnp.maximum(previous.astype(jnp.float32), _SMALLEST_SCALE)
        on_grid = _covering_on_grid(peaks, previous * power_of_two(-exponent_of(previous)))
        tight = peaks * (1 + 2.0**-7)  # The margin keeps it above the peak in bfloat16.
        scales = jnp.where(rows_rest, on_grid, tight)
    else:
        scales = _covering_on_grid(peaks, 1.0)
    return jnp.where(jnp.isnan(peaks), jnp.nan, scales).astype(jnp.bfloat16)


def _split_pairs(values: Array) -> tuple[Array, Array]:
    pairs = reshape(values, [*values.shape[:-1], values.shape[-1] // 2, 2])
    return pairs[..., 0], pairs[..., 1]


def _join_pairs(first: Array, second: Array) -> Array:
    # XLA fuses a `where` into its users, while it would keep the result of a `stack` in memory.
    pairs = jnp.where(jnp.arange(2) == 0, first[..., None], second[..., None])
    return reshape(pairs, [*first.shape[:-1], 2 * first.shape[-1]])


def _code_bytes(codes: Array, bits: int) -> Array:
    """At 4 bits, the first of two neighbours is in the low half of their byte."""
    if bits == 4:
        first, second = _split_pairs(codes)
        codes = first | (second << 4)
    return codes.astype(jnp.uint8)


def _encoded(moment: Array, previous: Scales, rows_rest: Array, seed: Array) -> Packed:
    grid = _MAGNITUDES[previous.bits, previous.signed]
    magnitudes = jnp.abs(moment.astype(jnp.float32))
    by_axis: list[Array] = []
    axes = _scale_axes(moment.shape)
    for axis, earlier in zip(axes, previous.by_axis, strict=True):
        peaks = _peaks(magnitudes, axis) if by_axis else _column_peaks(magnitudes, axes)
        scales = _covering_scales(peaks, previous.signed, earlier, rows_rest)
        magnitudes *= 1 / scales.astype(jnp.float32)  # XLA would keep a quotient in memory.
        by_axis.append(scales)
    codes = grid.encode(magnitudes * grid.largest, seed)
    if previous.signed:
        codes |= (moment < 0).astype(jnp.int32) << grid.bits
    else:  # A step is divided by this moment, so zero would make it far too large.
        codes = jnp.where(moment > 0, jnp.maximum(codes, 1), 0)
    return _code_bytes(codes, previous.bits), dataclasses.replace(previous, by_axis=tuple(by_axis))


def _decoded(code_bytes: Array, scales: Scales) -> Array:
    grid, codes = _MAGNITUDES[scales.bits, scales.signed], code_bytes.astype(jnp.int32)
    if scales.bits == 4:
        codes = _join_pairs(codes & 15, codes >> 4)
    values = grid.decode(codes & ((1 << grid.bits) - 1)) / grid.largest
    for scale in reversed(scales.by_axis):
        values *= scale.astype(jnp.float32)
    return lax.select(codes >> grid.bits > 0, -values, values)


def _as_floats(moment: Array, scales: Scales, seed: Array) -> Packed:
    if scales.storage is Storage.BFLOAT16:
        stored = rounded_to_bfloat16(moment.astype(jnp.float32), seed)
        if scales.bits == 4:
            first, second = _split_pairs(lax.bitcast_convert_type(stored, jnp.uint16))
            stored = first.astype(jnp.uint32) | (second.astype(jnp.uint32) << 16)
    elif scales.bits == 4:
        stored = lax.complex(*_split_pairs(moment.astype(jnp.promote_types(moment.dtype, "f4"))))
    else:
        stored = moment
    return stored, jax.tree.map(jnp.zeros_like, scales)


def _floats_in(stored: Array, scales: Scales) -> Array:
    if scales.bits == 8:
        return stored
    if scales.storage is Storage.EXACT:
        return _join_pairs(stored.real, stored.imag)
    return lax.bitcast_convert_type(_join_pairs(stored << 16, stored >> 16 << 16), jnp.float32)


@jax.jit(static_argnames=("bits", "signed", "storage"))
def pack(moment: Array, bits: int, signed: bool, storage: Storage, seed: Array) -> Packed:
    """A moment that has not been stored before. One whose last axis is odd gets 8 bits."""
    blank = Scales(
        by_axis=tuple(
            jnp.zeros_like(_peaks(jnp.zeros_like(moment, jnp.float32), axis), jnp.bfloat16)
            for axis in _scale_axes(moment.shape)
        ),
        bits=8 if moment.shape[-1] % 2 else bits,
        signed=signed,
        dtype=moment.dtype,
        storage=storage,
    )
    if storage is Storage.CODES:
        return _encoded(moment, blank, jnp.array(False), seed)
    return _as_floats(moment, blank, seed)


def filled(packed: Packed, value: float) -> Packed:
    """Codes and scales of these types for a moment that is all one value, which is not negative."""
    codes, scales = packed
    code = (1 << _MAGNITUDES[scales.bits, scales.signed].bits) - 1 if value else 0
    first, *others = scales.by_axis
    by_axis = (jnp.full_like(first, max(value, _SMALLEST_SCALE)), *map(jnp.ones_like, others))
    code_byte = code | (code << 4) if scales.bits == 4 else code
    return jnp.full_like(codes, code_byte), dataclasses.replace(scales, by_axis=by_axis)


@jax.jit
def repack(moment: Array, before: Array, previous: Packed, seed: Array) -> Packed:
    """A moment after a step that began from `before`, the values of `previous`.

    Rounding is stochastic, so that an average moves even by steps that are far below a code. A
    moment that did not change, as while gradients accumulate, keeps its codes.
    """
    stored, scales = previous
    scales = dataclasses.replace(scales, dtype=moment.dtype)
    if stored.dtype != jnp.uint8:
        return _as_floats(moment, scales, seed)
    is_same = (moment == before).all(axis=-1)
    rows_rest = (is_same & (before != 0).any(axis=-1)).any()
    encoded = _encoded(moment, scales, rows_rest, seed)
    return jax.tree.map(lambda *both: jnp.where(is_same.all(), *both), (stored, scales), encoded)


@jax.jit
def unpack(stored: Array, scales: Scales) -> Array:
    decoded = _decoded(stored.real, scales).astype(scales.dtype)
    if stored.dtype == jnp.uint8:
        return decoded
    # orbax casts codes to the dtype of the state that it restores into.
    return jnp.where(
        scales.by_axis[0] == 0, _floats_in(stored, scales).astype(scales.dtype), decoded
    )
