"""The few operations that see a warpgroup as 128 separate threads.

A *thread array* is `[row-blocks, 64]`, like one slab in tile order: warp `w` has the row-blocks
`w, w + 4, ...`, and lane `l` has places `l` and `32 + l` of each. Pallas cannot say `prmt`, a
per-thread load, or that some registers already are a `wgmma` operand. Each is a few lines of
Mosaic here, which the interpreter cannot run, beside a twin in plain JAX, which it can.
"""

import math
from collections.abc import Sequence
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
from gizquant_jax.tiles import ROWS

LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((4, 32), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)


def permute_bytes(low: Array, high: Array, selector: Array) -> Array:
    """PTX's `prmt`, for selectors whose nibbles are below 8: each picks one of the 8 bytes."""
    result = jnp.uint32(0)
    for place in range(4):
        byte = selector >> 4 * place & 7
        result |= (jnp.where(byte < 4, low, high) >> 8 * (byte & 3) & 0xFF) << 8 * place
    return result


def arrange(parts: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Group thread arrays' registers as an operand has them: `[m / 64, tile, half, count]`."""
    stacked = np.stack([part.reshape(-1, 2) for part in parts], axis=-1)
    return stacked.reshape(-1, 2, len(parts) // count, count).transpose(0, 2, 1, 3)


def _scalar(register: Any) -> Any:
    return vector.extract(register, [], [0])


def _registers(scalars: Any, like: Any, dtype: DTypeLike) -> Any:
    registers = np.empty(like.registers.shape, object)
    for place, scalar in zip(np.ndindex(registers.shape), scalars, strict=True):
        registers[place] = vector.broadcast(ir.VectorType.get((1,), scalar.type), scalar)
    return mgpu.FragmentedArray(_registers=registers, _layout=like.layout, _is_signed=_sign(dtype))


def _sign(dtype: DTypeLike) -> bool | None:
    integer = jnp.issubdtype(dtype, jnp.integer)
    return bool(jnp.issubdtype(dtype, jnp.signedinteger)) if integer else None


class Threads(NamedTuple):
    """The threads of a kernel that takes `rows` rows at a time."""

    rows: int
    interpret: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows // ROWS, ROWS * SLAB

    def _inline(self, function: Any, kinds: Sequence[Any], dtype: DTypeLike) -> Any:
        result = plgpu.ShapeDtypeStruct(self.shape, jnp.dtype(dtype), layout=LAYOUT)
        return plgpu.inline_mgpu(arg_types=tuple(kinds), return_type=result)(function)

    def full(self, value: Any, dtype: DTypeLike = jnp.uint32) -> Array:
        return plgpu.layout_cast(jnp.full(self.shape, value, dtype), LAYOUT)

    def iota(self, axis: int) -> Array:
        return plgpu.layout_cast(lax.broadcasted_iota(jnp.uint32, self.shape, axis), LAYOUT)

    def row(self) -> Array:
        """The row that each place serves."""
        return self.iota(0) * ROWS + (self.iota(1) >> 2)

    def permute(self, low: Array, high: Array, selector: Array | int) -> Array:
        """`permute_bytes` in one instruction."""
        selector = self.full(selector) if isinstance(selector, int) else selector
        if self.interpret:
            return permute_bytes(low, high, selector)

        def prmt(_: Any, *arrays: Any) -> Any:
            def one(*registers: Any) -> Any:
                words = [_scalar(register) for register in registers]
                return llvm.inline_asm(words[0].type, words, "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r")

            return _registers(map(one, *(a.registers.flat for a in arrays)), arrays[0], jnp.uint32)

        return self._inline(prmt, [LAYOUT] * 3, jnp.uint32)(low, high, selector)

    def gather(self, ref: Any, index: Array, offset: int = 0) -> Array:
        """Element `index + offset` of a contiguous piece of shared memory."""
        if self.interpret:
            return ref[...].reshape(-1)[index + offset]

        def load(_: Any, memory: Any, index: Any) -> Any:
            flat = mgpu.memref_reshape(memory, (math.prod(ref.shape),))
            rest = mgpu.memref_slice(flat, mgpu.ds(offset, math.prod(ref.shape) - offset))
            places = (
                arith.index_castui(ir.IndexType.get(), _scalar(r)) for r in index.registers.flat
            )
            return _registers((memref.load(rest, [place]) for place in places), index, ref.dtype)

        return self._inline(load, [plgpu.RefType(), LAYOUT], ref.dtype)(ref, index)

    def operand(self, parts: Sequence[Array], dtype: DTypeLike, width: int = 2) -> Array:
        """Thread arrays as a matrix `[rows, inputs]` of `dtype`, with no move between threads.

        Of each `4 * width` inputs a thread has `width` neighbours. The parts fill those places in
        order; a part wider than `dtype` fills several.
        """
        kind = plgpu.Layout.WGMMA if width == 2 else plgpu.Layout.WGMMA_8BIT
        count = width * jnp.dtype(dtype).itemsize // parts[0].dtype.itemsize
        tiles = len(parts) // count
        shape = (self.rows, tiles * SLAB * width)
        if self.interpret:
            stacked = lax.bitcast_convert_type(jnp.stack(parts, axis=-1), dtype)
            return stacked.reshape(self.rows, SLAB, tiles, width).swapaxes(1, 2).reshape(shape)

        def relabel(_: Any, *arrays: Any) -> Any:
            groups = arrange([array.registers for array in arrays], count).reshape(-1, count)
            layout = kind.to_mgpu()
            joined = ir.VectorType.get((count,), arrays[0].mlir_dtype)
            wanted = ir.VectorType.get((width,), ir.Type.parse(_MLIR_NAMES[jnp.dtype(dtype).name]))
            registers = np.empty(len(groups), object)
            for place, group in enumerate(groups):
                register = vector.from_elements(joined, [_scalar(part) for part in group])
                registers[place] = vector.bitcast(wanted, register)
            registers = registers.reshape(layout.registers_shape(shape))
            return mgpu.FragmentedArray(
                _registers=registers, _layout=layout, _is_signed=_sign(dtype)
            )

        result = plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), layout=kind)
        return plgpu.inline_mgpu(arg_types=(LAYOUT,) * len(parts), return_type=result)(relabel)(
            *parts
        )


_MLIR_NAMES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32", "int8": "i8"}
