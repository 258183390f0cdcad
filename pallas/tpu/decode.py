"""Decoding a weight whole: to floats in its original basis, or to its INT8 grid."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block
from gizquant_jax.pallas.tpu import dequant, launch
from gizquant_jax.pallas.tpu.launch import LANES, SUBLANES
from gizquant_jax.pallas.tpu.pipeline import Pipeline, Refs
from gizquant_jax.pallas.tpu.rotate import turn


def decode(q: Quantized, dtype: DTypeLike, interpret: bool) -> Array:
    """`[outputs, columns]` in the original basis."""
    stored = jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
    return _expand(q, stored, q.scheme.rotation, interpret).astype(dtype)


def decode_int8(q: Quantized, interpret: bool) -> Array:
    """The INT8 grid, `[outputs, columns]`."""
    return _expand(q, jnp.int8, None, interpret)


def _expand(q: Quantized, dtype: DTypeLike, rotation: np.ndarray | None, interpret: bool) -> Array:
    columns, grid = q.padded[1], dtype == jnp.int8
    pipeline = Pipeline(q.scheme, columns, LANES, 1024)
    signs, factor = (None, 1.0) if rotation is None else common.sign_matrix(rotation.T)
    size = BLOCK_SIZE if signs is None else len(signs)

    def kernel(
        refs: Refs, table_ref: Any, signs_ref: Any, out_ref: Any, wide: Any, ordered: Any
    ) -> None:
        step = dequant.Dequantizer.load(table_ref, interpret)

        def write(start: Any, blocks: list[Block]) -> None:
            for number, block in enumerate(blocks):
                for run in dequant.DOUBLE_RUNS:
                    for half, values in enumerate(step.values(block, run, grid)):
                        ordered[pl.ds(BLOCK_SIZE * number + 8 * run + half, SUBLANES, 2), :] = (
                            values
                        )
            target = out_ref.at[:, pl.ds(start, BLOCK_SIZE * len(blocks))]
            for at in range(0, BLOCK_SIZE * len(blocks), size):
                values = ordered[pl.ds(at, size), :].T
                if signs is not None:
                    values = turn(values, signs_ref[...], factor, common.terms_for(dtype))
                target[:, pl.ds(at, size)] = (values.astype(jnp.int32) if grid else values).astype(
                    dtype
                )

        pipeline.run(refs, wide, 1, write)

    table = dequant.table(q, LANES)
    return launch.call(
        kernel,
        f"gizquant_decode_{q.scheme.name}",
        (pl.cdiv(q.view.outputs, LANES), pipeline.steps),
        interpret,
        in_specs=[pipeline.specs(), dequant.whole(table), dequant.whole(signs)],
        out_specs=pl.BlockSpec((LANES, pipeline.depth), lambda row, step: (row, step)),
        out_shape=jax.ShapeDtypeStruct((q.view.outputs, columns), dtype),
        scratch_shapes=[pipeline.scratch(), pltpu.VMEM((pipeline.chunk, LANES), jnp.float32)],
    )(pipeline.operands(q), table, signs)
