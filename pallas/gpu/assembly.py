"""Single PTX instructions inside a Pallas kernel. Pallas's interpreter cannot run them.

A *lane array* is `[4, 32]`: one register in each lane of each of a program's four warps.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm

from gizquant_jax.pallas.common import Ref
from gizquant_jax.pallas.gpu import launch

WARPS, LANES = 4, 32
THREADS = WARPS * LANES

THREAD_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((WARPS, LANES), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)

_MLIR_TYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "f32",
    "int8": "i8",
    "int32": "i32",
    "uint32": "i32",
}
_GLOBAL_ADDRESS_SPACE = 1


def _lane_iota(axis: int) -> Array:
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.uint32, (WARPS, LANES), axis), THREAD_LAYOUT)


def warp_index() -> Array:
    return _lane_iota(0)


def lane_index() -> Array:
    return _lane_iota(1)


def full(value: float, dtype: DTypeLike) -> Array:
    """A lane array of one value."""
    return plgpu.layout_cast(jnp.full((WARPS, LANES), value, dtype), THREAD_LAYOUT)


def mlir_type(dtype: DTypeLike) -> ir.Type:
    return ir.Type.parse(_MLIR_TYPES[jnp.dtype(dtype).name])


def is_signed(dtype: DTypeLike) -> bool | None:
    """Mosaic's flag, which is None for floats."""
    if not jnp.issubdtype(dtype, jnp.integer):
        return None
    return bool(jnp.issubdtype(dtype, jnp.signedinteger))


def scalar(register: ir.Value) -> ir.Value:
    """The one element of a register in `THREAD_LAYOUT`."""
    return vector.extract(register, [], [0])


def from_scalars(
    scalars: Iterable[ir.Value], like: mgpu.FragmentedArray, dtype: DTypeLike
) -> mgpu.FragmentedArray:
    """The inverse of `scalar`, for all registers of an array."""
    registers = np.empty(like.registers.shape, object)
    for index, value in zip(np.ndindex(registers.shape), scalars, strict=True):
        registers[index] = vector.broadcast(ir.VectorType.get((1,), value.type), value)
    return mgpu.FragmentedArray(
        _registers=registers, _layout=like.layout, _is_signed=is_signed(dtype)
    )


def read_only_ref() -> Any:
    """The type of a reference that inline code only reads. Before 0.12, jax need not be told."""
    fields = {field.name for field in dataclasses.fields(plgpu.RefType)}
    options: dict[str, Any] = {"write": False} if "write" in fields else {}
    return plgpu.RefType(**options)


def emit(
    text: str, results: Sequence[ir.Type], operands: Sequence[ir.Value], touches_memory: bool
) -> list[ir.Value]:
    """An instruction in which `$0`, `$1` and so on are the results, then the operands."""
    letters = {"i32": "r", "i64": "l", "f32": "f"}
    constraints = [f"={letters[str(result)]}" for result in results]
    constraints += [letters[str(operand.type)] for operand in operands]
    result_type = results[0] if results else ir.Type.parse("!llvm.void")
    if len(results) > 1:
        result_type = llvm.StructType.get_literal(results)
    found: Any = llvm.inline_asm(
        result_type, operands, text, ",".join(constraints), has_side_effects=touches_memory
    )
    if len(results) > 1:
        return [llvm.extractvalue(result, found, [index]) for index, result in enumerate(results)]
    return [found] if results else []


class Address(NamedTuple):
    """`indices * unit + offset` bytes into a reference, for each thread."""

    ref: Ref
    indices: Array
    unit: int = 1
    offset: int = 0
    swizzled: bool = False
    """Whether `ref` is part of a `launch.swizzled` buffer. Bytes count as they lie there."""

    def ref_type(self, written: bool) -> Any:
        if self.swizzled:
            return plgpu.RefType(launch.swizzle_transforms(self.ref.dtype))
        return plgpu.RefType() if written else read_only_ref()


def pointer(memory: ir.Value, index: ir.Value, unit: int = 1, offset: int = 0) -> ir.Value:
    """An `Address` as PTX takes it: 32 bits in shared memory, and 64 in global memory."""
    start = mgpu.utils.memref_ptr(memory)
    if not mgpu.utils.is_smem_ref(memory):
        start = llvm.addrspacecast(llvm.PointerType.get(_GLOBAL_ADDRESS_SPACE), start)
        index = arith.extui(ir.IntegerType.get_signless(64), index)
    scaled = arith.muli(index, mgpu.c(unit, index.type))
    address = arith.addi(llvm.ptrtoint(index.type, start), scaled)
    return arith.addi(address, mgpu.c(offset, index.type))


def instruction(text: str, results: Sequence[DTypeLike], *operands: Array | Address) -> list[Array]:
    """Run an instruction on each register of some arrays of one shape in `THREAD_LAYOUT`.

    `text` is as for `emit`. One without results writes to the address that is its first operand.
    """
    arrays = [each.indices if isinstance(each, Address) else each for each in operands]
    addresses = {place: each for place, each in enumerate(operands) if isinstance(each, Address)}
    steps = {place: (each.unit, each.offset) for place, each in addresses.items()}

    def body(_: Any, memories: dict[int, ir.Value], *values: mgpu.FragmentedArray) -> Any:
        result_types = [mlir_type(dtype) for dtype in results]
        found = []
        for registers in zip(*(value.registers.flat for value in values), strict=True):
            words = [scalar(register) for register in registers]
            for place, memory in memories.items():
                words[place] = pointer(memory, words[place], *steps[place])
            found.append(emit(text, result_types, words, touches_memory=bool(memories)))
        by_result = zip(zip(*found, strict=True), results, strict=True)
        return [from_scalars(scalars, values[0], dtype) for scalars, dtype in by_result]

    ref_types = {
        place: each.ref_type(written=place == 0 and not results)
        for place, each in addresses.items()
    }
    return_type = [
        plgpu.ShapeDtypeStruct(arrays[0].shape, jnp.dtype(dtype), layout=THREAD_LAYOUT)
        for dtype in results
    ]
    inline = plgpu.inline_mgpu(
        arg_types=(ref_types, *[THREAD_LAYOUT] * len(arrays)), return_type=return_type
    )
    return inline(body)({place: each.ref for place, each in addresses.items()}, *arrays)


def statement(text: str) -> None:
    """Run an instruction that has no operands, such as a barrier."""

    def body(_: Any) -> None:
        emit(text, [], [], touches_memory=True)

    plgpu.inline_mgpu()(body)()
