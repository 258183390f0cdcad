"""Taking some rows of a trellis weight, whose rotation has mixed each row with its neighbours."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from gizquant_jax import tiles
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.quantized import TILE_LAYOUT, Quantized
from gizquant_jax._formats.trellis import RingFormat, TwoSidedFormat

_WEIGHTS_AT_ONCE = 1 << 20
_MOST_DECODED_FOR_EACH_TAKEN = 4
"""Up to this ratio of rows, it is better to decode all blocks once than one block for each row."""


@dataclasses.dataclass(frozen=True)
class TakenRows(TwoSidedFormat):
    """Rows of a trellis with the rotation of the outputs undone, so a code is a float32 level.

    `fuse` holds them in this form until it sees their use: a lookup may decode them, but a product
    has to warn. The scales are still leaves, so gradients reach them.
    """

    rotation_size: int
    scale_dtype: DTypeLike

    bits: ClassVar[int] = 32  # type: ignore[misc]
    name = "rows of a trellis"

    def decode_block(self, words: Array, factors: Sequence[Array], codebook: Any) -> Array:
        return lax.bitcast_convert_type(words, jnp.float32)


def _whole_blocks(rows: Array | np.ndarray, size: int) -> np.ndarray | None:
    """The blocks that these rows fill in order, if that is known while tracing."""
    if not isinstance(rows, np.ndarray) or len(rows) % size:
        return None
    blocks = rows[::size] // size
    return (
        blocks if np.array_equal(rows, (blocks[:, None] * size + np.arange(size)).ravel()) else None
    )


def _block_codes(q: Quantized, blocks: Array | np.ndarray) -> Array:
    """The codes of some blocks of rows, in the weight's layout."""
    axis = len(q.stack) + (0 if q.layout == TILE_LAYOUT else 1)
    before, after = q.codes.shape[:axis], q.codes.shape[axis + 1 :]
    by_block = q.codes.reshape(*before, q.padded[0] // q.scheme.output_multiple, -1, *after)
    return jnp.take(by_block, blocks, axis, mode="clip").reshape(*before, -1, *after)


def _unmixed_levels(q: Quantized, scheme: RingFormat, rows: Array) -> Array:
    """float32 `[*stack, columns, taken rows]`."""
    size, (all_rows, columns) = scheme.rotation_size, q.padded
    hadamard = jnp.asarray(scheme.rotation)
    decode = jnp.vectorize(
        lambda words: scheme.decode_block(words, (), None),
        signature="(words,strands)->(inputs,rows)",
    )
    if all_rows <= _MOST_DECODED_FOR_EACH_TAKEN * len(rows):
        blocks = decode(q.words).reshape(*q.stack, columns, -1, size)
        unmixed = jnp.dot(blocks, hadamard, precision=lax.Precision.HIGHEST)
        return jnp.take(lax.collapse(unmixed, -2), rows, axis=-1, mode="clip")

    def one_row(row: Array) -> Array:
        block = q.replace(codes=_block_codes(q, row[None] // size))
        return jnp.dot(decode(block.words), hadamard[row % size], precision=lax.Precision.HIGHEST)

    at_once = np.gcd(len(rows), 1 << (_WEIGHTS_AT_ONCE // (size * columns)).bit_length())
    return jnp.moveaxis(lax.map(one_row, rows, batch_size=int(at_once)), 0, -1)


def take_rows(q: Quantized, rows: Array | np.ndarray, view: View) -> Quantized:
    """Some rows of each matrix, as the outputs of `view`. Only whole blocks of them stay packed."""
    scheme = q.scheme
    assert isinstance(scheme, RingFormat)
    blocks = _whole_blocks(rows, scheme.rotation_size)
    if blocks is not None:
        taken = q.replace(codes=_block_codes(q, blocks))
    else:
        rows = jnp.pad(rows, (0, -len(rows) % tiles.ROWS)).clip(0, q.padded[0] - 1)
        # If the weight is a constant, jax 0.10 would fold the bitcasts, and lose a transpose.
        levels = lax.optimization_barrier(_unmixed_levels(q, scheme, rows))
        words = lax.bitcast_convert_type(levels, jnp.uint32)
        taken = q.replace(
            codes=tiles.to_tiles(words) if q.layout == TILE_LAYOUT else words,
            scheme=TakenRows(scheme.rotation_size, scheme.scale_dtype),
        )
    scales = jnp.take(q.leaves["row_scales"], rows, axis=-1, mode="clip")
    return taken.replace(row_scales=scales).with_view(view)
