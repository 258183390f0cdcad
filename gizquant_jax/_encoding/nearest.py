"""Encoding one matrix in plain XLA, a chunk of rows at a time, with no error feedback."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._backends import xla
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.base import TENSOR_SCALE, Format

Leaves = dict[str, Array]
"""A weight's leaves by name. Outputs are the last axis of each, except of a codebook."""

ROW_MULTIPLE = 8
"""A chunk has a multiple of this many rows, so that they fill a CPU's SIMD vectors."""


def join_row_chunks(
    encode_rows: Callable[[Array, int], Leaves], rows: int, rows_in_chunk: int, padded_rows: int
) -> Leaves:
    """The leaves of all rows, from `encode_rows(start, count)` for each chunk.

    The last chunk overlaps the one before it, so that no operand needs a padded copy.
    """
    count = min(rows_in_chunk, rows)
    encode_chunk = jax.jit(lambda start: encode_rows(start, count))
    specs = jax.eval_shape(encode_chunk, jnp.int32(0))

    # The loop carries bits: to update a narrow float, a CPU would convert the whole leaf there and
    # back at every step.
    def write(bits: Leaves, start: Array) -> tuple[Leaves, None]:
        updated = {
            name: lax.dynamic_update_slice_in_dim(bits[name], leaf.view(bits[name].dtype), start, 1)
            for name, leaf in encode_chunk(start).items()
        }
        return updated, None

    zeros = {
        name: jnp.zeros((len(spec), padded_rows), f"u{spec.dtype.itemsize}")
        for name, spec in specs.items()
    }
    starts = jnp.minimum(jnp.arange(0, rows, count, dtype=jnp.int32), rows - count)
    bits, _ = lax.scan(write, zeros, starts)
    return {name: bits[name].view(spec.dtype) for name, spec in specs.items()}


def rows_in_basis(w: Array, start: Array, count: int, scheme: Format, view: View) -> Array:
    """Some rows of a matrix in either orientation, as `[count, columns]` in the format's basis."""
    if view.inputs_first:
        rows = lax.dynamic_slice_in_dim(w, start, count, axis=1).T
    else:
        rows = lax.dynamic_slice_in_dim(w, start, count, axis=0)
    return xla.to_basis(rows, scheme, scheme.padded(view)[1])


def _keep_nans_visible(scale_arrays: Mapping[str, Array], values: Array) -> Leaves:
    """NaN for the scales of rows that are not finite. A CPU's `max` alone may drop a NaN."""
    finite = jnp.isfinite(values.sum(axis=1))[None]
    marked = dict(scale_arrays)
    for name, array in scale_arrays.items():
        if jnp.issubdtype(array.dtype, jnp.floating):
            marked[name] = jnp.where(finite, array, jnp.nan)
    return marked


def encode(
    w: Array,
    codebook: Array | None,
    key: Array | None,
    importance: Array | None,
    scheme: Format,
    view: View,
    budget: int,
    tensor_scale: Array | None = None,
) -> Leaves:
    """Each weight takes its nearest code or, with a `key`, one of its two neighbours at random.

    `tensor_scale` is that of the whole matrix, of which `w` may be only a shard.
    """
    rows, columns = scheme.padded(view)
    fixed_leaves = {} if codebook is None else {"codebook": codebook}
    if importance is not None:
        importance = jnp.pad(importance, (0, columns - view.inputs))

    def encode_rows(start: Array, count: int) -> Leaves:
        values = rows_in_basis(w, start, count, scheme, view)
        groups = values.reshape(count, -1, scheme.group_size)
        unscaled = values if tensor_scale is None else values / tensor_scale
        if key is None:
            fitted, threshold = scheme.fit_scales(unscaled, fixed_leaves, importance), None
        else:
            fitted = scheme.covering_scales(unscaled, codebook)
            threshold = jax.random.uniform(jax.random.fold_in(key, start), groups.shape)
        if tensor_scale is not None:
            fitted[TENSOR_SCALE] = jnp.full((count, 1), tensor_scale)
        scale_arrays = _keep_nans_visible({name: fitted[name].T for name in fitted}, values)
        factors = [factor.T[..., None] for factor in xla.factors(scheme, scale_arrays, columns)]
        codes, _ = scheme.quantize_block(groups, factors, codebook, threshold)
        words = scheme.pack(codes.reshape(values.shape).T)
        # Fused with the write into the whole weight, packing would run on one core.
        return {"codes": lax.optimization_barrier(words), **scale_arrays}

    rows_in_chunk = xla.rows_in_chunk(columns, budget, ROW_MULTIPLE)
    return join_row_chunks(encode_rows, view.outputs, rows_in_chunk, rows) | fixed_leaves
