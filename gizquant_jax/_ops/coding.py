"""The public operations that pack, unpack and reorder a weight."""

from collections.abc import Sequence
from typing import TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gizquant_jax import _trees, tiles
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.dispatch import Chip, Choice, Implementation
from gizquant_jax._core import blas, jax_compat
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.numbers import ceil_div
from gizquant_jax._formats.base import TENSOR_SCALE, Format
from gizquant_jax._formats.input_map import without_input_map
from gizquant_jax._formats.quantized import TILE_LAYOUT, Layout, Quantized
from gizquant_jax._formats.registry import FormatLike, parse_format
from gizquant_jax._ops import input_map, primitive
from gizquant_jax._ops.definitions import DecodeOp, RelayoutOp, as_matrix
from gizquant_jax._ops.encode_op import EncodeOp, Guides
from gizquant_jax._ops.no_gradient import refuse_gradient
from gizquant_jax._ops.operands import checked_weight, float_type, over_stack
from gizquant_jax.errors import GizquantError

_Tree = TypeVar("_Tree")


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
    peak: ArrayLike | None = None,
    output_hessian: ArrayLike | None = None,
) -> Quantized:
    """Pack a weight.

    Args:
        w: Floats of any shape; by default `[..., outputs, inputs]`.
        format: A name such as "q4" or "int4:block_size=128", or a `Format`.
        input_axes: The axes that `linear` will sum over. Flax kernels have `input_axes=0`.
        hessian: The mean of `x x.T` over the layer's inputs, `[*stack, inputs, inputs]`. It turns
            on error feedback, as in GPTQ. Or only its diagonal blocks, with zeros past the last
            input: `[*stack, blocks, size, size]`. Errors then stay within blocks, which is quicker.
        codebook: `[2 ** bits]` sorted values, in place of the format's own.
        stack_dims: How many leading axes count separate weights. By default, those before both
            the inputs and the outputs.
        importance: Just the hessian's diagonal, `[*stack, inputs]`, as llama.cpp's imatrix has it.
        key: A PRNG key for stochastic rounding. Scales then clip nothing, so that the mean of many
            draws is `w`, and each draw has more error than the nearest codes would.
        peak: For nvfp4, whose matrix shares one scale: a magnitude for that scale to reach, if `w`
            has none as large. Layers that are served fused, and pieces of one matrix, should all
            get their largest. A scalar, or `[*stack]`.
        output_hessian: The mean of `g g.T` over the loss's gradients by the layer's outputs,
            `[*stack, outputs, outputs]`. Errors are then fed across the outputs too, as in YAQA.
            It needs `hessian`.

    Returns:
        The packed weight, in the default backend's layout.

    Raises:
        GizquantError: For a shape or option that the format cannot take, or more than one of
            `hessian`, `importance` and `key`. For NaN or values beyond the format's range, which
            under `jit` decode to NaN instead. For a gradient by `w`: see `fake_quantize`.

    Example:
        >>> q = gq.encode(jnp.ones((256, 64)), "q4", input_axes=0)
        >>> q.shape, q.input_axes
        ((256, 64), (0,))
    """
    if isinstance(w, Quantized):
        raise GizquantError(f"this weight is already in {w.format}; `decode` it first")
    w = jnp.asarray(w)
    float_type(w.dtype, "a weight")
    scheme = parse_format(format)
    scheme.check_encodes()
    if codebook is None and hessian is not None:
        codebook = scheme.feedback_codebook
    scheme, codebook = scheme.with_codebook(codebook)
    view = View.of(w.shape, input_axes, stack_dims)
    scheme.check_view(view)
    if sum(option is not None for option in (hessian, importance, key)) > 1:
        raise GizquantError("`hessian`, `importance` and `key` each decide the rounding; give one")
    stack = w.shape[: w.ndim - len(view.shape)]
    if key is not None and scheme.decoding.is_trellis:
        raise GizquantError(f"{scheme.name} has no stochastic rounding; leave `key` out")
    if hessian is not None:
        hessian = _checked_hessian(hessian, stack, view.inputs)
    elif importance is not None:
        hessian = _checked_statistic("importance", importance, stack, (view.inputs,))
    if output_hessian is not None:
        if importance is not None or hessian is None:
            raise GizquantError("`output_hessian` goes with `hessian`; give both, or leave it out")
        square = view.outputs, view.outputs
        output_hessian = _checked_statistic("output_hessian", output_hessian, stack, square)
    if peak is not None:
        if TENSOR_SCALE not in scheme.scale_specs:
            raise GizquantError(f"{scheme.name} has no scale for a whole matrix; leave `peak` out")
        peak = _checked_statistic("peak", peak, stack, ())
    operation = EncodeOp(
        scheme=scheme,
        layout=Chip.default().layout,
        implementation=dispatch.choose(None),
        inputs_first=view.inputs_first,
        stochastic=key is not None,
    )
    operands = lax.stop_gradient((w, codebook, hessian, output_hessian, peak))
    run = _encode if hessian is None else blas.single_threaded(_encode)
    q = run(*operands, key, operation, view)
    if not jax_compat.is_traced(q.codes) and w.size:
        _check_range(scheme, *jax.device_get(_extent(lax.stop_gradient(w), q)))
    return q.replace(**refuse_gradient("encode", q.scale_arrays, w, codebook))


