"""Decoding a weight into memory: to floats in its original basis, or to its INT8 grid."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from gizquant_jax._core.packing import BLOCK_SIZE, RUN_SIZE
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import as_scalar
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block, Ref
from gizquant_jax.pallas.tpu import dequant, launch
from gizquant_jax.pallas.tpu.dequant import Dequantizer
from gizquant_jax.pallas.tpu.launch import LANES, SUBLANES
from gizquant_jax.pallas.tpu.pipeline import Pipeline, ScaleBuffers, WeightRefs
from gizquant_jax.pallas.tpu.rotate import multiply_by_signs
from gizquant_jax.pallas.tpu_target import TpuTarget


def decode(q: Quantized, dtype: DTypeLike, target: TpuTarget) -> Array:
    """`[outputs, columns]` in the original basis."""
    kernel_dtype = jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32  # TPUs have no float16.
    return _decode(q, kernel_dtype, q.scheme.rotation, target).astype(dtype)


def decode_int8(q: Quantized, target: TpuTarget) -> Array:
    """The INT8 grid, `[outputs, columns]`."""
    return _decode(q, jnp.int8, None, target)


def _interleave(
    dequantizer: Dequantizer, blocks: list[Block], int8_grid: bool, values_ref: Ref
) -> None:
    """Write the blocks as float32 `[inputs, lanes]`, with even and odd inputs by turns."""
    for index, block in enumerate(blocks):
        for run in dequant.DOUBLE_RUNS:
            first_input = BLOCK_SIZE * index + RUN_SIZE * run
            for half, values in enumerate(dequantizer.values(block, run, int8_grid)):
                values_ref[pl.ds(first_input + half, SUBLANES, stride=2), :] = values


def _decode(
    q: Quantized, dtype: DTypeLike, rotation: np.ndarray | None, target: TpuTarget
) -> Array:
    _, columns = q.padded
    int8_grid = dtype == jnp.int8
    pipeline = Pipeline(as_scalar(q.scheme), columns, LANES, chunk_inputs=1024)
    signs, factor = (None, 1.0) if rotation is None else common.sign_matrix(rotation.T)
    width = BLOCK_SIZE if signs is None else len(signs)

    def kernel(
        weight: WeightRefs,
        table_ref: Ref,
        signs_ref: Ref,
        out_ref: Ref,
        scale_buffers: ScaleBuffers,
        values_ref: Ref,
    ) -> None:
        dequantizer = Dequantizer.load(table_ref, target.interpret)

        def write_chunk(first_input: Array | int, blocks: list[Block]) -> None:
            _interleave(dequantizer, blocks, int8_grid, values_ref)
            inputs = BLOCK_SIZE * len(blocks)
            chunk_ref = out_ref.at[:, pl.ds(first_input, inputs)]
            for offset in range(0, inputs, width):
                values = values_ref[pl.ds(offset, width), :].T
                if signs is not None:
                    terms = common.terms_for(dtype)
                    values = multiply_by_signs(values, signs_ref[...], factor, terms)
                if int8_grid:
                    values = values.astype(jnp.int32)
                chunk_ref[:, pl.ds(offset, width)] = values.astype(dtype)

        pipeline.run(weight, scale_buffers, write_chunk, input_axis=1)

    table = dequant.table(q, LANES)
    values_buffer = pltpu.VMEM((pipeline.chunk_inputs, LANES), jnp.float32)
    return launch.call(
        kernel,
        f"gizquant_decode_{q.scheme.name}",
        (pl.cdiv(q.view.outputs, LANES), pipeline.steps),
        target,
        in_specs=[pipeline.specs(), launch.unblocked_spec(table), launch.unblocked_spec(signs)],
        out_specs=pl.BlockSpec((LANES, pipeline.step_inputs), lambda row, step: (row, step)),
        out_shape=jax.ShapeDtypeStruct((q.view.outputs, columns), dtype),
        scratch_shapes=[pipeline.scale_buffers(), values_buffer],
    )(pipeline.operands(q), table, signs)
