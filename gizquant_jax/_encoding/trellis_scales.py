"""The scales along both axes that make a rotated matrix look like samples of one Gaussian."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax import rotation
from gizquant_jax._backends import xla
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.numbers import ceil_div
from gizquant_jax._encoding import trellis_signs
from gizquant_jax._formats.scale_search import divide
from gizquant_jax._formats.trellis import Trellis

_IMPORTANCE_POWER = -1 / 6
"""A scale follows this power of a hessian's diagonal. Without any feedback, -1/4 would be best."""
_OVERLOAD_POWER = 4
"""A block's error grows about as this power of its variance, once its scale is too small."""
_BALANCING_ROUNDS = 4
_COLUMN_RANGE = 8
"""A column so many times the median's size has as much energy as the 63 others in its block."""
_LARGEST_MAGNITUDE = 2.0**120
"""A row with a larger weight gets a NaN scale, since its scale's reciprocal could underflow."""


class Scales(NamedTuple):
    rows: Array
    """`[chunks, rows of a chunk]`."""
    columns: Array
    """`[columns]`."""


@dataclasses.dataclass(frozen=True)
class Chunks:
    """A matrix in either orientation, as equal chunks of whole blocks of rows, padded with 0."""

    w: Array
    scheme: Trellis
    view: View
    budget: int

    @property
    def shape(self) -> tuple[int, int]:
        """The number of chunks, and the rows of each."""
        (rows, columns), size = self.scheme.padded(self.view), self.scheme.rotation_size
        count = ceil_div(rows, xla.rows_in_chunk(columns, self.budget, size))
        return count, ceil_div(rows // size, count) * size

    def rows(self, chunk: Array) -> Array:
        """float32 `[rows, columns]`."""
        (_, height), (_, columns) = self.shape, self.scheme.padded(self.view)
        axis = 1 if self.view.inputs_first else 0
        rows = jnp.take(self.w, chunk * height + jnp.arange(height), axis, fill_value=0)
        rows = jnp.moveaxis(rows, axis, 0).astype(jnp.float32)
        return jnp.pad(rows, ((0, 0), (0, columns - self.view.inputs)))

    def map(self, function: Callable[..., Any], *for_each_chunk: Array) -> Any:
        """The stacked results of `function(rows, *values)`."""
        chunks = jnp.arange(self.shape[0]), *for_each_chunk
        return lax.map(lambda chunk: function(self.rows(chunk[0]), *chunk[1:]), chunks)


def rotated(rows: Array, row_scales: Array, column_scales: Array, scheme: Trellis) -> Array:
    """The targets for the levels, `[columns, rows]`: the rows, unscaled and rotated."""
    unscaled = _unscaled(rows, row_scales, column_scales)
    return rotation.transform(rotation.transform(unscaled, scheme.rotation).T, scheme.rotation)


def _unscaled(rows: Array, row_scales: Array, column_scales: Array) -> Array:
    rows = divide(rows, column_scales.astype(jnp.float32)[None])
    return divide(rows, row_scales.astype(jnp.float32)[:, None])


def _row_sizes(rows: Array) -> Array:
    """The root mean squares, without squaring a weight, which could overflow or vanish."""
    peaks = jnp.abs(rows).max(axis=1)
    sizes = peaks * jnp.sqrt(jnp.square(divide(rows, peaks[:, None])).mean(axis=1))
    return jnp.where((jnp.abs(rows) < _LARGEST_MAGNITUDE).all(axis=1), sizes, jnp.nan)


def _balanced(variances: Array) -> tuple[Array, Array]:
    """A factor for each row and each column of `variances`, whose products approximate them.

    A scale that is too small clips, which costs far more than a scale that is too large. So the
    fit takes a power mean, which favours the larger variances.
    """

    def fit(variances: Array, other: Array) -> Array:
        ratios = divide(variances, other[None])
        shares = divide(other, other.sum())[None]
        return (ratios**_OVERLOAD_POWER * shares).sum(axis=1) ** (1 / _OVERLOAD_POWER)

    def refit(_: Any, of_columns: Array) -> Array:
        return fit(variances.T, fit(variances, of_columns))

    of_columns = lax.fori_loop(0, _BALANCING_ROUNDS, refit, jnp.ones_like(variances[0]))
    return fit(variances, of_columns), of_columns


def _for_importance(diagonal: Array | None, size: int) -> Array:
    if diagonal is None:
        return jnp.ones(size, jnp.float32)
    factors = jnp.abs(diagonal) ** _IMPORTANCE_POWER
    return jnp.pad(factors, (0, size - len(factors)))


def _for_outlier_columns(chunks: Chunks) -> Array:
    """Factors that bring each column within `_COLUMN_RANGE` of the median column's size.

    The rotation spreads a column's error over its block, so one huge column would drown the others.
    Columns within the range get 1. Scaling those too would lower the squared error, but it moves
    error onto large weights, which tend to meet large activations: gpt2's KL rises by a sixth.
    """
    sizes = _row_sizes(chunks.map(lambda rows: _row_sizes(rows.T)).T)
    median = jnp.sort(sizes)[(len(sizes) + (sizes == 0).sum()) // 2]  # Of those that are not zero.
    within_range = sizes.clip(median / _COLUMN_RANGE, median * _COLUMN_RANGE)
    return jnp.where(sizes == 0, 0, sizes / within_range)


def _with_even_signs(chunks: Chunks, row_factors: Array, column_scales: Array) -> Scales:
    """Scales that give each row the size of its factor, with `trellis_signs` along both axes."""
    size, columns = chunks.scheme.rotation_size, len(column_scales)

    def add_chunk(column_grams: Array, chunk: tuple[Array, Array]) -> tuple[Array, Any]:
        index, factors = chunk
        rows = chunks.rows(index)
        row_scales = _row_sizes(divide(rows, column_scales[None])) * factors
        unscaled = _unscaled(rows, row_scales, column_scales)
        row_grams = trellis_signs.gram_blocks(unscaled, size)
        return column_grams + trellis_signs.gram_blocks(unscaled.T, size), (row_scales, row_grams)

    zeros = jnp.zeros_like(column_scales, shape=(columns // size, size, size))
    each_chunk = jnp.arange(chunks.shape[0]), row_factors.reshape(chunks.shape)
    column_grams, (row_scales, row_grams) = lax.scan(add_chunk, zeros, each_chunk)
    flips = trellis_signs.flips(jnp.concatenate([column_grams, lax.collapse(row_grams, 0, 2)]))
    column_flips, row_flips = flips[:columns], flips[columns:].reshape(chunks.shape)
    return Scales(row_scales * row_flips, column_scales * column_flips)


def fit(chunks: Chunks, importance: Array | None, output_importance: Array | None) -> Scales:
    """float32 scales for which the rotated matrix has a variance of 1. They carry the signs.

    An importance is the diagonal of a damped hessian.
    """
    scheme, (count, height) = chunks.scheme, chunks.shape
    size, (_, columns) = scheme.rotation_size, scheme.padded(chunks.view)
    column_signs = np.resize(rotation.signs(), columns)
    column_factors = _for_importance(importance, columns) * column_signs
    column_factors *= _for_outlier_columns(chunks)
    row_signs = np.resize(rotation.signs()[:size][::-1], count * height)
    row_factors = _for_importance(output_importance, count * height) * row_signs
    row_scales, column_scales = _with_even_signs(chunks, row_factors, column_factors)

    def block_variances(rows: Array, row_scales: Array) -> Array:
        values = rotated(rows, row_scales, column_scales, scheme)
        # The variance of a Gaussian with the same fourth moment, so that heavy tails get room.
        fourth_moments = (values**4).reshape(-1, size, height // size, size).mean(axis=(1, 3))
        return jnp.sqrt(fourth_moments.T / 3)

    variances = chunks.map(block_variances, row_scales)
    of_rows, of_columns = _balanced(variances.reshape(-1, columns // size))
    return Scales(
        row_scales * jnp.repeat(jnp.sqrt(of_rows), size).reshape(chunks.shape),
        column_scales * jnp.repeat(jnp.sqrt(of_columns), size),
    )
