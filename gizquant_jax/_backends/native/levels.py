"""What the library is told of a format's levels, in the terms of `cpp/levels.h`."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax._formats.levels import FloatLevels, IntegerLevels, TableLevels
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import ScalarFormat, as_scalar


class LevelOptions(NamedTuple):
    level_kind: str
    flip: int = 0
    lowest: int = 0
    """Among "integers", the level of a code is `(code ^ flip) + lowest`."""
    int8_steps: int = 0
    """What makes int8 numbers of the levels when it multiplies them, or 0 if nothing does."""
    mirrored: bool = False
    """Whether the table has only the levels whose sign bit is clear."""
    rounds_table: bool = False
    """Whether the library rounds the table to INT8, as `with_int8_codebook` does."""


def table_of(q: Quantized) -> Array | np.ndarray | None:
    """`[stack or 1, 1, levels]`. It is a leaf or a constant, so XLA computes nothing for it."""
    scheme = as_scalar(q.scheme)
    if q.codebook is None:
        return None if scheme.bits == 16 else _constant_levels(scheme)[None, None]
    table = jax.vmap(scheme.table)(q.codebook)
    if table is None:
        table = jax.vmap(scheme.every_level)(q.codebook)
    return (table if table.dtype == jnp.bfloat16 else table.astype(jnp.float32))[:, None]


def level_options(q: Quantized, centre: int, rounds_table: bool) -> LevelOptions:
    """For the levels less `centre`."""
    scheme = as_scalar(q.scheme)
    if q.codebook is None:
        if isinstance(levels := scheme.decoding.levels, FloatLevels):
            return LevelOptions(levels.dtype)
        return _of_table(_constant_levels(scheme) - centre)
    kind, table = "table", scheme.table(q.codebook[0])
    mirrored = table is not None and scheme.mirrored
    if table is not None and table.dtype == jnp.bfloat16 and not centre:
        kind = "mirrored_bfloat16_table" if mirrored else "bfloat16_table"
    return LevelOptions(
        kind, int8_steps=int(rounds_table), mirrored=mirrored, rounds_table=rounds_table
    )


@functools.cache
def _constant_levels(scheme: ScalarFormat) -> np.ndarray:
    count = 1 << scheme.bits
    match scheme.decoding.levels:
        case IntegerLevels(encoding):
            flip = count // 2 if encoding == "signed" else 0
            table = (np.arange(count) ^ flip) - (0 if encoding == "unsigned" else count // 2)
        case TableLevels(values, mirrored) if values:
            table = np.array([*values, *(-value for value in values if mirrored)])
        case _:
            # Only the format's methods know these. Another thread runs them outside this one's
            # trace and mesh, which `ensure_compile_time_eval` cannot leave within `shard_map`.
            with ThreadPoolExecutor(1) as thread:
                table = np.asarray(thread.submit(scheme.every_level, None).result())
    return table.astype(np.float32)


def _of_table(table: np.ndarray) -> LevelOptions:
    count = len(table)
    # Below 8 bits, the INT8 GEMV may negate a level, and -128 has no negative.
    int8_numbers = np.arange(-128 if count == 256 else -127, 128)
    int8_steps = next((steps for steps in (1, 2) if np.isin(steps * table, int8_numbers).all()), 0)
    for flip in (0, count // 2):
        if int8_steps == 1 and np.array_equal(table, (np.arange(count) ^ flip) + table[flip]):
            return LevelOptions("integers", flip, int(table[flip]), int8_steps)
    kind = "table"
    if np.array_equal(table.astype(jnp.bfloat16), table):
        mirrored = table[count // 2 :].tobytes() == (-table[: count // 2]).tobytes()
        kind = "mirrored_bfloat16_table" if mirrored else "bfloat16_table"
    return LevelOptions(kind, int8_steps=int8_steps if count <= 16 else 0)
