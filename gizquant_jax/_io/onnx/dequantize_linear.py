"""Packed weights to and from the inputs of DequantizeLinear."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.numbers import ceil_div
from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._formats.integer import Integer
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.unpacked import from_rows, to_rows
from gizquant_jax._io.checkpoint import Entry, require
from gizquant_jax._io.onnx.formats import is_onnx_format
from gizquant_jax._io.onnx.tensor import dtype_of
from gizquant_jax.errors import GizquantError

_CODE_TYPES = ("int2", "uint2", "int4", "uint4", "int8", "uint8")
_LONGEST_PADDED_BLOCK = 256
"""A block that is longer than both its row and this becomes a scale for the row."""


def can_pack(codes: Entry) -> bool:
    return codes.spec.ndim >= 2 and codes.spec.size > 0 and codes.spec.dtype.name in _CODE_TYPES


def _as_matrix(array: np.ndarray, view: View) -> np.ndarray:
    """`[*stack, outputs, values]` for an array like the weight, but for the sizes of its inputs."""
    stack = array.shape[: array.ndim - len(view.shape)]
    order = [len(stack) + axis for axis in view.output_axes + view.input_axes]
    return array.transpose(*range(len(stack)), *order).reshape(*stack, view.outputs, -1)


def _as_tensor(array: np.ndarray, view: View, input_shape: Sequence[int]) -> np.ndarray:
    """The inverse of `_as_matrix`."""
    stack = array.shape[:-2]
    order = len(stack) + np.argsort(view.output_axes + view.input_axes)
    unflattened = array.reshape(*stack, *view.output_shape, *input_shape)
    return unflattened.transpose(*range(len(stack)), *order)


def _compact_view(shape: tuple[int, ...], views: Sequence[View]) -> View:
    """The first view that padding does not make over twice as large as the best one.

    Each matrix of a stack is padded by itself, so a stack of tiny ones would swell.
    """

    def padded_size(view: View) -> int:
        matrices = math.prod(shape) // math.prod(view.shape)
        return matrices * math.prod(Integer().padded(view))

    least = min(map(padded_size, views))
    return next(view for view in views if padded_size(view) <= 2 * least)


def _per_tensor_view(shape: tuple[int, ...], summed_axis: int | None) -> View:
    """One scale fits any view, so this is the one in which the graph uses the weight."""
    if summed_axis is not None or len(shape) == 2:
        axis = summed_axis or -1
        return _compact_view(shape, [View.of(shape, axis), View.of(shape, axis, 0)])
    as_convolution = View.of(shape, range(1, len(shape)), 0)
    return _compact_view(shape, [as_convolution, View.of(shape, 0), View.of(shape, -1, 0)])


def _blocked_view(shape: tuple[int, ...], axis: int, saved: Quantized | None) -> View:
    if saved is not None and (saved.shape, saved.input_axes) == (shape, (axis,)):
        return saved.view
    return _compact_view(shape, [View.of(shape, axis), View.of(shape, axis, 0)])


def _block_size(block_size: int, inputs: int) -> int | None:
    """The format's block size. None stands for a scale a row, which needs less padding."""
    if block_size < inputs:
        return block_size or None
    aligned = BLOCK_SIZE % block_size == 0 or block_size % BLOCK_SIZE == 0
    return block_size if aligned and block_size <= max(inputs, _LONGEST_PADDED_BLOCK) else None


def from_operands(
    codes: Entry,
    scales: Entry,
    zero_points: Entry | None,
    attributes: Mapping[str, int],
    summed_axis: int | None,
    saved: Quantized | None,
) -> Entry:
    """The weight that DequantizeLinear gives.

    Where several views fit it, `summed_axis` (how its consumers multiply it) or `saved` (what the
    manifest says of it) decides.
    """
    shape, rank = codes.spec.shape, codes.spec.ndim
    block_size, axis = attributes.get("block_size", 0), attributes.get("axis", 1)
    per_tensor = scales.spec.size == 1 and not block_size
    require(block_size >= 0, f"its block_size is {block_size}")
    require(per_tensor or -rank <= axis < rank, f"it has no axis {axis}")
    axis %= rank
    if per_tensor:
        view = _per_tensor_view(shape, summed_axis)
        scale_shape = scales.spec.shape
    elif block_size:
        view = _blocked_view(shape, axis, saved)
        scale_shape = (*shape[:axis], ceil_div(shape[axis], block_size), *shape[axis + 1 :])
    else:
        view = View.of(shape, [other for other in range(rank) if other != axis], 0)
        scale_shape = (shape[axis],)
    require(scales.spec.shape == scale_shape, f"its scales are not of the shape {scale_shape}")
    if zero_points is not None:
        spec = zero_points.spec
        fits = spec.size == 1 if per_tensor else spec.shape == scale_shape
        require(fits and spec.dtype == codes.spec.dtype, "its zero points do not fit it")

    code_type = jnp.iinfo(codes.spec.dtype)
    signed = code_type.min < 0
    scheme = Integer(
        bits=code_type.bits,
        signed=signed,
        block_size=_block_size(block_size, view.inputs),
        # Without zero points, ONNX subtracts 0 from unsigned codes, and we the middle code.
        zero_points=None if zero_points is None and signed else "integer",
        scale_dtype=scales.spec.dtype.name,
    )
    stack = shape[: rank - len(view.shape)]
    output_dtype = attributes.get("output_dtype")
    dtype = dtype_of(output_dtype, "its output_dtype") if output_dtype else scales.spec.dtype

    def by_row(array: np.ndarray) -> np.ndarray:
        if block_size:
            return _as_matrix(array, view)
        return np.broadcast_to(array.reshape(-1, 1), (*stack, view.outputs, 1))

    def read() -> Quantized:
        scale_arrays = {"scales": by_row(scales.read())}
        if scheme.zero_points:
            points = np.zeros(scale_shape) if zero_points is None else zero_points.read()
            scale_arrays["zero_points"] = by_row(points.astype(np.int8 if signed else np.uint8))
        low_bits = codes.read().astype(np.int8).view(np.uint8) & np.uint8((1 << scheme.bits) - 1)
        return from_rows(scheme, view, dtype, _as_matrix(low_bits, view), scale_arrays)

    return Entry(scheme.abstract(view, dtype, stack), read)


