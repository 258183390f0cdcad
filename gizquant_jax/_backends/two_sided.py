"""The scales and rotations on both sides of a trellis's levels. They are XLA's on every backend.

They cost 64 or 128 multiplications for each activation, so a kernel need only multiply by levels.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from gizquant_jax import rotation
from gizquant_jax._backends import xla
from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._core.token_groups import Groups, per_token
from gizquant_jax._formats import activations
from gizquant_jax._formats.quantized import Quantized

Product = Callable[[Array], Array]
"""A product with the levels alone, from float32 `[..., tokens, values]` in one rotated basis."""


def _rotated_inputs(values: Array, q: Quantized) -> Array:
    """Sylvester's matrix is its own inverse, so this serves both ways."""
    assert q.scheme.rotation is not None
    return rotation.transform(values, q.scheme.rotation)


def _rotated_outputs(values: Array, q: Quantized) -> Array:
    return values if q.scheme.decoding.has_separate_rows else _rotated_inputs(values, q)


def _scales(q: Quantized, groups: Groups = None, tokens: int = 1) -> list[Array]:
    """float32 `[..., 1, columns]` and `[..., 1, rows]`, or with groups those of each token."""
    of_inputs, of_outputs = q.leaves["column_scales"][..., None, :], q.leaves["row_scales"]
    return [per_token(groups, side, tokens).astype(jnp.float32) for side in (of_inputs, of_outputs)]


def _rounded_to_int8(x: Array) -> Array:
    """The last block may be half a block."""
    columns = x.shape[-1]
    tokens = jnp.pad(x.reshape(-1, columns), ((0, 0), (0, -columns % BLOCK_SIZE)))
    return activations.round_blocks(tokens)[:, :columns].reshape(x.shape)


def matmul(x: Array, q: Quantized, groups: Groups, product: Product, int8: bool) -> Array:
    """float32 `[..., tokens, rows]`, for `x` of `[..., tokens, columns]`."""
    column_scales, row_scales = _scales(q, groups, x.shape[-2])
    x = _rotated_inputs(x * column_scales, q)
    return _rotated_outputs(product(_rounded_to_int8(x) if int8 else x), q) * row_scales


def transposed_matmul(y: Array, q: Quantized, groups: Groups, product: Product) -> Array:
    """float32 `[tokens, columns]`, for `y` of `[tokens, rows]`."""
    column_scales, row_scales = _scales(q, groups, y.shape[-2])
    return _rotated_inputs(product(_rotated_outputs(y * row_scales, q)), q) * column_scales


def decode(q: Quantized, dtype: DTypeLike, budget: int) -> Array:
    """The padded matrix `[rows, columns]`."""
    column_scales, row_scales = _scales(q)

    def write(matrix: Array, chunk: xla.Chunk, start: Array, _: Array) -> Array:
        levels = _rotated_outputs(chunk.values(q), q).T
        of_chunk = lax.dynamic_slice_in_dim(row_scales.T, start, len(levels))
        rows = _rotated_inputs(levels, q) * column_scales * of_chunk
        return lax.dynamic_update_slice_in_dim(matrix, rows.astype(dtype), start, 0)

    return xla.scan_row_chunks(q, budget, write, jnp.zeros(q.padded, dtype))
