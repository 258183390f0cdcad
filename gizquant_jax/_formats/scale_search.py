"""Choosing the scale of a group of values: the searches that the encoders share.

Groups lie along the last axis. Each search runs a few trials along a new first axis. It gives each
the least-squares scale for its nearest levels, and keeps the best. None squares a weight, which
could overflow or vanish. `error_weights`, where given, say how much each value's squared error
counts, and average 1 in each group.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gizquant_jax._core.narrow_floats import round_to_grid
from gizquant_jax._core.packing import as_unsigned

Rounding = Callable[[Array], Array]
"""From unscaled values to their nearest levels."""

_LEAST_ERROR_WEIGHT = 0.05
"""The floor on an input's error weight, so that inputs which calibration never saw are fitted."""


def divide(values: Array, divisor: Array) -> Array:
    """`values / divisor`, and zero where the divisor is zero."""
    return values * jnp.where(divisor == 0, 0, 1 / divisor)


def stored_as(values: Array, dtype: DTypeLike) -> Array:
    """A cast that is sure to happen: XLA may drop one that is followed by the cast back."""
    return lax.optimization_barrier(values.astype(dtype))


def round_within(
    values: Array, lowest: float, highest: float, threshold: Array | None = None
) -> Array:
    """Whole numbers in a range. `threshold` is as in `ScalarFormat.nearest_codes`."""
    rounded = jnp.round(values) if threshold is None else jnp.ceil(values - threshold)
    return jnp.clip(rounded, lowest, highest)


def as_codes(levels: Array, bits: int) -> Array:
    """Whole float levels as uint32 codes; negative ones in two's complement."""
    return as_unsigned(levels.astype(jnp.int32) & ((1 << bits) - 1))


def peak(groups: Array) -> Array:
    """The value of greatest magnitude in each group, with its sign."""
    low, high = groups.min(axis=-1, keepdims=True), groups.max(axis=-1, keepdims=True)
    return jnp.where(high > -low, high, low)


def trials(values: Sequence[float], groups: Array) -> np.ndarray:
    """Numbers to try, along a new first axis."""
    return np.array(values, np.float32).reshape(-1, *[1] * groups.ndim)


def error_weights_for(importance: Array | None, groups: Array) -> Array | None:
    """The importance of each column, as error weights for the groups of all rows."""
    if importance is None:
        return None
    weights = importance.reshape(-1, groups.shape[-1])
    weights = divide(weights, weights.mean(axis=-1, keepdims=True)) + _LEAST_ERROR_WEIGHT
    weights = weights / weights.mean(axis=-1, keepdims=True)
    rows = len(groups) // len(weights)
    return jnp.tile(weights, (rows, 1))


def _weighted(values: Array, error_weights: Array | None) -> Array:
    if error_weights is None:
        return values
    return values * jnp.expand_dims(error_weights, range(values.ndim - 2))


def refit(
    groups: Array, scales: Array, rounding: Rounding, error_weights: Array | None
) -> tuple[Array, Array]:
    """The least-squares scale for the levels nearest at `scales`, and the norm that it explains."""
    groups = jnp.expand_dims(groups, range(scales.ndim - groups.ndim))
    levels = rounding(divide(groups, scales))
    inner_product = _weighted(levels * groups, error_weights).sum(axis=-1, keepdims=True)
    squared_norm = _weighted(levels * levels, error_weights).sum(axis=-1, keepdims=True)
    scales = divide(inner_product, squared_norm)
    return scales, jnp.abs(divide(inner_product, jnp.sqrt(squared_norm)))


def best_trial(merit: Array, *results: Array) -> list[Array]:
    """Each result at the trial of greatest merit. A NaN merit gives NaN."""
    best_merit, chosen = merit[0], [result[0] for result in results]
    for trial in range(1, len(merit)):
        chosen = [
            jnp.where(merit[trial] > best_merit, result[trial], so_far)
            for result, so_far in zip(results, chosen, strict=True)
        ]
        best_merit = jnp.maximum(best_merit, merit[trial])
    return [jnp.where(jnp.isnan(best_merit), jnp.nan, result) for result in chosen]


def best_scale(
    groups: Array, trial_scales: Array, rounding: Rounding, error_weights: Array | None
) -> Array:
    """The best scale that one round reaches from any of the trial scales."""
    scales, explained_norm = refit(groups, trial_scales, rounding, error_weights)
    return best_trial(explained_norm, scales)[0]


def least_error_scale(
    groups: Array, trial_scales: Array, rounding: Rounding, error_weights: Array | None
) -> Array:
    """The best of the trial scales as they stand, for a type that holds none between them."""
    misses = groups[None] - trial_scales * rounding(divide(groups[None], trial_scales))
    misses = divide(misses, jnp.abs(groups).max(axis=-1, keepdims=True)[None])
    errors = _weighted(misses * misses, error_weights).sum(axis=-1, keepdims=True)
    return best_trial(-errors, trial_scales)[0]


def scale_and_offset(
    groups: Array, low: Array, highest_code: int, error_weights: Array | None
) -> tuple[Array, Array]:
    """The two numbers of `scale * code + offset`, for values from `low` up."""
    extent = groups.max(axis=-1, keepdims=True) - low
    normalized = divide(groups - low, extent)[None]
    # How many steps the least and the greatest value lie beyond the first and the last code.
    below = trials([0.0, 0.3, -0.3, 0.3, -0.3, 0.6, 0.0], groups)
    above = trials([0.0, 0.3, -0.3, -0.3, 0.3, 0.0, 0.6], groups)
    codes = round_within(normalized * (highest_code + below + above) - below, 0, highest_code)

    def mean(values: Array) -> Array:
        return _weighted(values, error_weights).mean(axis=-1, keepdims=True)

    # A linear regression of the values on their codes.
    mean_code = mean(codes)
    covariance = mean(codes * normalized) - mean_code * mean(normalized)
    variance = mean(codes * codes) - mean_code * mean_code
    slope = jnp.where(variance > 0, covariance / variance, 1 / highest_code)
    slope, mean_code = best_trial(slope * covariance, slope, mean_code)
    intercept = mean(normalized)[0] - slope * mean_code
    return slope * extent, low + intercept * extent


def centred_scale(groups: Array, bits: int, error_weights: Array | None) -> Array:
    """The scale for two's complement levels. Its sign puts the peak at the lowest of them."""
    half = 1 << (bits - 1)
    # With few bits, clipping the peak lowers the error. With many, trying more alignments does.
    overshoots = [-0.4, 0.0, 0.3, 0.6, 1.0] if bits <= 4 else [-2.1, -1.4, -0.7, 0.0, 0.5]
    trial_scales = peak(groups)[None] / -(half + trials(overshoots, groups))
    return best_scale(
        groups, trial_scales, lambda values: round_within(values, -half, half - 1), error_weights
    )


def rounded_up(values: Array, dtype: DTypeLike) -> Array:
    """The least numbers of a float type that are no less than the values."""
    if jnp.dtype(dtype) == jnp.float32:
        return values
    return stored_as(round_to_grid(values, dtype, threshold=0.0), dtype)


def covering_scale(groups: Array, lowest: ArrayLike, highest: ArrayLike) -> Array:
    """The least positive scale at which levels from `lowest` to `highest` reach every value.

    Levels that all have one sign cannot reach values of the other.
    """
    upwards = divide(groups.max(axis=-1, keepdims=True), jnp.maximum(highest, 0.0))
    downwards = divide(groups.min(axis=-1, keepdims=True), jnp.minimum(lowest, 0.0))
    return jnp.maximum(jnp.maximum(upwards, downwards), 0)
