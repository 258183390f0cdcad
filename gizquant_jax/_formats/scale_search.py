"""Choosing the scale of a group of values: the searches that the encoders share.

Groups lie along the last axis. Each search tries a few starts, gives each the least-squares scale
for its nearest levels, and keeps the best. None squares a weight, which could overflow or vanish.
`shares`, where given, say how much each value's squared error counts, and average 1 in each group.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from gizquant_jax._core.packing import as_unsigned

Rounding = Callable[[Array], Array]


def divide(values: Array, divisor: Array) -> Array:
    """`values / divisor`, and zero where the divisor is zero."""
    return values * jnp.where(divisor == 0, 0, 1 / divisor)


def stored(values: Array, dtype: DTypeLike) -> Array:
    """A cast that is sure to happen: XLA may drop one that is followed by the cast back."""
    return lax.optimization_barrier(values.astype(dtype))


def round_within(values: Array, lowest: float, highest: float, cut: Array | None = None) -> Array:
    """Whole numbers in a range. `cut` is as in `Format.nearest`."""
    whole = jnp.round(values) if cut is None else jnp.ceil(values - cut)
    return jnp.clip(whole, lowest, highest)


def peak(groups: Array) -> Array:
    """The value of greatest magnitude in each group, with its sign."""
    low, high = groups.min(axis=-1, keepdims=True), groups.max(axis=-1, keepdims=True)
    return jnp.where(high > -low, high, low)


def starts(values: Sequence[float], groups: Array) -> np.ndarray:
    """Numbers to try, along a new first axis."""
    return np.array(values, np.float32).reshape(-1, *[1] * groups.ndim)


def shares_of(importance: Array | None, groups: Array) -> Array | None:
    """The importance of each column, as shares for the groups of all rows."""
    if importance is None:
        return None
    weights = importance.reshape(-1, groups.shape[-1])
    # The floor leaves an input that the sample never used some say, and an unused group a fit.
    weights = divide(weights, weights.mean(axis=-1, keepdims=True)) + 0.05
    return jnp.tile(
        weights / weights.mean(axis=-1, keepdims=True), (len(groups) // len(weights), 1)
    )


def _weighted(values: Array, shares: Array | None) -> Array:
    return values if shares is None else values * jnp.expand_dims(shares, range(values.ndim - 2))


def refit(
    groups: Array, scales: Array, rounding: Rounding, shares: Array | None
) -> tuple[Array, Array]:
    """The least-squares scale for the levels nearest at `scales`, and the norm that it explains."""
    groups = jnp.expand_dims(groups, range(scales.ndim - groups.ndim))
    levels = rounding(divide(groups, scales))
    overlap = _weighted(levels * groups, shares).sum(axis=-1, keepdims=True)
    energy = _weighted(levels * levels, shares).sum(axis=-1, keepdims=True)
    return divide(overlap, energy), jnp.abs(divide(overlap, jnp.sqrt(energy)))


def best(merit: Array, *options: Array) -> list[Array]:
    """Each option at the start of greatest merit. A NaN merit gives NaN."""
    top, chosen = merit[0], [option[0] for option in options]
    for start in range(1, len(merit)):
        chosen = [
            jnp.where(merit[start] > top, option[start], so_far)
            for option, so_far in zip(options, chosen, strict=True)
        ]
        top = jnp.maximum(top, merit[start])
    return [jnp.where(jnp.isnan(top), jnp.nan, option) for option in chosen]


def scale(groups: Array, trials: Array, rounding: Rounding, shares: Array | None) -> Array:
    """The best scale that one round reaches from any of the trial scales."""
    scales, explained = refit(groups, trials, rounding, shares)
    return best(explained, scales)[0]


def scale_and_offset(
    groups: Array, low: Array, top: int, shares: Array | None
) -> tuple[Array, Array]:
    """The two numbers of `scale * code + offset`, for codes to `top` and values from `low` up."""
    extent = groups.max(axis=-1, keepdims=True) - low
    unit = divide(groups - low, extent)[None]
    # How many steps the least and the greatest value lie beyond the first and the last code.
    below = starts([0.0, 0.3, -0.3, 0.3, -0.3, 0.6, 0.0], groups)
    above = starts([0.0, 0.3, -0.3, -0.3, 0.3, 0.0, 0.6], groups)
    codes = round_within(unit * (top + below + above) - below, 0, top)

    def mean(values: Array) -> Array:
        return _weighted(values, shares).mean(axis=-1, keepdims=True)

    centre = mean(codes)
    covariance = mean(codes * unit) - centre * mean(unit)
    variance = mean(codes * codes) - centre * centre
    slope = jnp.where(variance > 0, covariance / variance, 1 / top)
    slope, centre = best(slope * covariance, slope, centre)
    return slope * extent, low + (mean(unit)[0] - slope * centre) * extent


def centred_scale(groups: Array, half: int, shares: Array | None) -> Array:
    """The scale for whole levels from `-half` to `half - 1`. Its sign puts the peak at `-half`."""
    # Coarse levels gain by clipping the peak. Fine ones gain by trying many alignments.
    ends = [-0.4, 0.0, 0.3, 0.6, 1.0] if half <= 8 else [-2.1, -1.4, -0.7, 0.0, 0.5]
    trials = peak(groups)[None] / -(half + starts(ends, groups))
    return scale(groups, trials, lambda values: round_within(values, -half, half - 1), shares)


def as_codes(levels: Array, mask: int) -> Array:
    """Whole float levels as uint32 codes; negative ones in two's complement."""
    return as_unsigned(levels.astype(jnp.int32) & mask)
