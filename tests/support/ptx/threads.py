"""The state of a batch of thread blocks. A register is an array with an element for each thread."""

import functools
import re

import ml_dtypes
import numpy as np

from tests.support.ptx.faults import NotModelled, forbid, require
from tests.support.ptx.memory import BUFFER_BITS, SHARED_START, Clocks, SharedMemory

WARP = 32
WARPGROUP = 128

_NUMPY_KINDS = {"b": "u", "u": "u", "s": "i"}
DTYPES = {
    **{
        f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
        for letter, kind in _NUMPY_KINDS.items()
        for size in (1, 2, 4, 8)
    },
    "pred": np.dtype(bool),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
}
"""By PTX's names."""
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
U32, S32, PREDICATE = DTYPES["u32"], DTYPES["s32"], DTYPES["pred"]


class Groups:
    """Asynchronous work that each thread commits in groups, and then waits for."""

    def __init__(self, count):
        self.committed = np.zeros(count, int)
        self.pending = []

    def add(self, owners, finish):
        """`finish` gets a mask over the threads `owners`, of those whose part is now due."""
        self.pending.append((owners, self.committed[owners], np.ones(len(owners), bool), finish))

    def commit(self, mask):
        self.committed += mask

    def wait(self, mask, allowed):
        self.finish(mask, self.committed - allowed, self.pending)

    def finish(self, mask, before_group, works):
        for owners, group, unfinished, finish in works:
            due = unfinished & mask[owners] & (group < before_group[owners])
            if due.any():
                unfinished &= ~due
                finish(due)
        self.pending = [work for work in self.pending if work[2].any()]


