"""The public products with a packed weight. They check their arguments and flatten to matrices."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gizquant_jax._backends import dispatch
from gizquant_jax._backends.dispatch import Chip, Implementation, Native
from gizquant_jax._core import jax_compat
from gizquant_jax._core.token_groups import TokenGroups
from gizquant_jax._formats.input_map import without_input_map
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._ops import input_map, primitive
from gizquant_jax._ops.definitions import MatmulOp, SharedInputOp, as_matrix
from gizquant_jax._ops.operands import checked_weight, pad_last_axis, product_type
from gizquant_jax.errors import GizquantError

_DEFAULT_PRECISIONS = (None, "default", "fastest", "bfloat16", lax.Precision.DEFAULT)


def check_activations(activations: str | None) -> None:
    if activations not in (None, "int8"):
        raise GizquantError(f'activations is None or "int8", not {activations!r}')


def matmul_op(
    q: Quantized,
    implementation: Implementation = None,
    activations: str | None = None,
    precision: lax.PrecisionLike = None,
) -> MatmulOp:
    q = without_input_map(checked_weight(q))
    check_activations(activations)
    precision = precision or jax_compat.option("jax_default_matmul_precision")
    precisions = precision if isinstance(precision, tuple) else (precision,)
    # As in comfy-kitchen, W4 with a correction keeps float activations.
    keeps_floats = q.scheme.decoding.on_int8_grid and not q.scheme.decoding.multiplies_as_int8
    return MatmulOp(
        scheme=q.scheme,
        layout=q.layout,
        implementation=dispatch.choose(implementation),
        int8=activations == "int8" and not keeps_floats,
        precise=any(of_operand not in _DEFAULT_PRECISIONS for of_operand in precisions),
        bfloat16=q.dtype == jnp.bfloat16,
    )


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

    For an `[outputs, inputs]` weight this is `x @ decode(q).T`. Sums are in float32.

    Args:
        x: `[..., *inputs]`, where `inputs` are the sizes of `q.input_axes`.
        q: A packed weight.
        implementation: "native", "pallas" or "xla". By default, the fastest that can run.
        activations: "int8" rounds `x` after its rotation, which is faster on a CPU. A W4 weight
            then uses ComfyUI's W4A8 arithmetic.
        dtype: Of the result. By default, that of a dense product.
        precision: As for `jnp.dot`. The TPU and GPU kernels multiply in bfloat16, so there a
            higher one takes XLA's path.

    Returns:
        `[..., *stack, *outputs]`: the other axes of `x`, then the other axes of the weight.

    Raises:
        GizquantError: If the shapes do not fit, or the implementation cannot run.

    Example:
        >>> gq.linear(jnp.ones((8, 256)), gq.encode(jnp.ones((64, 256)))).shape
        (8, 64)
    """
    operation, x = matmul_op(q, implementation, activations, precision), jnp.asarray(x)
    inputs = q.view.input_shape
    if x.ndim < len(inputs) or x.shape[x.ndim - len(inputs) :] != inputs:
        raise GizquantError(
            f"x of shape {x.shape} must end in {inputs}, the input axes {q.input_axes} of a weight "
            f"of shape {q.shape}. If those are the wrong axes, encode it with other `input_axes`"
        )
    return _linear(x, q, operation, product_type(x, q, dtype))


@jax.jit(static_argnums=(2, 3))
def _linear(x: Array, q: Quantized, operation: MatmulOp, dtype: np.dtype) -> Array:
    view = q.view
    batch = x.shape[: x.ndim - len(view.input_axes)]
    tokens = x.reshape(math.prod(batch), view.inputs)
    y = padded_product(jnp.broadcast_to(tokens, q.stack + tokens.shape), q, operation)
    return jnp.moveaxis(y, -2, 0).reshape(batch + q.stack + view.output_shape).astype(dtype)


