"""The fused product: each block is decoded in registers and goes straight to the matrix unit.

The grid's axes are the weight's rows, the tokens and the inputs.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from gizquant_jax import tiles
from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._core.token_groups import Groups
from gizquant_jax._formats import activations
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import as_scalar
from gizquant_jax._formats.w4 import ROW_SCALES
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block, Ref
from gizquant_jax.pallas.tpu import dequant, launch, ragged
from gizquant_jax.pallas.tpu.dequant import Dequantizer
from gizquant_jax.pallas.tpu.launch import LANES
from gizquant_jax.pallas.tpu.pipeline import ChunkConsumer, Pipeline, ScaleBuffers, WeightRefs
from gizquant_jax.pallas.tpu.rotate import rotate, rotate_int8
from gizquant_jax.pallas.tpu_target import TpuTarget

# Up to this many tokens, scaling a block's product takes fewer operations than scaling its weights.
_FEW_TOKENS = 48
_MAX_STEP_TOKENS = 512
_INPUT_AXIS = 2

# Rounding to INT8 leaves a residual of up to half a step. Times this, the residual reaches 127.
_RESIDUAL_STEPS = 254


def linear(x: Array, q: Quantized, target: TpuTarget, groups: Groups = None) -> Array:
    """float32 `[tokens, rows]` for padded activations `[tokens, columns]`."""
    scheme = as_scalar(q.scheme)
    looks_up_int8 = (
        common.has_grid_table(scheme) and scheme.decoding.multiplies_as_int8 and groups is None
    )
    if target.has_int8_product and looks_up_int8 and 2 * len(x) <= _MAX_STEP_TOKENS:
        return _linear_by_two_int8_terms(x, q, target)
    if scheme.rotation is not None:
        x = rotate(x, scheme.rotation, jnp.bfloat16, target)
    return _matmul(x.astype(jnp.bfloat16), q, target, groups)


def linear_int8(
    x: Array, q: Quantized, target: TpuTarget, groups: Groups = None
) -> tuple[Array, Array]:
    """The sums of W4A8 arithmetic, and each token's scale.

    The sums are int32, or float32 on a chip without an INT8 product.
    """
    if target.has_int8_product:
        rotation = common.reordered_rotation(q.scheme, dequant.INT8_ORDER)
        codes, token_scales = rotate_int8(x, rotation, target)
        return _matmul(codes, q, target, groups), token_scales
    # bfloat16 holds every INT8 number. The bfloat16 kernel applies row scales, so those become 1.
    codes, token_scales = rotate_int8(x, common.rotation_of(q.scheme), target)
    sums = _matmul(codes.astype(jnp.bfloat16), common.without_row_scales(q), target, groups)
    return sums, token_scales


def _linear_by_two_int8_terms(x: Array, q: Quantized, target: TpuTarget) -> Array:
    """W4 decodes fastest to INT8, so each activation is split into two INT8 terms."""
    rotation = common.reordered_rotation(q.scheme, dequant.INT8_ORDER)
    rotated = rotate(x, rotation, jnp.float32, target)
    coarse, token_scales = activations.int8_rows(rotated)
    residual = rotated - coarse * token_scales
    fine = activations.activation_codes(residual, token_scales / _RESIDUAL_STEPS)
    sums = _matmul(jnp.concatenate([coarse, fine]), q, target).astype(jnp.float32)
    total = sums[: len(x)] + sums[len(x) :] / _RESIDUAL_STEPS
    return total * (token_scales * q.scale_arrays[ROW_SCALES])


def clear_at_first_step(out_ref: Ref, summed_axis: int) -> None:
    @pl.when(pl.program_id(summed_axis) == 0)
    def clear() -> None:
        out_ref[...] = jnp.zeros_like(out_ref)


def _accumulator(
    x_ref: Ref, out_ref: Ref, decode_block: Callable[[Block], Array], scale_products: bool = False
) -> ChunkConsumer:
    """A function that adds a chunk's product to `out_ref`."""

    def accumulate(first_input: Array | int, blocks: list[Block]) -> None:
        x_chunk = x_ref[:, pl.ds(first_input, BLOCK_SIZE * len(blocks))]
        total = out_ref[...]
        for block in blocks:
            weights = decode_block(block)
            x_block = x_chunk[:, block.first_input : block.first_input + BLOCK_SIZE]
            product = jnp.dot(
                x_block, weights, preferred_element_type=total.dtype, precision="default"
            )
            if scale_products:
                [block_scales] = block.factors(run=0)
                product *= block_scales
            total += product
        out_ref[...] = total

    return accumulate