class Threads:
    def __init__(self, kernel, launch, block_numbers, global_memory):
        self.count = len(block_numbers) * launch.threads
        self.per_block = launch.threads
        self.index = np.arange(self.count)
        self.lane = self.index % WARP
        self.warp = self.index // WARP
        self.block = self.index // launch.threads
        self.block_in_grid = block_numbers[self.block]

        self.global_memory = global_memory
        self.tensor_maps = launch.tensor_maps
        self.clocks = Clocks(len(block_numbers), launch.threads // WARP)
        self.shared = SharedMemory(
            len(block_numbers), launch.shared_bytes, self.clocks, global_memory.garbage
        )
        self.mbarriers = {}
        self.meetings = {}
        self.arrived = np.zeros(self.count, bool)
        """The threads that wait at a `bar.sync` which is not yet complete."""
        self.dismissed = np.zeros(self.count, bool)
        """Those that have yet to leave one which is."""
        self.copies, self.bulk_copies, self.wgmmas = (Groups(self.count) for _ in range(3))

        self.register_types = kernel.register_types
        self.registers = self._special_registers(kernel, launch)
        self.literals = {}
        self.wgmma_inputs = {}
        self.wgmma_accumulators = {}
        """By register, how many unfinished `wgmma`s each thread has that use it."""
        self.written_since_wgmma_fence = set()
        self.activate(np.ones(self.count, bool))

    def _special_registers(self, kernel, launch):
        special = {"%laneid": self.lane, "%tid.x": self.index % launch.threads}
        special |= {"%tid.y": 0, "%tid.z": 0, "%ntid.x": launch.threads, "%ntid.y": 1, "%ntid.z": 1}
        places = np.unravel_index(self.block_in_grid, launch.grid, order="F")
        for axis, place, size in zip("xyz", places, launch.grid, strict=True):
            special |= {f"%ctaid.{axis}": place, f"%nctaid.{axis}": size}
        special["__dynamic_shmem__0"] = SHARED_START
        special |= zip(kernel.parameters, launch.parameters, strict=True)
        return {name: np.full(self.count, value, np.uint64) for name, value in special.items()}

    def activate(self, mask):
        """Choose the threads that the next instructions apply to."""
        self.mask = mask
        self.all_active = bool(mask.all())

    def active(self, values):
        return values if self.all_active else values[self.mask]

    def scattered(self, values):
        """The inverse of `active`."""
        if self.all_active:
            return values
        everyone = np.zeros((self.count, *values.shape[1:]), values.dtype)
        everyone[self.mask] = values
        return everyone

    def active_by(self, *keys):
        """Yields each distinct combination of keys among the active threads, and its threads."""
        index = self.active(self.index)
        keys = np.stack([key[index].astype(np.int64) for key in keys], axis=1)
        order = np.lexsort(keys.T)
        starts = np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1)) + 1
        for group in np.split(order, starts):
            yield tuple(keys[group[0]].tolist()), index[group]

    def _literal(self, text, dtype):
        if text[0] == "!":
            return ~self.read(text[1:], dtype)
        if (text, dtype) not in self.literals:
            if text in self.register_types:
                number = -1  # LLVM leaves a register undefined where its value should not matter.
            elif re.fullmatch(r"0[fd][0-9A-Fa-f]{8,}", text):
                number = int(text[2:], 16)
            elif re.fullmatch(r"-?(0x[0-9A-Fa-f]+|0|[1-9]\d*)U?", text):
                number = int(text.rstrip("U"), 0)
            else:
                raise NotModelled(f"the operand {text}")
            bits = np.full(self.count, number % 2**64, np.uint64)
            bits = bits != 0 if dtype == PREDICATE else bits.astype(UNSIGNED[dtype.itemsize])
            self.literals[text, dtype] = bits.view(dtype)
        return self.literals[text, dtype]

    def read(self, name, dtype):
        """An operand's low bits as `dtype`. The array must not be changed."""
        bits = self.registers.get(name)
        if bits is None:
            return self._literal(name, dtype)
        if name in self.wgmma_accumulators:
            forbid(self.active(self.wgmma_accumulators[name]), "reads an accumulator in flight")
        if bits.itemsize != dtype.itemsize:
            bits = bits.astype(UNSIGNED[dtype.itemsize])
        return bits.view(dtype)

    def write(self, name, values):
        if name == "_":
            return
        for in_flight in (self.wgmma_inputs, self.wgmma_accumulators):
            if name in in_flight:
                forbid(self.active(in_flight[name]), "overwrites a register in flight")
        self.written_since_wgmma_fence.add(name)
        self.assign(name, values)

    def assign(self, name, values):
        """`write` without its checks. Only an integer may go to a wider register."""
        kind = self.register_types[name]
        dtype = PREDICATE if kind == "pred" else UNSIGNED[_register_bytes(kind)]
        values = values.view(dtype) if values.itemsize == dtype.itemsize else values.astype(dtype)
        if not self.all_active:
            before = self.registers.get(name)
            before = self._literal(name, dtype) if before is None else before
            values = np.where(self.mask, values, before)
        self.registers[name] = values

    def read_bytes(self, names, size=4):
        """`[threads, bytes]` from registers of `size` bytes."""
        joined = np.empty((self.count, len(names)), UNSIGNED[size])
        for column, name in enumerate(names):
            joined[:, column] = self.read(name, joined.dtype)
        return joined.view(np.uint8)

    def write_bytes(self, names, data, dtype=U32):
        columns = np.ascontiguousarray(data).view(dtype).T.copy()
        for name, values in zip(names, columns, strict=True):
            self.write(name, values)

    def address(self, operand):
        base = self.read(operand.base, UNSIGNED[8]).view(np.int64) + operand.offset
        is_short = _register_bytes(self.register_types.get(operand.base, "b64")) == 4
        return base & 0xFFFFFFFF if is_short else base

    def shared_pieces(self, addresses, size):
        """The active threads' places in shared memory, and their warps."""
        warps = self.active(self.warp)
        return self.shared.locate(self.active(addresses), size, warps), warps

    def _is_global(self, space, addresses):
        is_global = bool(self.active(addresses)[0] >> BUFFER_BITS)
        require(space is None or is_global == (space == "global"), f"outside {space} memory")
        return is_global

    def load(self, space, addresses, size):
        """`[threads, size]` bytes. Without a `space`, the addresses are generic."""
        if self._is_global(space, addresses):
            blocks = self.active(self.block_in_grid)
            return self.scattered(self.global_memory.read(self.active(addresses), size, blocks))
        return self.scattered(self.shared.read(*self.shared_pieces(addresses, size)))

    def store(self, space, addresses, data):
        if self._is_global(space, addresses):
            blocks = self.active(self.block_in_grid)
            self.global_memory.write(self.active(addresses), self.active(data), blocks)
        else:
            pieces, warps = self.shared_pieces(addresses, data.shape[1])
            self.shared.write(pieces, self.active(data), warps)


@functools.cache
def _register_bytes(kind):
    return 4 if kind.endswith("x2") else DTYPES[kind].itemsize
