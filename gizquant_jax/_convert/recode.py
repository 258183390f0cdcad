"""Turning one tensor into what was planned for it, and measuring the loss."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax import _trees
from gizquant_jax._convert import finite
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.unpacked import take_rows
from gizquant_jax._io.checkpoint import Entry, Spec
from gizquant_jax._io.placement import placed
from gizquant_jax._ops import api as ops
from gizquant_jax.errors import GizquantError, error_context

_WEIGHTS_AT_ONCE = 1 << 25


class Result(NamedTuple):
    value: Any
    """A NumPy array, or a packed weight with those for leaves."""
    error: float
    """The sum of squared differences from the source."""
    energy: float
    """The source's sum of squares."""


def to_float32(tensor: Array | np.ndarray | Quantized) -> Array:
    if isinstance(tensor, Quantized):
        return ops.decode(placed(tensor), jnp.float32)
    return jnp.asarray(tensor, jnp.float32)


@jax.jit
def _scaled_sums(source: Array, recoded: Array | Quantized) -> tuple[Array, Array, Array]:
    """The error and the energy in units of the largest weight, so that no square overflows."""
    unit = jnp.maximum(jnp.abs(source).max(initial=0), 1e-30)
    if isinstance(recoded, Quantized):
        recoded = ops.decode(recoded, jnp.float32)
    difference = source - recoded.astype(jnp.float32)
    return jnp.square(difference / unit).sum(), jnp.square(source / unit).sum(), unit


@jax.jit(static_argnums=3)
def _scaled_sums_of_rows(
    source: Array, q: Quantized, first: int, count: int
) -> tuple[Array, Array, Array]:
    taken = take_rows(q, first + jnp.arange(count), View((count, q.shape[1]), (1,)))
    return _scaled_sums(lax.dynamic_slice_in_dim(source, first, count), taken)


def _sums_of_parts(source: Array, recoded: Array | Quantized) -> Iterator[tuple[Array, ...]]:
    """A large table goes a few rows at a time, since the sums take twice its memory in float32."""
    is_table = (
        isinstance(recoded, Quantized)
        and (recoded.ndim, recoded.input_axes) == (2, (1,))
        and not recoded.scheme.decoding.two_sided
    )
    if not is_table or source.size <= _WEIGHTS_AT_ONCE:
        yield _scaled_sums(source, recoded)
        return
    rows = max(_WEIGHTS_AT_ONCE // source.shape[1], 1)
    for first in range(0, len(source), rows):
        yield _scaled_sums_of_rows(source, recoded, first, min(rows, len(source) - first))


def measure(source: Array, recoded: Array | Quantized) -> Result:
    error = energy = 0.0
    for sums in _sums_of_parts(source, recoded):
        scaled_error, scaled_energy, unit = map(float, sums)
        error += scaled_error * unit**2
        energy += scaled_energy * unit**2
    return Result(jax.device_get(recoded), error, energy)


def pack(name: str, weight: Array, spec: Quantized, **statistics: Any) -> Quantized:
    """Encode as planned. `statistics` is the `hessian` or the `importance` for `encode`."""
    with error_context(repr(name)):
        packed = ops.encode(
            weight, spec.scheme, spec.input_axes, stack_dims=len(spec.stack), **statistics
        )
    return packed.replace(dtype=spec.dtype)


def _cast(name: str, source: Array, dtype: np.dtype) -> Result:
    if finite.is_mask(name, np.asarray(source)):
        # A mask's lowest values may become -inf, which means the same. They are no weights.
        return Result(np.asarray(source.astype(dtype)), 0.0, 0.0)
    result = measure(source, source.astype(dtype))
    if not np.isfinite(result.error):
        raise GizquantError(f"{name!r} has NaN, or values that {dtype} cannot hold; keep it")
    return result


def recode(name: str, entry: Entry, spec: Spec, **statistics: Any) -> Result:
    tensor = entry.read()
    with error_context(repr(name)):
        source = to_float32(tensor)
    del tensor
    if not _trees.is_packed(spec):
        return _cast(name, source, spec.dtype)
    packed = pack(name, source, spec, **statistics)
    with error_context(repr(name)):
        return measure(source, packed)