def _kernel(
    pipeline: Pipeline,
    target: TpuTarget,
    x_ref: Ref,
    weight: WeightRefs,
    table_ref: Ref,
    out_ref: Ref,
    scale_buffers: ScaleBuffers,
) -> None:
    scheme = pipeline.scheme
    dequantizer = Dequantizer.load(table_ref, target.interpret)
    clear_at_first_step(out_ref, _INPUT_AXIS)
    int8_grid = scheme.decoding.multiplies_as_int8
    scales_levels = scheme.decoding.scaled and dequant.has_bfloat16_levels(scheme)
    if x_ref.dtype == jnp.int8:
        accumulate = _accumulator(x_ref, out_ref, dequantizer.int8_weights)
    elif scales_levels and x_ref.shape[0] <= _FEW_TOKENS:
        accumulate = _accumulator(x_ref, out_ref, dequantizer.bfloat16_levels, scale_products=True)
    else:
        weights = functools.partial(dequantizer.bfloat16_weights, int8_grid=int8_grid)
        accumulate = _accumulator(x_ref, out_ref, weights)

    if x_ref.dtype == jnp.int8 and common.has_grid_table(scheme):
        # The table ignores a scale's sign. No encoder writes negative scales, so groups that have
        # one are summed in a second pass. Negating the total after both passes subtracts them.
        scale_bytes = weight.scale_arrays[common.GROUP_SCALES][...]
        any_negative = scale_bytes.astype(jnp.int32).max() >> 7

        @pl.loop(0, 1 + any_negative)
        def one_pass(sign_bit: Array) -> None:
            pipeline.run(weight, scale_buffers, accumulate, _INPUT_AXIS, only_sign=sign_bit)
            out_ref[...] *= 1 - 2 * any_negative

    else:
        pipeline.run(weight, scale_buffers, accumulate, _INPUT_AXIS)

    if int8_grid and x_ref.dtype != jnp.int8:

        @pl.when(pl.program_id(_INPUT_AXIS) == pipeline.steps - 1)
        def apply_row_scales() -> None:
            out_ref[...] *= weight.scale_arrays[ROW_SCALES][...]


def tokens_of_step(x: Array, groups: Groups, most: int = _MAX_STEP_TOKENS) -> int:
    """The tokens of a grid step: an even share of them, in whole registers."""
    if groups is not None:
        most = min(most, groups.aligned_tile(len(x)))
    steps = pl.cdiv(len(x), min(most, _MAX_STEP_TOKENS))
    register_rows = 32 // x.dtype.itemsize
    return tiles.round_up(pl.cdiv(len(x), steps), register_rows)


def rows_of_step(rows: int) -> int:
    return min(tiles.round_up(rows, LANES), 512 if rows >= 4096 else 256)


def _matmul(x: Array, q: Quantized, target: TpuTarget, groups: Groups = None) -> Array:
    """The product for bfloat16 or INT8 activations in the format's basis; INT8 in `INT8_ORDER`."""
    rows, columns = q.padded
    step_tokens = tokens_of_step(x, groups)
    lanes = rows_of_step(rows)
    chunk_inputs = 2048 if step_tokens <= _FEW_TOKENS else 512
    pipeline = Pipeline(as_scalar(q.scheme), columns, lanes, chunk_inputs)
    sum_dtype = jnp.int32 if x.dtype == jnp.int8 else jnp.float32
    table = common.of_each_expert(lambda q: dequant.table(q, lanes), q, groups)
    x_shape = (step_tokens, pipeline.step_inputs)
    x_spec = pl.BlockSpec(x_shape, lambda row, token, step: (token, step))
    return ragged.call(
        functools.partial(_kernel, pipeline, target),
        f"gizquant_matmul_{q.scheme.name}",
        (pl.cdiv(rows, lanes), pl.cdiv(len(x), step_tokens), pipeline.steps),
        target,
        ragged.TokenAxis(1, step_tokens, groups),
        in_specs=[x_spec, pipeline.specs(), launch.unblocked_spec(table)],
        out_specs=pl.BlockSpec((step_tokens, lanes), lambda row, token, step: (token, row)),
        out_shape=jax.ShapeDtypeStruct((len(x), rows), sum_dtype),
        scratch_shapes=[pipeline.scale_buffers()],
    )(x, pipeline.operands(q), table)
