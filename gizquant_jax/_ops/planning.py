"""Telling a user which path a product takes."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from gizquant_jax._backends import dispatch
from gizquant_jax._backends.dispatch import Chip, Implementation, Plan
from gizquant_jax._formats.input_map import without_input_map
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._ops import auto_sharding, products, trials


def plan(
    q: Quantized,
    implementation: Implementation = None,
    *,
    activations: Literal["int8"] | None = None,
    precision: lax.PrecisionLike = None,
    device: jax.Device | None = None,
    x: Array | ShapeDtypeStruct | None = None,
) -> Plan:
    """Which path `linear` takes with these arguments, and why.

    On a GPU or TPU, this runs the kernel's trial if it has no verdict yet, as `linear` would.

    Args:
        q: A packed weight.
        implementation: As for `linear`.
        activations: As for `linear`.
        precision: As for `linear`.
        device: Where it would run. By default, the default device.
        x: As for `linear`, or just its shape and dtype, on which the kernel depends. By default,
            one token of the weight's dtype.

    Returns:
        The plan.

    Raises:
        GizquantError: If the implementation cannot run there.

    Example:
        >>> gq.plan(gq.encode(jnp.ones((16, 128))), "xla").reason
        'it was asked for'
    """
    chip = Chip.default() if device is None else Chip.of(device)
    operation = products.matmul_op(q, implementation, activations, precision)
    on_automatic_axes = auto_sharding.device_count([q.codes], without_mesh=1) > 1
    unsplittable = on_automatic_axes and not chip.supports_custom_partitioning
    backend = operation.backend(chip, dispatch.AUTOMATIC_AXES if unsplittable else None)
    operands = _kernel_activations(q, x), without_input_map(q), None
    return trials.proved(backend, operation, operands, warn=False)[1]


def _kernel_activations(q: Quantized, x: Array | ShapeDtypeStruct | None) -> ShapeDtypeStruct:
    """The activations as `products.padded_product` passes them on."""
    tokens = 1 if x is None else math.prod(x.shape[: -len(q.input_axes)])
    dtype = q.dtype if x is None else x.dtype
    stays_narrow = dtype in (jnp.bfloat16, jnp.float16) and "input_scales" not in q.leaves
    return ShapeDtypeStruct((tokens, q.padded[1]), dtype if stays_narrow else jnp.float32)
