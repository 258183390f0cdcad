"""Merging adapters into their weights, in a format that is fine enough to hold the change."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax import _trees
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.registry import FormatLike
from gizquant_jax._ops import api as ops
from gizquant_jax._tracing.lazy_weight import Adapter, LazyWeight
from gizquant_jax._transforms.find_linears import Linear
from gizquant_jax.errors import error_context
from gizquant_jax.training._adapters import by_weight

_MOST_ERROR = 0.03
"""Of the change, in squared norm. A quadratic loss then keeps 97% of what the change gained."""
_MOST_LOST = 0.02
"""Of the change itself, which rounding undoes where it falls back onto the old codes."""
_LOST_WORTH_A_WARNING = 0.05
_ERROR_OF_8_BITS = 1e-4
_ERROR_OF_16_BITS = 1e-7
"""Upper bounds, relative to the weight and in squared norm."""


class _Rounding(NamedTuple):
    """What rounding did to a merged weight. All are relative to that weight's squared norm."""

    change: float
    """The squared norm of the adapter's change."""
    error: float
    """The squared norm of the rounding error."""
    lost: float
    """Minus the inner product of the two: the part of `change` that the error undoes."""

    @property
    def holds_the_change(self) -> bool:
        is_small = self.error <= max(_MOST_ERROR * self.change, _ERROR_OF_16_BITS)
        return is_small and abs(self.lost) <= _MOST_LOST * self.change


def merge_adapters(
    params: Any,
    adapters: Mapping[str, Array],
    format: FormatLike | None = None,
    linears: Mapping[str, Linear] | None = None,
) -> Any:
    """Add each adapter to its weight, and pack that again. One weight at a time is dense.

    A fine-tune mostly moves a weight by far less than the step between two codes, so rounding to
    the old format would erase it. By default, each weight gets the narrowest format whose error is
    small beside its change: its own, 8 bits, "f16", or at last a float32 array.

    Args:
        params: The packed tree that the adapters were trained on.
        adapters: As `init_adapters` gives them.
        format: One for all merged weights, or "dense" to leave them as arrays. If it loses much of
            the change, a warning says how much. Under `jit` nothing can be measured, so there is
            no warning, and the default is float32 arrays.
        linears: From `calibrate`, for error feedback.

    Returns:
        The same tree, which needs no adapters.

    Raises:
        GizquantError: If an adapter fits no packed weight, or `format` has no encoder.

    Example:
        >>> packed = {"w": gq.encode(jnp.ones((16, 128)))}
        >>> adapters = gq.training.init_adapters(packed, jax.random.key(0))
        >>> adapters["w.up"] += 0.01
        >>> gq.training.merge_adapters(packed, adapters)["w"].format
        'f16'
    """
    leaves, structure = _trees.flatten(params)
    roundings = []
    for name, adapter in by_weight(params, adapters).items():
        q = leaves[name]
        linear = (linears or {}).get(name) or Linear(q.input_axes, len(q.stack))
        base, merged = _base_and_merged(q, adapter)
        is_traced = isinstance(merged, jax.core.Tracer)
        with error_context(repr(name)):
            if format is None:
                leaves[name] = (
                    merged if is_traced else _in_narrowest_format(q, base, merged, linear)
                )
                continue
            leaves[name] = _in_format(q, merged, format, linear)
        if not is_traced:
            roundings.append(_measured(base, merged, leaves[name]))
    if roundings:
        _warn_of_loss(_Rounding(*np.mean(roundings, axis=0)), format)
    return structure.unflatten(leaves.values())


@jax.jit
def _base_and_merged(q: Quantized, adapter: Adapter) -> tuple[Array, Array]:
    weight = LazyWeight.of("", q.replace(dtype=jnp.dtype(jnp.float32)))
    return weight.dense(), weight.replace(adapter=adapter).dense()


def _in_format(q: Quantized, merged: Array, format: FormatLike, linear: Linear) -> Any:
    if format == "dense":
        return merged.astype(q.dtype)
    return ops.relayout(linear.encode(merged, format), q.layout).replace(dtype=q.dtype)


def _in_narrowest_format(q: Quantized, base: Array, merged: Array, linear: Linear) -> Any:
    change = _measured(base, merged, merged).change
    if change == 0:
        return q
    for format in _formats_to_try(q, change):
        packed = _in_format(q, merged, format, linear)
        if _measured(base, merged, packed).holds_the_change:
            return packed
    return merged


def _formats_to_try(q: Quantized, change: float) -> Iterator[FormatLike]:
    def might_hold(bits: int) -> bool:
        """Each bit quarters the error. This spares encodings that have no chance."""
        return 4.0**-bits <= _MOST_ERROR * change

    if q.scheme.encodes and might_hold(q.scheme.bits):
        yield q.scheme
    if might_hold(8):
        # Both run in our kernels. Only the first can go into a GGUF, but it has no rotation.
        yield from ("q8_0", "q8") if q.view.inputs % 32 == 0 else ("q8",)
    yield "f16"


@jax.jit
def _sums(base: Array, merged: Array, rounded: Array | Quantized) -> Array:
    if isinstance(rounded, Quantized):
        rounded = ops.decode(rounded, jnp.float32)
    unit = jnp.maximum(jnp.abs(merged).max(initial=0), 1e-30)  # So that no square overflows.
    change, error = (merged - base) / unit, (rounded.astype(jnp.float32) - merged) / unit
    energy = jnp.maximum(jnp.square(merged / unit).sum(), 1)
    sums = [(change * change).sum(), (error * error).sum(), -(error * change).sum()]
    return jnp.stack(sums) / energy


def _measured(base: Array, merged: Array, rounded: Array | Quantized) -> _Rounding:
    return _Rounding(*_sums(base, merged, rounded).tolist())


def _warn_of_loss(mean: _Rounding, format: FormatLike | None) -> None:
    is_noisy = mean.error > max(_LOST_WORTH_A_WARNING * mean.change, _ERROR_OF_8_BITS)
    if mean.change and (is_noisy or mean.lost > _LOST_WORTH_A_WARNING * mean.change):
        warnings.warn(
            f"merging into {getattr(format, 'name', format)} keeps "
            f"{np.clip(1 - mean.lost / mean.change, 0, 1):.0%} of the adapters' change, and its "
            f"rounding error is {np.sqrt(mean.error / mean.change):.2g} times as large as that "
            "change; leave `format` out to keep the fine-tune",
            stacklevel=3,
        )
