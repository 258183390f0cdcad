"""Rotating on the matrix cores, alone or on the way to INT8.

Activations are seen as one long list of blocks, 64 to a warpgroup, so few tokens waste nothing.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from gizquant_jax import tiles
from gizquant_jax._formats import activations
from gizquant_jax.pallas import common
from gizquant_jax.pallas.gpu import launch

PIECE = 64
"""The side of the squares that a rotation is cut into, and the rows that `wgmma` takes."""


@dataclasses.dataclass(frozen=True)
class Turn:
    """A rotation as the distinct squares of its matrix. A Hadamard matrix has at most four."""

    squares: np.ndarray
    choice: np.ndarray
    """The square that takes each piece of the inputs to each piece of the outputs."""
    factor: float

    @classmethod
    def of(cls, rotation: np.ndarray) -> "Turn":
        signs, factor = common.sign_matrix(rotation)
        count = len(signs) // PIECE
        cut = signs.astype(np.int8).reshape(count, PIECE, count, PIECE).swapaxes(1, 2)
        squares, choice = np.unique(cut.reshape(-1, PIECE, PIECE), axis=0, return_inverse=True)
        return cls(squares.astype(jnp.bfloat16), choice.reshape(count, count), factor)

    @property
    def size(self) -> int:
        return PIECE * len(self.choice)

    def scratch(self) -> Any:
        return launch.swizzled(self.squares.shape, jnp.bfloat16)

    def apply(
        self,
        squares: Any,
        piece: Callable[[int], Array],
        terms: int,
        use: Callable[[int, Array], None],
    ) -> None:
        """Call `use(number, values)` for each float32 piece of the rotated `piece(number)`s."""

        def accumulate(*totals: Any) -> None:
            for number, choices in enumerate(self.choice):
                for term in common.split(piece(number), terms):
                    for total, choice in zip(totals, choices, strict=True):
                        plgpu.wgmma(total, term, squares.at[int(choice)])
                    plgpu.wgmma_wait(0)
            for number, total in enumerate(totals):
                use(number, total[...] * self.factor)

        pl.run_scoped(accumulate, *[plgpu.ACC((PIECE, PIECE), jnp.float32) for _ in self.choice])


def columns(number: int) -> Any:
    return pl.ds(PIECE * number, PIECE)


def _rotating(
    name: str,
    x: Array,
    turn: Turn,
    terms: int,
    finish: Any,
    interpret: bool,
    *more: Array,
    **types: Any,
) -> Array:
    """Run `finish(rows, rotate, *refs)` for each 64 blocks, where `rotate` takes `Turn`'s `use`."""
    blocks = launch.whole_tiles(x.reshape(-1, turn.size))

    def kernel(x_ref: Any, squares_ref: Any, *refs: Any) -> None:
        *outputs, x_held, squares, arrived = refs
        rows = pl.ds(lax.axis_index("blocks") * PIECE, PIECE)
        plgpu.copy_gmem_to_smem(x_ref.at[rows], x_held, arrived)
        plgpu.copy_gmem_to_smem(squares_ref, squares, arrived)
        plgpu.barrier_wait(arrived)

        def piece(number: int) -> Array:
            return plgpu.load(x_held.at[:, columns(number)], layout=plgpu.Layout.WGMMA)

        finish(rows, lambda use: turn.apply(squares, piece, terms, use), *outputs)

    scratch = [
        launch.swizzled((PIECE, turn.size), x.dtype),
        turn.scratch(),
        plgpu.Barrier(num_arrivals=2),
    ]
    types["scratch_types"] = [*types.get("scratch_types", ()), *scratch]
    grid = {"blocks": pl.cdiv(len(blocks), PIECE)}
    return launch.call(kernel, name, grid, interpret, **types)(blocks, turn.squares, *more)


def _written(
    name: str, x: Array, turn: Turn, dtype: DTypeLike, convert: Any, interpret: bool, *more: Array
) -> Array:
    """The rotated blocks, each piece passed through `convert(values, rows, *more)`."""

    def finish(rows: pl.Slice, rotate: Any, *refs: Any) -> None:
        *others, out_ref, out_held = refs

        def write(number: int, values: Array) -> None:
            out_held[:, columns(number)] = convert(values, rows, *others)

        rotate(write)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_held, out_ref.at[rows])
        plgpu.wait_smem_to_gmem(0)

    count = x.size // turn.size
    out_type = jax.ShapeDtypeStruct((tiles.round_up(count, launch.TILE_ROWS), turn.size), dtype)
    room = [launch.swizzled((PIECE, turn.size), dtype, PIECE)]
    terms = common.terms_for(dtype)
    out = _rotating(
        name, x, turn, terms, finish, interpret, *more, out_type=out_type, scratch_types=room
    )
    return out[:count].reshape(x.shape)


def rotate(x: Array, rotation: np.ndarray, dtype: DTypeLike, interpret: bool) -> Array:
    """`rotation @ block` for each block of `[tokens, columns]`."""

    def convert(values: Array, _: pl.Slice) -> Array:
        return values.astype(dtype)

    return _written("gizquant_rotate", x, Turn.of(rotation), dtype, convert, interpret)


def rotate_int8(x: Array, rotation: np.ndarray, interpret: bool) -> tuple[Array, Array]:
    """The rotated rows as INT8 codes, and their scales `[tokens, 1]`.

    One kernel finds each block's largest magnitude, and another rotates again and rounds, so that
    the rotated floats are never written.
    """
    turn = Turn.of(rotation)
    count = x.size // turn.size
    room = jax.ShapeDtypeStruct((PIECE * pl.cdiv(count, PIECE),), jnp.float32)

    def measure(rows: pl.Slice, rotate: Any, out_ref: Any) -> None:
        largest: list[Array] = []

        def note(number: int, values: Array) -> None:
            largest.append(jnp.maximum(jnp.abs(values), largest[-1]) if number else jnp.abs(values))
            if number == len(turn.choice) - 1:
                out_ref[rows] = largest[-1].max(axis=1)

        rotate(note)

    def convert(values: Array, rows: pl.Slice, scales_ref: Any) -> Array:
        scales = plgpu.load(
            scales_ref.at[rows], layout=plgpu.Layout.WGMMA.reduce(1), optimized=False
        )
        scales = plgpu.layout_cast(
            lax.broadcast_in_dim(scales, values.shape, (0,)), plgpu.Layout.WGMMA
        )
        return activations.activation_codes(values, scales)

    largest = _rotating("gizquant_rotated_peak", x, turn, 3, measure, interpret, out_type=room)
    scale = activations.activation_scale(
        largest[:count].reshape(len(x), -1).max(axis=1, keepdims=True)
    )
    each = jnp.repeat(scale[:, 0], count // len(x))
    each = jnp.pad(each, (0, room.size - count), constant_values=1)
    return _written("gizquant_rotate_int8", x, turn, jnp.int8, convert, interpret, each), scale
