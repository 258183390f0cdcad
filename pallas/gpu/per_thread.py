"""Accesses to memory at each thread's own address, and products within one warp.

Every GPU from Ampere on has these instructions. Values and indices are thread arrays, and as in
`inline_mosaic`, each function has a twin in plain JAX for the interpreter.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm

from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax.pallas.common import Ref
from gizquant_jax.pallas.gpu import assembly, launch
from gizquant_jax.pallas.gpu.assembly import THREAD_LAYOUT
from gizquant_jax.pallas.gpu.inline_mosaic import Threads
from gizquant_jax.pallas.gpu.matrix_cores import BFLOAT16_MMA

QUAD = 4
"""The neighbours that a thread loads or stores at once. Each is in a thread array of its own."""

MMA_ORDER = np.arange(16).reshape(2, 4, 2).transpose(1, 0, 2).ravel()
"""The columns of `mma`'s result, listed as lanes 0 to 3 hold them."""

call = functools.partial(launch.call, detect_races=False)
"""Starts a kernel that uses `store`, with the interpreter's race detection off.

The twin of `store` rewrites the whole result in every program, which looks like a race. The tests
find real races by executing the PTX.
"""


def storable(dtype: DTypeLike) -> np.dtype:
    """The type in which a kernel reads and writes such floats. XLA converts the unusual ones."""
    return jnp.dtype(dtype if jnp.dtype(dtype).name in FLOAT_DTYPES else jnp.float32)


def _scalars(array: mgpu.FragmentedArray) -> list[ir.Value]:
    """A thread's values of a thread array: the two halves of each of its warp's row-blocks."""
    return [assembly.scalar(register) for register in array.registers.flat]


def _joined(scalars: Sequence[ir.Value]) -> ir.Value:
    return vector.from_elements(ir.VectorType.get((len(scalars),), scalars[0].type), scalars)


def _indices(array: mgpu.FragmentedArray) -> list[ir.Value]:
    return [arith.index_castui(ir.IndexType.get(), scalar) for scalar in _scalars(array)]


def _thread_arrays(
    threads: Threads,
    body: Callable[..., Sequence[Sequence[ir.Value]]],
    arg_types: Sequence[Any],
    dtype: DTypeLike,
    count: int,
) -> Callable[..., list[Array]]:
    """Mosaic code as a function that gives `count` thread arrays. Its last argument is one too.

    `body` returns `count` scalars for each of a thread's places, in the order of `_scalars`.
    """

    def inline(_: Any, *args: Any) -> list[mgpu.FragmentedArray]:
        by_array = zip(*body(*args), strict=True)
        return [assembly.from_scalars(scalars, args[-1], dtype) for scalars in by_array]

    result = plgpu.ShapeDtypeStruct(threads.shape, jnp.dtype(dtype), layout=THREAD_LAYOUT)
    return plgpu.inline_mgpu(arg_types=tuple(arg_types), return_type=[result] * count)(inline)


def load(threads: Threads, ref: Ref, row: Array, column: Array, count: int = QUAD) -> list[Array]:
    """`count` neighbours from each `[row, column]` on. Columns are multiples of `count`."""
    if threads.target.interpret:
        matrix = ref[...]
        return [matrix[row, column + offset] for offset in range(count)]

    def body(memory: ir.Value, *where: mgpu.FragmentedArray) -> list[list[ir.Value]]:
        vector_type = ir.VectorType.get((count,), ir.MemRefType(memory.type).element_type)
        vectors = [
            vector.load(vector_type, memory, indices, alignment=count * ref.dtype.itemsize)
            for indices in zip(*map(_indices, where), strict=True)
        ]
        return [[vector.extract(own, [], [index]) for index in range(count)] for own in vectors]

    arg_types = [assembly.read_only_ref(), THREAD_LAYOUT, THREAD_LAYOUT]
    return _thread_arrays(threads, body, arg_types, ref.dtype, count)(ref, row, column)


def store(threads: Threads, ref: Ref, row: Array, column: Array, values: Sequence[Array]) -> None:
    """The inverse of `load`. It skips rows past the last, and rounds float32 to the ref's type."""
    if threads.target.interpret:
        matrix = ref[...]
        for offset, value in enumerate(values):
            matrix = matrix.at[row, column + offset].set(value.astype(ref.dtype), mode="drop")
        ref[...] = matrix
        return

    def body(_: Any, memory: ir.Value, *arrays: mgpu.FragmentedArray) -> None:
        rows, columns, inside, *parts = arrays
        vector_type = ir.VectorType.get((len(parts),), ir.MemRefType(memory.type).element_type)
        places = zip(_indices(rows), _indices(columns), _scalars(inside), strict=True)
        neighbours = zip(*map(_scalars, parts), strict=True)
        for (*indices, wanted), scalars in zip(places, neighbours, strict=True):
            joined = _joined(scalars)
            if joined.type != vector_type:  # One instruction rounds two values of a vector.
                joined = arith.truncf(vector_type, joined)
            with mgpu.when(wanted):
                vector.store(joined, memory, indices, alignment=len(parts) * ref.dtype.itemsize)

    arg_types = (plgpu.RefType(), *[THREAD_LAYOUT] * (3 + len(values)))
    plgpu.inline_mgpu(arg_types=arg_types)(body)(ref, row, column, row < ref.shape[0], *values)