def _checked_statistic(
    name: str, given: ArrayLike, stack: tuple[int, ...], shape: tuple[int, ...]
) -> Array:
    statistic = jnp.asarray(given, jnp.float32)
    if statistic.shape not in (shape, stack + shape):
        raise GizquantError(
            f"the {name} of this weight has the shape {stack + shape}, not {statistic.shape}; "
            "check `input_axes`"
        )
    finite = jnp.isfinite(statistic).all()
    if not jax_compat.is_traced(finite) and not finite:
        raise GizquantError(f"the {name} has NaN or infinite values; calibrate in float32")
    return jnp.broadcast_to(statistic, stack + shape)


def _checked_hessian(given: ArrayLike, stack: tuple[int, ...], inputs: int) -> Array:
    """Blocks must have the stack's axes, so their rank tells them from a whole hessian."""
    hessian = jnp.asarray(given, jnp.float32)
    if hessian.ndim != len(stack) + 3 or not hessian.shape[-1]:
        return _checked_statistic("hessian", hessian, stack, (inputs, inputs))
    size = hessian.shape[-1]
    shape = ceil_div(inputs, size), size, size
    return _checked_statistic(f"hessian in blocks of {size}", hessian, stack, shape)


@jax.jit
def _extent(w: Array, q: Quantized) -> tuple[Array, Array, Array]:
    return jnp.isfinite(w).all(), jnp.abs(w).max().astype(jnp.float32), q.scheme.is_finite(q)


def _check_range(scheme: Format, finite: bool, largest: float, decodes_finite: bool) -> None:
    if not finite:
        raise GizquantError("the weight has NaN or infinite values; mend it, or keep it unpacked")
    if not decodes_finite or 0 < largest < scheme.smallest_magnitude:
        is_narrow = scheme.smallest_magnitude > 1e-30
        remedy = "q2 to q8 and f8 hold a wider range" if is_narrow else "rescale it"
        raise GizquantError(
            f"{scheme.name} cannot hold a weight whose largest magnitude is {largest:.3g}; {remedy}"
        )


@jax.jit(static_argnums=(6, 7))
def _encode(
    w: Array,
    codebook: Array | None,
    hessian: Array | None,
    output_hessian: Array | None,
    peak: Array | None,
    key: Array | None,
    operation: EncodeOp,
    view: View,
) -> Quantized:
    stack = w.shape[: w.ndim - len(view.shape)]
    if view.inputs_first:  # Transposing the whole weight would copy it.
        matrix = w.reshape(*stack, view.inputs, view.outputs)
    else:
        matrix = over_stack(view.to_matrix, len(stack))(w)
    if codebook is not None:
        codebook = jnp.broadcast_to(codebook, (*stack, len(codebook)))
    key_data = None if key is None else jax.random.bits(key, (*stack, 2), jnp.uint32)
    tensor_scale = None
    if TENSOR_SCALE in operation.scheme.scale_specs:
        largest = jnp.abs(matrix).max(axis=(-2, -1), initial=0).astype(jnp.float32)
        largest = largest if peak is None else jnp.maximum(largest, peak)
        tensor_scale = operation.scheme.tensor_scale(largest)
    guides = Guides(codebook, key_data, hessian, output_hessian, tensor_scale)
    leaves = primitive.apply(operation, len(stack), matrix, guides).leaves
    if codebook is not None:
        leaves["codebook"] = codebook
    return operation.scheme.from_leaves(leaves, view, w.dtype, operation.layout)


def decode(
    q: Quantized, dtype: DTypeLike | None = None, implementation: Implementation = None
) -> Array:
    """The dense weight, in its original shape and basis.

    Args:
        q: A packed weight.
        dtype: A float type. By default, that of the weight that was encoded.
        implementation: "pallas" or "xla". By default, the fastest that can run.

    Returns:
        An array of `q.shape`.

    Raises:
        GizquantError: If the leaves do not fit together, or the implementation cannot run.

    Example:
        >>> w = jax.random.normal(jax.random.key(0), (16, 128))
        >>> bool(jnp.abs(gq.decode(gq.encode(w, "int8")) - w).max() < 0.02)
        True
    """
    checked_weight(q)
    dtype = float_type(q.dtype if dtype is None else dtype, "dtype")
    return _decode(q, dtype, dispatch.choose(implementation))


