"""Encoding one matrix in plain XLA, a few rows at a time, with the nearest code for each weight."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._backends.xla import factors, rows_at_once, to_basis
from gizquant_jax._core import packing
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.base import Format


def by_rows(piece: Callable[[Array, int], Any], rows: int, count: int, size: int) -> Any:
    """Join the leaves `[values, count]` of `piece(start, count)` for `rows` rows, padded to `size`.

    The last piece overlaps the one before it, so that no operand needs a padded copy.
    """
    count = min(count, rows)
    part = jax.jit(lambda start: piece(start, count))
    outlines = jax.eval_shape(part, jnp.int32(0))

    # To update a narrow float, a CPU would convert the whole leaf there and back at every step.
    def write(whole: Array, leaf: Array, start: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, leaf.view(whole.dtype), start, 1)

    def place(whole: Any, start: Array) -> tuple[Any, None]:
        return jax.tree.map(functools.partial(write, start=start), whole, part(start)), None

    zeros = jax.tree.map(
        lambda leaf: jnp.zeros((len(leaf), size), f"u{leaf.dtype.itemsize}"), outlines
    )
    starts = jnp.minimum(jnp.arange(0, rows, count, dtype=jnp.int32), rows - count)
    return jax.tree.map(
        lambda whole, leaf: whole.view(leaf.dtype), lax.scan(place, zeros, starts)[0], outlines
    )


def _poisoned(sides: Mapping[str, Array], values: Array) -> dict[str, Array]:
    """NaN for the sides of rows that are not finite. A CPU's `max` alone may drop a NaN."""
    finite = jnp.isfinite(values.sum(axis=1))[None]
    floats = [name for name, side in sides.items() if jnp.issubdtype(side.dtype, jnp.floating)]
    return {**sides, **{name: jnp.where(finite, sides[name], jnp.nan) for name in floats}}


def encode(
    w: Array, book: Any, key: Any, importance: Array | None, scheme: Format, view: View, budget: int
) -> dict[str, Array]:
    """The leaves of one matrix, with outputs as the codes' last axis."""
    rows, columns = scheme.padded(view)
    held = {} if book is None else {"codebook": book}
    if importance is not None:
        importance = jnp.pad(importance, (0, columns - view.inputs))

    def piece(start: Array, count: int) -> dict[str, Array]:
        values = lax.dynamic_slice_in_dim(w, start, count, int(view.inputs_first))
        values = to_basis(values.T if view.inputs_first else values, scheme, columns)
        sides = {name: side.T for name, side in scheme.fit_scales(values, held, importance).items()}
        groups = values.reshape(count, -1, scheme.group_size)
        sides = _poisoned(sides, values)
        cut = (
            None
            if key is None
            else jax.random.uniform(jax.random.fold_in(key, start), groups.shape)
        )
        row_factors = [factor.T[..., None] for factor in factors(scheme, sides, columns)]
        codes = scheme.nearest_codes(groups, row_factors, book, cut).reshape(values.shape)
        # Fused with the write into the whole weight, packing would run on one core.
        return {"codes": lax.optimization_barrier(packing.pack(codes.T, scheme.bits)), **sides}

    count = rows_at_once(columns, budget, 8)
    return {**by_rows(piece, view.outputs, count, rows), **held}
