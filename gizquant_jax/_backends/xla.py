"""Decoding and multiplying one matrix in plain XLA: the reference for the kernels.

Everything here works through a weight a few rows at a time, so temporaries stay small.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from gizquant_jax import rotation, tiles
from gizquant_jax._core import lookup, packing
from gizquant_jax._core.narrow_floats import widen
from gizquant_jax._core.packing import BLOCK_SIZE, RUNS, SLAB
from gizquant_jax._formats.base import Format, ScaleReader
from gizquant_jax._formats.quantized import TILE_LAYOUT, Quantized


def rows_at_once(columns: int, budget: int, multiple: int) -> int:
    """How many rows hold about `budget` weights."""
    return max(budget // max(columns, 1) // multiple, 1) * multiple


def _side_reader(scheme: Format, sides: Mapping[str, Array]) -> ScaleReader:
    """Reads every span at once: `[spans, 1, rows]`, or `[spans, values, rows]` for a slice."""

    def read(name: str, index: Any = 0) -> Array:
        side = sides[name]
        side = side.reshape(-1, scheme.scale_specs[name].values_per_superblock or 1, side.shape[-1])
        side = side[:, index] if isinstance(index, slice) else side[:, index : index + 1]
        if side.dtype == jnp.float8_e4m3fn:  # XLA's own conversion does not vectorize.
            return widen(side.view(jnp.uint8).astype(jnp.uint32) << 24, side.dtype)
        floating = jnp.issubdtype(side.dtype, jnp.floating)
        return side.astype(jnp.float32 if floating else jnp.uint32)

    return read


def factors(scheme: Format, sides: Mapping[str, Array], columns: int) -> list[Array]:
    """The factors of all groups, each `[groups, rows]`."""
    read, count = _side_reader(scheme, sides), scheme.superblock_size // scheme.group_size
    if all(side.values_per_superblock in (0, count) for side in scheme.scale_specs.values()):
        found = list(scheme.factors(read, slice(None)))
    else:
        groups = [scheme.factors(read, group) for group in range(count)]
        found = [jnp.concatenate(parts, axis=1) for parts in zip(*groups, strict=True)]
    shape = (columns // scheme.superblock_size, count)
    return [jnp.broadcast_to(f, (*shape, f.shape[-1])).reshape(-1, f.shape[-1]) for f in found]


def to_basis(values: Array, scheme: Format, columns: int) -> Array:
    """Rows of inputs, padded to `columns` and rotated to the format's basis, in float32."""
    values = jnp.pad(values.astype(jnp.float32), ((0, 0), (0, columns - values.shape[1])))
    return values if scheme.rotation is None else rotation.transform(values, scheme.rotation)


def from_basis(values: Array, scheme: Format, inputs: int) -> Array:
    """The inverse of `to_basis`."""
    if scheme.rotation is not None:
        values = rotation.transform(values, scheme.rotation.T)
    return values[:, :inputs]


Piece = tuple[Array, list[Array]]
"""Some rows' words, with outputs last, and their factors."""


