"""Rotating activations on the matrix unit, alone or on their way to INT8."""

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
from gizquant_jax.pallas.tpu import dequant, launch


def turn(values: Array, signs: Array, factor: float, terms: int) -> Array:
    """`values @ signs * factor` in float32, inside a kernel."""
    products = [
        jnp.dot(term, signs, preferred_element_type=jnp.float32, precision="default")
        for term in common.split(values, terms)
    ]
    return sum(products[1:], products[0]) * factor


def _tile(x: Array, size: int) -> tuple[int, int]:
    """The tokens and inputs of a grid step. The inputs divide those of `x`."""
    blocks = x.shape[1] // size
    count = max(count for count in range(1, 8192 // size + 1) if blocks % count == 0)
    return min(tiles.round_up(len(x), 32), 128), count * size


def _loadable(x: Array) -> Array:
    return x if x.dtype == jnp.bfloat16 else x.astype(jnp.float32)  # TPUs have no float16.


def _each_block(x_ref: Any, size: int, body: Any, carry: Any = None) -> Any:
    def trip(number: Array, carry: Any) -> Any:
        return body(pl.ds(pl.multiple_of(number * size, size), size), carry)

    count = x_ref.shape[1] // size
    return lax.fori_loop(0, count, trip, carry, unroll=x_ref.shape[0] <= 32)


def rotate(x: Array, rotation: np.ndarray, dtype: DTypeLike, interpret: bool) -> Array:
    """`rotation @ block` for each block of `[tokens, columns]`."""
    signs, factor = common.sign_matrix(rotation)
    tile, terms = _tile(x, len(signs)), common.terms_for(dtype)

    def kernel(x_ref: Any, signs_ref: Any, out_ref: Any) -> None:
        def body(block: Any, _: None) -> None:
            rotated = turn(x_ref[:, block], signs_ref[...], factor, terms)
            out_ref[:, block] = rotated.astype(out_ref.dtype)

        _each_block(x_ref, len(signs), body)

    spec = pl.BlockSpec(tile, lambda token, step: (token, step))
    return launch.call(
        kernel,
        "gizquant_rotate",
        (pl.cdiv(len(x), tile[0]), x.shape[1] // tile[1]),
        interpret,
        in_specs=[spec, dequant.whole(signs)],
        out_specs=spec,
        out_shape=jax.ShapeDtypeStruct(x.shape, jnp.float32 if dtype == jnp.float16 else dtype),
    )(_loadable(x), signs).astype(dtype)


def rotate_int8(x: Array, rotation: np.ndarray, interpret: bool) -> tuple[Array, Array]:
    """The rotated rows as INT8 codes, and their scales `[tokens, 1]`.

    A first sweep finds each row's largest magnitude, and a second rotates again and rounds. Rows
    that fit one grid step are fetched only once.
    """
    signs, factor = common.sign_matrix(rotation)
    tile = _tile(x, len(signs))
    count = x.shape[1] // tile[1]

    def kernel(x_ref: Any, signs_ref: Any, out_ref: Any, largest_ref: Any) -> None:
        def rotated(block: Any) -> Array:
            return turn(x_ref[:, block], signs_ref[...], factor, 3)

        @pl.when(pl.program_id(1) == 0)
        def clear() -> None:
            largest_ref[...] = jnp.zeros_like(largest_ref)

        @pl.when(pl.program_id(1) < count)
        def measure() -> None:
            def body(block: Any, largest: Array) -> Array:
                return jnp.maximum(largest, jnp.abs(rotated(block)))

            largest = _each_block(x_ref, len(signs), body, jnp.zeros((tile[0], len(signs)), "f4"))
            largest_ref[...] = jnp.maximum(largest_ref[...], largest.max(axis=1, keepdims=True))

        @pl.when(pl.program_id(1) >= count)
        def quantize() -> None:
            scale = activations.activation_scale(largest_ref[...])

            def body(block: Any, _: None) -> None:
                out_ref[:, block] = activations.activation_codes(rotated(block), scale)

            _each_block(x_ref, len(signs), body)

    codes, largest = launch.call(
        kernel,
        "gizquant_rotate_int8",
        (pl.cdiv(len(x), tile[0]), 2 * count),
        interpret,
        in_specs=[
            pl.BlockSpec(tile, lambda token, step: (token, step % count)),
            dequant.whole(signs),
        ],
        out_specs=[
            pl.BlockSpec(tile, lambda token, step: (token, jnp.maximum(step - count, 0))),
            pl.BlockSpec((tile[0], 1), lambda token, step: (token, 0)),
        ],
        out_shape=[
            jax.ShapeDtypeStruct(x.shape, jnp.int8),
            jax.ShapeDtypeStruct((len(x), 1), jnp.float32),
        ],
    )(_loadable(x), signs)
    return codes, activations.activation_scale(largest)