def integer_scheme(q: Quantized) -> Integer:
    if not is_onnx_format(q.scheme):
        raise GizquantError(
            f"ONNX cannot hold {q.format}; use int4, uint4 or another integer format"
        )
    return q.scheme


def whole_zero_points(zero_points: np.ndarray, scheme: Integer) -> np.ndarray | None:
    """Zero points as integers, if each is one of the levels. Those that `encode` chooses are."""
    values = zero_points.astype(np.float32)
    levels = np.clip(np.round(values), *scheme.limits)
    return levels.astype(np.int16) if np.array_equal(levels, values) else None


def _is_per_axis(q: Quantized) -> bool:
    return not integer_scheme(q).block_size and not q.stack and len(q.view.output_axes) == 1


def least_opset(q: Quantized, dtype: np.dtype) -> int:
    """The first opset whose DequantizeLinear can give a weight in `dtype`."""
    if q.scheme.bits == 2:
        return 25
    return 13 if q.scheme.bits == 8 and _is_per_axis(q) and dtype == np.float32 else 21


def inputs_are_last(q: Quantized) -> bool:
    """Whether a reshape alone turns `[*stack, outputs, inputs]` into the weight."""
    return q.input_axes == tuple(range(q.ndim - len(q.input_axes), q.ndim))


class Operands(NamedTuple):
    """What a node takes of a weight."""

    codes: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray | None
    attributes: dict[str, int]


def to_operands(q: Quantized) -> Operands:
    """DequantizeLinear's. Blocks run along one axis, so several input axes are merged into one."""
    scheme = integer_scheme(q)
    if q.ndim < 2 or not q.size:
        raise GizquantError(f"ONNX holds only matrices packed, not {q.shape}; keep it dense")
    if len(q.input_axes) != 1 and not _is_per_axis(q):
        if not inputs_are_last(q):
            raise GizquantError(
                f"ONNX's blocks run along one axis, not {q.input_axes}; reshape it first"
            )
        q = q.with_view(View((q.view.outputs, q.view.inputs), (1,)))
    view, code_type = q.view, jnp.dtype(scheme.name)
    block_size = scheme.block_size or view.inputs
    block_count = ceil_div(view.inputs, block_size)
    if _is_per_axis(q):
        attributes = {"axis": view.output_axes[0]}
    else:
        attributes = {"axis": q.input_axes[0], "block_size": block_size}

    def arranged(array: np.ndarray) -> np.ndarray:
        if _is_per_axis(q):
            return array.reshape(-1)
        return _as_tensor(array[..., :block_count], view, [block_count])

    codes, scale_arrays = jax.device_get(to_rows(q))
    scales = arranged(scale_arrays["scales"])
    zero_points = None
    if scheme.zero_points:
        levels = whole_zero_points(arranged(scale_arrays["zero_points"]), scheme)
        if levels is None:
            raise GizquantError(
                "DequantizeLinear has no fractional zero points; encode it with zero_points=integer"
            )
        zero_points = levels.astype(code_type)
    elif not scheme.signed:
        zero_points = np.full(scales.shape, scheme.default_zero_point).astype(code_type)
    sign_bit = -scheme.limits[0]
    codes = _as_tensor(codes, view, view.input_shape).astype(np.int16)
    sign_extended = (codes ^ sign_bit) - sign_bit
    return Operands(sign_extended.astype(code_type), scales, zero_points, attributes)