def _piece(q: Quantized, start: Array, count: int) -> Piece:
    """`count` of the padded rows. Both numbers are multiples of 16."""
    if q.layout == TILE_LAYOUT:
        codes = lax.dynamic_slice_in_dim(q.codes, start // tiles.ROWS, count // tiles.ROWS)
    else:
        codes = lax.dynamic_slice_in_dim(q.codes, start, count, axis=1)
    sides = {
        k: lax.dynamic_slice_in_dim(side, start, count, axis=1)
        for k, side in q.scale_arrays.items()
    }
    return q.replace(codes=codes).words, factors(q.scheme, sides, q.padded[1])


def _beside_codes(factor: Array, grain: int) -> Array:
    """A factor `[groups, rows]`, ready to broadcast against unpacked codes."""
    shared = math.gcd(grain, BLOCK_SIZE)
    if shared < 8:
        return jnp.repeat(factor, grain, axis=0).reshape(-1, *packing.BLOCK_SHAPE, factor.shape[1])
    digits = (BLOCK_SIZE // shared).bit_length() - 1
    factor = jnp.repeat(factor, grain // shared, axis=0)
    return factor.reshape(-1, *[2] * digits, *[1] * (6 - digits), factor.shape[1])


def values(q: Quantized, piece: Piece | None = None, *, grid: bool = False) -> Array:
    """The padded matrix in the format's basis, or its INT8 grid: float32 `[columns, rows]`."""
    scheme: Any = q.scheme
    words, group_factors = piece or (q.words, factors(scheme, q.scale_arrays, q.padded[1]))
    levels = scheme.levels(q.codebook, packing.unpack_msb_aligned(words, scheme.bits))
    group_factors = [_beside_codes(factor, scheme.group_size) for factor in group_factors]
    return (scheme.grid if grid else scheme.apply_factors)(levels, *group_factors).reshape(
        -1, words.shape[1]
    )


def _fold(
    q: Quantized, budget: int, step: Callable[[Any, Piece, Array, Array], Any], total: Any
) -> Any:
    """`step(total, piece, start, first)` for each piece. Its rows from `first` on are new.

    Each trip cuts out the next one's piece. Were that fused with the decoding, a CPU would work
    out the factors again for every weight, and would not vectorize.
    """
    rows, columns = q.padded
    count = min(rows_at_once(columns, budget, 128), rows)

    # The checkpoint keeps decoded rows from being saved for a backward pass.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def trip(state: tuple[Any, Piece], first: Array) -> tuple[tuple[Any, Piece], None]:
        start, following = (jnp.minimum(at, rows - count) for at in (first, first + count))
        return (step(*state, start, first), _piece(q, following, count)), None

    firsts = jnp.arange(0, rows, count, dtype=jnp.int32)
    return lax.scan(trip, (total, _piece(q, firsts[0], count)), firsts)[0][0]


def decode(q: Quantized, dtype: DTypeLike, budget: int) -> Array:
    """The padded matrix `[rows, columns]` in its original basis, or for int8 its grid."""

    def write(whole: Array, piece: Piece, start: Array, _: Array) -> Array:
        part = values(q, piece, grid=dtype == jnp.int8).T
        part = part if dtype == jnp.int8 else from_basis(part, q.scheme, q.padded[1])
        return lax.dynamic_update_slice_in_dim(whole, part.astype(dtype), start, 0)

    return _fold(q, budget, write, jnp.zeros(q.padded, dtype))


def matmul(x: Array, q: Quantized, budget: int, precision: lax.Precision | None = None) -> Array:
    """`[tokens, rows]` for `x` in the format's basis, decoding `budget` weights a step.

    INT8 activations meet the INT8 grid, and give int32. Others give float32.
    """
    whole = x.dtype == jnp.int8

    def write(y: Array, piece: Piece, start: Array, _: Array) -> Array:
        part = values(q, piece, grid=whole).astype(x.dtype)
        product = jnp.dot(x, part, precision=precision, preferred_element_type=y.dtype)
        return lax.dynamic_update_slice_in_dim(y, product, start, 1)

    zeros = jnp.zeros((x.shape[0], q.padded[0]), jnp.int32 if whole else jnp.float32)
    return _fold(q, budget, write, zeros)


def transposed_matmul(
    y: Array, q: Quantized, budget: int, precision: lax.Precision | None
) -> Array:
    """float32 `[tokens, columns]` in the format's basis, for `y` of `[tokens, rows]`."""

    def add(total: Array, piece: Piece, start: Array, first: Array) -> Array:
        part = values(q, piece).astype(y.dtype).T
        cotangents = lax.dynamic_slice_in_dim(y, start, len(part), axis=1)
        cotangents = jnp.where(start + jnp.arange(len(part))[None] >= first, cotangents, 0)
        return total + jnp.dot(cotangents, part, precision=precision, preferred_element_type="f4")

    return _fold(q, budget, add, jnp.zeros((y.shape[0], q.padded[1]), jnp.float32))


def can_stream(q: Quantized) -> bool:
    """Whether `matvec` suits this weight: gathers do not vectorize, and a run shares factors."""
    gathers = q.codebook is not None and q.codebook.shape[-1] * q.codebook.dtype.itemsize > 64
    return (
        q.layout != TILE_LAYOUT
        and not gathers
        and q.scheme.group_size % 8 == 0
        and q.scheme.superblock_size <= 256
    )


def matvec(x: Array, q: Quantized) -> Array:
    """`matmul` for one token on a CPU, in a single pass that never writes a decoded weight.

    Each partial sum takes the 32 inputs of one word from each slab. That much unrolls into one
    loop over the outputs, which vectorizes and is shared among the cores.
    """
    scheme, (rows, columns) = q.scheme, q.padded
    spans, blocks = columns // scheme.superblock_size, scheme.superblock_size // BLOCK_SIZE
    # No reshape may follow this slicing: XLA would then stop folding the shifts' constants.
    slabs = jnp.split(q.codes.reshape(spans, -1, rows), blocks * scheme.bits, axis=1)
    x = x.reshape(spans, blocks * RUNS, SLAB, 2, 1)
    factors_of_group = functools.cache(
        functools.partial(scheme.factors, _side_reader(scheme, q.scale_arrays))
    )

    @functools.cache
    def four(block: int, run: int) -> list[Array]:
        planes = packing.extract_bits(slabs[block * scheme.bits :], scheme.bits, run)
        return lookup.lookup_four(q.codebook, planes)

    def level(block: int, run: int, half: int) -> Array:
        if scheme.mirrored and scheme.bits <= 4 and q.codebook.dtype == jnp.bfloat16:
            return four(block, run % 8)[2 * half + run // 8]
        words = slabs[block * scheme.bits :]
        return scheme.levels(q.codebook, packing.extract_msb_aligned(words, scheme.bits, run, half))

    def term(block: int, run: int, half: int) -> Array:
        value = level(block, run, half)
        if not scheme.scaled:
            value = scheme.apply_factors(
                value, *factors_of_group((BLOCK_SIZE * block + 8 * run) // scheme.group_size)
            )
        return value * x[:, block * RUNS + run, :, half]

    def block_sum(block: int) -> Array:
        # Two chains of additions hide each other's latency.
        runs = sorted(range(RUNS), key=lambda run: run % 8)
        even, odd = ([term(block, run, half) for run in runs] for half in range(2))
        partial = sum(even[1:], even[0]) + sum(odd[1:], odd[0])
        if scheme.scaled:
            partial *= factors_of_group(0)[0]
        # Without these fences, XLA hands the additions to its reduction library and writes every
        # term to memory. jax 0.10 needs the select and later versions the barrier.
        return lax.optimization_barrier(jnp.where(partial == 0, 0, partial)).sum(axis=(0, 1))

    return functools.reduce(jnp.add, map(block_sum, range(blocks)))
