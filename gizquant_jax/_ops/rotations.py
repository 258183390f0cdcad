"""The public operations on activations alone."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gizquant_jax import tiles
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.dispatch import Implementation
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.registry import FormatLike, parse_format
from gizquant_jax._ops import primitive
from gizquant_jax._ops.definitions import RotateOp
from gizquant_jax._ops.no_gradient import refuse_gradient
from gizquant_jax._ops.operands import float_type, pad_last_axis
from gizquant_jax.errors import GizquantError


def _rotate_op(
    format: FormatLike | Quantized, dtype: DTypeLike, implementation: Implementation
) -> RotateOp:
    choice, dtype = dispatch.choose(implementation), np.dtype(dtype)
    scheme = format.scheme if isinstance(format, Quantized) else parse_format(format)
    layout = format.layout if isinstance(format, Quantized) else "cpu"
    if scheme.decoding.maps_inputs:
        raise GizquantError(
            f"this {scheme.name} weight has an order or scales of its own for its inputs, which "
            "are no rotation; `linear` applies them"
        )
    return RotateOp(scheme=scheme, layout=layout, implementation=choice, dtype=dtype)


@jax.jit(static_argnums=1)
def _rotate(x: Array, operation: RotateOp) -> Any:
    *batch, inputs = x.shape
    columns = tiles.round_up(inputs, operation.scheme.input_multiple)
    tokens = pad_last_axis(x.reshape(math.prod(batch), inputs), columns)
    results = primitive.apply(operation, 0, tokens)
    return jax.tree.map(lambda y: y.reshape(*batch, y.shape[-1]), results)


def rotate(
    x: ArrayLike, format: FormatLike | Quantized = "q4", implementation: Implementation = None
) -> Array:
    """Activations in a format's basis.

    Args:
        x: Floats `[..., inputs]`.
        format: A format, or a weight in it.
        implementation: "pallas" or "xla". By default, the fastest that can run.

    Returns:
        `[..., columns]` in the dtype of `x`, with the inputs padded to whole blocks.

    Raises:
        GizquantError: If `x` is not floating-point, or the implementation cannot run.

    Example:
        >>> gq.rotate(jnp.ones((8, 100)), "q4").shape
        (8, 128)
    """
    x = jnp.asarray(x)
    return _rotate(x, _rotate_op(format, float_type(x.dtype, "x"), implementation))


def int8_rows(
    x: ArrayLike, format: FormatLike | Quantized = "w4", implementation: Implementation = None
) -> tuple[Array, Array]:
    """`rotate`, and then round each row to INT8, as W4A8 takes its activations.

    Args:
        x: `[..., inputs]`.
        format: A format, or a weight in it.
        implementation: As for `rotate`.

    Returns:
        int8 codes `[..., columns]`, and float32 scales `[..., 1]`.

    Raises:
        GizquantError: If the implementation cannot run, or a gradient is taken through it.

    Example:
        >>> codes, scales = gq.int8_rows(jnp.ones((8, 256)))
        >>> int(codes.max()), scales.shape
        (127, (8, 1))
    """
    x = jnp.asarray(x)
    rounded = _rotate(lax.stop_gradient(x), _rotate_op(format, np.int8, implementation))
    return refuse_gradient("int8_rows", rounded, x)
