"""Weights to and from plain arrays of one code for each element, as other programs see them."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax import tiles
from gizquant_jax._core import packing
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.base import STORED, Format, Quantized


def _padded(array: Array, rows: int, columns: int) -> Array:
    """`[..., rows, values]` filled up with zeros, then transposed. It moves bits, so NaNs stay."""
    raw = lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}")
    missing = [(0, rows - array.shape[-2]), (0, columns - array.shape[-1])]
    return lax.bitcast_convert_type(
        jnp.pad(raw, [(0, 0)] * (raw.ndim - 2) + missing).mT, array.dtype
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def from_rows(
    scheme: Format,
    view: View,
    dtype: np.dtype,
    codes: Any,
    sides: Mapping[str, Any],
    book: Any = None,
) -> Quantized:
    """The weight of unsigned codes `[..., outputs, inputs]` and sides `[..., outputs, values]`."""
    rows, columns = scheme.padded(view)
    shapes = scheme.leaves(rows, columns)
    pack = jnp.vectorize(lambda codes: packing.pack(codes, scheme.bits), signature="(i,o)->(w,o)")
    leaves = {name: _padded(side, rows, shapes[name].shape[0]) for name, side in sides.items()}
    leaves["codes"] = pack(_padded(codes, rows, columns))
    return scheme.weight(
        leaves if book is None else {**leaves, "codebook": book}, view, dtype, "cpu"
    )


@jax.jit
def to_rows(q: Quantized) -> tuple[Array, dict[str, Array]]:
    """The inverse of `from_rows`. The sides keep the values that belong to padded inputs."""
    width, view = q.scheme.bits, q.view
    unpack = jnp.vectorize(lambda words: packing.unpack(words, width), signature="(w,o)->(i,o)")
    codes = unpack(q.words).astype(jnp.uint8 if width <= 8 else jnp.uint16)
    sides = {name: side.mT[..., : view.outputs, :] for name, side in q.sides.items()}
    return codes.mT[..., : view.outputs, : view.inputs], sides


def take_rows(q: Quantized, rows: Array, view: View) -> Quantized:
    """Some rows of each matrix, still packed, as the outputs of `view`."""
    rows = jnp.pad(rows, (0, -len(rows) % tiles.ROWS))
    sides = {name: side.at[..., rows].get(mode="clip") for name, side in q.sides.items()}
    if q.layout != STORED:
        return q.replace(codes=q.codes.at[..., rows].get(mode="clip"), **sides).with_view(view)
    by_row = q.codes.reshape(*q.codes.shape[:-1], tiles.ROWS, packing.SLAB)
    taken = by_row.at[..., rows // tiles.ROWS, :, rows % tiles.ROWS, :].get(mode="clip")
    words = jnp.moveaxis(taken.reshape(len(rows), *q.stack, -1), 0, -1)
    return q.replace(codes=tiles.to_tiles(words), **sides).with_view(view)
