"""Refusing a tensor with which a model could only give NaN."""

from typing import Any

import jax
import numpy as np
from jax import Array

from gizquant_jax import _trees
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax.errors import GizquantError


@jax.jit
def _is_finite(weight: Quantized) -> Array:
    return weight.scheme.is_finite(weight)


def check_finite(name: str, tensor: Any) -> None:
    """Refuse an array or a packed weight with a NaN or an infinity."""
    if not (_is_finite(tensor) if _trees.is_packed(tensor) else np.isfinite(tensor).all()):
        raise GizquantError(f"{name!r} has NaN or infinite values; mend the checkpoint")
