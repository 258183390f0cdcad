"""Weights to and from plain arrays of one code for each element, as other programs see them."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gizquant_jax import tiles
from gizquant_jax._core import packing
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats import trellis_rows
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.quantized import TILE_LAYOUT, Quantized


def _padded_and_transposed(array: ArrayLike, rows: int, values: int) -> Array:
    """`[..., values, rows]`, filled up with zeros. It moves bits, so that NaNs keep theirs."""
    array = jnp.asarray(array)
    bits = lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}")
    stack_padding = [(0, 0)] * (array.ndim - 2)
    padding = [*stack_padding, (0, rows - array.shape[-2]), (0, values - array.shape[-1])]
    return lax.bitcast_convert_type(jnp.pad(bits, padding).mT, array.dtype)


@jax.jit(static_argnums=(0, 1, 2))
def from_rows(
    scheme: Format,
    view: View,
    dtype: np.dtype,
    codes: ArrayLike,
    scale_arrays: Mapping[str, ArrayLike],
    codebook: ArrayLike | None = None,
) -> Quantized:
    """The weight of unsigned codes `[..., outputs, inputs]` and scales `[..., outputs, values]`."""
    rows, columns = scheme.padded(view)
    specs = scheme.leaf_specs(rows, columns)
    pack = jnp.vectorize(scheme.pack, signature="(inputs,rows)->(words,rows)")
    leaves: dict[str, ArrayLike] = {"codes": pack(_padded_and_transposed(codes, rows, columns))}
    for name, array in scale_arrays.items():
        leaves[name] = _padded_and_transposed(array, rows, specs[name].shape[0])
    if codebook is not None:
        leaves["codebook"] = codebook
    return scheme.from_leaves(leaves, view, dtype, "cpu")


@jax.jit
def to_rows(q: Quantized) -> tuple[Array, dict[str, Array]]:
    """The inverse of `from_rows`. The scale arrays keep the values of padded inputs."""
    bits, view = q.scheme.bits, q.view
    unpack = jnp.vectorize(
        lambda words: packing.unpack(words, bits), signature="(words,rows)->(inputs,rows)"
    )
    codes = unpack(q.words).astype(jnp.uint8 if bits <= 8 else jnp.uint16)
    scales = {name: array.mT[..., : view.outputs, :] for name, array in q.scale_arrays.items()}
    return codes.mT[..., : view.outputs, : view.inputs], scales


def take_rows(q: Quantized, rows: Array | np.ndarray, view: View) -> Quantized:
    """Some rows of each matrix, still packed, as the outputs of `view`."""
    q = jax.tree.map(jnp.asarray, q)  # The leaves may be NumPy's, as after `device_get`.
    if q.scheme.decoding.is_trellis:
        return trellis_rows.take_rows(q, rows, view)
    rows = jnp.pad(rows, (0, -len(rows) % tiles.ROWS))
    scales = {name: array.at[..., rows].get(mode="clip") for name, array in q.scale_arrays.items()}
    if q.layout == TILE_LAYOUT:
        by_row = q.codes.reshape(*q.codes.shape[:-1], tiles.ROWS, packing.SLAB)
        row_block, row_in_block = jnp.divmod(rows, tiles.ROWS)
        taken = by_row.at[..., row_block, :, row_in_block, :].get(mode="clip")
        # Indexing two axes that lie apart puts the taken rows first.
        words = jnp.moveaxis(taken.reshape(len(rows), *q.stack, -1), 0, -1)
        codes = tiles.to_tiles(words)
    else:
        codes = q.codes.at[..., rows].get(mode="clip")
    return q.replace(codes=codes, **scales).with_view(view)