def decode_int8(q: Quantized, implementation: Implementation = None) -> Array:
    """A W4 weight's INT8 grid, rotated as in its file.

    Args:
        q: A weight in w3 to w6, or in int8_tensorwise.
        implementation: As for `decode`.

    Returns:
        int8 `[*stack, outputs, inputs]`. Inputs that were padded to fill a rotation are included.

    Raises:
        GizquantError: For another format.

    Example:
        >>> gq.decode_int8(gq.encode(jnp.ones((16, 256)), "w4")).dtype
        dtype('int8')
    """
    if not checked_weight(q).scheme.decoding.on_int8_grid:
        raise GizquantError(f"decode_int8 needs an INT8 grid, which w4 has and {q.format} has not")
    return _decode(q, np.dtype(np.int8), dispatch.choose(implementation))


@jax.jit(static_argnums=(1, 2))
def _decode(q: Quantized, dtype: np.dtype, implementation: Choice) -> Array:
    stored, view = without_input_map(q), q.view
    scheme = stored.scheme
    # Scales along the inputs apply afterwards, and the result should be rounded only once.
    stored_dtype = np.dtype(np.float32) if "input_scales" in q.leaves else dtype
    operation = DecodeOp(
        scheme=scheme, layout=q.layout, implementation=implementation, dtype=stored_dtype
    )
    matrix = primitive.apply(operation, len(q.stack), as_matrix(stored))
    matrix = input_map.from_stored_columns(matrix, q).astype(dtype)[..., : view.outputs, :]
    if dtype == np.int8:
        return matrix[..., : tiles.round_up(view.inputs, scheme.file_multiple)]
    return over_stack(view.from_matrix, len(q.stack))(matrix[..., : view.inputs])


def relayout(q: _Tree, layout: Layout, implementation: Implementation = None) -> _Tree:
    """The same weights in the order that is fast on a kind of chip. Nothing is lost.

    Args:
        q: A packed weight, or a pytree with some. Its other leaves stay as they are.
        layout: "cpu", "tpu" or "gpu".
        implementation: As for `decode`.

    Returns:
        The same tree. The layout is part of its structure, so a program that was compiled or
        exported for one layout takes no other.

    Raises:
        GizquantError: For another layout, or a tree without a packed weight.

    Example:
        >>> gq.relayout({"w": gq.encode(jnp.ones((16, 128)))}, "tpu")["w"].layout
        'tpu'
    """
    choice = dispatch.choose(implementation)
    if layout not in get_args(Layout):
        raise GizquantError(f'a layout is "cpu", "tpu" or "gpu", not {layout!r}')
    if not any(map(_trees.is_packed, jax.tree.leaves(q, is_leaf=_trees.is_packed))):
        checked_weight(q)

    def reorder(leaf: object) -> object:
        if not _trees.is_packed(leaf):
            return leaf
        leaf.check()
        if (leaf.layout == TILE_LAYOUT) == (layout == TILE_LAYOUT):
            return leaf.replace(layout=layout)
        return _relayout(leaf, layout, choice)

    return jax.tree.map(reorder, q, is_leaf=_trees.is_packed)


@jax.jit(static_argnums=(1, 2))
def _relayout(q: Quantized, target: Layout, implementation: Choice) -> Quantized:
    matrix = as_matrix(without_input_map(q))
    operation = RelayoutOp(
        scheme=matrix.scheme, layout=q.layout, implementation=implementation, target=target
    )
    # Only the codes move, so the scales keep their gradients without passing through.
    moved = primitive.apply(operation, len(q.stack), lax.stop_gradient(matrix))
    return q.replace(codes=moved.codes, layout=target)


def fake_quantize(
    w: ArrayLike,
    format: FormatLike = "q4",
    input_axes: int | Sequence[int] = -1,
    *,
    codebook: ArrayLike | None = None,
    stack_dims: int | None = None,
    key: Array | None = None,
) -> Array:
    """`decode(encode(w))` with a straight-through gradient, for quantization-aware training.

    Args:
        w: As for `encode`. Its gradient is that of the result.
        format: As for `encode`.
        input_axes: As for `encode`.
        codebook: As for `encode`. It counts as a constant.
        stack_dims: As for `encode`.
        key: As for `encode`.

    Returns:
        An array of the shape and dtype of `w`.

    Raises:
        GizquantError: As `encode` does.

    Example:
        >>> gradient = jax.grad(lambda w: gq.fake_quantize(w).sum())(jnp.ones((16, 128)))
        >>> bool((gradient == 1).all())
        True
    """
    w = jnp.asarray(w)
    if jax_compat.is_traced(codebook):
        codebook = lax.stop_gradient(codebook)
    q = encode(
        lax.stop_gradient(w), format, input_axes, codebook=codebook, stack_dims=stack_dims, key=key
    )
    return straight_through(w, decode(q))


@jax.custom_jvp
def straight_through(w: Array, rounded: Array) -> Array:
    return rounded


@straight_through.defjvp
def _straight_through_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return straight_through(*primals), tangents[0]
