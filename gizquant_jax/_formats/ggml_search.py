"""A wider search for the scales of GGUF's coarsest types, where the choice matters most.

A weight is `scale * level + offset`. Each group first gets its best scale and offset in float32.
Where those have to be small multiples of a block's units, the multiples around them are compared
by the error that they really give.

Groups lie along the first axis here, `[group size, rows, blocks, groups]`, so that sums vectorize.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax._formats import scale_search
from gizquant_jax._formats.ggml_types import SubScales
from gizquant_jax._formats.scale_search import divide, round_within

_LEAST_ERROR_WEIGHT = 0.002
"""The floor on an input's importance, relative to its group's mean. Unused inputs still count."""
_OVERSHOOTS = (-0.5, -0.15, 0.15, 0.5, 0.9)
"""How many steps the least or the greatest value may lie beyond the outermost level."""
_PEAK_OVERSHOOTS = (-1.4, -1.0, -0.7, -0.45, -0.2, 0.0, 0.2, 0.45, 0.7, 1.0, 1.5)
"""Likewise for the peak, where levels are centred."""

_Trial = tuple[Array, Array, Array]
"""Each group's error, and the two numbers that give it."""


def _best(
    attempt: Callable[[Array], _Trial], settings: Sequence[Sequence[float]], like: Array
) -> _Trial:
    """For each group, the attempt of least error. The first wins a tie."""

    def keep_better(best: _Trial, setting: Array) -> tuple[_Trial, None]:
        error, first, second = attempt(setting)
        better = error < best[0]
        return (
            jnp.where(better, error, best[0]),
            jnp.where(better, first, best[1]),
            jnp.where(better, second, best[2]),
        ), None

    zeros = jnp.zeros_like(like)
    best, _ = lax.scan(keep_better, (zeros + jnp.inf, zeros, zeros), jnp.float32(settings))
    return best


class Groups(NamedTuple):
    values: Array
    """In units of `peak`, so that no square overflows."""
    peak: Array
    """The largest magnitude of each block."""
    error_weights: Array
    """They sum to 1 in each group."""
    limits: tuple[int, int]
    """The least and the greatest level."""

    @classmethod
    def of(cls, values: Array, importance: Array | None, limits: tuple[int, int]) -> "Groups":
        """From `[rows, blocks, groups, group size]`, and the importance of each column."""
        peak = jnp.abs(values).max(axis=(2, 3))[..., None]
        weights = jnp.ones((1, *values.shape[1:]), jnp.float32)
        if importance is not None:
            weights = importance.reshape(weights.shape)
            weights = divide(weights, weights.mean(axis=-1, keepdims=True)) + _LEAST_ERROR_WEIGHT
        weights /= weights.sum(axis=-1, keepdims=True)
        values = divide(values, peak[..., None])
        return cls(jnp.moveaxis(values, -1, 0), peak, jnp.moveaxis(weights, -1, 0), limits)

    def _mean(self, terms: Array) -> Array:
        # Unlike a reduction, a chain of additions fuses with what computes its terms.
        return functools.reduce(jnp.add, list(terms * self.error_weights))

    def _levels(self, scale: Array, offset: Array) -> Array:
        return round_within(divide(self.values - offset[None], scale[None]), *self.limits)

    def _error(self, scale: Array, offset: Array) -> Array:
        rounded = self._levels(scale, offset) * scale[None] + offset[None]
        return self._mean(jnp.square(rounded - self.values))

    def centred_fit(self) -> tuple[Array, Array]:
        """The scale of each group, and an offset of zero. The peak may take either end."""
        peak = scale_search.peak(jnp.moveaxis(self.values, 0, -1))[..., 0]
        zero = jnp.zeros_like(peak)

        def attempt(setting: Array) -> _Trial:
            levels = self._levels(peak / setting[0], zero)
            inner_product = self._mean(levels * self.values)
            scale = divide(inner_product, self._mean(levels * levels))
            return -scale * inner_product, scale, zero  # The error, less a constant.

        peak_levels = [
            [end + np.sign(end) * overshoot]
            for end in self.limits
            for overshoot in _PEAK_OVERSHOOTS
        ]
        return _best(attempt, peak_levels, like=peak)[1:]

    def offset_fit(self, positive_offsets: bool) -> tuple[Array, Array]:
        """The scale and the offset of each group, for levels from 0 up."""
        low, high = self.values.min(axis=0), self.values.max(axis=0)
        if not positive_offsets:
            low = jnp.minimum(low, 0)
        mean_value = self._mean(self.values)

        def attempt(setting: Array) -> _Trial:
            step = (high - low) / (self.limits[1] + setting[0] + setting[1])
            levels = self._levels(step, low + setting[0] * step)
            # A linear regression of the values on their levels.
            mean_level, mean_square = self._mean(levels), self._mean(levels * levels)
            inner_product = self._mean(levels * self.values)
            variance = mean_square - mean_level * mean_level
            covariance = inner_product - mean_level * mean_value
            scale = jnp.where(variance > 1e-4, covariance / variance, step)
            offset = mean_value - scale * mean_level
            if not positive_offsets:
                scale = jnp.where(offset > 0, divide(inner_product, mean_square), scale)
                offset = jnp.minimum(offset, 0)
            return self._error(scale, offset), scale, offset

        return _best(attempt, list(itertools.product(_OVERSHOOTS, repeat=2)), like=low)[1:]

    def as_multiples(
        self, scale: Array, offset: Array, sub_scales: SubScales
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Each block's float16 units and each group's multiples of them. Mins are subtracted."""
        lowest, highest = sub_scales.limits

        def unit_for(needed: Array) -> tuple[Array, Array]:
            # Signed sub-scales reach furthest on their negative side.
            unit = scale_search.peak(needed) / (lowest or highest) * self.peak
            stored = scale_search.stored_as(unit, jnp.float16)
            return stored, divide(stored.astype(jnp.float32), self.peak)

        (stored_scales, scale_unit), (stored_mins, min_unit) = unit_for(scale), unit_for(-offset)

        def attempt(moves: Array) -> _Trial:
            scales = round_within(divide(scale, scale_unit) + moves[0], lowest, highest)
            mins = round_within(divide(-offset, min_unit) + moves[1], lowest, highest)
            return self._error(scales * scale_unit, -mins * min_unit), scales, mins

        min_moves = (0, -1, 1) if sub_scales.mins else (0,)
        _, scales, mins = _best(attempt, list(itertools.product((0, -1, 1), min_moves)), like=scale)
        if not sub_scales.mins:
            return {"scales": stored_scales}, {"scales": scales}
        return {"scales": stored_scales, "mins": stored_mins}, {"scales": scales, "mins": mins}
