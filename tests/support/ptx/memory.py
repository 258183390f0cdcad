"""Global and shared memory, with a record for each byte from which hazards are found.

The threads run in lockstep, so a race would never show in the numbers. Instead each access is
stamped with the time, and barriers tell each warp up to what time it has seen the others.
"""

from typing import NamedTuple

import numpy as np

from tests.support.ptx.faults import NotModelled, forbid, require

SHARED_START = 1024
"""The address of a block's shared memory."""

BUFFER_BITS = 36
"""Buffer `n` starts at `(n + 1) << BUFFER_BITS`, so no overrun reaches the next."""

_UNDEFINED, _READY, _LANDING = range(3)
_NOBODY = -1


class Garbage:
    """What uninitialised memory holds. A kernel may read it, provided that no result changes."""

    def __init__(self, byte):
        self.byte = byte
        self.sightings = set()

    def filling(self, size):
        return np.full(size, self.byte, np.uint8)


class Pieces(NamedTuple):
    """Aligned runs of `size` bytes. Records are read and set as `[*indices.shape, size]`."""

    indices: np.ndarray
    size: int

    @classmethod
    def at(cls, offsets, size):
        forbid(offsets & (size - 1), "a misaligned address")
        return cls(offsets // size, size)

    def get(self, record):
        return record.reshape(-1, self.size).take(self.indices, axis=0)

    def set(self, record, values):
        record.reshape(-1, self.size)[self.indices] = values

    def only(self, chosen):
        return Pieces(self.indices[chosen], self.size)


class Buffer:
    """One operand or result of a kernel. Without `contents`, it is undefined."""

    def __init__(self, size, garbage, contents=None, writable=True):
        self.size = size
        self.writable = writable
        room = size + -size % 16
        self.data = garbage.filling(room)
        if contents is not None:
            self.data[:size] = contents
        if writable:
            self.defined = np.full(room, contents is not None)
            self.writer = np.full(room, _NOBODY, np.int32)
            self.written_at = np.zeros(room, np.uint16)


class GlobalMemory:
    """Races are found between blocks, where a write must be released and then acquired."""

    def __init__(self, buffers, blocks, garbage):
        self.garbage = garbage
        self.buffers = buffers
        self.now = 0
        self.released_at = np.zeros(blocks, np.uint16)
        self.acquired_at = np.zeros(blocks, np.uint16)

    def fence(self, blocks, release, acquire):
        self.now += 1
        if release:
            self.released_at[blocks] = self.now
        if acquire:
            self.acquired_at[blocks] = self.now

    def _locate(self, addresses, size):
        number = int(addresses.flat[0]) >> BUFFER_BITS
        require(0 < number <= len(self.buffers), "outside every global buffer")
        buffer = self.buffers[number - 1]
        offsets = addresses - (number << BUFFER_BITS)
        inside = offsets.min() >= 0 and offsets.max() + size <= buffer.size
        require(inside, f"outside global buffer {number - 1}, of {buffer.size} bytes")
        return buffer, Pieces.at(offsets, size)

    def _unordered(self, buffer, pieces, blocks):
        """The bytes that another block wrote, for all that these blocks know, just now."""
        writer, blocks = pieces.get(buffer.writer), blocks[..., None]
        foreign = (writer != _NOBODY) & (writer != blocks)
        if not foreign.any():
            return foreign
        ordered_until = np.minimum(self.released_at[writer], self.acquired_at[blocks])
        return foreign & (pieces.get(buffer.written_at) >= ordered_until)

    def read(self, addresses, size, blocks):
        if not addresses.size:
            return np.zeros((*addresses.shape, size), np.uint8)
        buffer, pieces = self._locate(addresses, size)
        if buffer.writable:
            if not pieces.get(buffer.defined).all():
                self.garbage.sightings.add("reads uninitialised global memory")
            forbid(self._unordered(buffer, pieces, blocks), "races with another block's write")
        return pieces.get(buffer.data)

    def write(self, addresses, data, blocks, atomic=False):
        if not addresses.size:
            return
        buffer, pieces = self._locate(addresses, data.shape[-1])
        require(buffer.writable, "writes to an input")
        changed = pieces.get(buffer.data) != data
        forbid(changed & self._unordered(buffer, pieces, blocks), "races with another block")
        pieces.set(buffer.data, data)
        forbid(pieces.get(buffer.data) != data, "races with another thread's write")
        pieces.set(buffer.defined, True)
        pieces.set(buffer.writer, _NOBODY if atomic else blocks[..., None])
        pieces.set(buffer.written_at, self.now)


class Clocks:
    """Vector clocks. A block's agents are its warps and, last, the unit that copies tensors."""

    def __init__(self, blocks, warps_per_block):
        self.now = 1
        self.warps_per_block = self.copy_unit = warps_per_block
        own = np.eye(warps_per_block, warps_per_block + 1, dtype=np.uint16)
        self.seen = np.tile(own * np.iinfo(np.uint16).max, (blocks, 1))
        """For each warp, the time up to which each agent's accesses come before its own."""

    def tick(self):
        self.now += 1
        return self.now - 1

    def nothing(self):
        return np.zeros(self.warps_per_block + 1, np.uint16)

    def release(self, warps):
        """All that some warps of one block have done and seen, for others to `acquire`."""
        return np.minimum(self.seen[warps].max(axis=0), self.tick())

    def acquire(self, warps, released):
        self.seen[warps] = np.maximum(self.seen[warps], released)


class SharedMemory:
    """Of a batch of blocks, end to end. `warps` number through the batch, one for each piece."""

    def __init__(self, blocks, size, clocks, garbage):
        self.garbage = garbage
        self.size = size
        self.clocks = clocks
        self.stride = size + -size % 16
        total = blocks * self.stride
        self.data = garbage.filling(total)
        self.state = np.full(total, _UNDEFINED, np.uint8)
        self.asynchronous_readers = np.zeros(total, np.uint8)
        self.writer = np.zeros(total, np.uint8)
        self.written_at = np.zeros(total, np.uint16)
        self.read_at = np.zeros((clocks.warps_per_block, total), np.uint16)
        self.proxy_fenced_at = np.zeros(blocks, np.uint16)

    def locate(self, addresses, size, warps):
        offsets = addresses - SHARED_START
        require(offsets.min() >= 0 and offsets.max() + size <= self.size, "outside shared memory")
        return Pieces.at(warps // self.clocks.warps_per_block * self.stride + offsets, size)

    def _written_unseen(self, pieces, warps):
        seen = self.clocks.seen
        seen_until = seen.take(warps[..., None] * seen.shape[1] + pieces.get(self.writer))
        return pieces.get(self.written_at) > seen_until

    def _check_readable(self, pieces, warps):
        state = pieces.get(self.state)
        if (state != _READY).any():
            forbid(state == _LANDING, "reads where a copy is still landing")
            self.garbage.sightings.add("reads uninitialised shared memory")
        forbid(self._written_unseen(pieces, warps), "races with another warp's write")

    def _check_writable(self, pieces, warps, changed=True):
        """Storing what is there already is harmless, and replicated layouts do it."""
        forbid(pieces.get(self.state) == _LANDING, "writes where a copy is still landing")
        forbid(pieces.get(self.asynchronous_readers), "overwrites what is read asynchronously")
        forbid(changed & self._written_unseen(pieces, warps), "races with another warp's write")
        for other, read_at in enumerate(self.read_at):
            unseen = pieces.get(read_at) > self.clocks.seen[warps, other][..., None]
            forbid(changed & unseen, "races with another warp's read")

    def _record_read(self, pieces, warps):
        records = self.read_at.reshape(len(self.read_at), -1, pieces.size)
        records[warps % len(records), pieces.indices] = self.clocks.now

    def _record_write(self, pieces, data, agents):
        pieces.set(self.data, data)
        pieces.set(self.state, _READY)
        pieces.set(self.writer, agents)
        pieces.set(self.written_at, self.clocks.now)

    def read(self, pieces, warps):
        self._check_readable(pieces, warps)
        self._record_read(pieces, warps)
        return pieces.get(self.data)

    def write(self, pieces, data, warps):
        changed = (pieces.get(self.data) != data) | (pieces.get(self.state) == _UNDEFINED)
        self._check_writable(pieces, warps, changed)
        self._record_write(pieces, data, warps[..., None] % self.clocks.warps_per_block)
        forbid(pieces.get(self.data) != data, "races with another thread's write")

    def start_copy(self, pieces, warps):
        self._check_writable(pieces, warps)
        pieces.set(self.state, _LANDING)

    def land(self, pieces, data, warps=None):
        """Ends a copy by the threads of `warps`, or else by the copy unit."""
        clocks = self.clocks
        agents = clocks.copy_unit if warps is None else warps[..., None] % clocks.warps_per_block
        self._record_write(pieces, data, agents)

    def proxy_fence(self, blocks):
        """A fence by any thread counts for its whole block."""
        self.proxy_fenced_at[blocks] = self.clocks.tick()

    def start_reading(self, pieces, warps):
        """For the copy unit and `wgmma`, which see a thread's store only after a proxy fence."""
        self._check_readable(pieces, warps)
        fenced_at = self.proxy_fenced_at[warps // self.clocks.warps_per_block]
        by_thread = pieces.get(self.writer) != self.clocks.copy_unit
        unfenced = pieces.get(self.written_at) > fenced_at[..., None]
        forbid(by_thread & unfenced, "no proxy fence since the store")
        readers = pieces.get(self.asynchronous_readers)
        if readers.max() == np.iinfo(readers.dtype).max:
            raise NotModelled("so many asynchronous reads of one byte")
        pieces.set(self.asynchronous_readers, readers + 1)
        return pieces.get(self.data)

    def finish_reading(self, pieces, warps):
        pieces.set(self.asynchronous_readers, pieces.get(self.asynchronous_readers) - 1)
        self._record_read(pieces, warps)
