"""Checking and shaping the arguments that the public operations share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from gizquant_jax._formats.quantized import Quantized
from gizquant_jax.errors import GizquantError


def checked_weight(q: object) -> Quantized:
    if not isinstance(q, Quantized):
        raise GizquantError(f"expected a packed weight, not {type(q).__name__}; `encode` makes one")
    q.check()
    return q


def float_type(dtype: DTypeLike, what: str) -> np.dtype:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise GizquantError(f"{what} must be floating-point, not {jnp.dtype(dtype)}")
    return jax.dtypes.canonicalize_dtype(dtype)


def product_type(x: Array, q: Quantized, dtype: DTypeLike | None = None) -> np.dtype:
    """The type of a product's result: the one asked for, or else that of a dense product."""
    if jnp.iscomplexobj(x):
        raise GizquantError("a packed weight takes no complex `x`; multiply each part by itself")
    try:
        return float_type(jnp.result_type(x, q.dtype) if dtype is None else dtype, "the product")
    except jax.dtypes.TypePromotionError:
        weight_type = jnp.dtype(q.dtype).name
        raise GizquantError(
            f"x is {x.dtype}, which JAX does not promote with this weight's {weight_type}; "
            f"cast it first, as in `x.astype(jnp.{weight_type})`"
        ) from None


def pad_last_axis(x: Array, size: int) -> Array:
    missing = size - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x


def over_stack(function: Callable[[Array], Array], stack_dims: int) -> Callable[[Array], Array]:
    for _ in range(stack_dims):
        function = jax.vmap(function)
    return function
