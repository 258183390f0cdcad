"""Barriers and fences."""

import numpy as np

from tests.support.ptx.faults import NotModelled, require
from tests.support.ptx.instructions.table import SHARED, instruction
from tests.support.ptx.threads import U32, WARP

_ORDER = r"(?:\.(?:release|acquire))?(?:\.cta)?"


class Barrier:
    """An mbarrier, or the state of a named barrier. Each time it is complete, a phase ends."""

    def __init__(self, count, clocks):
        self.count = self.missing_arrivals = count
        self.missing_bytes = 0
        self.phase = 0
        self.copies = []
        """Functions that land a copy and then call `update`."""
        self.gathered = self.completed = clocks.nothing()

    def update(self, released, arrivals=0, expected_bytes=0):
        self.gathered = np.maximum(self.gathered, released)
        self.missing_arrivals -= arrivals
        self.missing_bytes += expected_bytes
        require(self.missing_arrivals >= 0, "too many arrivals at a barrier")
        if not self.missing_arrivals and not self.missing_bytes:
            self.missing_arrivals = self.count
            self.phase += 1
            self.completed = self.gathered


def mbarrier_at(threads, block, address):
    require((block, address) in threads.mbarriers, "an uninitialised mbarrier")
    return threads.mbarriers[block, address]


def active_mbarriers(threads, address, *keys):
    """Yields each mbarrier that is named, the threads that name it, and their other keys."""
    for (block, at, *rest), group in threads.active_by(
        threads.block, threads.address(address), *keys
    ):
        yield mbarrier_at(threads, block, at), group, *rest


@instruction(r"bar(?:rier)?(?:\.cta)?\.(?P<name>sync|arrive)(?:\.aligned)?", together=WARP)
def named_barrier(threads, number, count=None, *, name):
    numbers = threads.read(number, U32)
    counts = threads.read(count or str(threads.per_block), U32)
    newcomers = threads.mask & ~threads.arrived & ~threads.dismissed
    for first in np.flatnonzero(newcomers[::WARP]) * WARP:
        key = threads.block[first], numbers[first]
        if key not in threads.meetings:
            threads.meetings[key] = Barrier(int(counts[first]), threads.clocks), []
        barrier, waiting = threads.meetings[key]
        require(barrier.count == counts[first], "warps disagree on a barrier's count")
        seen = np.minimum(threads.clocks.seen[first // WARP], threads.clocks.now)
        barrier.update(seen, arrivals=WARP)
        if name == "sync":
            threads.arrived[first : first + WARP] = True
            waiting.append(first // WARP)
        if barrier.phase:
            threads.clocks.acquire(waiting, barrier.completed)
            threads.arrived.reshape(-1, WARP)[waiting] = False
            threads.dismissed.reshape(-1, WARP)[waiting] = True
            del threads.meetings[key]
    threads.clocks.tick()
    threads.dismissed &= ~threads.mask
    return threads.mask & threads.arrived


@instruction(r"bar\.warp\.sync", together=WARP)
def warp_barrier(threads, members):
    """The lanes have met by the time that this runs."""


@instruction(rf"mbarrier\.init\.{SHARED}\.b64")
def initialise(threads, address, count):
    addresses = threads.address(address)
    threads.shared_pieces(addresses, 8)
    for (block, at, arrivals), _ in threads.active_by(
        threads.block, addresses, threads.read(count, U32)
    ):
        threads.mbarriers[block, at] = Barrier(arrivals, threads.clocks)


@instruction(rf"mbarrier\.arrive(?P<expects>\.expect_tx)?(?:\.noComplete)?{_ORDER}\.{SHARED}\.b64")
def arrive(threads, state, address, amount="1", *, expects):
    """`state` is left undefined, since only waiting by parity is modelled."""
    amounts = threads.read(amount, U32)
    for barrier, group in active_mbarriers(threads, address):
        released, total = threads.clocks.release(threads.warp[group]), int(amounts[group].sum())
        if expects:
            barrier.update(released, arrivals=len(group), expected_bytes=total)
        else:
            barrier.update(released, arrivals=total)


@instruction(rf"mbarrier\.(?:try|test)_wait\.parity{_ORDER}\.{SHARED}\.b64")
def wait(threads, out, address, parity, time_limit=None):
    """It never gives up, where a chip would go round a loop."""
    waiting = np.zeros(threads.count, bool)
    for barrier, group, awaited in active_mbarriers(threads, address, threads.read(parity, U32)):
        if awaited > 1:
            raise NotModelled(f"the parity {awaited}")
        while barrier.phase % 2 == awaited and barrier.copies:
            barrier.copies.pop(0)()
        if barrier.phase % 2 == awaited:
            waiting[group] = True
        else:
            threads.clocks.acquire(np.unique(threads.warp[group]), barrier.completed)
    threads.write(out, ~waiting)
    return waiting


@instruction(rf"fence\.proxy\.async(?:\.{SHARED})?")
def proxy_fence(threads):
    threads.shared.proxy_fence(threads.active(threads.block))


@instruction(r"fence\.(?P<order>sc|acq_rel|acquire|release)\.(?:gpu|sys)")
@instruction(r"membar\.(?:gl|sys)")
def global_fence(threads, order="sc"):
    blocks = threads.active(threads.block_in_grid)
    threads.global_memory.fence(blocks, release=order != "acquire", acquire=order != "release")


@instruction(r"fence\.mbarrier_init\.release\.cluster")
def cluster_fence(threads):
    """It matters only to other blocks of a cluster."""
