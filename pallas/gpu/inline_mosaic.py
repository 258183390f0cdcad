"""The few operations that see a warpgroup as 128 separate threads.

A *thread array* is `[row-blocks, 64]`, like one slab in tile order: warp `w` has the row-blocks
`w, w + 4, ...`, and lane `l` has positions `l` and `32 + l` of each. Pallas cannot express `prmt`,
a per-thread load, or that some registers already are a `wgmma` operand. Each is a few lines of
Mosaic here, which the interpreter cannot run, beside a twin in plain JAX, which it can.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, vector
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm

from gizquant_jax._core.packing import SLAB
from gizquant_jax.pallas.common import Ref
from gizquant_jax.tiles import ROWS

THREAD_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((4, 32), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)

_MLIR_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32", "int8": "i8"}


def permute_bytes(low: Array, high: Array, selector: Array) -> Array:
    """PTX's `prmt`, for selectors whose nibbles are below 8: each picks one of the 8 bytes."""
    result = jnp.uint32(0)
    for target in range(4):
        source = (selector >> (4 * target)) & 7
        word = jnp.where(source < 4, low, high)
        byte = (word >> (8 * (source & 3))) & 0xFF
        result |= byte << (8 * target)
    return result


def arrange(parts: Sequence[np.ndarray], parts_per_register: int) -> np.ndarray:
    """Group one thread's registers of some thread arrays as a `wgmma` operand has them.

    The result's axes are: each 64 rows, the tile of inputs, the upper or lower 8 of a warp's 16
    rows, and the parts that fill one register of the operand.
    """
    stacked = np.stack([part.reshape(-1, 2) for part in parts], axis=-1)
    input_tiles = len(parts) // parts_per_register
    return stacked.reshape(-1, 2, input_tiles, parts_per_register).transpose(0, 2, 1, 3)


def _scalar(register: ir.Value) -> ir.Value:
    """The one element of a thread array's register."""
    return vector.extract(register, [], [0])


def _is_signed(dtype: DTypeLike) -> bool | None:
    """Mosaic's flag, which is None for floats."""
    if not jnp.issubdtype(dtype, jnp.integer):
        return None
    return bool(jnp.issubdtype(dtype, jnp.signedinteger))


def _from_scalars(
    scalars: Iterable[ir.Value], like: mgpu.FragmentedArray, dtype: DTypeLike
) -> mgpu.FragmentedArray:
    registers = np.empty(like.registers.shape, object)
    for index, scalar in zip(np.ndindex(registers.shape), scalars, strict=True):
        registers[index] = vector.broadcast(ir.VectorType.get((1,), scalar.type), scalar)
    return mgpu.FragmentedArray(
        _registers=registers, _layout=like.layout, _is_signed=_is_signed(dtype)
    )


class Threads(NamedTuple):
    """The threads of a kernel that takes `rows` rows of the weight at a time."""

    rows: int
    interpret: bool

    @property
    def shape(self) -> tuple[int, int]:
        """Of a thread array."""
        return self.rows // ROWS, ROWS * SLAB

    def _inline(
        self, body: Callable[..., Any], arg_types: Sequence[Any], dtype: DTypeLike
    ) -> Callable[..., Array]:
        """Mosaic code that gives a thread array, as a function for a Pallas kernel."""
        result = plgpu.ShapeDtypeStruct(self.shape, jnp.dtype(dtype), layout=THREAD_LAYOUT)
        return plgpu.inline_mgpu(arg_types=tuple(arg_types), return_type=result)(body)

    def full(self, value: int) -> Array:
        return plgpu.layout_cast(jnp.full(self.shape, value, jnp.uint32), THREAD_LAYOUT)

    def iota(self, axis: int) -> Array:
        return plgpu.layout_cast(lax.broadcasted_iota(jnp.uint32, self.shape, axis), THREAD_LAYOUT)

    def row_indices(self) -> Array:
        """The row that each position serves. Four neighbours share one."""
        return self.iota(0) * ROWS + (self.iota(1) >> 2)

    def permute(self, low: Array, high: Array, selector: Array | int) -> Array:
        """`permute_bytes` in one instruction."""
        selector = self.full(selector) if isinstance(selector, int) else selector
        if self.interpret:
            return permute_bytes(low, high, selector)

        def prmt(*registers: ir.Value) -> Any:
            words = [_scalar(register) for register in registers]
            return llvm.inline_asm(words[0].type, words, "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r")

        def body(_: Any, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            results = map(prmt, *(array.registers.flat for array in arrays))
            return _from_scalars(results, arrays[0], jnp.uint32)

        return self._inline(body, [THREAD_LAYOUT] * 3, jnp.uint32)(low, high, selector)

    def gather(self, smem: Ref, indices: Array, offset: int = 0) -> Array:
        """The elements `indices + offset` of a contiguous piece of shared memory."""
        if self.interpret:
            return smem[...].reshape(-1)[indices + offset]
        size = math.prod(smem.shape)

        def body(_: Any, memory: ir.Value, indices: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            flat = mgpu.memref_reshape(memory, (size,))
            from_offset = mgpu.memref_slice(flat, mgpu.ds(offset, size - offset))

            def load(register: ir.Value) -> ir.Value:
                index = arith.index_castui(ir.IndexType.get(), _scalar(register))
                return memref.load(from_offset, [index])

            return _from_scalars(map(load, indices.registers.flat), indices, smem.dtype)

        return self._inline(body, [plgpu.RefType(), THREAD_LAYOUT], smem.dtype)(smem, indices)

    def operand(self, parts: Sequence[Array], dtype: DTypeLike, neighbours: int = 2) -> Array:
        """Thread arrays as a matrix `[rows, inputs]` of `dtype`, with no move between threads.

        Of each tile of `4 * neighbours` inputs, a thread has `neighbours` in one register. The
        parts fill those positions in order; a part wider than `dtype` fills several.
        """
        layout = plgpu.Layout.WGMMA if neighbours == 2 else plgpu.Layout.WGMMA_8BIT
        parts_per_register = neighbours * jnp.dtype(dtype).itemsize // parts[0].dtype.itemsize
        input_tiles = len(parts) // parts_per_register
        shape = (self.rows, input_tiles * SLAB * neighbours)
        if self.interpret:
            stacked = lax.bitcast_convert_type(jnp.stack(parts, axis=-1), dtype)
            by_thread = stacked.reshape(self.rows, SLAB, input_tiles, neighbours)
            return by_thread.swapaxes(1, 2).reshape(shape)

        def relabel(_: Any, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            groups = arrange([array.registers for array in arrays], parts_per_register)
            groups = groups.reshape(-1, parts_per_register)
            joined_type = ir.VectorType.get((parts_per_register,), arrays[0].mlir_dtype)
            element_type = ir.Type.parse(_MLIR_TYPES[jnp.dtype(dtype).name])
            register_type = ir.VectorType.get((neighbours,), element_type)
            registers = np.empty(len(groups), object)
            for index, group in enumerate(groups):
                joined = vector.from_elements(joined_type, [_scalar(part) for part in group])
                registers[index] = vector.bitcast(register_type, joined)
            mosaic_layout = layout.to_mgpu()
            return mgpu.FragmentedArray(
                _registers=registers.reshape(mosaic_layout.registers_shape(shape)),
                _layout=mosaic_layout,
                _is_signed=_is_signed(dtype),
            )

        result = plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), layout=layout)
        inline = plgpu.inline_mgpu(arg_types=(THREAD_LAYOUT,) * len(parts), return_type=result)
        return inline(relabel)(*parts)
