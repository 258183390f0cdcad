"""Rotating activations on the matrix unit, alone or on their way to INT8."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from gizquant_jax import tiles
from gizquant_jax._formats import activations
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Ref
from gizquant_jax.pallas.tpu import launch
from gizquant_jax.pallas.tpu_target import TpuTarget

_MAX_STEP_TOKENS = 128
_MAX_STEP_INPUTS = 8192


def multiply_by_signs(values: Array, signs: Array, factor: float, terms: int) -> Array:
    """`values @ signs * factor` in float32, inside a kernel. See `common.sign_matrix`."""
    products = [
        jnp.dot(term, signs, preferred_element_type=jnp.float32, precision="default")
        for term in common.bfloat16_terms(values, terms)
    ]
    return sum(products[1:], products[0]) * factor


def _step_shape(x: Array, block_size: int) -> tuple[int, int]:
    """The tokens and inputs of a grid step. The inputs divide those of `x`."""
    blocks = x.shape[1] // block_size
    candidates = range(1, _MAX_STEP_INPUTS // block_size + 1)
    step_blocks = max(count for count in candidates if blocks % count == 0)
    return min(tiles.round_up(len(x), 32), _MAX_STEP_TOKENS), step_blocks * block_size


def _loadable(x: Array) -> Array:
    return x if x.dtype == jnp.bfloat16 else x.astype(jnp.float32)  # TPUs have no float16.


def _for_each_block(
    x_ref: Ref, block_size: int, body: Callable[[Any, Any], Any], carry: Any = None
) -> Any:
    """Loop over `carry = body(slice of a block's inputs, carry)`, unrolled for few tokens."""
    tokens, inputs = x_ref.shape

    def iteration(index: Array, carry: Any) -> Any:
        first_input = pl.multiple_of(index * block_size, block_size)
        return body(pl.ds(first_input, block_size), carry)

    return lax.fori_loop(0, inputs // block_size, iteration, carry, unroll=tokens <= 32)


def rotate(x: Array, rotation: np.ndarray, dtype: DTypeLike, target: TpuTarget) -> Array:
    """`rotation @ block` for each block of `[tokens, columns]`."""
    signs, factor = common.sign_matrix(rotation)
    step_tokens, step_inputs = _step_shape(x, len(signs))
    terms = common.terms_for(dtype)

    def kernel(x_ref: Ref, signs_ref: Ref, out_ref: Ref) -> None:
        def rotate_block(block: pl.Slice, _: None) -> None:
            rotated = multiply_by_signs(x_ref[:, block], signs_ref[...], factor, terms)
            out_ref[:, block] = rotated.astype(out_ref.dtype)

        _for_each_block(x_ref, len(signs), rotate_block)

    spec = pl.BlockSpec((step_tokens, step_inputs), lambda token, step: (token, step))
    rotated = launch.call(
        kernel,
        "gizquant_rotate",
        (pl.cdiv(len(x), step_tokens), x.shape[1] // step_inputs),
        target,
        in_specs=[spec, launch.unblocked_spec(signs)],
        out_specs=spec,
        out_shape=jax.ShapeDtypeStruct(x.shape, jnp.float32 if dtype == jnp.float16 else dtype),
    )(_loadable(x), signs)
    return rotated.astype(dtype)


def _rotate_int8_kernel(factor: float, sweep_steps: int) -> Callable[..., None]:
    def kernel(x_ref: Ref, signs_ref: Ref, codes_ref: Ref, absmax_ref: Ref) -> None:
        tokens, block_size = x_ref.shape[0], signs_ref.shape[0]

        def rotated(block: pl.Slice) -> Array:
            return multiply_by_signs(x_ref[:, block], signs_ref[...], factor, common.FLOAT32_TERMS)

        @pl.when(pl.program_id(1) == 0)
        def clear() -> None:
            absmax_ref[...] = jnp.zeros_like(absmax_ref)

        @pl.when(pl.program_id(1) < sweep_steps)
        def measure() -> None:
            def measure_block(block: pl.Slice, absmax: Array) -> Array:
                return jnp.maximum(absmax, jnp.abs(rotated(block)))

            zeros = jnp.zeros((tokens, block_size), jnp.float32)
            absmax = _for_each_block(x_ref, block_size, measure_block, zeros)
            absmax_ref[...] = jnp.maximum(absmax_ref[...], absmax.max(axis=1, keepdims=True))

        @pl.when(pl.program_id(1) >= sweep_steps)
        def quantize() -> None:
            token_scales = activations.activation_scale(absmax_ref[...])

            def quantize_block(block: pl.Slice, _: None) -> None:
                codes_ref[:, block] = activations.activation_codes(rotated(block), token_scales)

            _for_each_block(x_ref, block_size, quantize_block)

    return kernel


def rotate_int8(x: Array, rotation: np.ndarray, target: TpuTarget) -> tuple[Array, Array]:
    """The rotated rows as INT8 codes, and their scales `[tokens, 1]`.

    A first sweep finds each row's largest magnitude, and a second rotates again and rounds. Rows
    that fit one grid step are fetched only once.
    """
    signs, factor = common.sign_matrix(rotation)
    step_shape = _step_shape(x, len(signs))
    step_tokens, step_inputs = step_shape
    sweep_steps = x.shape[1] // step_inputs
    codes, absmax = launch.call(
        _rotate_int8_kernel(factor, sweep_steps),
        "gizquant_rotate_int8",
        (pl.cdiv(len(x), step_tokens), 2 * sweep_steps),
        target,
        in_specs=[
            pl.BlockSpec(step_shape, lambda token, step: (token, step % sweep_steps)),
            launch.unblocked_spec(signs),
        ],
        out_specs=[
            # The first sweep keeps one block index, so that Pallas writes no codes back during it.
            pl.BlockSpec(
                step_shape, lambda token, step: (token, jnp.maximum(step - sweep_steps, 0))
            ),
            pl.BlockSpec((step_tokens, 1), lambda token, step: (token, 0)),
        ],
        out_shape=[
            jax.ShapeDtypeStruct(x.shape, jnp.int8),
            jax.ShapeDtypeStruct((len(x), 1), jnp.float32),
        ],
    )(_loadable(x), signs)
    return codes, activations.activation_scale(absmax)