def exchange_buffer(rows: int, columns: int, dtype: DTypeLike) -> Any:
    """Shared memory for `share`. Rows are padded so that neighbours start in different banks."""
    return plgpu.SMEM((rows, columns + (16 if dtype == jnp.int8 else 8)), dtype)


def share(threads: Threads, smem: Ref, first_column: int, operand: Array) -> None:
    """Store a matrix in `wgmma`'s layout into an `exchange_buffer`, for other threads to load."""
    width = operand.shape[1]
    if threads.target.interpret:
        smem[:, first_column : first_column + width] = operand
        return

    def body(_: Any, memory: ir.Value, array: mgpu.FragmentedArray) -> None:
        window = mgpu.memref_slice(memory, (slice(None), mgpu.ds(first_column, width)))
        array.store_untiled(window, optimized=False)

    plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.Layout.WGMMA))(body)(smem, operand)


def _bfloat16_terms(pair: Sequence[ir.Value], count: int) -> list[ir.Value]:
    """Two float32 values as a sum of registers that hold two bfloat16 each."""
    pair_type, int32 = ir.VectorType.get((2,), ir.BF16Type.get()), ir.IntegerType.get_signless(32)
    terms: list[ir.Value] = []
    for _ in range(count):
        term = llvm.bitcast(int32, arith.truncf(pair_type, _joined(pair)))
        terms.append(term)
        # Shifts and masks widen the term, since for `extf` LLVM would round each value again.
        halves = arith.shli(term, mgpu.c(16, int32)), arith.andi(term, mgpu.c(-1 << 16, int32))
        pair = [
            arith.subf(value, llvm.bitcast(value.type, half))
            for value, half in zip(pair, halves, strict=True)
        ]
    return terms


def multiply(
    threads: Threads, left: Sequence[Array], right: Sequence[Array], terms: int
) -> list[Array]:
    """`(left @ right.T)[:, MMA_ORDER]` for the 16 x 16 float32 matrices of each row-block.

    A matrix is four thread arrays, as `load` gives them from 256 values in a row. `left` is rounded
    to bfloat16, and `right` to a sum of `terms` of them.
    """
    if threads.target.interpret:
        a, b = (jnp.stack(parts, axis=-1).reshape(-1, 16, 16) for parts in (left, right))
        product = jnp.einsum("wmk,wnk->wmn", a, b, precision=lax.Precision.HIGHEST)
        by_lane = product.reshape(-1, 16, 2, 4, 2).swapaxes(2, 3).reshape(*threads.shape, QUAD)
        return [by_lane[..., index] for index in range(QUAD)]

    def registers(quad: Sequence[ir.Value], count: int) -> list[tuple[ir.Value, ir.Value]]:
        first, second = _bfloat16_terms(quad[:2], count), _bfloat16_terms(quad[2:], count)
        return list(zip(first, second, strict=True))

    def eight_columns(a: Sequence[ir.Value], quad: Sequence[ir.Value]) -> list[ir.Value]:
        sums = [mgpu.c(0, ir.F32Type.get())] * 4
        for b in reversed(registers(quad, terms)):  # Adding small terms first is more exact.
            types = [value.type for value in sums]
            sums = assembly.emit(BFLOAT16_MMA, types, [*a, *b, *sums], touches_memory=False)
        return sums

    def body(*arrays: mgpu.FragmentedArray) -> list[list[ir.Value]]:
        quads = list(zip(*map(_scalars, arrays), strict=True))
        results = []
        for halves in zip(quads[::2], quads[1::2], strict=True):
            [upper], [lower] = (registers(half[:QUAD], 1) for half in halves)
            a = [upper[0], lower[0], upper[1], lower[1]]
            first, second = (eight_columns(a, half[QUAD:]) for half in halves)
            results += [first[:2] + second[:2], first[2:] + second[2:]]
        return results

    return _thread_arrays(threads, body, [THREAD_LAYOUT] * 8, jnp.float32, QUAD)(*left, *right)


def load_transposed(threads: Threads, smem: Ref) -> Array:
    """The first `threads.rows` columns of a bfloat16 `exchange_buffer`, as an operand's rows."""
    depth, stride = smem.shape
    if threads.target.interpret:
        return smem[:, : threads.rows].T

    def body(memory: ir.Value, offsets: mgpu.FragmentedArray) -> list[list[ir.Value]]:
        text = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];"
        results = []
        for offset in _scalars(offsets)[::2]:
            address = assembly.pointer(memory, offset, smem.dtype.itemsize)
            tiles = assembly.emit(text, [offset.type] * 4, [address], touches_memory=True)
            results += [tiles[::2], tiles[1::2]]
        return results

    # `ldmatrix` takes four tiles of 8 x 8. Lane `8 * tile + r` gives the address of a tile's row r.
    row_block, lane = threads.iota(0), threads.iota(1)
    row = (lane & 7) + 8 * (lane >> 4)
    column = 16 * row_block + (lane & 8)
    load_runs = _thread_arrays(
        threads, body, [assembly.read_only_ref(), THREAD_LAYOUT], jnp.uint32, 2
    )
    pairs = []
    for first_row in range(0, depth, 16):
        pairs += load_runs(smem, (first_row + row) * stride + column)
    return threads.operand(pairs, jnp.bfloat16)
