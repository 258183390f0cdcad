"""What a program of a product takes, for one matrix or for a stack of experts.

For experts, the launch grid's token axis counts visits: pairs of an expert and a tile of tokens
(see `token_groups`). The axis is sized for the worst case, and its spare programs copy no weights.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from gizquant_jax._core.token_groups import Groups
from gizquant_jax.pallas.common import Ref
from gizquant_jax.pallas.gpu.pipeline import WeightRefs


class Tiling(NamedTuple):
    """`tokens` in all, of which a program takes `tile`."""

    tokens: int
    tile: int
    groups: Groups

    @property
    def programs(self) -> int:
        if self.groups is None:
            return pl.cdiv(self.tokens, self.tile)
        return self.groups.most_visits(self.tokens, self.tile)

    def operand(self) -> Array | None:
        """What `Work.load` reads: each program's expert or -1, and its tile, `[2, programs]`."""
        if self.groups is None:
            return None
        visits = self.groups.visits(self.tokens, self.tile, aligned=True)
        experts = jnp.where(jnp.arange(self.programs) < visits.total, visits.experts, -1)
        return jnp.stack([experts, visits.first_tokens // self.tile])

    def by_token(self, tiles: Array) -> Array:
        """`[tokens, ...]` from the programs' results, `[programs * tile, ...]`."""
        if self.groups is None:
            return tiles[: self.tokens]
        return self.groups.by_token(self.groups.visits(self.tokens, self.tile, aligned=True), tiles)


class Work(NamedTuple):
    """Within a kernel, the program's own matrix, its tile of tokens, and how many steps to take."""

    weight: WeightRefs
    tile: Array
    steps: Array

    @classmethod
    def load(cls, tiling_ref: Ref, weight: WeightRefs, steps: Array) -> "Work":
        program = lax.axis_index("tokens")
        if tiling_ref is None:
            return cls(weight, program, steps)
        expert = tiling_ref[0, program]
        matrix = jax.tree.map(lambda ref: ref.at[jnp.maximum(expert, 0)], weight)
        return cls(matrix, tiling_ref[1, program], jnp.where(expert < 0, 0, steps))


def one_matrix(operands: WeightRefs, groups: Groups) -> WeightRefs:
    """The types of a single matrix's operands."""
    stack_dims = 0 if groups is None else 1
    return jax.tree.map(
        lambda operand: jax.ShapeDtypeStruct(operand.shape[stack_dims:], operand.dtype), operands
    )
