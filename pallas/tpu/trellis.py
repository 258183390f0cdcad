"""The product with a trellis's levels. A lane is a strand, so it serves two rows.

A *span* is 64 inputs, whose four tiles have their words interleaved. Each place of a strand gives
one matrix of levels, with the tiles of a grid step along its sublanes. The grid's axes are the
strands, the tokens and the inputs.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from gizquant_jax import tiles
from gizquant_jax._core.packing import SLAB
from gizquant_jax._core.token_groups import Groups
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.levels import TrellisLevels
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.trellis import STRAND_SIZE, STRANDS, TILE_SIZE, position_of
from gizquant_jax.pallas.common import Ref
from gizquant_jax.pallas.tpu import ragged
from gizquant_jax.pallas.tpu.launch import LANES, SUBLANES
from gizquant_jax.pallas.tpu.matmul import clear_at_first_step, tokens_of_step
from gizquant_jax.pallas.tpu_target import TpuTarget

_SPAN = SLAB * TILE_SIZE
_MAX_STEP_SPANS = LANES // SLAB
"""The tiles of this many spans fill the matrix unit."""
_INPUT_AXIS = 2


def _of_previous_strands(words: Array) -> Array:
    is_first = lax.broadcasted_iota(jnp.int32, words.shape, 1) & (STRANDS - 1) == 0
    return jnp.where(is_first, pltpu.roll(words, LANES - STRANDS + 1, 1), pltpu.roll(words, 1, 1))


def _kernel(scheme: Format, x_ref: Ref, codes_ref: Ref, out_ref: Ref) -> None:
    """Words past the weight's edges are garbage, but give finite levels that multiply zeros."""
    kind = scheme.decoding.levels
    assert isinstance(kind, TrellisLevels)
    clear_at_first_step(out_ref, _INPUT_AXIS)
    span_words = SLAB * scheme.bits
    spans = codes_ref.shape[0] // span_words

    def load(word: int) -> Array:
        firsts = range(SLAB * word, SLAB * (word + 1))
        return jnp.concatenate([codes_ref[pl.ds(first, spans, span_words), :] for first in firsts])

    words = [load(word) for word in range(scheme.bits)]
    words.insert(0, _of_previous_strands(words[-1]))
    sums = [out_ref[half] for half in range(scheme.rows_in_word)]
    for place in range(STRAND_SIZE):
        half, column = position_of(place)
        levels = kind.unrounded(kind.window_at(words, place, scheme.bits)).astype(jnp.bfloat16)
        sums[half] += jnp.dot(
            x_ref[column], levels, preferred_element_type=jnp.float32, precision="default"
        )
    for half, total in enumerate(sums):
        out_ref[half] = total


def _by_column(x: Array, steps: int, spans: int) -> Array:
    """`[steps, 16, tokens, 4 * spans]`, in the order in which `_kernel` loads the tiles."""
    padded = jnp.pad(x, ((0, 0), (0, steps * spans * _SPAN - x.shape[1])))
    token, step, span, tile, column = range(5)
    split = padded.reshape(len(x), steps, spans, SLAB, TILE_SIZE)
    return split.transpose(step, column, token, tile, span).reshape(steps, TILE_SIZE, len(x), -1)


def linear_levels(x: Array, q: Quantized, target: TpuTarget, groups: Groups = None) -> Array:
    """float32 `[tokens, rows]` for activations `[tokens, columns]`, both in the rotated bases."""
    scheme, (rows, columns), strands = q.scheme, q.padded, q.codes.shape[-1]
    x = x.astype(jnp.bfloat16)
    step_tokens, halves = tokens_of_step(x, groups), scheme.rows_in_word
    steps = pl.cdiv(columns, _MAX_STEP_SPANS * _SPAN)
    spans = tiles.round_up(pl.cdiv(columns, steps * _SPAN), SUBLANES)
    x_shape = (None, TILE_SIZE, step_tokens, SLAB * spans)
    sums = ragged.call(
        functools.partial(_kernel, scheme),
        f"gizquant_matmul_{scheme.name}",
        (pl.cdiv(strands, LANES), pl.cdiv(len(x), step_tokens), steps),
        target,
        ragged.TokenAxis(1, step_tokens, groups),
        in_specs=[
            pl.BlockSpec(x_shape, lambda row, token, step: (step, 0, token, 0)),
            pl.BlockSpec((spans * SLAB * scheme.bits, LANES), lambda row, token, step: (step, row)),
        ],
        out_specs=pl.BlockSpec(
            (halves, step_tokens, LANES), lambda row, token, step: (0, token, row)
        ),
        out_shape=jax.ShapeDtypeStruct((halves, len(x), strands), jnp.float32),
    )(_by_column(x, steps, spans), q.codes)
    by_ring = sums.reshape(halves, len(x), -1, STRANDS)
    return jnp.moveaxis(by_ring, 0, 2).reshape(len(x), rows)
