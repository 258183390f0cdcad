"""Asynchronous copies: Ampere's, of a few bytes for each thread, and Hopper's, of tensors."""

import functools
from typing import NamedTuple

import numpy as np

from tests.support.ptx.faults import NotModelled, require
from tests.support.ptx.instructions.ordering import active_mbarriers, mbarrier_at
from tests.support.ptx.instructions.table import SHARED, instruction
from tests.support.ptx.threads import PREDICATE, S32, U32

_TENSOR = r"cp\.async\.bulk\.tensor\.[1-5]d"
_INWARD = r"shared::(?:cta|cluster)\.global(?:\.tile)?\.mbarrier::complete_tx::bytes"


class TensorMap(NamedTuple):
    """A TMA descriptor, with its outermost axis first and its strides in elements."""

    base: int
    itemsize: int
    sizes: list[int]
    strides: list[int]
    swizzle: int
    box: list[int]

    def check(self):
        """The driver's conditions."""
        row_bytes = self.box[-1] * self.itemsize
        require(1 <= len(self.box) <= 5 and self.strides[-1] == 1, f"the rank or stride of {self}")
        strides = np.array(self.strides[:-1], int) * self.itemsize
        require(self.base % 16 == 0 and not (strides % 16).any(), f"the alignment of {self}")
        require(all(0 < size <= 256 for size in self.box), f"the box of {self}")
        fits = self.swizzle == 16 or row_bytes <= self.swizzle
        require(row_bytes % 16 == 0 and fits, f"the rows of {self}")

    def elements(self, corner):
        """Which of a box's elements lie within the tensor, and their global addresses."""
        require(corner[-1] * self.itemsize % 16 == 0, "a misaligned tensor copy")
        axes = np.ix_(
            *(start + np.arange(size) for start, size in zip(corner, self.box, strict=True))
        )
        within = [(axis >= 0) & (axis < size) for axis, size in zip(axes, self.sizes, strict=True)]
        inside = functools.reduce(np.logical_and, within).ravel()
        offsets = sum(axis * stride for axis, stride in zip(axes, self.strides, strict=True))
        return inside, self.base + offsets.ravel()[inside] * self.itemsize


def swizzled(addresses, span):
    """Within each `span` bytes, the 16-byte pieces are permuted by the number of the 128."""
    return addresses ^ (((addresses >> 7) & (span // 16 - 1)) << 4)


@instruction(rf"cp\.async\.c[ag]\.{SHARED}\.global(?:\.L2::\d+B)?")
def copy(threads, target, source, size, source_size=None):
    size, shared = int(size), threads.shared
    owners = threads.active(threads.index)
    if source_size is None:
        sizes = np.full(len(owners), size)
    elif threads.register_types.get(source_size) == "pred":
        sizes = np.where(threads.read(source_size, PREDICATE)[owners], 0, size)
    else:
        sizes = threads.read(source_size, U32)[owners]
    if not np.isin(sizes, (0, size)).all():
        raise NotModelled("a copy that is partly filled with zeros")
    readers = owners[sizes > 0]
    data = np.zeros((len(owners), size), np.uint8)
    addresses = threads.address(source)[readers]
    data[sizes > 0] = threads.global_memory.read(addresses, size, threads.block_in_grid[readers])
    pieces, warps = threads.shared_pieces(threads.address(target), size)
    shared.start_copy(pieces, warps)
    threads.copies.add(owners, lambda due: shared.land(pieces.only(due), data[due], warps[due]))


@instruction(rf"cp\.async\.mbarrier\.arrive(?P<counted>\.noinc)?\.{SHARED}\.b64")
def arrive_after_copies(threads, address, *, counted):
    def land(barrier, group, works):
        threads.copies.finish(np.isin(threads.index, group), threads.copies.committed + 1, works)
        # On a chip the arrival vouches only for the copies, and here for all that the warps did.
        barrier.update(threads.clocks.release(threads.warp[group]), arrivals=len(group))

    for barrier, group in active_mbarriers(threads, address):
        if not counted:
            barrier.missing_arrivals += len(group)
        barrier.copies.append(functools.partial(land, barrier, group, list(threads.copies.pending)))


@instruction(r"cp\.async(?P<bulk>\.bulk)?\.commit_group")
def commit(threads, *, bulk):
    (threads.bulk_copies if bulk else threads.copies).commit(threads.mask)


@instruction(r"cp\.async(?P<bulk>\.bulk)?\.wait_group(?:\.read)?")
def wait(threads, allowed, *, bulk):
    (threads.bulk_copies if bulk else threads.copies).wait(threads.mask, int(allowed))


@instruction(r"cp\.async\.wait_all")
def wait_for_all(threads):
    threads.copies.commit(threads.mask)
    threads.copies.wait(threads.mask, 0)


def _boxes(threads, near, far):
    """Yields for each active thread its box's shared pieces, and `TensorMap.elements`."""
    starts, maps = threads.address(near), threads.address(far)
    coordinates = [threads.read(name, S32) for name in reversed(far.coordinates)]
    for thread in threads.active(threads.index):
        require(maps[thread] in threads.tensor_maps, "not the address of a tensor map")
        tensor = threads.tensor_maps[maps[thread]]
        require(starts[thread] % 128 == 0, "a misaligned tensor copy")
        inside, addresses = tensor.elements([int(axis[thread]) for axis in coordinates])
        places = swizzled(starts[thread] + np.arange(len(inside)) * tensor.itemsize, tensor.swizzle)
        pieces = threads.shared.locate(places, tensor.itemsize, threads.warp[thread])
        yield thread, pieces, inside, addresses


@instruction(rf"{_TENSOR}\.{_INWARD}")
def copy_tensor_in(threads, target, source, mbarrier):
    """Elements beyond the tensor arrive as zeros."""
    clocks, mbarriers = threads.clocks, threads.address(mbarrier)

    def land(barrier, pieces, data):
        threads.shared.land(pieces, data)
        released = clocks.nothing()
        released[clocks.copy_unit] = clocks.tick()
        barrier.update(released, expected_bytes=-data.size)

    for thread, pieces, inside, addresses in _boxes(threads, target, source):
        data = np.zeros((len(inside), pieces.size), np.uint8)
        block = threads.block_in_grid[thread]
        data[inside] = threads.global_memory.read(addresses, pieces.size, block)
        threads.shared.start_copy(pieces, threads.warp[thread])
        barrier = mbarrier_at(threads, threads.block[thread], mbarriers[thread])
        barrier.copies.append(functools.partial(land, barrier, pieces, data))


@instruction(rf"{_TENSOR}\.global\.shared::cta(?:\.tile)?\.bulk_group")
def copy_tensor_out(threads, target, source):
    """Elements beyond the tensor are dropped."""

    def finish(thread, pieces, addresses, data, due):
        threads.global_memory.write(addresses, data, threads.block_in_grid[thread])
        threads.shared.finish_reading(pieces, threads.warp[thread])

    for thread, pieces, inside, addresses in _boxes(threads, source, target):
        if inside.any():
            pieces = pieces.only(inside)
            data = threads.shared.start_reading(pieces, threads.warp[thread])
            work = functools.partial(finish, thread, pieces, addresses, data)
            threads.bulk_copies.add(np.array([thread]), work)