def padded_product(
    x: Array, q: Quantized, operation: MatmulOp, groups: TokenGroups | None = None
) -> Array:
    """The operation on `[*stack, tokens, values]`, with the weight's padding and input map."""
    (rows, columns), stack_dims = q.padded, x.ndim - 2
    others = as_matrix(without_input_map(q)), groups
    if x.dtype not in (jnp.bfloat16, jnp.float16):
        x = x.astype(jnp.float32)
    if operation.transposed:
        y = primitive.apply(operation, stack_dims, pad_last_axis(x, rows), *others)
        return input_map.from_stored_columns(y, q, groups)[..., : q.view.inputs]
    x = input_map.to_stored_columns(pad_last_axis(x, columns), q, groups)
    return primitive.apply(operation, stack_dims, x, *others)[..., : q.view.outputs]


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
    operation = matmul_op(q, implementation, None if transposed else activations, precision)
    return padded_product(x, q, dataclasses.replace(operation, transposed=transposed))


def runs_natively(operation: MatmulOp) -> bool:
    """Whether the native library's GEMV and GEMM serve a product on the default device."""
    is_native = isinstance(operation.backend(Chip.default()), Native)
    return is_native and not operation.scheme.decoding.two_sided


def multiply_together(x: Array, weights: Sequence[Quantized], product: MatmulOp) -> list[Array]:
    """As `multiply` for each of some matrices, which `product` describes. None maps its inputs."""
    operation = SharedInputOp(
        product=product,
        scheme=product.scheme,
        layout=product.layout,
        implementation=product.implementation,
    )
    x = x if x.dtype in (jnp.bfloat16, jnp.float16) else x.astype(jnp.float32)
    x = pad_last_axis(x, weights[0].padded[1])
    results = primitive.apply(operation, 0, x, *map(as_matrix, weights))
    return [y[:, : q.view.outputs] for y, q in zip(results, weights, strict=True)]


def matmul(left: ArrayLike | Quantized, right: ArrayLike | Quantized) -> Array:
    """NumPy's `left @ right`, where one of them is a packed matrix or a stack of them."""
    if isinstance(left, Quantized):
        if isinstance(right, Quantized):
            raise GizquantError("cannot multiply two packed weights; `decode` one of them")
        right = jnp.asarray(right)
        return matmul(right, left.mT) if right.ndim == 1 else matmul(right.mT, left.mT).mT
    x, q = jnp.asarray(left), checked_weight(right)
    if len(q.view.shape) != 2 or len(q.input_axes) != 1 or x.shape[-1:] != q.shape[-2:-1]:
        raise GizquantError(
            f"`@` cannot join the shapes {x.shape} and {q.shape}; it takes a packed matrix, "
            "as in `x @ q.T`, and `linear` takes any weight"
        )
    sums_over_outputs = q.view.input_axes == (1,)
    operation = dataclasses.replace(matmul_op(q), transposed=sums_over_outputs)
    return _matmul(x, q, operation, product_type(x, q))


@jax.jit(static_argnums=(2, 3))
def _matmul(x: Array, q: Quantized, operation: MatmulOp, dtype: np.dtype) -> Array:
    tokens = jnp.atleast_2d(x)
    batch = jnp.broadcast_shapes(tokens.shape[:-2], q.stack)
    x_sizes, q_sizes = (
        (1,) * (len(batch) - len(shape)) + shape for shape in (tokens.shape[:-2], q.stack)
    )
    # An axis along which only one operand changes is mapped over that operand alone.
    product: Callable[..., Array] = functools.partial(padded_product, operation=operation)
    for axis in reversed(range(len(batch))):
        in_axes = tuple(None if sizes[axis] == 1 else 0 for sizes in (x_sizes, q_sizes))
        product = jax.vmap(product, in_axes, axis_size=batch[axis])

    def without_broadcast_axes(array: Array, stack_dims: int) -> Array:
        return array.squeeze([axis for axis in range(stack_dims) if array.shape[axis] == 1])

    y = product(
        without_broadcast_axes(tokens, tokens.ndim - 2),
        jax.tree.map(lambda leaf: without_broadcast_axes(leaf, len(q.stack)), q),
    ).astype(dtype)
    return y[..., 0, :] if x.ndim == 1 else y
