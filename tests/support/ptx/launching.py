"""Runs a kernel's grid, a batch of blocks at a time.

The threads of a batch that are at the same instruction form a *strand*, and execute it at once. The
earliest strand that can move goes first, so strands that have parted meet again.
"""

import math
from typing import NamedTuple

import numpy as np

from tests.support.ptx.faults import Fault, forbid, require
from tests.support.ptx.instructions import decode
from tests.support.ptx.memory import GlobalMemory
from tests.support.ptx.threads import PREDICATE, WARP, Threads

_BATCH_THREADS = 2048
"""Enough to hide the cost of a call to NumPy, and few enough for registers to stay in cache."""

_MAX_BRANCHES = 100_000
_CONTROL = ("bra", "bra.uni", "ret")


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    parameters: list[int]
    tensor_maps: dict
    """By their addresses."""


class _Scheduler:
    def __init__(self, instructions, operations, threads):
        self.instructions = instructions
        self.operations = operations
        self.threads = threads
        self.strands = {0: threads.mask}
        self.stalled = set()

    def _place(self, at, mask):
        if at < len(self.instructions) and mask.any():
            self.strands[at] = self.strands[at] | mask if at in self.strands else mask

    def _execute(self, instruction, operation):
        """Gives a mask of the threads that have to wait, or None."""
        threads = self.threads
        if instruction.guard is None and (operation.together == 1 or threads.all_active):
            return operation.run(threads, *instruction.operands)
        strand = chosen = threads.mask
        if instruction.guard:
            chosen = strand & threads.read(instruction.guard, PREDICATE)
        complete = chosen.reshape(-1, operation.together).all(axis=1).repeat(operation.together)
        waiting = chosen & ~complete
        if complete.any():
            threads.activate(complete)
            blocked = operation.run(threads, *instruction.operands)
            waiting = waiting if blocked is None else waiting | blocked
            threads.activate(strand)
        return waiting

    def _branch(self, at, strand):
        guard, opcode, operands, _ = self.instructions[at]
        taken = strand & self.threads.read(guard, PREDICATE) if guard else strand
        self._place(len(self.instructions) if opcode == "ret" else operands[0], taken)
        self._place(at + 1, strand & ~taken)

    def _advance(self, start):
        """Runs a strand until it branches, waits or meets another."""
        strand = self.strands.pop(start)
        self.threads.activate(strand)
        for at in range(start, len(self.instructions)):
            if at in self.strands:
                self._place(at, strand)
                break
            if self.operations[at] is None:
                self._branch(at, strand)
                break
            try:
                waiting = self._execute(self.instructions[at], self.operations[at])
            except Exception as error:
                error.add_note(f"at {' '.join(self.instructions[at].text.split())[:200]}")
                raise
            if waiting is not None and waiting.any():
                self._place(at, waiting)
                self._place(at + 1, strand & ~waiting)
                if at == start and (waiting == strand).all():
                    self.stalled.add(at)
                    return
                break
        self.stalled.clear()

    def run(self):
        for _ in range(_MAX_BRANCHES):
            if not self.strands:
                return
            ready = self.strands.keys() - self.stalled
            if not ready:
                places = [self.instructions[at].text for at in self.strands]
                raise Fault(f"deadlock at {places}")
            self._advance(min(ready))
        raise Fault("the kernel does not end")


def run(kernel, launch, buffers, garbage):
    """Execute a parsed kernel. It writes to the `Buffer`s."""
    require(launch.threads % WARP == 0 and launch.threads <= 1024, "a block of an unusual size")
    operations = [
        None if instruction.opcode in _CONTROL else decode(instruction.opcode)
        for instruction in kernel.instructions
    ]
    blocks = np.arange(math.prod(launch.grid))
    memory = GlobalMemory(buffers, len(blocks), garbage)
    batch_size = _BATCH_THREADS // launch.threads
    for first in range(0, len(blocks), batch_size):
        threads = Threads(kernel, launch, blocks[first : first + batch_size], memory)
        with np.errstate(all="ignore"):
            _Scheduler(kernel.instructions, operations, threads).run()
        forbid(bool(threads.bulk_copies.pending), "exits while a copy reads shared memory")
        landing = [bool(barrier.copies) for barrier in threads.mbarriers.values()]
        forbid(landing, "exits while a copy is landing")
