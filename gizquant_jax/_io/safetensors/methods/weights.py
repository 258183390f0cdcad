"""Lazy entries in the few general formats that all methods come to."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from gizquant_jax._core import byte_packing
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.numbers import FLOAT_DTYPES, ceil_div
from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._formats import affine, scaled
from gizquant_jax._formats.input_map import InputMapped, with_input_map
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import ScalarFormat
from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.safetensors.methods import streams
from gizquant_jax._io.safetensors.methods.layers import E4M3, E8M0, Layer, Shape
from gizquant_jax._io.safetensors.methods.settings import disagreement
from gizquant_jax._io.safetensors.methods.streams import Codes

Read = Callable[[], np.ndarray]

_LARGEST_KERNEL_GROUP = 256


@dataclasses.dataclass(frozen=True)
class Grid:
    """A weight `[..., outputs, inputs]`, cut into blocks that share a scale.

    Blocks at the far edges may be short.
    """

    shape: Shape
    inputs: int | None = None
    """In a block. None means all."""
    outputs: int | None = 1

    @classmethod
    def whole(cls, shape: Shape) -> "Grid":
        """One block for each matrix."""
        return cls(shape, None, None)

    @property
    def scales_shape(self) -> Shape:
        *stack, outputs, inputs = self.shape
        rows = ceil_div(outputs, self.outputs or outputs)
        return *stack, rows, ceil_div(inputs, self.inputs or inputs)

    @property
    def scales_shapes(self) -> list[Shape]:
        """`scales_shape`, and the ways in which writers leave out its axes of size 1."""
        *stack, rows, columns = self.scales_shape
        shapes = [self.scales_shape]
        if columns == 1:
            shapes += [(*stack, rows)]
        if rows == columns == 1:
            shapes += [tuple(stack)]
        return shapes

    @property
    def block_size(self) -> int | None:
        """The group size that we hold. Large groups are split, so that kernels take them."""
        if self.inputs is None or self.inputs >= max(self.shape[-1], _LARGEST_KERNEL_GROUP):
            return None
        if self.inputs % BLOCK_SIZE:
            return self.inputs
        return math.gcd(self.inputs, _LARGEST_KERNEL_GROUP)

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """A value for each block, as one for each of our groups: `[..., outputs, groups]`."""
        *_, outputs, inputs = self.shape
        values = values.reshape(self.scales_shape)
        if self.outputs != 1:
            values = values.take(np.arange(outputs) // (self.outputs or outputs), axis=-2)
        if self.inputs and self.block_size not in (None, self.inputs):
            values = values.take(np.arange(0, inputs, self.block_size) // self.inputs, axis=-1)
        return values

    def claim(self, layer: Layer, part: str, dtypes: Collection[str], why: str = "") -> Entry:
        """The part of a layer that has a value for each block."""
        return layer.claim(part, dtypes, *self.scales_shapes, why=why)


def transformed(entry: Entry, change: Callable[[np.ndarray], np.ndarray]) -> Entry:
    """An entry whose values are changed as they are read. Only its spec's dtype stays true."""
    return dataclasses.replace(entry, read=lambda: change(entry.read()))


def widened(entry: Entry) -> Entry:
    """Floats as float32, for the leaves that have no other dtype."""
    spec = ShapeDtypeStruct(entry.spec.shape, np.float32)
    return Entry(spec, lambda: entry.read().astype(np.float32, copy=False))


def packed(
    scheme: ScalarFormat,
    shape: Shape,
    codes: Callable[[], Codes],
    scale_arrays: Callable[[], dict[str, np.ndarray]],
    codebook: Read | None = None,
) -> Entry:
    """The entry of a weight `[..., outputs, inputs]`. Its scale arrays are as for `from_rows`."""
    view = View(shape[-2:], (1,))

    def read() -> Quantized:
        return streams.repack(scheme, view, codes(), scale_arrays(), codebook and codebook())

    return Entry(scheme.abstract(view, streams.DTYPE, shape[:-2]), read)


def integers(
    grid: Grid, bits: int, codes: Callable[[], Codes], scales: Entry, zero_points: Read | None
) -> Entry:
    """`(code - zero point) * scale` for unsigned codes. The default zero point is the middle."""
    scheme = affine.integers(bits, grid.block_size, scales.spec.dtype.name, bool(zero_points))

    def scale_arrays() -> dict[str, np.ndarray]:
        arrays: dict[str, Any] = {"scales": grid.by_row(scales.read())}
        if zero_points:
            points = grid.by_row(zero_points())
            is_packed = scheme.zero_points == "packed"
            arrays["zero_points"] = (
                byte_packing.pack(jnp.asarray(points), 4) if is_packed else points
            )
        return arrays

    return packed(scheme, grid.shape, codes, scale_arrays)


