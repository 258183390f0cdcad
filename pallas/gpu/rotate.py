"""Rotating on the matrix cores, alone or on the way to INT8.

Activations are seen as one long list of blocks, 64 to a warpgroup, so few tokens waste nothing.
A *panel* is 64 columns of a warpgroup's 64 rows.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from gizquant_jax import tiles
from gizquant_jax._formats import activations
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Ref
from gizquant_jax.pallas.gpu import launch
from gizquant_jax.pallas.gpu.launch import WGMMA_ROWS

PANEL = 64

PanelConsumer = Callable[[int, Array], None]
"""Takes a panel's index, and its rotated values in float32."""


def panel_columns(panel: int) -> Any:
    return pl.ds(PANEL * panel, PANEL)


@dataclasses.dataclass(frozen=True)
class TiledRotation:
    """A rotation as the distinct 64 x 64 submatrices of its signs. Hadamard's has at most four."""

    submatrices: np.ndarray
    submatrix_indices: np.ndarray
    """`[input panel, output panel]`: the submatrix that takes the one to the other."""
    factor: float

    @classmethod
    def of(cls, rotation: np.ndarray) -> "TiledRotation":
        signs, factor = common.sign_matrix(rotation)
        panels = len(signs) // PANEL
        grid = signs.astype(np.int8).reshape(panels, PANEL, panels, PANEL).swapaxes(1, 2)
        distinct, indices = np.unique(grid.reshape(-1, PANEL, PANEL), axis=0, return_inverse=True)
        return cls(distinct.astype(jnp.bfloat16), indices.reshape(panels, panels), factor)

    @property
    def panels(self) -> int:
        return len(self.submatrix_indices)

    @property
    def size(self) -> int:
        return PANEL * self.panels

    def scratch(self) -> Any:
        return launch.swizzled(self.submatrices.shape, jnp.bfloat16)

    def apply(
        self,
        submatrices_smem: Ref,
        load_panel: Callable[[int], Array],
        terms: int,
        consume: PanelConsumer,
        first_panel: int = 0,
    ) -> None:
        """Rotate `self.panels` panels from `first_panel` on, each as a sum of bfloat16 terms."""

        def multiply(*accumulators: Ref) -> None:
            for panel, indices in enumerate(self.submatrix_indices, first_panel):
                for term in common.bfloat16_terms(load_panel(panel), terms):
                    for accumulator, index in zip(accumulators, indices, strict=True):
                        plgpu.wgmma(accumulator, term, submatrices_smem.at[int(index)])
                    plgpu.wgmma_wait(0)
            for panel, accumulator in enumerate(accumulators, first_panel):
                consume(panel, accumulator[...] * self.factor)

        accumulator_type = plgpu.ACC((WGMMA_ROWS, PANEL), jnp.float32)
        pl.run_scoped(multiply, *[accumulator_type] * self.panels)


def _call_on_blocks(
    name: str,
    x: Array,
    rotation: TiledRotation,
    terms: int,
    body: Callable[..., None],
    interpret: bool,
    out_type: ShapeDtypeStruct,
    operands: Sequence[Array] = (),
    scratch_types: Sequence[Any] = (),
) -> Array:
    """A kernel that loads 64 blocks of `x`, and leaves the rest to `body(rows, rotate, *refs)`.

    `rows` is the slice of those blocks, and `rotate` takes a `PanelConsumer`. The refs are those
    of `operands`, of the result and of `scratch_types`.
    """
    blocks = launch.pad_to_tiles(x.reshape(-1, rotation.size))

    def kernel(x_ref: Ref, submatrices_ref: Ref, *refs: Ref) -> None:
        *body_refs, x_smem, submatrices_smem, barrier = refs
        rows = pl.ds(lax.axis_index("blocks") * WGMMA_ROWS, WGMMA_ROWS)
        plgpu.copy_gmem_to_smem(x_ref.at[rows], x_smem, barrier)
        plgpu.copy_gmem_to_smem(submatrices_ref, submatrices_smem, barrier)
        plgpu.barrier_wait(barrier)

        def load_panel(panel: int) -> Array:
            return plgpu.load(x_smem.at[:, panel_columns(panel)], layout=plgpu.Layout.WGMMA)

        def rotate_panels(consume: PanelConsumer) -> None:
            rotation.apply(submatrices_smem, load_panel, terms, consume)

        body(rows, rotate_panels, *body_refs)

    return launch.call(
        kernel,
        name,
        {"blocks": pl.cdiv(len(blocks), WGMMA_ROWS)},
        interpret,
        out_type=out_type,
        scratch_types=[
            *scratch_types,
            launch.swizzled((WGMMA_ROWS, rotation.size), x.dtype),
            rotation.scratch(),
            plgpu.Barrier(num_arrivals=2),
        ],
    )(blocks, rotation.submatrices, *operands)


