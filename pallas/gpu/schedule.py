"""How the fused product is cut into programs, so that they fit a GPU and fill it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from gizquant_jax import tiles
from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._core.token_groups import Groups
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax.pallas import common
from gizquant_jax.pallas.gpu import launch, ragged, staging
from gizquant_jax.pallas.gpu.inline_mosaic import Threads
from gizquant_jax.pallas.gpu.launch import WGMMA_ROWS
from gizquant_jax.pallas.gpu.pipeline import Pipeline, WeightRefs, shared_bytes
from gizquant_jax.pallas.gpu_target import GpuTarget

_RESERVED_BYTES = 1024
"""The shared memory that a multiprocessor keeps for itself, for each program."""

_MAX_RESIDENT_PROGRAMS = 2
"""A thread may use 255 registers, so a multiprocessor is only sure to hold this many programs."""

_MAX_SPLITS = 16

_START_UP_INPUTS = 512
"""A program's wait for its first chunk, as the number of inputs that it could decode meanwhile."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A program takes the pipeline's rows, `tokens` tokens, and one split of the inputs."""

    pipeline: Pipeline
    tokens: int
    staged: bool
    """Whether the activations come through `staging`, and not with the pipeline's copies."""
    scratch_types: list[Any]
    grid: dict[str, int]

    @property
    def splits(self) -> int:
        return self.grid["splits"]


def resident_programs(scratch_types: Any, target: GpuTarget) -> int:
    """How many programs a multiprocessor runs at once. 0 means that none fits."""
    needed = shared_bytes(scratch_types) + _RESERVED_BYTES
    return min((target.shared_bytes + _RESERVED_BYTES) // needed, _MAX_RESIDENT_PROGRAMS)


def choose_splits(
    programs: int, steps: int, step_length: int, scratch_types: Any, target: GpuTarget
) -> int:
    """Into how many parts to cut a sum (split-K), so that the last wave is nearly full."""
    wave = target.multiprocessors * resident_programs(scratch_types, target)

    def cost(splits: int) -> int:
        length = pl.cdiv(steps, splits) * step_length
        return pl.cdiv(programs * splits, wave) * (length + _START_UP_INPUTS)

    return min(range(1, min(steps, _MAX_SPLITS) + 1), key=cost)


def _shapes(
    tokens: int, rows_in_word: int, target: GpuTarget
) -> Iterator[tuple[int, int, int, int]]:
    """A program's tokens, rows, stages and longest chunk, from the most efficient down."""
    for most_tokens in (128, 64, 32) if target.wgmma else (64, 32):
        even_share = pl.cdiv(tokens, pl.cdiv(tokens, most_tokens))
        program_tokens = tiles.round_up(even_share, 16 if tokens > 8 else 8)
        rows = 2 * WGMMA_ROWS if program_tokens * rows_in_word <= 64 else WGMMA_ROWS
        for chunk_inputs in (common.MAX_UNROLLED_INPUTS, BLOCK_SIZE):
            for stages in (3, 2):
                yield program_tokens, rows, stages, chunk_inputs
    yield program_tokens, WGMMA_ROWS, 2, BLOCK_SIZE


def choose(
    q: Quantized,
    operands: WeightRefs,
    tokens: int,
    dtype: DTypeLike,
    target: GpuTarget,
    groups: Groups = None,
) -> Schedule:
    """The schedule for a product whose matrix cores take `dtype`."""
    rows_in_word = q.scheme.rows_in_word
    rows, columns = q.padded[0] // rows_in_word, q.padded[1] * rows_in_word
    operands = ragged.one_matrix(operands, groups)
    tile = tokens if groups is None else groups.aligned_tile(tokens)
    staged = tokens <= staging.MAX_TOKENS and dtype == jnp.bfloat16

    def schedule(program_tokens: int, program_rows: int, stages: int, inputs: int) -> Schedule:
        threads = Threads(program_rows, target)
        pipeline = Pipeline(q.scheme, columns, threads, stages, inputs)
        x_shape = (program_tokens, pipeline.chunk_inputs // rows_in_word)
        scratch_types = [
            pipeline.scratch(operands, other_copies=0 if staged else 1),
            launch.swizzled(x_shape if staged else (stages, *x_shape), dtype),
        ]
        tiling = ragged.Tiling(tokens, program_tokens, groups)
        programs = {"tokens": tiling.programs, "rows": pl.cdiv(rows, program_rows)}
        return Schedule(pipeline, program_tokens, staged, scratch_types, {"splits": 1} | programs)

    def speed(plan: Schedule) -> float:
        # A second resident program hides latency, but each tile of tokens decodes the weight again.
        return resident_programs(plan.scratch_types, target) / plan.grid["tokens"]

    best = max((schedule(*shape) for shape in _shapes(tile, rows_in_word, target)), key=speed)
    pipeline, programs = best.pipeline, best.grid["tokens"] * best.grid["rows"]
    splits = choose_splits(
        programs, pipeline.chunks, pipeline.chunk_inputs, best.scratch_types, target
    )
    return dataclasses.replace(best, grid=best.grid | {"splits": splits})
