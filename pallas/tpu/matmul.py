"""The fused product: each block is decoded in registers and goes straight to the matrix unit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from gizquant_jax import tiles
from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._formats import activations
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block
from gizquant_jax.pallas.tpu import dequant, launch
from gizquant_jax.pallas.tpu.launch import LANES
from gizquant_jax.pallas.tpu.pipeline import Pipeline, Refs
from gizquant_jax.pallas.tpu.rotate import rotate, rotate_int8

# Up to here, scaling each block's product takes fewer operations than scaling its weights.
_FEW_TOKENS = 48
_MOST_TOKENS = 512


def linear(x: Array, q: Quantized, interpret: bool) -> Array:
    """float32 `[tokens, rows]` for padded activations `[tokens, columns]`."""
    if (
        len(x) <= _MOST_TOKENS // 2
        and common.has_grid_table(q.scheme)
        and common.row_scaled(q.scheme)
    ):
        return _linear_in_two_bytes(x, q, interpret)
    rotation = q.scheme.rotation
    if rotation is not None:
        x = rotate(x, rotation, jnp.bfloat16, interpret)
    return matmul(x.astype(jnp.bfloat16), q, interpret)


def linear_int8(x: Array, q: Quantized, interpret: bool) -> tuple[Array, Array]:
    """The int32 sums of W4A8 arithmetic, and each token's scale."""
    codes, scale = rotate_int8(x, _int8_rotation(q), interpret)
    return matmul(codes, q, interpret), scale


def _int8_rotation(q: Quantized) -> np.ndarray:
    """The format's rotation, with its results in the order of the INT8 weights."""
    rotation, order = common.rotation_of(q.scheme), dequant.INT8_ORDER
    wide = np.kron(np.eye(max(len(order) // len(rotation), 1)), rotation)
    return wide.reshape(-1, len(order), len(wide))[:, order].reshape(wide.shape)


def _linear_in_two_bytes(x: Array, q: Quantized, interpret: bool) -> Array:
    """W4 decodes quickest to INT8, so an activation becomes an INT8 and an INT8 of its rest."""
    rotated = rotate(x, _int8_rotation(q), jnp.float32, interpret)
    coarse, scale = activations.int8_rows(rotated)
    fine = activations.activation_codes(rotated - coarse * scale, scale / 254)
    sums = matmul(jnp.concatenate([coarse, fine]), q, interpret).astype(jnp.float32)
    return (sums[: len(x)] + sums[len(x) :] / 254) * (scale * q.scale_arrays["scale"])


def matmul(x: Array, q: Quantized, interpret: bool) -> Array:
    """The product for bfloat16 or INT8 activations in the format's basis; INT8 in `INT8_ORDER`."""
    scheme, (rows, columns), tokens = q.scheme, q.padded, len(x)
    integer = x.dtype == jnp.int8
    height = tiles.round_up(pl.cdiv(tokens, pl.cdiv(tokens, _MOST_TOKENS)), 32 // x.dtype.itemsize)
    few = height <= _FEW_TOKENS
    lanes = min(tiles.round_up(rows, LANES), 512 if rows >= 4096 else 256)
    pipeline = Pipeline(scheme, columns, lanes, 2048 if few else 512)
    levels, grid = few and scheme.scaled, integer or common.row_scaled(scheme)
    total_type = jnp.int32 if integer else jnp.float32

    def kernel(x_ref: Any, refs: Refs, table_ref: Any, out_ref: Any, wide: Any) -> None:
        step = dequant.Dequantizer.load(table_ref, interpret)

        @pl.when(pl.program_id(2) == 0)
        def clear() -> None:
            out_ref[...] = jnp.zeros_like(out_ref)

        def accumulate(start: Any, blocks: list[Block]) -> None:
            x_blocks = x_ref[:, pl.ds(start, BLOCK_SIZE * len(blocks))]
            total = out_ref[...]
            for number, block in enumerate(blocks):
                weights = step.int8_weights(block) if integer else step.weights(block, levels, grid)
                inputs = x_blocks[:, BLOCK_SIZE * number : BLOCK_SIZE * (number + 1)]
                product = jnp.dot(
                    inputs, weights, preferred_element_type=total_type, precision="default"
                )
                total += product * block.factors(0)[0] if levels else product
            out_ref[...] = total

        if integer and common.has_grid_table(scheme):
            # No encoder writes negative scales, so they get a pass of their own, if there are any.
            negatives = refs.sides["groups"][...].astype(jnp.int32).max() >> 7

            @pl.loop(0, 1 + negatives)
            def one_pass(sign: Array) -> None:
                pipeline.run(refs, wide, 2, accumulate, sign)
                out_ref[...] *= 1 - 2 * negatives
        else:
            pipeline.run(refs, wide, 2, accumulate)
        if grid and not integer:

            @pl.when(pl.program_id(2) == pipeline.steps - 1)
            def scale() -> None:
                out_ref[...] *= refs.sides["scale"][...]

    table = dequant.table(q, lanes)
    x_spec = pl.BlockSpec((height, pipeline.depth), lambda row, token, step: (token, step))
    return launch.call(
        kernel,
        f"gizquant_matmul_{scheme.name}",
        (pl.cdiv(rows, lanes), pl.cdiv(tokens, height), pipeline.steps),
        interpret,
        in_specs=[x_spec, pipeline.specs(), dequant.whole(table)],
        out_specs=pl.BlockSpec((height, lanes), lambda row, token, step: (token, row)),
        out_shape=jax.ShapeDtypeStruct((tokens, rows), total_type),
        scratch_shapes=[pipeline.scratch()],
    )(x, pipeline.operands(q), table)
