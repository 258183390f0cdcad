"""XLA's GEMV for a few tokens on a CPU, in a single pass that never writes a decoded weight."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._backends.xla import scale_reader
from gizquant_jax._core import lookup, packing
from gizquant_jax._core.packing import BLOCK_SIZE, RUN_SIZE, RUNS, SLAB
from gizquant_jax._formats.levels import TableLevels
from gizquant_jax._formats.quantized import TILE_LAYOUT, Quantized
from gizquant_jax._formats.scalar import as_scalar

_MOST_TOKENS = 3
_MOST_UNROLLED_INPUTS = 256
_MOST_CODEBOOK_BYTES = 64
"""A larger codebook is read by gathers, which do not vectorize."""


def suits(q: Quantized, tokens: int) -> bool:
    scheme = q.scheme
    codebook_bytes = 0 if q.codebook is None else q.codebook.size * q.codebook.dtype.itemsize
    return (
        scheme.decoding.is_scalar
        and tokens <= _MOST_TOKENS
        and q.layout != TILE_LAYOUT
        and codebook_bytes <= _MOST_CODEBOOK_BYTES
        and scheme.group_size % RUN_SIZE == 0
        and scheme.superblock_size <= _MOST_UNROLLED_INPUTS
    )


def matmul(x: Array, q: Quantized) -> Array:
    """float32 `[tokens, rows]` for `x` in the format's basis."""
    # Compiling takes memory that grows with the square of one computation's length, and each
    # product has about 800 instructions. A branch that XLA cannot see through keeps them apart.
    always = (q.codes[0, 0] != 0) | (q.codes[0, 0] != 1)
    return lax.cond(
        always,
        lambda: lax.map(lambda token: _matvec(token, q), x),
        lambda: jnp.zeros((len(x), q.padded[0]), jnp.float32),
    )


def _matvec(x: Array, q: Quantized) -> Array:
    """Each partial sum takes the 32 inputs of one word from each slab of a block.

    That much unrolls into one loop over the outputs, which vectorizes and is shared among cores.
    """
    scheme, decoding, (rows, columns) = as_scalar(q.scheme), q.scheme.decoding, q.padded
    superblocks = columns // scheme.superblock_size
    blocks = scheme.superblock_size // BLOCK_SIZE
    # No reshape may follow this slicing: XLA would then stop folding the shifts' constants.
    slabs = jnp.split(q.codes.reshape(superblocks, -1, rows), blocks * scheme.bits, axis=1)
    x = x.reshape(superblocks, blocks * RUNS, SLAB, 2, 1)
    read = scale_reader(scheme, q.scale_arrays)
    factors_of_group = functools.cache(lambda group: scheme.factors(read, group))
    table = scheme.table(q.codebook)
    has_small_table = table is not None and scheme.bits <= 4 and table.dtype == jnp.bfloat16
    is_mirrored = isinstance(decoding.levels, TableLevels) and decoding.levels.mirrored
    four_at_once = is_mirrored and has_small_table

    @functools.cache
    def four_levels(block: int, run: int) -> list[Array]:
        code_bits = packing.extract_bits(slabs[block * scheme.bits :], scheme.bits, run)
        assert table is not None
        return lookup.lookup_four(table, code_bits)

    def level(block: int, run: int, half: int) -> Array:
        if four_at_once:
            later_run, first_run = divmod(run, RUNS // 2)
            return four_levels(block, first_run)[2 * half + later_run]
        codes = packing.extract_msb_aligned(slabs[block * scheme.bits :], scheme.bits, run, half)
        return scheme.levels(q.codebook, codes)

    def term(block: int, run: int, half: int) -> Array:
        value = level(block, run, half)
        if not decoding.scaled:
            group = (BLOCK_SIZE * block + RUN_SIZE * run) // scheme.group_size
            value = scheme.apply_factors(value, *factors_of_group(group))
        return value * x[:, block * RUNS + run, :, half]

    def block_sum(block: int) -> Array:
        runs = sorted(range(RUNS), key=lambda run: run % (RUNS // 2))  # As they are looked up.
        # Two chains of additions hide each other's latency.
        even, odd = ([term(block, run, half) for run in runs] for half in range(2))
        partial = sum(even[1:], even[0]) + sum(odd[1:], odd[0])
        if decoding.scaled:
            partial *= factors_of_group(0)[0]
        # Without these fences, XLA hands the additions to its reduction library and writes every
        # term to memory. jax 0.10 needs the select and later versions the barrier.
        return lax.optimization_barrier(jnp.where(partial == 0, 0, partial)).sum(axis=(0, 1))

    return functools.reduce(jnp.add, map(block_sum, range(blocks)))
