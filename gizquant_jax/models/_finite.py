"""Refusing a tensor with which a model could only give NaN."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax import _trees
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax.errors import GizquantError


@jax.jit
def _is_finite(weight: Quantized) -> Array:
    return weight.scheme.is_finite(weight)


def _is_finite_array(array: np.ndarray) -> bool:
    if array.dtype not in (jnp.bfloat16, jnp.float16):
        return bool(np.isfinite(array).all())
    # NumPy has no quick test for these. Read as integers, NaN and infinity are the largest of
    # either sign.
    infinity = int(np.array(np.inf, array.dtype).view(np.uint16))
    largest, most_negative = (array.view(bits).max(initial=0) for bits in (np.int16, np.uint16))
    return bool(largest < infinity and most_negative < 0x8000 + infinity)


def check_finite(name: str, tensor: Any) -> None:
    """Refuse an array or a packed weight with a NaN or an infinity."""
    if not (_is_finite(tensor) if _trees.is_packed(tensor) else _is_finite_array(tensor)):
        raise GizquantError(f"{name!r} has NaN or infinite values; mend the checkpoint")
