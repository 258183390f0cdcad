"""The public operations on one weight. They check their arguments and flatten to matrices."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gizquant_jax import tiles
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.dispatch import Chip, Choice, Implementation, Plan
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.quantized import TILE_LAYOUT, Layout, Quantized
from gizquant_jax._formats.registry import FormatLike, parse_format
from gizquant_jax._formats.w4 import Int8Grid
from gizquant_jax._ops import auto_sharding, primitive
from gizquant_jax._ops.definitions import Decode, Encode, Product, Relayout, Rotate, as_matrix
from gizquant_jax.errors import GizquantError

_ROUGH = (None, "default", "fastest", "bfloat16", lax.Precision.DEFAULT)


def _checked(q: Quantized) -> Quantized:
    if not isinstance(q, Quantized):
        raise GizquantError(f"expected a packed weight, not {type(q).__name__}; `encode` makes one")
    q.check()
    return q


def _float_type(dtype: DTypeLike, what: str) -> np.dtype:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise GizquantError(f"{what} must be floating-point, not {jnp.dtype(dtype)}")
    return jax.dtypes.canonicalize_dtype(dtype)


def _pad(x: Array, size: int) -> Array:
    missing = size - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x


def _vmapped(function: Any, times: int) -> Any:
    return _vmapped(jax.vmap(function), times - 1) if times else function


def encode(
    w: ArrayLike,
    format: FormatLike = "q4",
    input_axes: int | Sequence[int] = -1,
    hessian: ArrayLike | None = None,
    codebook: ArrayLike | None = None,
    *,
    stack_dims: int | None = None,
    importance: ArrayLike | None = None,
    key: Array | None = None,
) -> Quantized:
    """Pack a weight, `[..., outputs, inputs]` by default, in the default backend's layout.

    `input_axes` are the axes that `linear` will sum over. The first `stack_dims` axes count
    separate weights; by default, those before both the inputs and the outputs. `hessian` is the
    inputs' second moment `[..., inputs, inputs]`, and turns on error feedback. `importance` is
    just its diagonal. `codebook` replaces the format's sorted values. With a PRNG `key`, rounding
    is stochastic.

    Outside `jit`, a weight that the format cannot hold raises. Inside, it decodes to NaN.

        q = encode(jnp.ones((64, 256)), "q4")
    """
    if isinstance(w, Quantized):
        raise GizquantError(f"this weight is already in {w.format}; `decode` it first")
    w = jnp.asarray(w)
    _float_type(w.dtype, "a weight")
    scheme, book = parse_format(format).with_codebook(codebook)
    view = View.of(w.shape, input_axes, stack_dims)
    scheme.check_view(view)
    if sum(option is not None for option in (hessian, importance, key)) > 1:
        raise GizquantError("`hessian`, `importance` and `key` each decide the rounding; give one")
    stack = w.shape[: w.ndim - len(view.shape)]
    if hessian is not None:
        hessian = _moments("hessian", hessian, stack, (view.inputs, view.inputs))
    elif importance is not None:
        hessian = _moments("importance", importance, stack, (view.inputs,))
    operation = Encode(
        scheme=scheme,
        layout=Chip.default().layout,
        implementation=dispatch.choose(None),
        inputs_first=view.inputs_first,
        plain=hessian is None and key is None,
    )
    q = _encode(w, book, key, hessian, operation, view)
    if not isinstance(q.codes, jax.core.Tracer) and w.size:
        check_range(scheme, *jax.device_get(_extent(w, q)))
    return q


def _moments(name: str, given: ArrayLike, stack: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    moments = jnp.asarray(given, jnp.float32)
    if moments.shape not in (shape, stack + shape):
        raise GizquantError(
            f"the {name} of this weight has the shape {stack + shape}, not {moments.shape}; "
            "check `input_axes`"
        )
    finite = jnp.isfinite(moments).all()
    if not isinstance(finite, jax.core.Tracer) and not finite:
        raise GizquantError(f"the {name} has NaN or infinite values; calibrate in float32")
    return jnp.broadcast_to(moments, stack + shape)


@jax.jit
def _extent(w: Array, q: Quantized) -> tuple[Array, Array, Array]:
    return jnp.isfinite(w).all(), jnp.abs(w).max().astype(jnp.float32), q.scheme.is_finite(q)


def check_range(scheme: Format, finite: Any, largest: Any, held: Any) -> None:
    """Refuse a weight that is not finite, or that the format could not hold."""
    if not finite:
        raise GizquantError("the weight has NaN or infinite values; mend it, or keep it unpacked")
    if not held or 0 < largest < scheme.smallest_magnitude:
        wider = (
            "q2 to q8 and f8 hold a wider range"
            if scheme.smallest_magnitude > 1e-30
            else "rescale it"
        )
        raise GizquantError(
            f"{scheme.name} cannot hold a weight whose largest magnitude is {largest:.3g}; {wider}"
        )


@functools.partial(jax.jit, static_argnums=(4, 5))
def _encode(
    w: Array, book: Any, key: Any, hessian: Any, operation: Encode, view: View
) -> Quantized:
    stack = w.shape[: w.ndim - len(view.shape)]
    w, book, hessian = lax.stop_gradient((w, book, hessian))
    if view.inputs_first:
        matrix = w.reshape(*stack, view.inputs, view.outputs)
    else:
        matrix = _vmapped(view.to_matrix, len(stack))(w)
    book = None if book is None else jnp.broadcast_to(book, (*stack, len(book)))
    key = None if key is None else jax.random.bits(key, (*stack, 2), jnp.uint32)
    q = primitive.apply(operation, len(stack), matrix, book, key, hessian)
    held = {} if book is None else {"codebook": book}
    return operation.scheme.from_leaves(q.leaves | held, view, w.dtype, operation.layout)


def decode(
    q: Quantized, dtype: DTypeLike | None = None, implementation: Implementation = None
) -> Array:
    """The weight in its original shape and basis, in `dtype` or else in its original one."""
    _checked(q)
    dtype = _float_type(q.dtype if dtype is None else dtype, "dtype")
    return _decode(q, dtype, dispatch.choose(implementation))


def decode_int8(q: Quantized, implementation: Implementation = None) -> Array:
    """A W4 weight's INT8 grid, `[..., outputs, inputs]`, rotated as in its file.

    If the inputs were padded to fill a rotation, the grid includes the padding.
    """
    if not isinstance(_checked(q).scheme, Int8Grid):
        raise GizquantError(f"decode_int8 needs an INT8 grid, which w4 has and {q.format} has not")
    return _decode(q, np.dtype(np.int8), dispatch.choose(implementation))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _decode(q: Quantized, dtype: np.dtype, implementation: Choice) -> Array:
    scheme, view = q.scheme, q.view
    operation = Decode(scheme=scheme, layout=q.layout, implementation=implementation, dtype=dtype)
    matrix = primitive.apply(operation, len(q.stack), as_matrix(q))[..., : view.outputs, :]
    if dtype == np.int8:
        return matrix[..., : tiles.round_up(view.inputs, scheme.file_multiple)]  # type: ignore[attr-defined]
    return _vmapped(view.from_matrix, len(q.stack))(matrix[..., : view.inputs])


def relayout(q: Quantized, layout: Layout, implementation: Implementation = None) -> Quantized:
    """The same weight in the order that is fast on a "cpu", "tpu" or "gpu". Nothing is lost."""
    _checked(q)
    choice = dispatch.choose(implementation)
    if layout not in get_args(Layout):
        raise GizquantError(f'a layout is "cpu", "tpu" or "gpu", not {layout!r}')
    if (q.layout == TILE_LAYOUT) == (layout == TILE_LAYOUT):
        return q.replace(layout=layout)
    return _relayout(q, layout, choice)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _relayout(q: Quantized, target: Layout, implementation: Choice) -> Quantized:
    operation = Relayout(
        scheme=q.scheme, layout=q.layout, implementation=implementation, target=target
    )
    moved = primitive.apply(operation, len(q.stack), lax.stop_gradient(as_matrix(q)))
    return q.replace(codes=moved.codes, layout=target)


def check_activations(activations: str | None) -> None:
    if activations not in (None, "int8"):
        raise GizquantError(f'activations is None or "int8", not {activations!r}')


def _product_for(
    q: Quantized, implementation: Implementation, activations: str | None, precision: Any
) -> Product:
    _checked(q)
    check_activations(activations)
    precision = precision or jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    asked = precision if isinstance(precision, tuple) else (precision,)
    return Product(
        scheme=q.scheme,
        layout=q.layout,
        implementation=dispatch.choose(implementation),
        int8=bool(activations) and "correction" not in q.scale_arrays,
        precise=any(one not in _ROUGH for one in asked),
        bfloat16=q.dtype == jnp.bfloat16,
    )


def plan(
    q: Quantized,
    implementation: Implementation = None,
    *,
    activations: Literal["int8"] | None = None,
    precision: lax.PrecisionLike = None,
    device: Any = None,
) -> Plan:
    """Which path `linear` takes with these arguments, and why, on `device` or the default one."""
    chip = Chip.default() if device is None else Chip(device.platform, device.device_kind)
    operation = _product_for(q, implementation, activations, precision)
    unsplittable = (
        not chip.supports_custom_partitioning and auto_sharding.devices_for([q.codes], 1) > 1
    )
    return operation.plan(chip, dispatch.AUTOMATIC_AXES if unsplittable else None)


def linear(
    x: ArrayLike,
    q: Quantized,
    implementation: Implementation = None,
    *,
    activations: Literal["int8"] | None = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Sum the last axes of `x` against the weight's input axes, without decoding it whole.

    For an `[outputs, inputs]` weight this is `x @ decode(q).T`. In general the result has the
    other axes of `x`, then the other axes of the weight. Sums are in float32. With
    `activations="int8"`, `x` is rounded to INT8 after its rotation, which is faster on a CPU; a W4
    weight then uses ComfyUI's W4A8 arithmetic. The TPU and GPU kernels multiply in bfloat16; there
    a higher `precision` takes XLA's path.

        y = linear(jnp.ones((8, 256)), encode(jnp.ones((64, 256))))  # [8, 64]
    """
    operation, x = _product_for(q, implementation, activations, precision), jnp.asarray(x)
    wanted = q.view.input_shape
    if x.ndim < len(wanted) or x.shape[x.ndim - len(wanted) :] != wanted:
        raise GizquantError(
            f"x of shape {x.shape} must end in {wanted}, the input axes {q.input_axes} of a weight "
            f"of shape {q.shape}. If those are the wrong axes, encode it with other `input_axes`"
        )
    dtype = _float_type(jnp.result_type(x, q.dtype) if dtype is None else dtype, "the product")
    return _linear(x, q, operation, dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _linear(x: Array, q: Quantized, operation: Product, dtype: np.dtype) -> Array:
    view = q.view
    batch = x.shape[: x.ndim - len(view.input_axes)]
    rows = x.reshape(math.prod(batch), view.inputs)
    y = _multiply(jnp.broadcast_to(rows, q.stack + rows.shape), q, operation)
    return jnp.moveaxis(y, -2, 0).reshape(batch + q.stack + view.output_shape).astype(dtype)


def _multiply(x: Array, q: Quantized, operation: Product) -> Array:
    sizes, padded = (q.view.outputs, q.view.inputs), q.padded
    x = _pad(
        x
        if x.dtype.itemsize == 2 and jnp.issubdtype(x.dtype, jnp.floating)
        else x.astype(jnp.float32),
        padded[not operation.transposed],
    )
    y = primitive.apply(operation, len(q.stack), x, as_matrix(q))
    return y[..., : sizes[operation.transposed]]


def multiply(
    x: Array,
    q: Quantized,
    *,
    transposed: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
    activations: Literal["int8"] | None = None,
) -> Array:
    """float32 `[*stack, tokens, outputs]` for `[*stack, tokens, inputs]`, or the other way.

    A transposed product never rounds its activations.
    """
    operation = _product_for(q, implementation, None if transposed else activations, precision)
    return _multiply(x, q, dataclasses.replace(operation, transposed=transposed))


def matmul(left: Any, right: Any) -> Array:
    """NumPy's `left @ right`, where one of them is a packed matrix or a stack of them."""
    if isinstance(left, Quantized):
        if isinstance(right, Quantized):
            raise GizquantError("cannot multiply two packed weights; `decode` one of them")
        right = jnp.asarray(right)
        return matmul(right, left.mT) if right.ndim == 1 else matmul(right.mT, left.mT).mT
    x, q = jnp.asarray(left), _checked(right)
    if len(q.view.shape) != 2 or len(q.input_axes) != 1 or x.shape[-1:] != q.shape[-2:-1]:
        raise GizquantError(
            f"`@` cannot join the shapes {x.shape} and {q.shape}; it takes a packed matrix, "
            "as in `x @ q.T`, and `linear` takes any weight"
        )
    operation = _product_for(q, None, None, None)
    return _matmul(x, q, dataclasses.replace(operation, transposed=q.view.input_axes == (1,)))


@functools.partial(jax.jit, static_argnums=2)
def _matmul(x: Array, q: Quantized, operation: Product) -> Array:
    def single(x: Array, q: Quantized) -> Array:
        return _multiply(x, q, operation)

    rows = jnp.atleast_2d(x)
    batch = jnp.broadcast_shapes(rows.shape[:-2], q.stack)
    # An axis along which only one operand changes is mapped over that operand alone.
    function, x_stack, stack = single, rows.shape[:-2], q.stack
    x_stack, stack = ((1,) * (len(batch) - len(shape)) + shape for shape in (x_stack, stack))
    for size, mine, its in reversed(list(zip(batch, x_stack, stack, strict=True))):
        function = jax.vmap(
            function, (0 if mine != 1 else None, 0 if its != 1 else None), axis_size=size
        )
    rows = rows.reshape(*(size for size in x_stack if size != 1), *rows.shape[-2:])
    kept = tuple(size for size in stack if size != 1)
    q = jax.tree.map(lambda leaf: leaf.reshape(kept + leaf.shape[len(q.stack) :]), q)
    y = function(rows, q).astype(jnp.result_type(x, q.dtype))
    return y[..., 0, :] if x.ndim == 1 else y


def _rotated(x: ArrayLike, like: Any, dtype: Any, implementation: Implementation) -> Any:
    x = jnp.asarray(x)
    scheme = like.scheme if isinstance(like, Quantized) else parse_format(like)
    layout: Layout = like.layout if isinstance(like, Quantized) else "cpu"
    choice = dispatch.choose(implementation)
    dtype = np.dtype(dtype or _float_type(x.dtype, "x"))
    return _rotate(x, Rotate(scheme=scheme, layout=layout, implementation=choice, dtype=dtype))


@functools.partial(jax.jit, static_argnums=1)
def _rotate(x: Array, operation: Rotate) -> Any:
    columns = tiles.round_up(x.shape[-1], operation.scheme.input_multiple)
    rows = _pad(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), columns)
    results = primitive.apply(operation, 0, rows)
    return jax.tree.map(lambda y: y.reshape(*x.shape[:-1], y.shape[-1]), results)


