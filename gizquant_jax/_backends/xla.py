"""Decoding and multiplying one matrix in plain XLA: the reference for the kernels.

Everything here works through a weight a chunk of rows at a time, so temporaries stay small. A
`budget` is the number of weights in such a chunk.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from gizquant_jax import rotation, tiles
from gizquant_jax._core.narrow_floats import E4M3, widen
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.decoding import ScaleReader
from gizquant_jax._formats.quantized import TILE_LAYOUT, Quantized
from gizquant_jax._formats.scalar import as_scalar

_CHUNK_MULTIPLE = 128
"""Rows lie along vector lanes, of which a TPU has this many."""


def rows_in_chunk(columns: int, budget: int, multiple: int) -> int:
    """How many rows hold about `budget` weights."""
    return max(budget // max(columns, 1) // multiple, 1) * multiple


def scale_reader(scheme: Format, scale_arrays: Mapping[str, Array]) -> ScaleReader:
    """Reads all superblocks at once, as `[superblocks, values, rows]`. An index may be a slice."""

    def read(name: str, index: Any = 0) -> Array:
        array, count = scale_arrays[name], scheme.scale_specs[name].values_per_superblock or 1
        values = index if isinstance(index, slice) else slice(index, index + 1)
        array = array.reshape(-1, count, array.shape[-1])[:, values]
        if array.dtype == E4M3:  # XLA's own conversion does not vectorize.
            return widen(array.view(jnp.uint8).astype(jnp.uint32) << 24, E4M3)
        floating = jnp.issubdtype(array.dtype, jnp.floating)
        return array.astype(jnp.float32 if floating else jnp.uint32)

    return read


def factors(scheme: Format, scale_arrays: Mapping[str, Array], columns: int) -> list[Array]:
    """The factors of all groups, each `[groups, rows]`."""
    read = scale_reader(scheme, scale_arrays)
    superblocks = columns // scheme.superblock_size
    groups = scheme.superblock_size // scheme.group_size
    if all(spec.values_per_superblock in (0, groups) for spec in scheme.scale_specs.values()):
        by_superblock = list(scheme.factors(read, slice(None)))
    else:
        by_group = [scheme.factors(read, group) for group in range(groups)]
        by_superblock = [jnp.concatenate(parts, axis=1) for parts in zip(*by_group, strict=True)]

    def flattened(factor: Array) -> Array:
        rows = factor.shape[-1]
        return jnp.broadcast_to(factor, (superblocks, groups, rows)).reshape(-1, rows)

    return [flattened(factor) for factor in by_superblock]


def to_basis(values: Array, scheme: Format, columns: int) -> Array:
    """Rows of inputs, padded to `columns` and rotated to the format's basis, in float32."""
    values = jnp.pad(values.astype(jnp.float32), ((0, 0), (0, columns - values.shape[1])))
    return values if scheme.rotation is None else rotation.transform(values, scheme.rotation)


def from_basis(values: Array, scheme: Format, inputs: int) -> Array:
    """The inverse of `to_basis`."""
    if scheme.rotation is not None:
        values = rotation.transform(values, scheme.rotation.T)
    return values[:, :inputs]