def _floats(
    float_format: Any, mx_format: Any, grid: Grid, codes: Callable[[], Codes], scales: Entry
) -> Entry:
    """Floats times scales, which are either floats themselves or E8M0 exponents."""
    scale_dtype = scales.spec.dtype.name
    if scale_dtype in E8M0:
        scheme = dataclasses.replace(mx_format, block_size=grid.block_size)
        scales = transformed(scales, lambda exponents: exponents.view(np.uint8))
    else:
        scheme = dataclasses.replace(
            float_format, block_size=grid.block_size, scale_dtype=scale_dtype
        )
    return packed(scheme, grid.shape, codes, lambda: {"scales": grid.by_row(scales.read())})


def fp8(grid: Grid, weight: Entry, scales: Entry, dtype: str | None = None) -> Entry:
    """FP8 and MXFP8. `dtype` is the float's, if the weight's tensor only holds its bytes."""
    element = "e4m3" if (dtype or weight.spec.dtype.name) == E4M3 else "e5m2"
    float_format = dataclasses.replace(scaled.FP8, element=element)
    mx_format = dataclasses.replace(scaled.MXFP8, element=element)

    def codes() -> Codes:
        data = weight.read().view(np.uint8)[..., : grid.shape[-2], :]
        return Codes.along_rows(data, 8, grid.shape[-1])

    return _floats(float_format, mx_format, grid, codes, scales)


def mxfp4(grid: Grid, codes: Callable[[], Codes], scales: Entry) -> Entry:
    return _floats(scaled.MXFP4, scaled.MXFP4, grid, codes, scales)


def nvfp4(grid: Grid, codes: Callable[[], Codes], scales: Entry, tensor_scale: Read) -> Entry:
    """E2M1 codes times E4M3 scales, times a float for each matrix."""
    scheme = dataclasses.replace(scaled.NVFP4, block_size=grid.block_size)

    def scale_arrays() -> dict[str, np.ndarray]:
        return {
            "scales": grid.by_row(scales.read()).view(jnp.float8_e4m3fn),
            "tensor_scale": Grid.whole(grid.shape).by_row(tensor_scale().astype(np.float32)),
        }

    return packed(scheme, grid.shape, codes, scale_arrays)


def nibble_pairs(weight: Entry) -> tuple[Shape, Callable[[], Codes]]:
    """The shape and the codes of bytes that hold two inputs each, the even one low."""
    *rows, pairs = weight.spec.shape
    return (*rows, 2 * pairs), lambda: Codes.along_rows(weight.read(), 4)


def _input_mapped(entry: Entry, order: Read | None = None, scales: Read | None = None) -> Entry:
    base = entry.packed_spec
    scheme = InputMapped(base.scheme, permuted=bool(order), prescaled=bool(scales))

    def read() -> Quantized:
        return with_input_map(entry.read(), order=order and order(), scales=scales and scales())

    return Entry(scheme.abstract(base.view, base.dtype, base.stack), read)


def with_pre_quant_scale(layer: Layer, entry: Entry) -> Entry:
    """The weight with the factors by which its layer first multiplies its inputs, if it does."""
    if "pre_quant_scale" not in layer:
        return entry
    scales = layer.claim("pre_quant_scale", FLOAT_DTYPES, entry.spec.shape[-1:])
    return _input_mapped(entry, scales=widened(scales).read)


def with_group_index(
    grid: Grid,
    group_index: Entry | None,
    codes: Callable[[], Codes],
    weight_of: Callable[[Callable[[], Codes]], Entry],
) -> Entry:
    """The weight of some codes, of which `group_index` says which group each input is in.

    After act-order a group's inputs lie scattered. We hold them side by side, with their order.
    """
    if group_index is None:
        return weight_of(codes)
    groups = group_index.read()
    in_order = np.arange(grid.shape[-1]) // (grid.inputs or grid.shape[-1])
    if np.array_equal(groups, in_order):
        return weight_of(codes)
    if not np.array_equal(np.sort(groups), in_order):
        size = grid.inputs or grid.shape[-1]
        raise disagreement(f"its g_idx does not sort into groups of the group_size, {size}")

    def order() -> np.ndarray:
        return np.argsort(group_index.read(), kind="stable").astype(np.int32)

    return _input_mapped(weight_of(lambda: codes().reordered(order())), order=order)
