"""Packed weights to and from the inputs of DequantizeLinear and MatMulNBits."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax._core import byte_packing
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.integer import Integer
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.unpacked import from_rows, to_rows
from gizquant_jax._io.checkpoint import Entry, require
from gizquant_jax.errors import GizquantError

CODE_TYPES = {f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 4, 8)}


def _as_matrix(array: Array, view: View) -> Array:
    """`[*stack, outputs, values]` for an array like the weight, but for the sizes of its inputs."""
    stack = array.shape[: array.ndim - len(view.shape)]
    order = [len(stack) + axis for axis in view.output_axes + view.input_axes]
    return array.transpose(*range(len(stack)), *order).reshape(*stack, view.outputs, -1)


def _as_tensor(array: Array, view: View, input_shape: Sequence[int]) -> Array:
    """The inverse of `_as_matrix`."""
    stack = array.shape[:-2]
    order = len(stack) + np.argsort(view.output_axes + view.input_axes)
    return array.reshape(*stack, *view.output_shape, *input_shape).transpose(
        *range(len(stack)), *order
    )


def from_dequantize(
    x: Entry, scale: Entry, zero: Entry | None, attributes: Mapping[str, Any], summed_axis: int
) -> Entry:
    """The weight that DequantizeLinear gives. `summed_axis` is how its consumer multiplies it."""
    shape, info, block = x.spec.shape, jnp.iinfo(x.spec.dtype), attributes.get("block_size", 0)
    rank, axis, whole = len(shape), attributes.get("axis", 1), scale.spec.size == 1 and not block
    require(type(block) is type(axis) is int and block >= 0, "its attributes are malformed")
    require(whole or -rank <= axis < rank, f"it has no axis {axis}")
    axis %= rank
    if block:
        view, wanted = (
            View.of(shape, axis),
            (*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :]),
        )
    elif whole:
        view, wanted = View.of(shape, summed_axis), scale.spec.shape
    else:
        view, wanted = (
            View.of(shape, [other for other in range(rank) if other != axis], 0),
            (shape[axis],),
        )
    require(scale.spec.shape == wanted, f"its scales are not of the shape {list(wanted)}")
    if zero is not None:
        alike = zero.spec.shape == wanted or (whole and zero.spec.size == 1)
        require(alike and zero.spec.dtype == x.spec.dtype, "its zero points do not fit it")
    scheme = Integer(
        bits=info.bits,
        signed=info.min < 0,
        block_size=block if 0 < block <= max(view.inputs, 256) else None,
        zero_points=None if zero is None and info.min < 0 else "integer",
        scale_dtype=scale.spec.dtype.name,
    )
    stack, dtype = shape[: rank - len(view.shape)], scale.spec.dtype

    def side(values: Any) -> Array:
        if block:
            return _as_matrix(values, view)
        return jnp.broadcast_to(values.reshape(-1, 1), (*stack, view.outputs, 1))

    def read() -> Quantized:
        sides = {"scales": side(scale.read())}
        if scheme.zero_points:
            points = np.zeros(wanted) if zero is None else zero.read()
            sides["zero_points"] = side(points.astype(scheme.scale_specs["zero_points"].dtype))
        codes = x.read().astype(np.int8).view(np.uint8) & np.uint8((1 << info.bits) - 1)
        return from_rows(scheme, view, dtype, _as_matrix(codes, view), sides)

    return Entry(scheme.abstract(view, dtype, stack), read)


def _integer(q: Quantized) -> Integer:
    if not isinstance(q.scheme, Integer):
        raise GizquantError(
            f"ONNX cannot hold {q.format}; use int4, uint4 or another integer format"
        )
    return q.scheme


def to_dequantize(q: Quantized) -> tuple[list[np.ndarray], dict[str, int]]:
    """DequantizeLinear's inputs and attributes."""
    scheme, view = _integer(q), q.view
    if scheme.zero_points == "float":
        raise GizquantError("DequantizeLinear has no fractional zero points; encode it again")
    blocks, code_type = (
        -(-view.inputs // (scheme.block_size or view.inputs)),
        jnp.dtype(scheme.name),
    )
    codes, sides = jax.device_get(to_rows(q))
    if not scheme.signed:
        sides.setdefault(
            "zero_points", np.full(sides["scales"].shape, scheme.default_zero_point, np.uint8)
        )
    operands: list[Any] = [side[..., :blocks] for side in sides.values()]
    if not scheme.block_size and not q.stack and len(view.output_axes) == 1:
        operands, attributes = (
            [side.reshape(-1) for side in operands],
            {"axis": view.output_axes[0]},
        )
    elif len(view.input_axes) == 1:
        operands = [_as_tensor(side, view, [blocks]) for side in operands]
        attributes = {"axis": q.input_axes[0], "block_size": scheme.block_size or view.inputs}
    else:
        raise GizquantError(
            f"ONNX's blocks run along one axis, not {q.input_axes}; reshape it first"
        )
    levels = _as_tensor(codes, view, view.input_shape).astype(np.int16)
    levels = (levels ^ -scheme.limits[0]) + scheme.limits[0]
    return [
        np.asarray(levels, code_type),
        operands[0],
        *(zero.astype(code_type) for zero in operands[1:]),
    ], attributes


def from_matmul_nbits(
    b: Entry, scales: Entry, zero: Entry | None, attributes: Mapping[str, Any]
) -> Entry:
    """The `[N, K]` weight of a MatMulNBits. Without zero points, its codes are read as signed."""
    numbers = [
        attributes.get(key, 4 if key == "bits" else 0) for key in ("N", "K", "bits", "block_size")
    ]
    require(all(type(number) is int and number > 0 for number in numbers), "it lacks an attribute")
    (outputs, inputs, bits, block), dtype = numbers, scales.spec.dtype
    blocks, view = -(-inputs // block), View((outputs, inputs), (1,))
    kind = None if zero is None else "integer" if zero.spec.dtype == np.uint8 else "float"
    scheme = Integer(bits, zero is None, block, kind, dtype.name)
    sound = b.spec.dtype == np.uint8 and 8 * b.spec.size == outputs * blocks * block * bits
    require(sound and block % 8 == 0, "its codes do not fit its attributes")
    require(scales.spec.size == outputs * blocks, "its scales do not fit its attributes")
    if zero is not None:
        wanted = (
            (dtype, blocks) if kind == "float" else (np.dtype(np.uint8), -(-blocks * bits // 8))
        )
        require(
            (zero.spec.dtype, zero.spec.size / outputs) == wanted, "its zero points do not fit it"
        )

    def read() -> Quantized:
        given = [
            None if entry is None else entry.read().reshape(outputs, -1)
            for entry in (b, scales, zero)
        ]
        return _from_nbits(scheme, view, *given)

    return Entry(scheme.abstract(view, dtype), read)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _from_nbits(scheme: Integer, view: View, data: Array, scales: Array, zero: Any) -> Quantized:
    codes, sides = byte_packing.unpack(data, scheme.bits)[:, : view.inputs], {"scales": scales}
    if scheme.zero_points == "integer":
        zero = byte_packing.unpack(zero, scheme.bits)[:, : scales.shape[1]]
    sides |= {} if zero is None else {"zero_points": zero}
    return from_rows(scheme, view, scales.dtype, codes ^ -scheme.limits[0], sides)


def suits_matmul_nbits(q: Quantized) -> bool:
    return (
        q.ndim == 2
        and len(q.view.input_axes) == 1
        and not q.stack
        and _integer(q).block_size in (16, 32, 64, 128, 256)
    )


def to_matmul_nbits(q: Quantized) -> tuple[list[np.ndarray], dict[str, int]]:
    """MatMulNBits' inputs after the first, and its attributes."""
    scheme, view = _integer(q), q.view
    blocks, offset = math.ceil(view.inputs / scheme.group_size), -scheme.limits[0]
    codes, sides = to_rows(q)
    codes = jnp.pad(codes, [(0, 0), (0, blocks * scheme.group_size - view.inputs)]) ^ offset
    inputs = [
        byte_packing.pack(codes, scheme.bits).reshape(view.outputs, blocks, -1),
        sides["scales"][:, :blocks],
    ]
    if scheme.zero_points:
        zero = sides["zero_points"][:, :blocks]
        whole = scheme.zero_points == "integer"
        inputs.append(
            byte_packing.pack(zero.astype(int) + offset, scheme.bits) if whole else zero + offset
        )
    return jax.device_get(inputs), {
        "K": view.inputs,
        "N": view.outputs,
        "bits": scheme.bits,
        "block_size": scheme.group_size,
    }