class Chunk(NamedTuple):
    """Some rows of a weight, with outputs as the last axis."""

    words: Array
    factors: list[Array]

    @classmethod
    def of(cls, q: Quantized, start: Array, count: int) -> "Chunk":
        """`count` of the padded rows. Both numbers are multiples of `output_multiple`."""
        first, size = start // q.scheme.rows_in_word, count // q.scheme.rows_in_word
        if q.layout == TILE_LAYOUT:
            codes = lax.dynamic_slice_in_dim(q.codes, first // tiles.ROWS, size // tiles.ROWS)
        else:
            codes = lax.dynamic_slice_in_dim(q.codes, first, size, axis=1)
        scale_arrays = {
            name: lax.dynamic_slice_in_dim(array, start, count, axis=1)
            for name, array in q.scale_arrays.items()
        }
        return cls(q.replace(codes=codes).words, factors(q.scheme, scale_arrays, q.padded[1]))

    def values(self, q: Quantized) -> Array:
        """float32 `[columns, rows]` in the format's basis."""
        return q.scheme.decode_block(self.words, self.factors, q.codebook)

    def int8_grid(self, q: Quantized) -> Array:
        numbers = as_scalar(q.scheme).decode_grid(self.words, self.factors, q.codebook)
        return numbers.astype(jnp.int8)


def scan_row_chunks(
    q: Quantized, budget: int, step: Callable[[Array, Chunk, Array, Array], Array], result: Array
) -> Array:
    """Update `result` by `step(result, chunk, start, first_new_row)` for each chunk.

    All chunks have one size, so the last may start before its first new row.
    """
    rows, columns = q.padded
    count = min(rows_in_chunk(columns, budget, _CHUNK_MULTIPLE), rows)

    # Each trip cuts out the next one's chunk. Were that fused with the decoding, a CPU would work
    # out the factors again for every weight, and would not vectorize.
    def trip(carry: tuple[Array, Chunk], first_new: Array) -> tuple[tuple[Array, Chunk], None]:
        result, chunk = carry
        start = jnp.minimum(first_new, rows - count)
        next_start = jnp.minimum(first_new + count, rows - count)
        return (step(result, chunk, start, first_new), Chunk.of(q, next_start, count)), None

    first_new_rows = jnp.arange(0, rows, count, dtype=jnp.int32)
    carry = result, Chunk.of(q, first_new_rows[0], count)
    # The checkpoint keeps decoded rows from being saved for a backward pass.
    (result, _), _ = lax.scan(jax.checkpoint(trip, prevent_cse=False), carry, first_new_rows)
    return result


def decode(q: Quantized, dtype: DTypeLike, budget: int) -> Array:
    """The padded matrix `[rows, columns]` in its original basis, or for int8 its grid."""

    def write(matrix: Array, chunk: Chunk, start: Array, _: Array) -> Array:
        if dtype == jnp.int8:
            rows = chunk.int8_grid(q).T
        else:
            rows = from_basis(chunk.values(q).T, q.scheme, q.padded[1]).astype(dtype)
        return lax.dynamic_update_slice_in_dim(matrix, rows, start, 0)

    return scan_row_chunks(q, budget, write, jnp.zeros(q.padded, dtype))


def matmul(x: Array, q: Quantized, budget: int, precision: lax.Precision | None = None) -> Array:
    """`[tokens, rows]` for `x` in the format's basis.

    INT8 activations meet the INT8 grid, and give int32. Others give float32.
    """
    in_integers = x.dtype == jnp.int8

    def write(y: Array, chunk: Chunk, start: Array, _: Array) -> Array:
        weights = chunk.int8_grid(q) if in_integers else chunk.values(q).astype(x.dtype)
        product = jnp.dot(x, weights, precision=precision, preferred_element_type=y.dtype)
        return lax.dynamic_update_slice_in_dim(y, product, start, 1)

    zeros = jnp.zeros((x.shape[0], q.padded[0]), jnp.int32 if in_integers else jnp.float32)
    return scan_row_chunks(q, budget, write, zeros)


def transposed_matmul(
    y: Array, q: Quantized, budget: int, precision: lax.Precision | None
) -> Array:
    """float32 `[tokens, columns]` in the format's basis, for `y` of `[tokens, rows]`."""

    def add(total: Array, chunk: Chunk, start: Array, first_new: Array) -> Array:
        weights = chunk.values(q).astype(y.dtype).T
        cotangents = lax.dynamic_slice_in_dim(y, start, len(weights), axis=1)
        is_new = start + jnp.arange(len(weights))[None] >= first_new
        cotangents = jnp.where(is_new, cotangents, 0)
        return total + jnp.dot(
            cotangents, weights, precision=precision, preferred_element_type=jnp.float32
        )

    return scan_row_chunks(q, budget, add, jnp.zeros((y.shape[0], q.padded[1]), jnp.float32))
