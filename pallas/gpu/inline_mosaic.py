"""The few operations that see a warpgroup as 128 separate threads.

A *thread array* is `[row-blocks, 64]`, like one slab in tile order: warp `w` has the row-blocks
`w, w + 4, ...`, and lane `l` has positions `l` and `32 + l` of each. Pallas cannot express `prmt`,
a per-thread load, or that some registers already are a matrix operand. Each is a few lines of
Mosaic here, which the interpreter cannot run, beside a twin in plain JAX, which it can.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import vector
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm

from gizquant_jax._core.packing import SLAB
from gizquant_jax.pallas.common import Ref
from gizquant_jax.pallas.gpu import assembly
from gizquant_jax.pallas.gpu.assembly import THREAD_LAYOUT
from gizquant_jax.pallas.gpu_target import GpuTarget
from gizquant_jax.tiles import ROWS


def permute_bytes(low: Array, high: Array, selector: Array) -> Array:
    """PTX's `prmt`. Each nibble picks one of the 8 bytes, or from 8 up, 8 copies of its top bit."""
    result = jnp.uint32(0)
    for target in range(4):
        nibble = selector >> (4 * target)
        word = jnp.where(nibble & 4, high, low)
        byte = (word >> (8 * (nibble & 3))) & 0xFF
        result |= jnp.where(nibble & 8, (byte >> 7) * 0xFF, byte) << (8 * target)
    return result


def flip_masked(words: Array, bits: Array, mask: Array) -> Array:
    """A function for `Threads.logic`, which puts a field into a word."""
    return words ^ (bits & mask)


def arrange(parts: Sequence[np.ndarray], parts_per_register: int) -> np.ndarray:
    """Group one thread's registers of some thread arrays as a `wgmma` operand has them.

    The result's axes are: each 64 rows, the tile of inputs, the upper or lower 8 of a warp's 16
    rows, and the parts that fill one register of the operand.
    """
    stacked = np.stack([part.reshape(-1, 2) for part in parts], axis=-1)
    input_tiles = len(parts) // parts_per_register
    return stacked.reshape(-1, 2, input_tiles, parts_per_register).transpose(0, 2, 1, 3)


class Threads(NamedTuple):
    """The threads of a kernel that takes `rows` rows of the weight at a time."""

    rows: int
    target: GpuTarget

    @property
    def shape(self) -> tuple[int, int]:
        """Of a thread array."""
        return self.rows // ROWS, ROWS * SLAB

    def full(self, value: int) -> Array:
        return plgpu.layout_cast(jnp.full(self.shape, value, jnp.uint32), THREAD_LAYOUT)

    def iota(self, axis: int) -> Array:
        return plgpu.layout_cast(lax.broadcasted_iota(jnp.uint32, self.shape, axis), THREAD_LAYOUT)

    def row_indices(self) -> Array:
        """The row that each position serves. Four neighbours share one."""
        return self.iota(0) * ROWS + (self.iota(1) >> 2)

    def as_array(self, value: Array | int) -> Array:
        return self.full(value) if isinstance(value, int) else value

    def permute(self, low: Array, high: Array, selector: Array | int) -> Array:
        """`permute_bytes` in one instruction."""
        operands = low, high, self.as_array(selector)
        if self.target.interpret:
            return permute_bytes(*operands)
        return assembly.instruction("prmt.b32 $0, $1, $2, $3;", [jnp.uint32], *operands)[0]

    def logic(self, function: Callable[..., Any], *operands: Array | int) -> Array:
        """A bitwise function of three words, in one instruction.

        The compiler would use two instructions wherever two of the words are constants.
        """
        words = [self.as_array(operand) for operand in operands]
        if self.target.interpret:
            return function(*words)
        truth_table = function(0xF0, 0xCC, 0xAA) & 0xFF
        text = f"lop3.b32 $0, $1, $2, $3, {truth_table};"
        return assembly.instruction(text, [jnp.uint32], *words)[0]

    def gather(self, ref: Ref, indices: Array, offset: int = 0, in_bytes: bool = False) -> Array:
        """The elements `indices + offset` of contiguous memory. `indices` may count in bytes."""
        itemsize = ref.dtype.itemsize
        if self.target.interpret:
            return ref[...].reshape(-1)[(indices // itemsize if in_bytes else indices) + offset]

        def body(_: Any, memory: ir.Value, indices: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            start = mgpu.utils.memref_ptr(memory)
            element_type = ir.MemRefType(memory.type).element_type
            step_type = ir.IntegerType.get_signless(8) if in_bytes else element_type

            def load(register: ir.Value) -> ir.Value:
                address = mgpu.utils.getelementptr(start, [assembly.scalar(register)], step_type)
                address = mgpu.utils.getelementptr(address, [offset], element_type)
                return llvm.load(element_type, address)

            return assembly.from_scalars(map(load, indices.registers.flat), indices, ref.dtype)

        result = plgpu.ShapeDtypeStruct(self.shape, ref.dtype, layout=THREAD_LAYOUT)
        arg_types = assembly.read_only_ref(), THREAD_LAYOUT
        return plgpu.inline_mgpu(arg_types=arg_types, return_type=result)(body)(ref, indices)

    def operand(self, parts: Sequence[Array], dtype: DTypeLike, neighbours: int = 2) -> Array:
        """Thread arrays as a matrix `[rows, inputs]` of `dtype`, with no move between threads.

        Of each tile of `4 * neighbours` inputs, a thread has `neighbours` in one register. The
        parts fill those positions in order; a part wider than `dtype` fills several.
        """
        layout = plgpu.Layout.WGMMA if neighbours == 2 else plgpu.Layout.WGMMA_8BIT
        parts_per_register = neighbours * jnp.dtype(dtype).itemsize // parts[0].dtype.itemsize
        input_tiles = len(parts) // parts_per_register
        shape = (self.rows, input_tiles * SLAB * neighbours)
        if self.target.interpret:
            stacked = lax.bitcast_convert_type(jnp.stack(parts, axis=-1), dtype)
            by_thread = stacked.reshape(self.rows, SLAB, input_tiles, neighbours)
            return by_thread.swapaxes(1, 2).reshape(shape)

        def relabel(_: Any, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            groups = arrange([array.registers for array in arrays], parts_per_register)
            groups = groups.reshape(-1, parts_per_register)
            joined_type = ir.VectorType.get((parts_per_register,), arrays[0].mlir_dtype)
            element_type = assembly.mlir_type(dtype)
            register_type = ir.VectorType.get((neighbours,), element_type)
            registers = np.empty(len(groups), object)
            for index, group in enumerate(groups):
                joined = vector.from_elements(
                    joined_type, [assembly.scalar(part) for part in group]
                )
                registers[index] = vector.bitcast(register_type, joined)
            mosaic_layout = layout.to_mgpu()
            return mgpu.FragmentedArray(
                _registers=registers.reshape(mosaic_layout.registers_shape(shape)),
                _layout=mosaic_layout,
                _is_signed=assembly.is_signed(dtype),
            )

        result = plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), layout=layout)
        inline = plgpu.inline_mgpu(arg_types=(THREAD_LAYOUT,) * len(parts), return_type=result)
        return inline(relabel)(*parts)
