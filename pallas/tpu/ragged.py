"""Starting a product's kernel for one matrix, or the same kernel for a stack of experts.

For experts, two index arrays in scalar memory give each grid step its token tile and its expert
(see `token_groups`). An expert without tokens is therefore never copied in.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from gizquant_jax._core.token_groups import Groups
from gizquant_jax.pallas.common import Ref
from gizquant_jax.pallas.tpu import launch
from gizquant_jax.pallas.tpu_target import TpuTarget


class TokenAxis(NamedTuple):
    """The grid's axis of tokens. They are also the last axis but one of `x` and of the result."""

    grid_axis: int
    step_tokens: int
    groups: Groups


def call(
    kernel: Callable[..., None],
    name: str,
    grid: Sequence[int],
    target: TpuTarget,
    token_axis: TokenAxis,
    *,
    in_specs: Sequence[Any],
    out_specs: pl.BlockSpec,
    out_shape: ShapeDtypeStruct,
    scratch_shapes: Sequence[Any] = (),
) -> Callable[..., Array]:
    """`launch.call`, given specs for one matrix. All operands after `x` belong to the weight."""
    axis, step_tokens, groups = token_axis
    if groups is None:
        return launch.call(
            kernel,
            name,
            tuple(grid),
            target,
            in_specs=in_specs,
            out_specs=out_specs,
            out_shape=out_shape,
            scratch_shapes=scratch_shapes,
        )
    *outer_shape, tokens, width = out_shape.shape
    visits = groups.visits(tokens, step_tokens, aligned=True)

    def of_tile(spec: Any) -> pl.BlockSpec:
        def index_map(*arguments: Any) -> Any:
            *position, _, tiles_ref = arguments
            position[axis] = tiles_ref[position[axis]]
            return spec.index_map(*position)

        return pl.BlockSpec(spec.block_shape, index_map)

    def of_expert(spec: Any) -> pl.BlockSpec:
        def index_map(*arguments: Any) -> Any:
            *position, experts_ref, _ = arguments
            return experts_ref[position[axis]], *spec.index_map(*position)

        return pl.BlockSpec((None, *spec.block_shape), index_map)

    def of_visit(spec: Any) -> pl.BlockSpec:
        return pl.BlockSpec(spec.block_shape, lambda *arguments: spec.index_map(*arguments[:-2]))

    def visit_kernel(experts_ref: Ref, tiles_ref: Ref, *refs: Any) -> None:
        kernel(*refs)

    def multiply(*operands: Any) -> Array:
        x_spec, *weight_specs = in_specs
        by_visit = launch.call(
            visit_kernel,
            name,
            (*grid[:axis], jnp.maximum(visits.total, 1), *grid[axis + 1 :]),
            target,
            prefetched=2,
            in_specs=[of_tile(x_spec), *jax.tree.map(of_expert, weight_specs)],
            out_specs=of_visit(out_specs),
            out_shape=out_shape.update(
                shape=(*outer_shape, len(visits.experts) * step_tokens, width)
            ),
            scratch_shapes=scratch_shapes,
        )(visits.experts, visits.first_tokens // step_tokens, *operands)
        return jnp.moveaxis(groups.by_token(visits, jnp.moveaxis(by_visit, -2, 0)), 0, -2)

    return multiply