def rotate(
    x: ArrayLike, format: FormatLike | Quantized = "q4", implementation: Implementation = None
) -> Array:
    """The last axis of `x`, padded to whole blocks, in the basis of a format or of a weight."""
    return _rotated(x, format, None, implementation)


def int8_rows(
    x: ArrayLike, format: FormatLike | Quantized = "w4", implementation: Implementation = None
) -> tuple[Array, Array]:
    """`rotate`, then INT8 codes and a float32 scale `[..., 1]` for each row, as W4A8 takes them."""
    return _rotated(lax.stop_gradient(x), format, np.int8, implementation)


def fake_quantize(
    w: ArrayLike,
    format: FormatLike = "q4",
    input_axes: int | Sequence[int] = -1,
    *,
    codebook: ArrayLike | None = None,
    stack_dims: int | None = None,
    key: Array | None = None,
) -> Array:
    """`decode(encode(w))`, with the gradient of `w` itself. Arguments are as for `encode`."""
    w = jnp.asarray(w)
    q = encode(
        lax.stop_gradient(w), format, input_axes, codebook=codebook, stack_dims=stack_dims, key=key
    )
    return _straight_through(w, decode(q))


@jax.custom_jvp
def _straight_through(w: Array, rounded: Array) -> Array:
    return rounded


@_straight_through.defjvp
def _straight_through_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _straight_through(*primals), tangents[0]