def _rotate_and_convert(
    name: str,
    x: Array,
    rotation: TiledRotation,
    dtype: DTypeLike,
    convert: Callable[..., Array],
    interpret: bool,
    operands: Sequence[Array] = (),
) -> Array:
    """`x` rotated, with each panel passed through `convert(values, rows, *refs of operands)`."""

    def body(rows: pl.Slice, rotate_panels: Callable[[PanelConsumer], None], *refs: Ref) -> None:
        *operand_refs, out_ref, out_smem = refs

        def write_panel(panel: int, values: Array) -> None:
            out_smem[:, panel_columns(panel)] = convert(values, rows, *operand_refs)

        rotate_panels(write_panel)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_smem, out_ref.at[rows])
        plgpu.wait_smem_to_gmem(0)

    blocks = x.size // rotation.size
    out_type = ShapeDtypeStruct((tiles.round_up(blocks, launch.TILE_ROWS), rotation.size), dtype)
    out_buffer = launch.swizzled((WGMMA_ROWS, rotation.size), dtype, slice_columns=PANEL)
    terms = common.terms_for(dtype)
    rotated = _call_on_blocks(
        name, x, rotation, terms, body, interpret, out_type, operands, [out_buffer]
    )
    return rotated[:blocks].reshape(x.shape)


def rotate(x: Array, rotation: np.ndarray, dtype: DTypeLike, interpret: bool) -> Array:
    """`rotation @ block` for each block of `[tokens, columns]`."""

    def convert(values: Array, _: pl.Slice) -> Array:
        return values.astype(dtype)

    tiled = TiledRotation.of(rotation)
    return _rotate_and_convert("gizquant_rotate", x, tiled, dtype, convert, interpret)


def _rotated_absmax(x: Array, rotation: TiledRotation, interpret: bool) -> Array:
    """The largest magnitude in each rotated block, padded to a multiple of 64 blocks."""

    def body(rows: pl.Slice, rotate_panels: Callable[[PanelConsumer], None], out_ref: Ref) -> None:
        absmax: Array | None = None

        def measure_panel(panel: int, values: Array) -> None:
            nonlocal absmax
            magnitudes = jnp.abs(values)
            absmax = magnitudes if absmax is None else jnp.maximum(magnitudes, absmax)
            if panel == rotation.panels - 1:
                out_ref[rows] = absmax.max(axis=1)

        rotate_panels(measure_panel)

    padded_blocks = tiles.round_up(x.size // rotation.size, WGMMA_ROWS)
    out_type = ShapeDtypeStruct((padded_blocks,), jnp.float32)
    terms = common.FLOAT32_TERMS
    return _call_on_blocks("gizquant_rotated_peak", x, rotation, terms, body, interpret, out_type)


def _round_panel_to_int8(values: Array, rows: pl.Slice, block_scales_ref: Ref) -> Array:
    layout = plgpu.Layout.WGMMA
    scales = plgpu.load(block_scales_ref.at[rows], layout=layout.reduce(1), optimized=False)
    scales = plgpu.layout_cast(lax.broadcast_in_dim(scales, values.shape, (0,)), layout)
    return activations.activation_codes(values, scales)


def rotate_int8(x: Array, rotation: np.ndarray, interpret: bool) -> tuple[Array, Array]:
    """The rotated rows as INT8 codes, and their scales `[tokens, 1]`.

    One kernel finds each block's largest magnitude, and another rotates again and rounds, so that
    the rotated floats are never written.
    """
    tiled = TiledRotation.of(rotation)
    blocks = x.size // tiled.size
    block_absmax = _rotated_absmax(x, tiled, interpret)
    token_absmax = block_absmax[:blocks].reshape(len(x), -1).max(axis=1, keepdims=True)
    token_scales = activations.activation_scale(token_absmax)
    block_scales = jnp.repeat(token_scales[:, 0], blocks // len(x))
    block_scales = jnp.pad(block_scales, (0, len(block_absmax) - blocks), constant_values=1)
    codes = _rotate_and_convert(
        "gizquant_rotate_int8", x, tiled, jnp.int8, _round_panel_to_int8, interpret, [block_scales]
    )
    return codes, token_scales
