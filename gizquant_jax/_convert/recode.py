"""Turning one tensor into what was planned for it, and measuring the loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax import _trees
from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.save_load import placed
from gizquant_jax._ops import api as ops
from gizquant_jax.errors import GizquantError, error_context


class Result(NamedTuple):
    value: Any
    error: float
    """The sum of squared differences from the source."""
    energy: float
    """The source's sum of squares."""


def to_float32(value: Any) -> Array:
    """An array or a packed weight in float32."""
    return (
        ops.decode(placed(value), jnp.float32)
        if _trees.is_packed(value)
        else jnp.asarray(value, jnp.float32)
    )


@jax.jit
def _sums(w: Array, new: Any) -> tuple[Array, Array, Array]:
    unit = jnp.maximum(jnp.abs(w).max(initial=0), 1e-30)  # Keeps the squares in range.
    new = ops.decode(new, jnp.float32) if _trees.is_packed(new) else new.astype(jnp.float32)
    return jnp.square((w - new) / unit).sum(), jnp.square(w / unit).sum(), unit


def measure(w: Array, new: Any) -> Result:
    error, energy, unit = map(float, _sums(w, new))
    return Result(jax.device_get(new), error * unit**2, energy * unit**2)


def pack(name: str, w: Array, spec: Any, **statistics: Any) -> Any:
    with error_context(repr(name)):
        q = ops.encode(w, spec.scheme, spec.input_axes, stack_dims=len(spec.stack), **statistics)
    return q.replace(dtype=spec.dtype)


def recode(name: str, entry: Entry, spec: Any, **statistics: Any) -> Result:
    w = to_float32(entry.read())
    if _trees.is_packed(spec):
        return measure(w, pack(name, w, spec, **statistics))
    result = measure(w, w.astype(spec.dtype))
    if not np.isfinite(result.error):
        raise GizquantError(f"{name!r} has NaN, or values that {spec.dtype} cannot hold; keep it")
    return result
