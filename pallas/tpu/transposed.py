"""The fused product that sums over the weight's rows, which is the backward pass of `linear`.

The grid's axes are the tokens, the inputs and the weight's rows. Blocks are decoded as for the
forward product, and the matrix unit takes them transposed.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._core.token_groups import Groups
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import as_scalar
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block, Ref
from gizquant_jax.pallas.tpu import dequant, launch, matmul, ragged
from gizquant_jax.pallas.tpu.dequant import Dequantizer
from gizquant_jax.pallas.tpu.pipeline import Pipeline, ScaleBuffers, WeightRefs
from gizquant_jax.pallas.tpu.rotate import rotate
from gizquant_jax.pallas.tpu_target import TpuTarget

_INPUT_AXIS, _ROW_AXIS = 1, 2

_MAX_STEP_SUMS = 2 << 20
"""A grid step's float32 sums stay in VMEM, twice over, while the rows go by."""

_CONTRACT_LANES = (((1,), (1,)), ((), ()))
"""The dimension numbers of `left @ right.T`."""


def linear_transposed(y: Array, q: Quantized, target: TpuTarget, groups: Groups = None) -> Array:
    """float32 `[tokens, columns]` in the original basis, for padded cotangents `[tokens, rows]`."""
    if q.scheme.decoding.multiplies_as_int8:
        y = y * common.row_scales(q, groups, len(y))
    sums = _transposed_matmul(y.astype(jnp.bfloat16), q, target, groups)
    rotation = q.scheme.rotation
    return sums if rotation is None else rotate(sums, rotation.T, jnp.float32, target)


def _only_first_lanes(weights: Array, count: Array) -> Array:
    """bfloat16 `[inputs, lanes]` with zeros from lane `count` on."""
    pairs = pltpu.bitcast(weights, jnp.uint32)
    lane = lax.broadcasted_iota(jnp.int32, pairs.shape, 1)
    return pltpu.bitcast(jnp.where(lane < count, pairs, 0), jnp.bfloat16)


def _kernel(pipeline: Pipeline, rows: int, target: TpuTarget) -> Callable[..., None]:
    int8_grid = pipeline.scheme.decoding.multiplies_as_int8

    def kernel(
        y_ref: Ref, weight: WeightRefs, table_ref: Ref, out_ref: Ref, scale_buffers: ScaleBuffers
    ) -> None:
        dequantizer = Dequantizer.load(table_ref, target.interpret)
        matmul.clear_at_first_step(out_ref, _ROW_AXIS)
        rows_left = rows - pl.program_id(_ROW_AXIS) * pipeline.lanes

        def accumulate(first_input: Array | int, blocks: list[Block]) -> None:
            chunk_ref = out_ref.at[:, pl.ds(first_input, BLOCK_SIZE * len(blocks))]
            for block in blocks:
                weights = dequantizer.bfloat16_weights(block, int8_grid)
                if rows % pipeline.lanes:
                    # Past the last row, VMEM may hold a NaN, which a zero cotangent would not hide.
                    weights = _only_first_lanes(weights, rows_left)
                chunk_ref[:, pl.ds(block.first_input, BLOCK_SIZE)] += lax.dot_general(
                    y_ref[...],
                    weights,
                    _CONTRACT_LANES,
                    precision="default",
                    preferred_element_type=jnp.float32,
                )

        pipeline.run(weight, scale_buffers, accumulate, _INPUT_AXIS)

    return kernel


def _transposed_matmul(y: Array, q: Quantized, target: TpuTarget, groups: Groups) -> Array:
    """The sums in the format's basis, for bfloat16 cotangents."""
    rows, columns = q.padded
    lanes = matmul.rows_of_step(rows)
    pipeline = Pipeline(as_scalar(q.scheme), columns, lanes, chunk_inputs=512)
    step_tokens = matmul.tokens_of_step(y, groups, most=_MAX_STEP_SUMS // pipeline.step_inputs)
    whole_steps = jnp.pad(y, ((0, 0), (0, -rows % lanes)))

    table = common.of_each_expert(lambda q: dequant.table(q, lanes), q, groups)
    y_spec = pl.BlockSpec((step_tokens, lanes), lambda token, step, row: (token, row))
    weight_specs = pipeline.specs(row_axis=_ROW_AXIS, input_axis=_INPUT_AXIS)
    out_shape = (step_tokens, pipeline.step_inputs)
    return ragged.call(
        _kernel(pipeline, rows, target),
        f"gizquant_transposed_{q.scheme.name}",
        (pl.cdiv(len(y), step_tokens), pipeline.steps, pl.cdiv(rows, lanes)),
        target,
        ragged.TokenAxis(0, step_tokens, groups),
        in_specs=[y_spec, weight_specs, launch.unblocked_spec(table)],
        out_specs=pl.BlockSpec(out_shape, lambda token, step, row: (token, step)),
        out_shape=jax.ShapeDtypeStruct((len(y), columns), jnp.float32),
        scratch_shapes=[pipeline.scale_buffers()],
    )(whole_steps, pipeline.operands(q), table)
